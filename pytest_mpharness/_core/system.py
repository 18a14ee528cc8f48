"""What differs between operating systems. Each Linux feature has a portable fallback."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import fcntl
import functools
import os
import posix
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from io import FileIO

# One clock for all processes, and one that the libraries which freeze time for tests leave alone.
now = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)

# Tests of locks and pid files like to mock these in `os`.
getpid, kill = posix.getpid, posix.kill

# Without the enums of `signal`, which cost more than the calls, and before a rank wraps these.
set_handler, handler_of, set_mask = _signal.signal, _signal.getsignal, _signal.pthread_sigmask
DEFAULT, IGNORE, ALL_SIGNALS = _signal.SIG_DFL, _signal.SIG_IGN, _signal.valid_signals()

# The controller's two requests to a rank, and its own wake-up call. Every signal in common use is the user's.
if HAS_OWN_SIGNALS := hasattr(signal, "SIGRTMIN"):
    STOP_REQUEST, STACK_REQUEST, ALARM = range(signal.SIGRTMIN + 5, signal.SIGRTMIN + 8)
else:
    STOP_REQUEST, STACK_REQUEST, ALARM = signal.SIGURG, signal.SIGVTALRM, signal.SIGIO
REQUESTS = (STOP_REQUEST, STACK_REQUEST)

# What a launcher does with these must not decide how its ranks end. A background job ignores some.
RESET_SIGNALS = (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)

HAS_ABSTRACT_SOCKETS = sys.platform == "linux"
NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))
PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

# How often to look where the system has no event to wait on.
TICK = 0.005
LONGEST_WAIT = 86400.0  # selectors overflow on very long ones


@contextlib.contextmanager
def signals_blocked(signals: Iterable[int]) -> Iterator[None]:
    before = set_mask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        set_mask(signal.SIG_SETMASK, before)


def exists(path: str) -> bool:
    """Whatever a test has mocked in ``os``."""
    try:
        posix.stat(path)
    except (OSError, ValueError):
        return False
    return True


def exit_sentinel(pid: int) -> FileIO | None:
    """A file that becomes readable when the process ends, where the system has one."""
    try:
        return FileIO(getattr(os, "pidfd_open", _pidfd_open)(pid))
    except (ImportError, OSError):
        return None


def _pidfd_open(pid: int) -> int:
    """For Pythons that were built against an old kernel, as conda's are."""
    import ctypes

    # The call has this number on both, and has had since Linux 5.3.
    if sys.platform != "linux" or os.uname().machine not in ("x86_64", "aarch64"):
        raise OSError("no pidfd_open")
    fd: int = ctypes.CDLL(None).syscall(ctypes.c_long(434), ctypes.c_long(pid), ctypes.c_long(0))
    if fd < 0:
        raise OSError("pidfd_open failed")
    return fd


def has_started_cuda() -> bool:
    """Whether the driver is initialised, by any library. A fork of this process cannot use a GPU then."""
    try:
        import ctypes

        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except (ImportError, OSError):
        return False
    return not driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))  # an error until then


def arm_lifeline(pipe: Iterable[FileIO], pid: int) -> None:
    """Have the kernel kill the process group of ``pid`` when the launcher lets go of the pipe.

    Unlike PR_SET_PDEATHSIG this follows the launcher's process and not its thread, reaches
    grandchildren, and works where the launcher is not the parent. Unlike a thread it needs no GIL.
    The kernel signals through the end that is still open. Once the rank has ended the launcher holds
    the only copies, and they close in no fixed order, so both are armed.
    """
    for end in pipe if hasattr(fcntl, "F_SETSIG") else ():
        with contextlib.suppress(ProcessLookupError):
            fcntl.fcntl(end, fcntl.F_SETOWN, -pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def watch_lifeline(read_end: int) -> None:
    """In a rank: do with a thread what ``arm_lifeline`` could not leave to the kernel."""
    if hasattr(fcntl, "F_SETSIG"):
        return

    def watch() -> None:
        set_mask(signal.SIG_BLOCK, ALL_SIGNALS)
        os.read(read_end, 1)
        os.killpg(getpid(), signal.SIGKILL)  # a rank leads its own group

    # Not a threading.Thread, which the user's code would see and a template would count as unsafe.
    _thread.start_new_thread(watch, ())


def has_leftovers(pid: int) -> bool:
    """Whether the process group of a rank that has been reaped still has members.

    A pid is not reused while a group bears it. So if a process has this pid again, the rank's group
    has ended, and whatever bears the number now is a stranger's.
    """
    return not _has_process(pid) and _has_process(-pid)


def kill_leftovers(pid: int) -> None:
    """Do what an armed lifeline does when it closes, though with no guard against reuse in the kernel."""
    if not hasattr(fcntl, "F_SETSIG") and has_leftovers(pid):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def _has_process(target: int) -> bool:
    try:
        kill(target, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def open_files(pid: int) -> dict[int, os.stat_result] | None:
    """By descriptor. None where the system does not tell."""
    files = {}
    try:
        for name in posix.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                files[int(name)] = posix.stat(f"/proc/{pid}/fd/{name}")
    except OSError:
        return None
    return files


def is_a_bare_fork(pid: int) -> bool | None:
    """Whether it has not called exec since it was forked. None where the system does not tell."""
    try:
        with FileIO(f"/proc/{pid}/stat") as file:
            flags = int(file.readall().rpartition(b")")[2].split()[6])
    except (OSError, IndexError, ValueError):
        return None
    return bool(flags & 0x40)  # PF_FORKNOEXEC


def disk_file() -> FileIO:
    """A file with no name, so that no death can leave it behind."""
    return tempfile.TemporaryFile(buffering=0)


def is_disk_full(file: FileIO) -> bool:
    try:
        disk = os.fstatvfs(file.fileno())
    except OSError:
        return False
    return disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < 1 << 16


def append_only(file: FileIO) -> None:
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)


def widen_pipe(end: FileIO) -> None:
    if hasattr(fcntl, "F_SETPIPE_SZ"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(end, fcntl.F_SETPIPE_SZ, 1 << 20)


def file_holding(data: bytes) -> FileIO:
    """In memory, where the system can, and ready to be read."""
    try:
        file = FileIO(os.memfd_create("mpharness"), "r+")
    except (AttributeError, OSError):
        file = disk_file()
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[file.write(rest) :]
        file.seek(0)
    except BaseException:
        file.close()
        raise
    return file
