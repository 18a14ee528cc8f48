"""Messages between a controller and a rank, over a socket.

Reading never waits for the rest of a message, so a writer that dies half-way cannot hang the reader.
A large message travels in a file whose descriptor is sent, so a reader that is busy elsewhere cannot
hang the writer.
"""

from __future__ import annotations

import array
import os
import select
import socket
import struct
from collections import deque
from collections.abc import Sequence
from io import FileIO
from pickle import HIGHEST_PROTOCOL, dumps, loads  # before any test can mock them
from typing import NamedTuple

from . import descriptors, system

_MAGIC = b"MPH1"
_HEADER = struct.Struct("!4s?II")  # magic, whether the body is in a file, descriptors, length
INLINE_LIMIT = 32 * 1024
_FDS_AT_ONCE = 200  # Linux takes 253 in one call
_FD_ROOM = socket.CMSG_SPACE(4 * _FDS_AT_ONCE)
_DONT_WAIT, _FDS_CUT = int(socket.MSG_DONTWAIT), int(socket.MSG_CTRUNC)  # enums are slow to combine


class BrokenChannel(Exception):
    """What arrived is no message."""


class Frame(NamedTuple):
    """With no body and no file, it only carries descriptors ahead of the next one."""

    in_file: bool
    fd_count: int
    body: bytes

    def encode(self) -> bytes:
        return _HEADER.pack(_MAGIC, self.in_file, self.fd_count, len(self.body)) + self.body


class Decoder:
    """Cuts a stream of bytes into frames."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self) -> Frame | None:
        if len(self._buffer) < _HEADER.size:
            return None
        magic, in_file, fd_count, length = _HEADER.unpack_from(self._buffer)
        if magic != _MAGIC or length > INLINE_LIMIT:
            raise BrokenChannel(f"{bytes(self._buffer[:40])!r} is no message")
        end = _HEADER.size + length
        if len(self._buffer) < end:
            return None
        body = bytes(self._buffer[_HEADER.size : end])
        del self._buffer[:end]
        return Frame(in_file, fd_count, body)


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)  # whatever socket.setdefaulttimeout() says
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 * INLINE_LIMIT)
        self._socket = sock
        self._decoder = Decoder()
        self._unsent = b""
        self._fds: deque[int] = deque()

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        descriptors.close(self._socket)
        while self._fds:
            os.close(self._fds.pop())

    def send(self, message: object, fds: Sequence[int] = (), more: bool = False) -> None:
        """With ``more`` it may wait for the next message, so that the reader wakes once for both."""
        body = dumps(message, HIGHEST_PROTOCOL)
        if len(body) > INLINE_LIMIT:
            with system.file_holding(body) as file:
                self._send_frame(Frame(True, len(fds) + 1, b""), [*fds, file.fileno()])
        elif more and not fds:
            self._unsent += Frame(False, 0, body).encode()
        else:
            self._send_frame(Frame(False, len(fds), body), fds)

    def _send_frame(self, frame: Frame, fds: Sequence[int]) -> None:
        while len(fds) > _FDS_AT_ONCE:
            self._send_frame(Frame(False, 0, b""), fds[:_FDS_AT_ONCE])
            fds = fds[_FDS_AT_ONCE:]
        data, self._unsent = self._unsent + frame.encode(), b""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        sent = self._socket.sendmsg([data], rights, system.NO_SIGPIPE)
        if sent < len(data):
            self._socket.sendall(data[sent:], system.NO_SIGPIPE)

    def receive(self, *, wait: bool) -> tuple[object, list[int]] | None:
        """The next message and its descriptors. EOFError once the other end has closed."""
        while True:
            frame = self._decoder.next_frame()
            if frame is None:
                if not self._read(wait):
                    return None
            elif frame.in_file or frame.body:
                return self._open(frame)

    def has_news(self, within: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(1000 * within))

    def has_hung_up(self) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLHUP)
        return bool(poller.poll(0))

    def _read(self, wait: bool) -> bool:
        try:
            data, rights, flags, _ = self._socket.recvmsg(1 << 16, _FD_ROOM, 0 if wait else _DONT_WAIT)
        except BlockingIOError:
            return False
        except ConnectionResetError:
            raise EOFError from None
        for _, _, packed in rights:
            for fd in array.array("i", packed):
                os.set_inheritable(fd, False)
                self._fds.append(fd)
        if flags & _FDS_CUT:
            raise BrokenChannel("too many files are open to receive a message; raise `ulimit -n`")
        if not data:
            raise EOFError
        self._decoder.feed(data)
        return True

    def _open(self, frame: Frame) -> tuple[object, list[int]]:
        try:
            fds = [self._fds.popleft() for _ in range(frame.fd_count)]
            if not frame.in_file:
                return loads(frame.body), fds
            with FileIO(fds.pop()) as file:
                return loads(file.readall()), fds
        except Exception as error:
            raise BrokenChannel(f"a message cannot be read: {error!r}") from error
