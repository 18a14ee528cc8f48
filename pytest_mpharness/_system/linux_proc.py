"""Reads the state, memory and open files of other processes' threads from Linux's ``/proc``.

A thread may end at any moment. The functions that describe a thread then return None or an empty result.
"""

from __future__ import annotations

import contextlib
import re
from typing import Any, NamedTuple

from .._util import unpatched
from . import linux_syscalls

os: Any = unpatched.os  # The type Any lets mypy check this module for the other platforms too.

_MAX_PATH = 4096
_AT_FDCWD = -100
_STATUS = re.compile(
    rb"^State:\s+(\w).*?^Tgid:\s+(\d+).*?^SigBlk:\s+(\w+).*?^SigCgt:\s+(\w+).*?"
    rb"^voluntary_ctxt_switches:\s+(\d+)\s+nonvoluntary_ctxt_switches:\s+(\d+)",
    re.MULTILINE | re.DOTALL,
)


class ThreadStatus(NamedTuple):
    """What the kernel says about a thread.

    Attributes:
        state: "R" if it can run, "S" if it waits, "D" if it waits and ignores signals, "Z" if it has ended.
        pid: The process to which the thread belongs.
        switches: How often the thread has left a CPU. If this is unchanged, the thread has not run.
    """

    state: str
    pid: int
    blocked_signals: int
    caught_signals: int
    switches: int

    def has_handler(self, signal_number: int) -> bool:
        """Return whether the process has a handler for this signal, even if the thread blocks it."""
        return bool(self.caught_signals & _signal_bit(signal_number))

    def handles(self, signal_number: int) -> bool:
        """Return whether a handler would run if the thread got this signal."""
        return self.has_handler(signal_number) and not self.blocked_signals & _signal_bit(signal_number)


def _signal_bit(signal_number: int) -> int:
    return 1 << (signal_number - 1)


class BlockingCall(NamedTuple):
    """The system call in which a thread waits. ``name`` is empty if the harness does not know the call."""

    name: str
    args: tuple[int, ...]


def is_complete() -> bool:
    """Return whether ``/proc`` belongs to this pid namespace, and has all the files that are read here."""
    pid = os.getpid()
    has_files = all(
        os.path.exists(f"/proc/self/task/{pid}/{name}") for name in ("children", "syscall", "mem")
    )
    return has_files and os.readlink("/proc/self") == str(pid)


def as_int(argument: int) -> int:
    """Return the value of a system call's argument that has the C type ``int``."""
    low_bits = argument & 0xFFFFFFFF
    return low_bits - (1 << 32) if low_bits >> 31 else low_bits


def status(tid: int) -> ThreadStatus | None:
    match = _STATUS.search(_read(f"/proc/{tid}/status"))
    if match is None:
        return None
    state, pid, blocked, caught, voluntary, forced = match.groups()
    return ThreadStatus(
        state.decode(), int(pid), int(blocked, 16), int(caught, 16), int(voluntary) + int(forced)
    )


def blocking_call(tid: int) -> BlockingCall | None:
    """Return the system call in which the thread waits, or None if it is not waiting in one."""
    fields = _read(f"/proc/{tid}/syscall").split()
    if len(fields) < 7:
        return None
    name = linux_syscalls.NAMES.get(int(fields[0]), "")
    return BlockingCall(name, tuple(int(field, 16) for field in fields[1:7]))


def threads(pid: int) -> list[int]:
    return [int(name) for name in _list(f"/proc/{pid}/task")]


def children(pid: int, tid: int) -> list[int]:
    """Return the processes that this thread has started, and that have not been reaped."""
    return [int(word) for word in _read(f"/proc/{pid}/task/{tid}/children").split()]


def program_name(tid: int) -> str:
    return _read(f"/proc/{tid}/comm").decode(errors="replace").strip()


def cpu_seconds(pid: int, tid: int) -> float:
    """Return how long the thread has run on a CPU."""
    fields = _read(f"/proc/{pid}/task/{tid}/stat").rpartition(b")")[2].split()
    ticks_per_second: int = os.sysconf("SC_CLK_TCK")
    return (int(fields[11]) + int(fields[12])) / ticks_per_second if fields else 0


def read_memory(tid: int, address: int, size: int) -> bytes:
    """Return up to ``size`` bytes of a thread's memory. Raises PermissionError if that is not allowed."""
    try:
        fd = os.open(f"/proc/{tid}/mem", os.O_RDONLY)
    except (FileNotFoundError, ProcessLookupError):
        return b""
    try:
        data: bytes = os.pread(fd, size, address)
    except (OSError, OverflowError):  # The address is not valid.
        return b""
    finally:
        os.close(fd)
    return data


def path_argument(tid: int, folder_fd: int | None, address: int) -> str:
    """Return the absolute path that a system call names, or "" if it has none.

    ``folder_fd`` is the argument to which a relative path refers, or None for the working directory. An empty
    path stands for that descriptor itself.
    """
    path: str = os.fsdecode(read_memory(tid, address, _MAX_PATH).partition(b"\0")[0]) if address else ""
    if not path.startswith("/"):
        if folder_fd is None or as_int(folder_fd) == _AT_FDCWD:
            folder = _read_link(f"/proc/{tid}/cwd")
        else:
            folder = open_file(tid, folder_fd)
        if not path or not folder:
            return folder
        path = f"{folder}/{path}"
    return str(os.path.normpath(path))


def open_file(tid: int, fd: int) -> str:
    """Return the path of an open file, or a name such as ``pipe:[123]``. Return "" if it is not open."""
    return _read_link(descriptor_path(tid, fd))


def open_files(pid: int) -> dict[int, str]:
    """Return the result of ``open_file`` for each descriptor of a process."""
    return {int(fd): open_file(pid, int(fd)) for fd in _list(f"/proc/{pid}/fd")}


def descriptor_path(tid: int, fd: int) -> str:
    """Return a path through which this process can reach a file that the thread has open."""
    return f"/proc/{tid}/fd/{as_int(fd)}"


def holds_lock(tid: int, fd: int) -> bool:
    """Return whether the thread's process holds a file lock through this descriptor."""
    return b"\nlock:" in _read(f"/proc/{tid}/fdinfo/{as_int(fd)}")


def _read(path: str) -> bytes:
    data = b""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        fd = os.open(path, os.O_RDONLY)
        try:
            data = os.read(fd, 1 << 16)
        finally:
            os.close(fd)
    return data


def _read_link(path: str) -> str:
    try:
        return str(os.readlink(path))
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return ""


def _list(folder: str) -> list[str]:
    try:
        return list(os.listdir(folder))
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []
