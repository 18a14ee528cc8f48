"""A rank's output. It goes to files, which need no reader thread and survive a crash."""

from __future__ import annotations

import codecs
import os
import sys
import weakref
from io import FileIO
from typing import Literal

from . import descriptors, system

EXCERPT_LIMIT = 1 << 20
_CATCH_UP_LIMIT = 1 << 14

# Whether output is also copied to the launcher's own streams, and whether each line names its rank.
Echo = Literal["off", "plain", "labelled"]


class Stream:
    """The stdout or the stderr of one rank."""

    def __init__(self, name: str, rank: int, echo: Echo) -> None:
        self._name = name
        self._echo = echo
        self._label = f"[rank {rank}] " if echo == "labelled" else ""
        self._file: FileIO | None = None
        self._content = b""
        self._echoed = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._open_line = ""

    def open(self) -> FileIO:
        """A copy of the file, for the rank to write to."""
        file = self._file = descriptors.private(system.disk_file)
        weakref.finalize(self, descriptors.close, file).atexit = False
        return descriptors.private(lambda: FileIO(os.dup(file.fileno()), "w"))

    def text(self) -> str:
        return self._decode(0, self._size())

    def excerpt(self, limit: int = EXCERPT_LIMIT) -> str:
        """All of it, or its two ends around a notice."""
        size, half = self._size(), limit // 2
        if size <= limit:
            return self._decode(0, size)
        notice = f"\n[... {size - 2 * half:,} bytes cut from the middle ...]\n"
        return self._decode(0, half) + notice + self._decode(size - half, half)

    def tail(self, lines: int = 20) -> str:
        size = self._size()
        start = max(0, size - 4096)
        return "\n".join(self._decode(start, size - start).splitlines()[-lines:])

    def echo(self, *, final: bool = False) -> None:
        """Copy out what is new: in whole lines, so that ranks do not cut into each other."""
        if self._echo != "off":
            self._copy_out(final)

    def catch_up(self) -> None:
        """Copy out the end of what has not been shown, even if the echo is off."""
        if self._echo == "off":
            self._echoed = max(self._echoed, self._size() - _CATCH_UP_LIMIT)
        self._copy_out(final=True)

    def _copy_out(self, final: bool) -> None:
        size = self._size()
        while chunk := self._read(self._echoed, min(size - self._echoed, EXCERPT_LIMIT)):
            self._echoed += len(chunk)
            *lines, self._open_line = (self._open_line + self._decoder.decode(chunk)).split("\n")
            self._write("".join(f"{self._label}{line}\n" for line in lines))
            if len(self._open_line) > EXCERPT_LIMIT:
                self._end_line()
        if final and self._open_line:
            self._end_line()

    def release(self) -> None:
        """The writers have ended. Give up the descriptor, unless the text is too large for memory."""
        self.echo(final=True)
        if self._file is not None and (size := self._size()) <= EXCERPT_LIMIT:
            self._content = self._read(0, size)
            descriptors.close(self._file)
            self._file = None

    def _end_line(self) -> None:
        self._write(f"{self._label}{self._open_line}\n" if self._label else self._open_line)
        self._open_line = ""

    def _write(self, text: str) -> None:
        stream = getattr(sys, self._name)
        if text and stream is not None:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()

    def _size(self) -> int:
        return len(self._content) if self._file is None else os.fstat(self._file.fileno()).st_size

    def _read(self, start: int, length: int) -> bytes:
        if self._file is None:
            return self._content[start : start + length]
        # pread leaves alone the offset that the rank writes at.
        return os.pread(self._file.fileno(), length, start) if length > 0 else b""

    def _decode(self, start: int, length: int) -> str:
        return self._read(start, length).decode("utf-8", "replace")
