"""Starts processes, waits for them and kills them, on Windows.

Each rank is in a job object, which its descendants join too. The kernel kills all processes in the job when
the controller closes its handle or dies. The job therefore replaces both the process group and the armed
parent-death pipe of Unix.

No process dies of a signal on Windows. So the harness ends a process with an exit code that encodes the
signal, and ``reap`` translates that code, and those of crashes, into the negative numbers that Unix gives.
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

ABORT_CODE = 3  # abort() exits with this code.

_CREATE_SUSPENDED = 0x4
_JOB_PID_LIST = 3  # JobObjectBasicProcessIdList
_JOB_EXTENDED_LIMITS = 9  # JobObjectExtendedLimitInformation
_KILL_ON_JOB_CLOSE = 0x2000

# A process that the harness ends with a signal exits with this code plus the signal's number.
_SIGNAL_EXIT_BASE = 0x10000
# These exit codes are reported as the signal that Unix would give for the same event.
_SIGNAL_BY_EXIT_CODE = {
    _SIGNAL_EXIT_BASE: signal.SIGTERM,  # multiprocessing's terminate() uses this code.
    0xC0000005: signal.SIGSEGV,  # STATUS_ACCESS_VIOLATION
    0xC000001D: signal.SIGILL,  # STATUS_ILLEGAL_INSTRUCTION
    0xC0000094: signal.SIGFPE,  # STATUS_INTEGER_DIVIDE_BY_ZERO
    0xC00000FD: signal.SIGSEGV,  # STATUS_STACK_OVERFLOW
    0xC000013A: signal.SIGINT,  # STATUS_CONTROL_C_EXIT
    0xC0000409: signal.SIGABRT,  # STATUS_STACK_BUFFER_OVERRUN
}

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = wintypes.HANDLE
# This holds the Popen object and the job handle of each child, by pid. The Popen keeps a handle to the
# process open, so Windows cannot reuse a pid that is in here.
_children: dict[int, tuple[subprocess.Popen[bytes], int]] = {}


class _JobLimits(ctypes.Structure):
    """The JOBOBJECT_EXTENDED_LIMIT_INFORMATION structure, with its nested structures laid out flat."""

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
    """The JOBOBJECT_BASIC_PROCESS_ID_LIST structure, with room for 4096 pids."""

    _fields_ = (("assigned", wintypes.DWORD), ("listed", wintypes.DWORD), ("pids", ctypes.c_size_t * 4096))


def python() -> tuple[str, dict[str, str]]:
    """Return the path of the interpreter to start, and any environment variables that it needs.

    A virtual environment's python.exe is a launcher, which would start the real interpreter as its child. So
    this returns the real interpreter, with the variable that makes it use the virtual environment.
    """
    program = get_executable()
    base_program = getattr(sys, "_base_executable", sys.executable)
    if program == sys.executable and program != base_program:
        return base_program, {"__PYVENV_LAUNCHER__": program}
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
    """Start a program in a new job object, and return its pid.

    ``prepare`` is not called, because Windows cannot run our code in a child before its program starts.
    """
    program = options.get("executable")
    if program:
        # Windows takes this path literally. So resolve it here, against the child's directory or PATH.
        path = os.path.join(options["cwd"], program) if os.path.dirname(program) else program
        options["executable"] = shutil.which(path, path=options["env"].get("PATH")) or path
    this_process = _winapi.GetCurrentProcess()
    with contextlib.ExitStack() as stack:
        # The child gets an inheritable duplicate of each handle. Ours are closed once it has started.
        handles = []
        for fd in fds:
            handle = _winapi.DuplicateHandle(
                this_process, msvcrt.get_osfhandle(fd), this_process, 0, True, _winapi.DUPLICATE_SAME_ACCESS
            )
            handles.append(handle)
            stack.callback(_winapi.CloseHandle, handle)
        popen = subprocess.Popen(
            [*argv, *map(str, handles)],
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            # The child starts suspended, so that it cannot start a process before it is in its job. It gets
            # a console process group of its own, so that it does not receive Ctrl-C.
            creationflags=_CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP,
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
    """Put the process in a new job that kills its members when it is closed, and return the job's handle."""
    job = wintypes.HANDLE(_kernel32.CreateJobObjectW(None, None))
    limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
    if job.value:
        has_limits = _kernel32.SetInformationJobObject(
            job, _JOB_EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
        )
        if has_limits:
            is_assigned = _kernel32.AssignProcessToJobObject(job, process)
            if is_assigned:
                return job.value
    error = ctypes.WinError(ctypes.get_last_error())
    _kernel32.CloseHandle(job)
    raise error


def inherit(number: int) -> int:
    """Return a descriptor for a handle that ``start`` has passed to this process, marked not inheritable."""
    os.set_handle_inheritable(number, False)
    return msvcrt.open_osfhandle(number, os.O_NOINHERIT)


def fork() -> int:
    raise OSError(errno.ENOSYS, "Windows cannot fork")


def reap(pid: int) -> int | None:
    """Return a child's exit code, or None while it runs. The code is negative if it stands for a signal."""
    popen, _ = _children[pid]
    code = popen.poll()
    if code is None:
        return None
    signal_number = code - _SIGNAL_EXIT_BASE
    if 0 < signal_number < signal.NSIG:
        return -signal_number
    if code in _SIGNAL_BY_EXIT_CODE:
        return -_SIGNAL_BY_EXIT_CODE[code]
    return code


def exit_sentinel(pid: int) -> FileIO | None:
    return None


def await_exit(pid: int, seconds: float) -> None:
    time.sleep(min(seconds, TICK))


def parent_sentinel(pid: int, parent_death_pipe: int) -> int:
    return _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)


def resource_tracker(*, start: bool) -> int | None:
    """Return None, because multiprocessing has no resource tracker on Windows."""
    return None


def kill(pid: int, number: int, *, to_group: bool) -> None:
    """Terminate a process without checking the target. Only ``signalling.send_signal`` may call this.

    Every signal ends the process at once, and only sets its exit code. ``to_group`` has no effect.
    """
    try:
        os.kill(pid, _SIGNAL_EXIT_BASE + number)
    except OSError as error:
        # For one of our own children, PermissionError means that it has already ended.
        if isinstance(error, PermissionError) and pid not in _children:
            raise
        raise ProcessLookupError from None


def interrupt_main_thread(number: int) -> None:
    """Make the main thread run the Python handler of a signal."""
    _thread.interrupt_main(number)  # type: ignore[arg-type]
    # Set Python's Ctrl-C event too. That ends the waits that Ctrl-C would end: time.sleep(), and the waits
    # of multiprocessing.
    get_sigint_event = getattr(ctypes.pythonapi, "_PyOS_SigintEvent", None)
    if get_sigint_event:
        get_sigint_event.restype = wintypes.HANDLE
        _kernel32.SetEvent(wintypes.HANDLE(get_sigint_event()))


def die_of(number: int) -> None:
    """Exit with the code that ``reap`` reports as a death by this signal."""
    os._exit(_SIGNAL_EXIT_BASE + number)


def can_arm_parent_death_pipe() -> bool:
    return False


def arm_parent_death_pipe(pipe: Iterable[FileIO], pid: int) -> None:
    """Do nothing, because the job object already kills the rank when the controller dies."""


def group_of(pid: int) -> int:
    """Return the pid of the rank whose job holds this process, or ``pid`` itself if there is no such rank."""
    for rank_pid in list(_children):
        if pid in _job_members(rank_pid):
            return rank_pid
    return pid


def exists(pid: int) -> bool:
    """Return True.

    Callers use this to detect that other code has taken a child's exit code, which cannot happen on Windows.
    """
    return True


def group_has_members(pid: int) -> bool:
    """Return whether a rank's job holds any process other than the rank itself."""
    return bool(_job_members(pid) - {pid})


def _job_members(rank_pid: int) -> set[int]:
    """Return the pids of the processes in a rank's job. The set is empty if the job has been closed."""
    pid_list = _JobPids()
    child = _children.get(rank_pid)
    if child is not None:
        _, job = child
        _kernel32.QueryInformationJobObject(
            wintypes.HANDLE(job), _JOB_PID_LIST, ctypes.byref(pid_list), ctypes.sizeof(pid_list), None
        )
    return set(pid_list.pids[: pid_list.listed])


def release_group(pid: int) -> bool:
    """Close a rank's job, which kills its members. Return False, because no signal is needed."""
    child = _children.pop(pid, None)
    if child is not None:
        _, job = child
        _winapi.CloseHandle(job)
    return False


def is_a_bare_fork(pid: int) -> bool | None:
    return False


def is_suspended(pid: int) -> bool:
    return False


def exit_code_of_zombie(pid: int) -> int | None:
    return None


def kernel_wait_function(pid: int) -> str | None:
    return None
