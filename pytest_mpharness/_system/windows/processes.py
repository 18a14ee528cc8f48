"""Starting, awaiting and killing processes, on Windows.

Each rank is in a job object, which the kernel kills when the controller lets go of it. No process dies of a
signal there, so exit codes stand for them.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _thread
import _winapi
import contextlib
import ctypes
import errno
import msvcrt
import signal
from collections.abc import Callable, Iterable, Sequence
from ctypes import wintypes
from io import FileIO
from multiprocessing.spawn import get_executable
from typing import Any

from ..._util.unpatched import os, shutil, subprocess, time
from ..common import TICK

ABORT_CODE = 3  # with which abort() exits

_SUSPENDED = 0x4
_PID_LIST = 3
_EXTENDED_LIMITS, _KILL_ON_CLOSE = 9, 0x2000
_SIGNALLED = 0x10000  # plus the signal's number
_CRASHES = {
    _SIGNALLED: signal.SIGTERM,  # from multiprocessing
    0xC0000005: signal.SIGSEGV,
    0xC000001D: signal.SIGILL,
    0xC0000094: signal.SIGFPE,
    0xC00000FD: signal.SIGSEGV,  # the stack has overflowed
    0xC000013A: signal.SIGINT,
    0xC0000409: signal.SIGABRT,
}

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = wintypes.HANDLE
_children: dict[int, tuple[subprocess.Popen[bytes], int]] = {}  # and their jobs. No pid in it is reused


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with its nested structures laid out flat."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
        ("counters", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class _JobPids(ctypes.Structure):
    _fields_ = (("assigned", wintypes.DWORD), ("listed", wintypes.DWORD), ("pids", ctypes.c_size_t * 4096))


def python() -> tuple[str, dict[str, str]]:
    """A virtual environment's python.exe would only start the real one as its child."""
    program, real = get_executable(), getattr(sys, "_base_executable", sys.executable)
    if program == sys.executable != real:
        return real, {"__PYVENV_LAUNCHER__": program}
    return program, {}


def shell() -> str:
    raise OSError("a prelude needs a POSIX shell, and Windows has none. Run a script that does both")


def start(
    argv: Sequence[str],
    *,
    fds: Sequence[int] = (),
    prepare: Callable[[], object] | None = None,
    **options: Any,
) -> int:
    """Nothing runs between a process's creation and its program here, so ``prepare`` is not called."""
    if program := options.get("executable"):  # which the system would take as it stands
        wanted = os.path.join(options["cwd"], program) if os.path.dirname(program) else program
        options["executable"] = shutil.which(wanted, path=options["env"].get("PATH")) or wanted
    own = _winapi.GetCurrentProcess()
    with contextlib.ExitStack() as stack:
        handles = []
        for source in map(msvcrt.get_osfhandle, fds):
            handles.append(_winapi.DuplicateHandle(own, source, own, 0, True, _winapi.DUPLICATE_SAME_ACCESS))
            stack.callback(_winapi.CloseHandle, handles[-1])
        popen = subprocess.Popen(
            [*argv, *map(str, handles)],
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            # It must have no child before it is in its job. In a group of its own, it gets no Ctrl-C.
            creationflags=_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP,
            **options,
        )
    process = wintypes.HANDLE(popen._handle)  # type: ignore[attr-defined]
    try:
        _children[popen.pid] = popen, _put_in_a_job(process)
        ctypes.WinDLL("ntdll").NtResumeProcess(process)
    except BaseException:
        popen.kill()
        popen.wait()
        raise
    return popen.pid


def _put_in_a_job(process: wintypes.HANDLE) -> int:
    job, limits = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None)), _JobLimits(flags=_KILL_ON_CLOSE)
    if not (
        job.value
        and _kernel.SetInformationJobObject(
            job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
        )
        and _kernel.AssignProcessToJobObject(job, process)
    ):
        error = ctypes.WinError(ctypes.get_last_error())
        _kernel.CloseHandle(job)
        raise error
    return job.value


def inherit(number: int) -> int:
    os.set_handle_inheritable(number, False)
    return msvcrt.open_osfhandle(number, os.O_NOINHERIT)


def fork() -> int:
    raise OSError(errno.ENOSYS, "Windows cannot fork")


def reap(pid: int) -> int | None:
    if (code := _children[pid][0].poll()) is None:
        return None
    if _SIGNALLED < code < _SIGNALLED + signal.NSIG:
        return _SIGNALLED - code
    return -_CRASHES[code] if code in _CRASHES else code


def exit_sentinel(pid: int) -> FileIO | None:
    return None


def await_exit(pid: int, seconds: float) -> None:
    time.sleep(min(seconds, TICK))


def parent_sentinel(pid: int, parent_death_pipe: int) -> int:
    return _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)


def resource_tracker(*, start: bool) -> int | None:
    return None


def kill(pid: int, number: int, *, to_group: bool) -> None:
    """Only ``signalling.send_signal`` calls this. Any signal ends the process at once, and it alone."""
    try:
        os.kill(pid, _SIGNALLED + number)
    except OSError as error:
        if isinstance(error, PermissionError) and pid not in _children:
            raise
        raise ProcessLookupError from None


def interrupt_main_thread(number: int) -> None:
    """The event cuts short the waits that Ctrl-C does: sleeps, and those of multiprocessing."""
    _thread.interrupt_main(number)  # type: ignore[arg-type]
    if find_event := getattr(ctypes.pythonapi, "_PyOS_SigintEvent", None):
        find_event.restype = wintypes.HANDLE
        _kernel.SetEvent(wintypes.HANDLE(find_event()))


def die_of(number: int) -> None:
    os._exit(_SIGNALLED + number)


def can_arm_parent_death_pipe() -> bool:
    return False


def arm_parent_death_pipe(pipe: Iterable[FileIO], pid: int) -> None:
    """The job does that work."""


def group_of(pid: int) -> int:
    """The pid of the rank in whose job it is."""
    return next((rank for rank in list(_children) if pid in _members(rank)), pid)


def exists(pid: int) -> bool:
    """Return True, since no other code can take the exit code of a process on Windows."""
    return True


def group_has_members(pid: int) -> bool:
    return bool(_members(pid) - {pid})


def _members(rank: int) -> set[int]:
    found = _JobPids()
    if child := _children.get(rank):
        job = wintypes.HANDLE(child[1])
        _kernel.QueryInformationJobObject(job, _PID_LIST, ctypes.byref(found), ctypes.sizeof(found), None)
    return set(found.pids[: found.listed])


def release_group(pid: int) -> bool:
    """Closing the job kills its members, so no signal is needed."""
    if child := _children.pop(pid, None):
        _winapi.CloseHandle(child[1])
    return False


def is_a_bare_fork(pid: int) -> bool | None:
    return False
