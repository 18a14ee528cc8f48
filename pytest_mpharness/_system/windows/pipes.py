"""Pipes, and the two-way wire that carries bytes and descriptors, on Windows.

Nothing there waits on pipes as ``select`` does, so they are looked at in turn. Sockets could be waited on,
but a process that dies resets them, and its last messages would be lost.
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

_ROOM = 1 << 20
_HEADER = struct.Struct("!II")  # the number of handles, and of bytes
_ENTRY = struct.Struct("!?Q")  # whether a handle is to stay one, and its value in the receiver
MAY_LOSE_SOCKETS = False


class Handle(int):
    """What multiprocessing's queues and locks are made of. Any other number is a descriptor."""


class _ReadEnd(FileIO):
    def read(self, size: Any = -1) -> Any:
        if (count := _count_waiting(self.fileno())) is None:
            return b""
        return super().read(min(size, count)) if count else None


def pipe() -> tuple[FileIO, FileIO]:
    read, write = map(_descriptor, _winapi.CreatePipe(None, _ROOM))
    return _ReadEnd(read), FileIO(write, "w")


def never_wait(*ends: FileIO) -> None:
    """A read end never does, and a write end has room enough."""


def widen(end: FileIO) -> None:
    pass


class Selector(selectors.BaseSelector):
    """For reading."""

    def __init__(self) -> None:
        self._keys: dict[Any, selectors.SelectorKey] = {}

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        key = self._keys[fileobj] = selectors.SelectorKey(fileobj, fileobj.fileno(), events, data)
        return key

    def unregister(self, fileobj: Any) -> selectors.SelectorKey:
        return self._keys.pop(fileobj)

    def get_map(self) -> Mapping[Any, selectors.SelectorKey]:
        return self._keys

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        return _await(
            lambda: [(key, key.events) for key in list(self._keys.values()) if _count_waiting(key.fd) != 0],
            math.inf if timeout is None else timeout,
        )


class DuplexPipe:
    """One end of a named pipe. The sender puts handles into the receiver, and tells it their values."""

    def __init__(self, fd: int, peer: int | None = None) -> None:
        self._file = _ReadEnd(fd, "r+")
        self._buffer = b""
        self.peer = os.getppid() if peer is None else peer

    @classmethod
    def pair(cls) -> tuple[DuplexPipe, DuplexPipe]:
        name = rf"\\.\pipe\pytest-mpharness-{os.urandom(16).hex()}"
        mode = _winapi.PIPE_ACCESS_DUPLEX | _winapi.FILE_FLAG_FIRST_PIPE_INSTANCE
        server = _descriptor(_winapi.CreateNamedPipe(name, mode, 0, 1, _ROOM, _ROOM, 0, _winapi.NULL))
        return cls(server, os.getpid()), cls(os.open(name, os.O_RDWR | os.O_BINARY), os.getpid())

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()

    def leave_open(self) -> None:
        os.dup(self.fileno())

    def send(self, data: bytes, fds: Sequence[int]) -> None:
        entries = b"".join(_ENTRY.pack(isinstance(fd, Handle), self._hand_over(fd)) for fd in fds)
        _winapi.WriteFile(
            msvcrt.get_osfhandle(self.fileno()), _HEADER.pack(len(fds), len(data)) + entries + data
        )

    def receive(self, wait: bool) -> tuple[bytes, list[int]] | None:
        while (received := self._next_record()) is None:
            if not self.has_news(math.inf if wait else 0):
                return None
            if not (data := self._file.read(_ROOM)):
                raise EOFError
            self._buffer += data
        return received

    def has_news(self, within: float) -> bool:
        return _await(lambda: _count_waiting(self.fileno()) != 0, within)

    def has_hung_up(self) -> bool:
        return _count_waiting(self.fileno()) is None

    def _hand_over(self, fd: int) -> int:
        handle = fd if isinstance(fd, Handle) else msvcrt.get_osfhandle(fd)
        process = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, self.peer)
        try:
            own = _winapi.GetCurrentProcess()
            return _winapi.DuplicateHandle(own, handle, process, 0, False, _winapi.DUPLICATE_SAME_ACCESS)
        except PermissionError:  # it is exiting
            raise BrokenPipeError from None
        finally:
            _winapi.CloseHandle(process)

    def _next_record(self) -> tuple[bytes, list[int]] | None:
        if len(self._buffer) < _HEADER.size:
            return None
        count, length = _HEADER.unpack_from(self._buffer)
        start = _HEADER.size + count * _ENTRY.size
        if len(self._buffer) < start + length:
            return None
        entries, data = self._buffer[_HEADER.size : start], self._buffer[start : start + length]
        self._buffer = self._buffer[start + length :]
        return data, [(Handle if stays else _descriptor)(x) for stays, x in _ENTRY.iter_unpack(entries)]


def is_readable(file: FileIO) -> bool:
    return _count_waiting(file.fileno()) != 0


def wait_for_any(selector: Any, seconds: float) -> None:
    selector.select(seconds)


def _descriptor(handle: int) -> int:
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def _count_waiting(fd: int) -> int | None:
    """In bytes. None once the pipe has ended, or another thread has closed it."""
    try:
        return _winapi.PeekNamedPipe(msvcrt.get_osfhandle(fd))[-2]
    except OSError:
        return None


def _await(look: Callable[[], T], seconds: float) -> T:
    until, pause = now() + seconds, TICK / 16
    while not (found := look()) and (left := until - now()) > 0:
        time.sleep(min(pause, left))
        pause = min(2 * pause, TICK)
    return found
