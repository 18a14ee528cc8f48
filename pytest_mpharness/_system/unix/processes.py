"""Starting, awaiting and killing processes, on Unix. Each rank leads a process group."""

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

ABORT_CODE = None  # an abort is a signal
_PROBE_TIMEOUT = 0.5
_F_SETOWN_EX, _F_OWNER_TID = 15, 0  # which older Pythons do not name

group_of: Callable[[int], int] = os.getpgid


def python() -> tuple[str, dict[str, str]]:
    """This interpreter, and the variables that it needs."""
    return os.fsdecode(get_executable()), {}


def shell() -> str:
    return unpatched.shutil.which("bash") or "/bin/sh"  # `source` is bash's


def start(
    argv: Sequence[str],
    *,
    fds: Sequence[int] = (),
    prepare: Callable[[], object] | None = None,
    **options: Any,
) -> int:
    """Returns its pid. A number for each of ``fds`` follows the arguments, for the child to ``inherit``."""

    def before_exec() -> None:
        os.setpgid(0, 0)
        if prepare is not None:
            prepare()

    is_plain = prepare is None and sys.version_info >= (3, 11)
    options |= {"process_group": 0} if is_plain else {"preexec_fn": before_exec}
    popen = unpatched.subprocess.Popen([*argv, *map(str, fds)], pass_fds=fds, **options)
    popen.returncode = 0  # `reap` does the waiting: Popen would take a lost status for success
    return popen.pid


def kill(pid: int, number: int, *, to_group: bool) -> None:
    """Only ``signalling.send_signal`` calls this."""
    os.kill(-pid if to_group else pid, number)


def inherit(number: int) -> int:
    os.set_inheritable(number, False)
    return number


def fork() -> int:
    """Both sides set the child's process group, so that it exists whichever runs first."""
    pid = os.fork() if sys.version_info < (3, 15) else _fork_without_raising()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.setpgid(pid, pid)
    return pid


def _fork_without_raising() -> int:
    """Under ``-W error``, Python 3.15 raises its warning about threads after forking, so the pid is lost."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pid = os.fork()
    for each in caught if pid else ():
        with contextlib.suppress(Warning):  # as earlier versions do
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    return pid


def reap(pid: int) -> int | None:
    """A child's exit code, negative for a signal, or None while it runs. Raises ChildProcessError."""
    found, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if found else None


def exit_sentinel(pid: int) -> FileIO | None:
    """A file that becomes readable when the process ends, where the system has one."""
    try:
        return FileIO(getattr(os, "pidfd_open", _pidfd_open)(pid))
    except (ImportError, OSError):
        return None


def _pidfd_open(pid: int) -> int:
    """For Pythons that were built against an old kernel, as conda's are."""
    with unpatched.bypassing_pytest():
        import ctypes

    # The call has this number on both, and has had since Linux 5.3.
    if sys.platform != "linux" or os.uname().machine not in ("x86_64", "aarch64"):
        raise OSError("no pidfd_open")
    fd: int = ctypes.CDLL(None).syscall(ctypes.c_long(434), ctypes.c_long(pid), ctypes.c_long(0))
    if fd < 0:
        raise OSError("pidfd_open failed")
    return fd


def await_exit(pid: int, seconds: float) -> None:
    """It may return sooner."""
    poller = select.poll()
    with exit_sentinel(pid) or contextlib.nullcontext() as sentinel:
        if sentinel:
            poller.register(sentinel, select.POLLIN)
        poller.poll(math.ceil(1000 * (seconds if sentinel else min(seconds, TICK))))


def parent_sentinel(pid: int, parent_death_pipe: int) -> int:
    """For ``multiprocessing.parent_process``."""
    return parent_death_pipe


def resource_tracker(*, start: bool) -> int | None:
    """Return the descriptor of multiprocessing's. Without ``start``, return None if it does not run."""
    if not start and vars(_tracker_module._resource_tracker).get("_fd") is None:
        return None
    # The standard code starts and probes the tracker through `os`, which a test may have faked.
    modules: list[Any] = [_tracker_module, multiprocessing.util]
    own = [module.os for module in modules]
    try:
        for module in modules:
            module.os = os
        return _tracker_module.getfd()
    finally:
        for module, found in zip(modules, own, strict=True):
            if found is not os:  # else another thread is here too, and will put it back
                module.os = found


def die_of(number: int) -> None:
    with contextlib.suppress(OSError):  # SIGSTOP has no other handler
        _signal.signal(number, _signal.SIG_DFL)
    _signal.raise_signal(number)


@functools.cache
def can_arm_parent_death_pipe() -> bool:
    """Return whether the kernel can kill a rank when its lifeline closes, and no sooner.

    Sandboxes differ. Some refuse to arm a pipe, and gVisor sends the signal as soon as the write end is
    armed. So this tries the mechanism on the calling thread, with a signal that is ignored by default.
    """
    if not (HAS_SIGNALS and hasattr(fcntl, "F_SETSIG")):  # without signals, the lifeline carries requests
        return False
    harmless, signals = _signal.SIGURG, [_signal.SIGURG]
    this_thread = struct.pack("ii", _F_OWNER_TID, unpatched._thread.get_native_id())
    read_fd, write_fd = os.pipe()
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, signals)
    try:
        with FileIO(read_fd) as read_end, FileIO(write_fd, "w") as write_end:
            for end in (read_end, write_end):
                fcntl.fcntl(end, fcntl.F_SETOWN, getpid())
                fcntl.fcntl(end, _F_SETOWN_EX, this_thread)
                fcntl.fcntl(end, fcntl.F_SETSIG, harmless)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
            is_early = _signal.sigtimedwait(signals, 0) is not None
            write_end.close()
            return not is_early and _signal.sigtimedwait(signals, _PROBE_TIMEOUT) is not None
    except OSError:
        return False
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def arm_parent_death_pipe(pipe: Iterable[FileIO], pid: int) -> None:
    """Have the kernel kill the process group of ``pid`` when the controller lets go of the pipe.

    Unlike PR_SET_PDEATHSIG this follows the controller's process and not its thread, reaches
    grandchildren, and works where the controller is not the parent. Unlike a thread it needs no GIL.

    The kernel signals through the end that is still open. Once the rank has ended the controller holds
    the only copies, and they close in no fixed order, so both are armed.
    """
    if can_arm_parent_death_pipe():
        for end in pipe:
            with contextlib.suppress(ProcessLookupError):
                fcntl.fcntl(end, fcntl.F_SETOWN, -pid)
                fcntl.fcntl(end, fcntl.F_SETSIG, SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def group_has_members(pid: int) -> bool:
    """Whether the process group of a rank that has been reaped still has members.

    A pid is not reused while a group bears it. So if a process has this pid again, the rank's group
    has ended, and whatever bears the number now is a stranger's.
    """
    return not exists(pid) and exists(-pid)


def release_group(pid: int) -> bool:
    """Return whether what is left of a rank's process group needs a signal, for lack of an armed lifeline."""
    return not can_arm_parent_death_pipe() and group_has_members(pid)


def exists(target: int) -> bool:
    try:
        os.kill(target, 0)  # which sends nothing
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def is_a_bare_fork(pid: int) -> bool | None:
    """Whether it has not called exec since it was forked. None where the system does not tell."""
    try:
        return bool(int(_status_fields(pid)[6]) & 0x40)  # PF_FORKNOEXEC
    except (OSError, IndexError, ValueError):
        return None


def is_suspended(pid: int) -> bool:
    """On Linux this needs no psutil, which every warden would have to import."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return _status_fields(pid)[:1] == [b"T"]
    else:
        with contextlib.suppress(unpatched.psutil.Error, OSError):
            return unpatched.psutil.Process(pid).status() == unpatched.psutil.STATUS_STOPPED
    return False


def _status_fields(pid: int) -> list[bytes]:
    """Return those that follow the process's name in /proc."""
    with FileIO(f"/proc/{pid}/stat") as file:
        return file.readall().rpartition(b")")[2].split()
