"""Messages between a controller and a rank, over a wire.

Reading never waits for the rest of a message, so a writer that dies half-way cannot hang the reader.
A large message travels in a file whose descriptor is sent, so a reader that is busy elsewhere cannot
hang the writer.
"""

from __future__ import annotations

import errno
import struct
from collections import deque
from collections.abc import Sequence
from io import FileIO
from pickle import HIGHEST_PROTOCOL, dumps, loads  # before any test can mock them
from typing import NamedTuple

from .. import _system as system
from .._system import private_fds
from .._util.unpatched import os

_MAGIC = b"MPH1"
_HEADER = struct.Struct("!4s?II")  # magic, whether the body is in a file, descriptors, length
INLINE_LIMIT = 32 * 1024
_FDS_AT_ONCE = 200  # Linux takes 253 in one call


class BrokenChannel(Exception):
    """What arrived is not a message."""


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
            raise BrokenChannel(f"{bytes(self._buffer[:40])!r} is not a message")
        end = _HEADER.size + length
        if len(self._buffer) < end:
            return None
        body = bytes(self._buffer[_HEADER.size : end])
        del self._buffer[:end]
        return Frame(in_file, fd_count, body)


class Channel:
    def __init__(self, pipe: system.pipes.DuplexPipe) -> None:
        self.pipe = pipe
        self._decoder = Decoder()
        self._unsent = b""
        self._fds: deque[int] = deque()

    def fileno(self) -> int:
        return self.pipe.fileno()

    def close(self) -> None:
        private_fds.close(self.pipe)
        while self._fds:
            os.close(self._fds.pop())

    def send(self, message: object, fds: Sequence[int] = (), more: bool = False) -> None:
        """With ``more`` it may wait for the next message, so that the reader wakes once for both."""
        body = dumps(message, HIGHEST_PROTOCOL)
        if len(body) > INLINE_LIMIT:
            with file_holding(body) as file:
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
        self.pipe.send(data, fds)

    def receive(self, *, wait: bool) -> tuple[object, list[int]] | None:
        """The next message and its descriptors. EOFError once the other end has closed."""
        while True:
            frame = self._decoder.next_frame()
            if frame is None:
                if not self._read(wait):
                    return None
            elif frame.in_file or frame.body:
                return self._open(frame)

    def _read(self, wait: bool) -> bool:
        try:
            if (received := self.pipe.receive(wait)) is None:
                return False
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            raise BrokenChannel("too many files are open to receive a message; raise `ulimit -n`") from None
        self._decoder.feed(received[0])
        self._fds += received[1]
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


def file_holding(data: bytes) -> FileIO:
    """Ready to be read, as by the receiver of its descriptor."""
    file = system.files.in_memory()
    try:
        write_all(file, data)
        file.seek(0)
    except BaseException:
        file.close()
        raise
    return file


def write_all(file: FileIO, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
