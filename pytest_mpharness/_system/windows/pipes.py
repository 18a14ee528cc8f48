"""One-way pipes, and a two-way pipe that carries both bytes and file descriptors, on Windows.

Windows cannot wait on several pipes as ``select`` does, so this module polls them in turn. Sockets could be
waited on, but a process that dies resets its sockets, and its last messages would be lost.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import math
import msvcrt
import struct
from collections.abc import Callable, Mapping, Sequence
from io import FileIO
from typing import Any, TypeVar

from ..._util.unpatched import os, selectors, time
from ..common import TICK, now

T = TypeVar("T")

_BUFFER_SIZE = 1 << 20
# A record on a DuplexPipe consists of a header, one entry for each handle, and then the data.
# The header holds the number of handles and the length of the data.
_HEADER = struct.Struct("!II")
# An entry holds a flag, and the handle's value in the receiver. The flag is True if the receiver should keep
# it as a Handle, and False if it should turn it into a descriptor.
_ENTRY = struct.Struct("!?Q")
MAY_LOSE_SOCKETS = False


class Handle(int):
    """A Windows handle, such as those on which multiprocessing's queues and locks are built.

    ``DuplexPipe.send`` treats any number that is not a ``Handle`` as a file descriptor.
    """


class _ReadEnd(FileIO):
    """A pipe end whose ``read`` never blocks, like a non-blocking pipe on Unix."""

    def read(self, size: Any = -1) -> Any:
        available = _available_bytes(self.fileno())
        if available is None:
            return b""
        if available == 0:
            return None
        return super().read(min(size, available))


def pipe() -> tuple[FileIO, FileIO]:
    read_handle, write_handle = _winapi.CreatePipe(None, _BUFFER_SIZE)
    read_fd = _open_descriptor(read_handle)
    write_fd = _open_descriptor(write_handle)
    return _ReadEnd(read_fd), FileIO(write_fd, "w")


def never_wait(*ends: FileIO) -> None:
    """Do nothing. A read end never blocks, and the buffer is large enough that a write end does not."""


def widen(end: FileIO) -> None:
    """Do nothing. Each pipe is created with a large buffer."""


class Selector(selectors.BaseSelector):
    """A selector that polls pipes. It only detects that a pipe is readable or has closed."""

    def __init__(self) -> None:
        self._keys: dict[Any, selectors.SelectorKey] = {}

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        key = selectors.SelectorKey(fileobj, fileobj.fileno(), events, data)
        self._keys[fileobj] = key
        return key

    def unregister(self, fileobj: Any) -> selectors.SelectorKey:
        return self._keys.pop(fileobj)

    def get_map(self) -> Mapping[Any, selectors.SelectorKey]:
        return self._keys

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        return _poll_until(self._ready_keys, math.inf if timeout is None else timeout)

    def _ready_keys(self) -> list[tuple[selectors.SelectorKey, int]]:
        keys = list(self._keys.values())
        return [(key, key.events) for key in keys if _available_bytes(key.fd) != 0]


class DuplexPipe:
    """One end of a two-way named pipe that carries bytes and file descriptors.

    A pipe cannot carry a descriptor on Windows. So the sender duplicates the descriptor's handle into the
    receiving process, and sends the value that the handle has there.
    """

    def __init__(self, fd: int, peer: int | None = None) -> None:
        self._file = _ReadEnd(fd, "r+")
        self._buffer = b""  # These bytes have been read, but not yet returned in a record.
        self.peer = os.getppid() if peer is None else peer  # This is the pid at the other end.

    @classmethod
    def pair(cls) -> tuple[DuplexPipe, DuplexPipe]:
        name = rf"\\.\pipe\pytest-mpharness-{os.urandom(16).hex()}"
        mode = _winapi.PIPE_ACCESS_DUPLEX | _winapi.FILE_FLAG_FIRST_PIPE_INSTANCE
        handle = _winapi.CreateNamedPipe(name, mode, 0, 1, _BUFFER_SIZE, _BUFFER_SIZE, 0, _winapi.NULL)
        server = cls(_open_descriptor(handle), os.getpid())
        client = cls(os.open(name, os.O_RDWR | os.O_BINARY), os.getpid())
        return server, client

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()

    def leave_open(self) -> None:
        os.dup(self.fileno())  # Nothing closes the duplicate, so it keeps the pipe open.

    def send(self, data: bytes, fds: Sequence[int]) -> None:
        entries = b"".join(_ENTRY.pack(isinstance(fd, Handle), self._duplicate_into_peer(fd)) for fd in fds)
        header = _HEADER.pack(len(fds), len(data))
        _winapi.WriteFile(msvcrt.get_osfhandle(self.fileno()), header + entries + data)

    def receive(self, wait: bool) -> tuple[bytes, list[int]] | None:
        while True:
            record = self._next_record()
            if record is not None:
                return record
            if not self.has_news(math.inf if wait else 0):
                return None
            data = self._file.read(_BUFFER_SIZE)
            if not data:
                raise EOFError
            self._buffer += data

    def has_news(self, within: float) -> bool:
        return _poll_until(lambda: _available_bytes(self.fileno()) != 0, within)

    def has_hung_up(self) -> bool:
        return _available_bytes(self.fileno()) is None

    def _duplicate_into_peer(self, fd: int) -> int:
        """Copy a descriptor or ``Handle`` into the process at the other end, and return its handle there."""
        handle = fd if isinstance(fd, Handle) else msvcrt.get_osfhandle(fd)
        peer_process = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, self.peer)
        try:
            this_process = _winapi.GetCurrentProcess()
            return _winapi.DuplicateHandle(
                this_process, handle, peer_process, 0, False, _winapi.DUPLICATE_SAME_ACCESS
            )
        except PermissionError:  # The other process is exiting.
            raise BrokenPipeError from None
        finally:
            _winapi.CloseHandle(peer_process)

    def _next_record(self) -> tuple[bytes, list[int]] | None:
        """Take a record from the buffer and return its data and descriptors, or None if it is incomplete."""
        if len(self._buffer) < _HEADER.size:
            return None
        handle_count, data_length = _HEADER.unpack_from(self._buffer)
        data_start = _HEADER.size + handle_count * _ENTRY.size
        data_end = data_start + data_length
        if len(self._buffer) < data_end:
            return None
        entries = self._buffer[_HEADER.size : data_start]
        data = self._buffer[data_start:data_end]
        self._buffer = self._buffer[data_end:]
        fds: list[int] = []
        for is_handle, value in _ENTRY.iter_unpack(entries):
            fds.append(Handle(value) if is_handle else _open_descriptor(value))
        return data, fds


def is_readable(file: FileIO) -> bool:
    return _available_bytes(file.fileno()) != 0


def wait_for_any(selector: Any, seconds: float) -> None:
    selector.select(seconds)


def _open_descriptor(handle: int) -> int:
    """Return a new file descriptor that owns the handle."""
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def _available_bytes(fd: int) -> int | None:
    """Return how many bytes can be read from a pipe.

    Return None if the pipe has reached its end, or if another thread has closed it.
    """
    try:
        return _winapi.PeekNamedPipe(msvcrt.get_osfhandle(fd))[-2]
    except OSError:
        return None


def _poll_until(check: Callable[[], T], seconds: float) -> T:
    """Call ``check`` until its result is true or the time has passed, and return its last result.

    The pause between calls starts short, and doubles until it reaches ``TICK``.
    """
    deadline = now() + seconds
    pause = TICK / 16
    while True:
        result = check()
        if result:
            return result
        remaining = deadline - now()
        if remaining > 0:
            time.sleep(min(pause, remaining))
            pause = min(2 * pause, TICK)
        else:
            return result
