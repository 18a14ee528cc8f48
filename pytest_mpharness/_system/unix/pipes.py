"""Pipes, and the two-way wire that carries bytes and descriptors, on Unix."""

from __future__ import annotations

import _socket as socket  # tests and plugins patch `socket`, and leave its C module alone
import array
import contextlib
import errno
import sys
from collections.abc import Sequence
from io import FileIO
from typing import Any

assert sys.platform != "win32"

from ..._util.unpatched import os, select, selectors
from .. import green_threads
from .files import fcntl

NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))

_ROOM = 1 << 18
_FD_ROOM = socket.CMSG_SPACE(4 * 253)  # the most that Linux takes in one call
_DONT_WAIT, _FDS_CUT = int(socket.MSG_DONTWAIT), int(socket.MSG_CTRUNC)  # enums are slow to combine

# macOS may collect a socket that is on its way to another process, if the sender closes its own copy.
MAY_LOSE_SOCKETS = sys.platform == "darwin"

Selector = selectors.DefaultSelector
Handle = int  # what multiprocessing's queues and locks are made of


def pipe() -> tuple[FileIO, FileIO]:
    read, write = os.pipe()
    return FileIO(read), FileIO(write, "w")


def never_wait(*ends: FileIO) -> None:
    """An empty pipe then reads as None, and a full one takes nothing."""
    for end in ends:
        os.set_blocking(end.fileno(), False)


def widen(end: FileIO) -> None:
    if (command := getattr(fcntl, "F_SETPIPE_SZ", None)) is not None:
        with contextlib.suppress(OSError):
            fcntl.fcntl(end, command, 1 << 20)


class DuplexPipe:
    """One end of a socket pair."""

    peer: int  # the pid at the other end, which Unix has no need to know

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(True)  # whatever socket.setdefaulttimeout() says

    @classmethod
    def pair(cls) -> tuple[DuplexPipe, DuplexPipe]:
        ends = cls.__new__(cls), cls.__new__(cls)
        for end, sock in zip(ends, socket.socketpair(), strict=True):
            end._socket = sock
            sock.setblocking(True)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _ROOM)
        return ends

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def leave_open(self) -> None:
        """Until the process ends, and not only until Python collects it."""
        self._socket.detach()

    def send(self, data: bytes, fds: Sequence[int]) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        sent = self._socket.sendmsg([data], rights, NO_SIGPIPE)
        if sent < len(data):
            self._socket.sendall(data[sent:], NO_SIGPIPE)

    def receive(self, wait: bool) -> tuple[bytes, list[int]] | None:
        """Raises EOFError, or an OSError if the descriptors that have come cannot be opened."""
        if wait and green_threads.are_in_use():
            green_threads.wait_until_readable(self.fileno(), None)
        try:
            data, rights, flags, _ = self._socket.recvmsg(1 << 16, _FD_ROOM, 0 if wait else _DONT_WAIT)
        except BlockingIOError:
            return None
        except ConnectionResetError:
            raise EOFError from None
        except OSError as error:
            if error.errno == errno.EMSGSIZE:  # how macOS says that it has no room for the descriptors
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE)) from None
            raise
        fds = [fd for _, _, packed in rights for fd in array.array("i", packed)]
        for fd in fds:
            os.close(fd) if flags & _FDS_CUT else os.set_inheritable(fd, False)
        if flags & _FDS_CUT:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not data:
            raise EOFError
        return data, fds

    def has_news(self, within: float) -> bool:
        if green_threads.are_in_use():
            green_threads.wait_until_readable(self.fileno(), within)
            within = 0
        return _polls(self.fileno(), select.POLLIN, within)

    def has_hung_up(self) -> bool:
        return _polls(self.fileno(), select.POLLHUP, 0)


def is_readable(file: FileIO) -> bool:
    return _polls(file.fileno(), select.POLLIN, 0)


def wait_for_any(selector: Any, seconds: float) -> None:
    """Wait until one of the selector's files is readable."""
    if green_threads.are_in_use():
        green_threads.wait_until_readable(selector.fileno(), seconds)
    else:
        selector.select(seconds)


def _polls(fd: int, event: int, within: float) -> bool:
    poller = select.poll()
    poller.register(fd, event)
    return bool(poller.poll(1000 * within))
