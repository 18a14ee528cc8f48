"""Starts processes, waits for them and kills them, on Unix.

Each rank leads a process group, so that one signal reaches the rank and the children that stay in its group.

Ranks must not outlive their controller, even if that is killed. So the controller holds a parent-death pipe
for each rank. On Linux it arms that pipe, which makes the kernel send SIGKILL to the rank's process group
when the pipe closes. Where a pipe cannot be armed, a thread in the rank watches it instead.
"""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import _signal  # type: ignore[import-not-found]
import contextlib
import functools
import math
import multiprocessing.util
import struct
import warnings
from collections.abc import Callable, Iterable, Sequence
from io import FileIO
from multiprocessing import resource_tracker as _tracker_module
from multiprocessing.spawn import get_executable
from typing import Any

from ..._util import unpatched
from ..._util.unpatched import os, select
from ..common import HAS_SIGNALS, TICK, getpid
from ..signal_names import SIGKILL
from .files import fcntl

ABORT_CODE = None  # abort() has no exit code on Unix, where it kills the process with SIGABRT.
_PROBE_TIMEOUT = 0.5  # can_arm_parent_death_pipe() waits this long for its trial signal.

# These are Linux's constants. Older versions of Python do not define the first two.
_F_SETOWN_EX = 15
_F_OWNER_TID = 0
_PF_FORKNOEXEC = 0x40
_SYS_PIDFD_OPEN = 434  # The system call has this number on x86_64 and aarch64, since Linux 5.3.

# This returns the id of the process group that a process is in.
group_of: Callable[[int], int] = os.getpgid


def python() -> tuple[str, dict[str, str]]:
    """Return the path of the interpreter to start, and any environment variables that it needs."""
    return os.fsdecode(get_executable()), {}


def shell() -> str:
    """Return the shell for a command's prelude. bash is preferred, because ``sh`` may lack ``source``."""
    return unpatched.shutil.which("bash") or "/bin/sh"


def start(
    argv: Sequence[str],
    *,
    fds: Sequence[int] = (),
    prepare: Callable[[], object] | None = None,
    **options: Any,
) -> int:
    """Start a program as the leader of a new process group, and return its pid.

    The child inherits ``fds``. A number for each is appended to its arguments, and the child passes that to
    ``inherit``. ``prepare`` runs in the child just before the exec. ``options`` go to ``subprocess.Popen``.
    """

    def before_exec() -> None:
        os.setpgid(0, 0)
        if prepare is not None:
            prepare()

    if prepare is None and sys.version_info >= (3, 11):
        options["process_group"] = 0
    else:
        options["preexec_fn"] = before_exec
    popen = unpatched.subprocess.Popen([*argv, *map(str, fds)], pass_fds=fds, **options)
    # This stops Popen from waiting for the child, which reap() does instead. If other code has taken the exit
    # status, Popen would report success.
    popen.returncode = 0
    return popen.pid


def kill(pid: int, number: int, *, to_group: bool) -> None:
    """Send a signal without checking its target. Only ``signalling.send_signal`` may call this."""
    os.kill(-pid if to_group else pid, number)


def inherit(number: int) -> int:
    """Return the descriptor for a number that ``start`` has passed to this process, marked close-on-exec."""
    os.set_inheritable(number, False)
    return number


def fork() -> int:
    """Fork a child that leads a new process group. Return its pid in the parent, and 0 in the child."""
    pid = os.fork() if sys.version_info < (3, 15) else _fork_without_raising()
    # Both processes make this call, so that the group exists whichever of them runs first.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.setpgid(pid, pid)
    return pid


def _fork_without_raising() -> int:
    """Fork, and do not let a warning from ``os.fork`` become an exception.

    Python warns about a fork in a process that has threads. Under ``-W error``, version 3.15 raises that
    warning after the fork has happened, so the child's pid would be lost.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pid = os.fork()
    if pid != 0:
        for warning in caught:
            # Drop the warning if the filters turn it into an error, as earlier versions of Python do.
            with contextlib.suppress(Warning):
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return pid


def reap(pid: int) -> int | None:
    """Return a child's exit code, or None while it runs. The code is negative if a signal has killed it.

    Raise ChildProcessError if other code has already taken the exit status.
    """
    reaped_pid, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if reaped_pid else None


def exit_sentinel(pid: int) -> FileIO | None:
    """Return a file that becomes readable when the process ends, or None if the system cannot provide one."""
    try:
        pidfd_open = getattr(os, "pidfd_open", _pidfd_open)
        return FileIO(pidfd_open(pid))
    except (ImportError, OSError):
        return None


def _pidfd_open(pid: int) -> int:
    """Make the ``pidfd_open`` system call through ctypes.

    A Python that was built against an old kernel, as conda's is, has no ``os.pidfd_open``.
    """
    with unpatched.bypassing_pytest():
        import ctypes

    if sys.platform != "linux" or os.uname().machine not in ("x86_64", "aarch64"):
        raise OSError("no pidfd_open")
    libc = ctypes.CDLL(None)
    fd: int = libc.syscall(ctypes.c_long(_SYS_PIDFD_OPEN), ctypes.c_long(pid), ctypes.c_long(0))
    if fd < 0:
        raise OSError("pidfd_open failed")
    return fd


def await_exit(pid: int, seconds: float) -> None:
    """Wait at most ``seconds`` for a process to end. This may return early, so the caller must check."""
    poller = select.poll()
    sentinel = exit_sentinel(pid)
    if sentinel is None:
        # With no file registered, the poll only sleeps.
        poller.poll(math.ceil(1000 * min(seconds, TICK)))
        return
    with sentinel:
        poller.register(sentinel, select.POLLIN)
        poller.poll(math.ceil(1000 * seconds))


def parent_sentinel(pid: int, parent_death_pipe: int) -> int:
    """Return the sentinel for ``multiprocessing.parent_process()`` in a rank whose controller is ``pid``."""
    return parent_death_pipe


def resource_tracker(*, start: bool) -> int | None:
    """Return the descriptor of the pipe to multiprocessing's resource tracker.

    If the tracker is not running, start it if ``start`` is True, and otherwise return None.
    """
    if not start and vars(_tracker_module._resource_tracker).get("_fd") is None:
        return None
    # The standard library starts and probes the tracker through `os`, which a test may have faked. So give
    # its modules our private copy during the call.
    modules: list[Any] = [_tracker_module, multiprocessing.util]
    saved = [module.os for module in modules]
    try:
        for module in modules:
            module.os = os
        return _tracker_module.getfd()
    finally:
        for module, saved_os in zip(modules, saved, strict=True):
            # If we saved our own copy, another thread was in this function, and it restores the original.
            if saved_os is not os:
                module.os = saved_os


def die_of(number: int) -> None:
    """Raise a signal in this process with its default action, so that the parent sees a death by signal."""
    with contextlib.suppress(OSError):  # The action of SIGKILL and SIGSTOP cannot be set.
        _signal.signal(number, _signal.SIG_DFL)
    _signal.raise_signal(number)


@functools.cache
def can_arm_parent_death_pipe() -> bool:
    """Return whether the kernel can kill a rank when its parent-death pipe closes, and no sooner.

    Some sandboxes refuse to arm a pipe, and gVisor sends the signal as soon as the write end is armed. So
    this function tries the mechanism on the calling thread, with a signal that is ignored by default.
    """
    # Without signals the pipe also carries requests, and an armed pipe would kill the rank at the first one.
    if not (HAS_SIGNALS and hasattr(fcntl, "F_SETSIG")):
        return False
    trial_signal = _signal.SIGURG
    this_thread = struct.pack("ii", _F_OWNER_TID, unpatched._thread.get_native_id())
    read_fd, write_fd = os.pipe()
    previous_mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [trial_signal])
    try:
        with FileIO(read_fd) as read_end, FileIO(write_fd, "w") as write_end:
            for end in (read_end, write_end):
                fcntl.fcntl(end, fcntl.F_SETOWN, getpid())
                fcntl.fcntl(end, _F_SETOWN_EX, this_thread)
                fcntl.fcntl(end, fcntl.F_SETSIG, trial_signal)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
            came_too_early = _signal.sigtimedwait([trial_signal], 0) is not None
            write_end.close()
            if came_too_early:
                return False
            return _signal.sigtimedwait([trial_signal], _PROBE_TIMEOUT) is not None
    except OSError:
        return False
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, previous_mask)


def arm_parent_death_pipe(pipe: Iterable[FileIO], pid: int) -> None:
    """Make the kernel kill the process group of ``pid`` when the controller closes the pipe or dies.

    Unlike PR_SET_PDEATHSIG, this follows the controller's process and not the launching thread. It also
    reaches grandchildren, and works where the controller is not the parent. Unlike a watching thread in the
    rank, it does not need the GIL.

    When one end of a pipe closes, the kernel signals the owner of the other end. Once the rank has ended, the
    controller holds the only copies of both ends, and they may close in either order. So both are armed.
    """
    if can_arm_parent_death_pipe():
        for end in pipe:
            with contextlib.suppress(ProcessLookupError):
                fcntl.fcntl(end, fcntl.F_SETOWN, -pid)
                fcntl.fcntl(end, fcntl.F_SETSIG, SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def group_has_members(pid: int) -> bool:
    """Return whether the process group of a rank that has been reaped still has members.

    The kernel does not reuse a pid while a process group has it as its id. So if a process has this pid
    again, the rank's group has ended, and any group with that id belongs to an unrelated process.
    """
    return not exists(pid) and exists(-pid)


def release_group(pid: int) -> bool:
    """Return whether the caller must send SIGKILL to what is left of an ended rank's process group.

    That is not necessary if the parent-death pipe is armed, because closing the pipe kills the group.
    """
    return not can_arm_parent_death_pipe() and group_has_members(pid)


def exists(target: int) -> bool:
    """Return whether a process exists, even as a zombie. A negative ``target`` means a process group."""
    try:
        os.kill(target, 0)  # Signal 0 only checks the target, and sends nothing.
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def is_a_bare_fork(pid: int) -> bool | None:
    """Return whether the process has not called exec since it was forked, or None if that is unknown."""
    try:
        flags = int(_stat_fields(pid)[6])
    except (OSError, IndexError, ValueError):
        return None
    return bool(flags & _PF_FORKNOEXEC)


def is_suspended(pid: int) -> bool:
    """Return whether a signal such as SIGSTOP or Ctrl-Z's SIGTSTP has suspended the process.

    On Linux this avoids psutil, because every watchdog calls it and would have to import that.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fields = _stat_fields(pid)
            return len(fields) > 0 and fields[0] == b"T"
    else:
        with contextlib.suppress(unpatched.psutil.Error, OSError):
            return unpatched.psutil.Process(pid).status() == unpatched.psutil.STATUS_STOPPED
    return False


def exit_code_of_zombie(pid: int) -> int | None:
    """Return the exit code of a process that has ended and has not been reaped, or None if it is unknown."""
    try:
        fields = _stat_fields(pid)
        # A process whose main thread has ended is also shown as a zombie, so check that it has no others.
        if fields[0] == b"Z" and fields[17] == b"1":
            # The status is also 0 if this process may not see it.
            return os.waitstatus_to_exitcode(int(fields[49])) or None
    except (OSError, IndexError, ValueError):
        pass
    return None


def kernel_wait_function(pid: int) -> str | None:
    """Return the name of the kernel function in which a process sleeps, or None if the system has none.

    The name is empty if the process is running, or if the kernel does not reveal it.
    """
    try:
        with FileIO(f"/proc/{pid}/wchan") as file:
            return file.readall().decode(errors="replace").removeprefix("0")
    except OSError:
        return None


def _stat_fields(pid: int) -> list[bytes]:
    """Return the fields of ``/proc/<pid>/stat`` that follow the process's name. The first is its state."""
    with FileIO(f"/proc/{pid}/stat") as file:
        # The name is in parentheses, and may itself contain spaces and parentheses.
        _, _, after_name = file.readall().rpartition(b")")
        return after_name.split()
