"""One-way pipes, and a two-way pipe that carries both bytes and file descriptors, on Unix.

The two-way pipe is a Unix socket pair. The channel between a controller and a rank is built on it.
"""

from __future__ import annotations

import _socket as socket  # Tests and plugins patch `socket`, but not the C module behind it.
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

# With this flag, sending to a closed socket raises an error and does not cause SIGPIPE.
NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))

_SEND_BUFFER_SIZE = 1 << 18
# Linux passes at most 253 descriptors in one call, and each takes four bytes.
_FD_BUFFER_SIZE = socket.CMSG_SPACE(4 * 253)
# These flags are plain ints, because enums are slow to combine.
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_FDS_TRUNCATED = int(socket.MSG_CTRUNC)

# macOS may garbage-collect a socket that is being sent to another process, if the sender closes its own copy.
MAY_LOSE_SOCKETS = sys.platform == "darwin"

Selector = selectors.DefaultSelector
# multiprocessing's queues and locks are built on handles. On Unix a handle is an ordinary descriptor.
Handle = int


def pipe() -> tuple[FileIO, FileIO]:
    """Return the read end and the write end of a new pipe."""
    read_fd, write_fd = os.pipe()
    return FileIO(read_fd), FileIO(write_fd, "w")


def never_wait(*ends: FileIO) -> None:
    """Make these pipe ends non-blocking.

    Reading from an empty pipe then returns None, and writing to a full one writes nothing.
    """
    for end in ends:
        os.set_blocking(end.fileno(), False)


def widen(end: FileIO) -> None:
    """Enlarge the pipe's buffer to 1 MiB, if the system allows that."""
    set_pipe_size = getattr(fcntl, "F_SETPIPE_SZ", None)
    if set_pipe_size is not None:
        with contextlib.suppress(OSError):
            fcntl.fcntl(end, set_pipe_size, 1 << 20)


class DuplexPipe:
    """One end of a two-way pipe that carries bytes and file descriptors."""

    peer: int  # The controller sets this to the pid at the other end. Only Windows needs it.

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(True)  # This overrides any socket.setdefaulttimeout() in the user's code.

    @classmethod
    def pair(cls) -> tuple[DuplexPipe, DuplexPipe]:
        """Return the two ends of a new pipe."""
        # __init__ is skipped, because it takes a descriptor and these ends get existing socket objects.
        ends = cls.__new__(cls), cls.__new__(cls)
        for end, sock in zip(ends, socket.socketpair(), strict=True):
            end._socket = sock
            sock.setblocking(True)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_SIZE)
        return ends

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def stop_sending(self) -> None:
        """Let the other end see the end of the data. Unlike ``close``, this is safe beside a reader."""
        self._socket.shutdown(socket.SHUT_WR)

    def leave_open(self) -> None:
        """Keep the pipe open until the process ends, even after Python has destroyed this object."""
        self._socket.detach()

    def send(self, data: bytes, fds: Sequence[int]) -> None:
        """Send all of ``data``, together with copies of the descriptors ``fds``."""
        ancillary = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        sent = self._socket.sendmsg([data], ancillary, NO_SIGPIPE)
        if sent < len(data):
            self._socket.sendall(data[sent:], NO_SIGPIPE)

    def receive(self, wait: bool) -> tuple[bytes, list[int]] | None:
        """Return the next bytes that have arrived, and the descriptors that were sent with them.

        Return None if ``wait`` is False and nothing has arrived. Raise EOFError if the other end has closed.
        Raise OSError if this process has too many open files to accept the descriptors.
        """
        if wait and green_threads.are_in_use():
            green_threads.wait_until_readable(self.fileno(), None)
        receive_flags = 0 if wait else _DONT_WAIT
        try:
            data, ancillary, flags, _ = self._socket.recvmsg(1 << 16, _FD_BUFFER_SIZE, receive_flags)
        except BlockingIOError:
            return None
        except ConnectionResetError:
            raise EOFError from None
        except OSError as error:
            if error.errno == errno.EMSGSIZE:  # macOS gives this error if it cannot open the descriptors.
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE)) from None
            raise
        fds: list[int] = []
        for _, _, packed_fds in ancillary:
            fds.extend(array.array("i", packed_fds))
        if flags & _FDS_TRUNCATED:
            # Only some of the descriptors have arrived, so the message is unusable.
            for fd in fds:
                os.close(fd)
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        for fd in fds:
            os.set_inheritable(fd, False)
        if not data:
            raise EOFError
        return data, fds

    def has_news(self, within: float) -> bool:
        """Wait up to ``within`` seconds, and return whether data has arrived or the other end has closed."""
        if green_threads.are_in_use():
            green_threads.wait_until_readable(self.fileno(), within)
            within = 0
        return _poll(self.fileno(), select.POLLIN, within)

    def has_hung_up(self) -> bool:
        """Return whether the other end has closed."""
        return _poll(self.fileno(), select.POLLHUP, 0)


def is_readable(file: FileIO) -> bool:
    """Return whether a read from ``file`` would return at once."""
    return _poll(file.fileno(), select.POLLIN, 0)


def wait_for_any(selector: Any, seconds: float) -> None:
    """Wait until one of the selector's files is readable, or the time has passed."""
    if green_threads.are_in_use():
        green_threads.wait_until_readable(selector.fileno(), seconds)
    else:
        selector.select(seconds)


def _poll(fd: int, event: int, seconds: float) -> bool:
    """Wait up to ``seconds``, and return whether ``fd`` has had the event, a hang-up or an error."""
    poller = select.poll()
    poller.register(fd, event)
    return bool(poller.poll(1000 * seconds))
