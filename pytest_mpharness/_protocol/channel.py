"""Sends pickled messages and file descriptors between a controller and a rank. Runs at both ends.

The pipe between them is a stream of bytes, so each message is sent as a frame: a header of fixed size, and
then the pickle. The descriptors arrive in a queue of their own, and the header says how many of them belong
to the message.

Neither end may hang the other:

- The reader keeps an incomplete frame in a buffer, and does not have to wait for the rest. A writer that dies
  in the middle of a message therefore cannot hang it.
- The writer puts a large message in a file, and sends only the file's descriptor. The message then does not
  fill the pipe, so a reader that is busy with something else cannot hang the writer.
"""

from __future__ import annotations

import errno
import struct
from collections import deque
from collections.abc import Sequence
from io import FileIO
from pickle import HIGHEST_PROTOCOL, dumps, loads  # These are bound now, before a test can mock them.
from typing import NamedTuple

from .. import _system as system
from .._system import private_fds
from .._util.unpatched import os

_MAGIC = b"MPH1"
# A header holds _MAGIC, whether the message is in a file, the number of descriptors, and the body's length.
_HEADER = struct.Struct("!4s?II")
INLINE_LIMIT = 32 * 1024  # A message of more bytes than this is sent in a file.
_MAX_FDS_PER_SEND = 200  # Linux passes at most 253 descriptors in one call.


class BrokenChannel(Exception):
    """Raised if the data that has arrived cannot be read as a message."""


class Frame(NamedTuple):
    """The unit that is written to the pipe. Most frames hold one message.

    A frame with neither a body nor a file is not a message. It only carries descriptors for a later frame,
    which has more of them than one call can send.

    Attributes:
        in_file: Whether the pickled message is in a file. That file is the last of the descriptors.
        fd_count: The number of descriptors that belong to the message, including any that were sent ahead.
        body: The pickled message, unless it is in a file.
    """

    in_file: bool
    fd_count: int
    body: bytes

    def encode(self) -> bytes:
        return _HEADER.pack(_MAGIC, self.in_file, self.fd_count, len(self.body)) + self.body


class Decoder:
    """Splits a stream of bytes into frames."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self) -> Frame | None:
        """Remove and return the next frame, or return None if it has not arrived in full."""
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
    """One end of a connection that carries messages. A message is any object that can be pickled."""

    def __init__(self, pipe: system.pipes.DuplexPipe) -> None:
        self.pipe = pipe
        self._decoder = Decoder()
        self._unsent = b""  # This holds the frames that `more=True` has delayed.
        self._fds: deque[int] = deque()  # These descriptors have arrived, and no message has taken them yet.

    def fileno(self) -> int:
        return self.pipe.fileno()

    def close(self) -> None:
        private_fds.close(self.pipe)
        while self._fds:
            os.close(self._fds.pop())

    def send(self, message: object, fds: Sequence[int] = (), more: bool = False) -> None:
        """Send a message, together with copies of the descriptors ``fds``.

        Pass ``more=True`` if another message follows at once. This message may then be delayed and written
        together with that one, so that the reader wakes only once.
        """
        body = dumps(message, HIGHEST_PROTOCOL)
        if len(body) > INLINE_LIMIT:
            with file_holding(body) as file:
                self.send_frame(Frame(True, len(fds) + 1, b""), [*fds, file.fileno()])
        elif more and not fds:
            self._unsent += Frame(False, 0, body).encode()
        else:
            self.send_frame(Frame(False, len(fds), body), fds)

    def send_frame(self, frame: Frame, fds: Sequence[int]) -> None:
        """Write any delayed frames and then this one. Surplus descriptors go ahead of it in empty frames."""
        while len(fds) > _MAX_FDS_PER_SEND:
            self.send_frame(Frame(False, 0, b""), fds[:_MAX_FDS_PER_SEND])
            fds = fds[_MAX_FDS_PER_SEND:]
        data = self._unsent + frame.encode()
        self._unsent = b""
        self.pipe.send(data, fds)

    def receive(self, *, wait: bool) -> tuple[object, list[int]] | None:
        """Return the next message and its descriptors, which the caller must close.

        Return None if ``wait`` is False and no complete message has arrived. Raise EOFError if the other end
        has closed, and ``BrokenChannel`` if the data cannot be read as a message.
        """
        received = self.receive_frame(wait=wait)
        if received is None:
            return None
        frame, fds = received
        try:
            if not frame.in_file:
                return loads(frame.body), fds
            with FileIO(fds.pop()) as file:
                return loads(file.readall()), fds
        except Exception as error:
            raise BrokenChannel(f"a message cannot be read: {error!r}") from error

    def receive_frame(self, *, wait: bool) -> tuple[Frame, list[int]] | None:
        """Do the same as ``receive``, but do not unpickle the message."""
        while True:
            frame = self._decoder.next_frame()
            if frame is None:
                if not self._read(wait):
                    return None
            elif frame.fd_count > len(self._fds):
                raise BrokenChannel("a message has arrived without its descriptors")
            elif frame.in_file or frame.body:
                return frame, [self._fds.popleft() for _ in range(frame.fd_count)]

    def _read(self, wait: bool) -> bool:
        """Move data and descriptors from the pipe into the buffers. Return False if nothing has arrived."""
        try:
            received = self.pipe.receive(wait)
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            raise BrokenChannel("too many files are open to receive a message; raise `ulimit -n`") from None
        if received is None:
            return False
        data, fds = received
        self._decoder.feed(data)
        self._fds += fds
        return True


def file_holding(data: bytes) -> FileIO:
    """Return a nameless file that holds ``data``. It is rewound, ready for its receiver to read."""
    file = system.files.in_memory()
    try:
        write_all(file, data)
        file.seek(0)
    except BaseException:
        file.close()
        raise
    return file


def write_all(file: FileIO, data: bytes | memoryview) -> None:
    """Write all of ``data``. One call of an unbuffered file's ``write`` may take only a part."""
    rest = memoryview(data)
    while rest:
        written = file.write(rest)
        rest = rest[written:]
