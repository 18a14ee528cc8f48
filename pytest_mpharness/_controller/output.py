"""A rank's output. It goes to files, which need no reader thread and survive a crash.

Searches a rank's output a window at a time, so that its size does not matter.
"""

from __future__ import annotations

import codecs
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from io import FileIO
from typing import Literal, NamedTuple, TypeVar

from .. import _system as system
from .._model.expectations import Regex
from .._system import private_fds
from .._util.unpatched import io, os

T = TypeVar("T")

EXCERPT_LIMIT = 1 << 20
_CATCH_UP_LIMIT = 1 << 14

# Whether output is also copied to the controller's own streams, and whether each line names its rank.
# "cut" is plain, but leaves out the middle of a long one.
LiveOutput = Literal["off", "plain", "cut", "labelled"]


class Stream:
    """The stdout or the stderr of one rank."""

    def __init__(self, name: str, rank: int, live_output: LiveOutput) -> None:
        self._name = name
        self._live_output = live_output
        self._label = f"[rank {rank}] " if live_output == "labelled" else ""
        self.path: str | None = None  # for a file that is to be kept
        self._file: FileIO | None = None
        self._start, self._end = 0, sys.maxsize  # its part of the file
        self._content = b""
        self._shown = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._open_line = ""

    def open(self) -> FileIO:
        """A copy of the file, for the rank to write to."""
        file = private_fds.private(lambda: FileIO(self.path, "x+") if self.path else system.files.on_disk())
        self._hold(file)
        return private_fds.private(lambda: system.files.appender(file))

    def follow(self, earlier: Stream) -> None:
        """From here on, what is written to the file of ``earlier`` is this one's."""
        self._hold(earlier._copy())
        self._start = earlier._end = earlier._start + earlier.size()

    def text(self) -> str:
        return self._decode(0, self.size())

    def excerpt(self, limit: int = EXCERPT_LIMIT) -> str:
        """All of it, or its two ends around a notice."""
        size, half = self.size(), limit // 2
        if size <= limit:
            return self._decode(0, size)
        return self._decode(0, half) + _notice(size - 2 * half) + self._decode(size - half, half)

    def copy_to(self, path: str) -> None:
        with io.open(path, "xb") as file:
            size = self.size()
            for start in range(0, size, EXCERPT_LIMIT):
                file.write(self.read(start, min(EXCERPT_LIMIT, size - start)))

    def tail(self, lines: int = 20) -> str:
        size = self.size()
        start = max(0, size - 4096)
        return "\n".join(self._decode(start, size - start).splitlines()[-lines:])

    def show_new(self, *, final: bool = False) -> None:
        """Copy out what is new: in whole lines, so that ranks do not cut into each other."""
        if self._live_output != "off" and (final or self.size() > self._shown):
            self._copy_out(final)

    def catch_up(self) -> None:
        """Copy out the end of what has not been shown, even if the echo is off."""
        if self._live_output == "off":
            self._shown = max(self._shown, self.size() - _CATCH_UP_LIMIT)
        self._copy_out(final=True)

    def _copy_out(self, final: bool) -> None:
        size, half = self.size(), EXCERPT_LIMIT // 2
        if self._live_output == "cut" and size > EXCERPT_LIMIT:
            self._copy_up_to(half)
            if not final:
                return
            if (skipped := size - half - self._shown) > 0:
                self._end_line()
                self._write(_notice(skipped))
                self._shown += skipped
        self._copy_up_to(size)
        if final and self._open_line:
            self._end_line()

    def _copy_up_to(self, size: int) -> None:
        while chunk := self.read(self._shown, min(size - self._shown, EXCERPT_LIMIT)):
            self._shown += len(chunk)
            *lines, self._open_line = (self._open_line + self._decoder.decode(chunk)).split("\n")
            self._write("".join(f"{self._label}{line}\n" for line in lines))
            if len(self._open_line) > EXCERPT_LIMIT:
                self._end_line()

    def release(self) -> None:
        """The writers have ended. Give up the descriptor, unless the text is too large for memory."""
        self.show_new(final=True)
        if self._file is not None and (size := self.size()) <= EXCERPT_LIMIT:
            self._keep(self.read(0, size))

    def shrink(self) -> None:
        """Nobody will read all of it again, so give back the disk."""
        if self._file is not None:
            self._keep(self.excerpt().encode())
            self._shown = len(self._content)

    def is_open_in(self, pid: int) -> bool:
        """True where that is not known."""
        own, files = self._ask_file(os.fstat), system.files.open_in(pid)
        return own is not None and (files is None or any(os.path.samestat(own, x) for x in files.values()))

    def is_on_a_full_disk(self) -> bool:
        return self._file is not None and system.files.is_disk_full(self._file)

    def size(self) -> int:
        status = self._ask_file(os.fstat)
        return len(self._content) if status is None else max(0, min(status.st_size, self._end) - self._start)

    def read(self, start: int, length: int) -> bytes:
        data = self._ask_file(lambda fd: system.files.read_at(fd, max(0, length), self._start + start))
        return self._content[start : start + max(0, length)] if data is None else data

    def _hold(self, file: FileIO) -> None:
        self._file = file
        weakref.finalize(self, private_fds.close, file).atexit = False

    def _copy(self) -> FileIO:
        file = self._file
        assert file is not None
        return private_fds.private(lambda: FileIO(os.dup(file.fileno()), "r+"))

    def _ask_file(self, question: Callable[[int], T]) -> T | None:
        """None if the file is given up, as another thread or a signal handler may do at any moment."""
        try:
            answer = question(file.fileno()) if (file := self._file) else None
        except (OSError, ValueError):
            if self._file is not None:
                raise
        return answer if self._file is not None else None

    def _keep(self, content: bytes) -> None:
        self._content = content
        file, self._file = self._file, None
        private_fds.close(file)

    def _end_line(self) -> None:
        self._write(f"{self._label}{self._open_line}\n" if self._label else self._open_line)
        self._open_line = ""

    def _write(self, text: str) -> None:
        stream = getattr(sys, self._name)
        if text and stream is not None:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()

    def _decode(self, start: int, length: int) -> str:
        return self.read(start, length).decode("utf-8", "replace")


def _notice(count: int) -> str:
    return f"\n[... {count:,} bytes cut from the middle ...]\n"


_WINDOW = 1 << 20
_OVERLAP = 1 << 16  # the longest match that is sure to be found


class Found(NamedTuple):
    match: re.Match[str]
    end: int  # in the stream
    is_open: bool  # it reaches into a line that has not ended, and so may grow


class Search:
    """For the first match from ``start`` on, in a stream that may still grow."""

    def __init__(self, stream: Stream, pattern: re.Pattern[str], start: int = 0) -> None:
        self._stream = stream
        self._pattern = pattern
        self._position = start

    def find(self) -> Found | None:
        size = self._stream.size()
        while True:
            lead = min(self._position, 1)  # so that ^ and \b see what came before
            start, end = self._position - lead, min(size, self._position + _WINDOW)
            raw = self._stream.read(start, end - start).decode("utf-8", "surrogateescape")
            text = raw.replace(os.linesep, "\n")
            match = self._pattern.search(text, lead)
            if match and (end == size or start + _offset(raw, text, match.start()) < end - _OVERLAP):
                is_open = end == size and match.end() > text.rfind("\n") + 1
                return Found(match, start + _offset(raw, text, match.end()), is_open)
            self._position = max(self._position, end - _OVERLAP)
            if end == size:
                return None


class LineReader:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._position = 0

    def read(self, *, final: bool) -> Iterator[str]:
        """The lines that are new. One that has not ended counts if ``final``, or if it fills a window."""
        size = self._stream.size()
        while data := self._stream.read(self._position, min(size - self._position, _WINDOW)):
            length = data.rfind(b"\n") + 1 or (len(data) if final or len(data) == _WINDOW else 0)
            if not length:
                return
            self._position += length
            text = data[:length].decode("utf-8", "replace").replace(os.linesep, "\n")
            yield from text.removesuffix("\n").split("\n")


def holds(stream: Stream, regex: Regex) -> bool:
    return Search(stream, re.compile(regex)).find() is not None


def _offset(raw: str, text: str, index: int) -> int:
    """In bytes, of a place in ``text``, which is ``raw`` with each line's end made one character."""
    line_start = len(raw) - len(raw.split("\n", text.count("\n", 0, index))[-1])
    column = index - text.rfind("\n", 0, index) - 1
    return len(raw[: line_start + column].encode("utf-8", "surrogateescape"))
