"""Stores a rank's output, copies it to the controller's streams, and searches it.

A rank writes its stdout and stderr to files. Unlike pipes, files need no reader thread, and they survive a
crash of the rank. The controller reads and searches them one window at a time, so the size of the output does
not matter.

Runs in the controller.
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

# This many bytes of a stream are kept in memory or shown in a report. It is also the size of one read.
EXCERPT_LIMIT = 1 << 20
# With live output off, this many bytes of recent output are shown before a debugger's prompt.
_CATCH_UP_LIMIT = 1 << 14

# This says whether a rank's output is also copied to the controller's own streams. "plain" copies it
# unchanged, and "labelled" starts each line with the rank's number. "cut" is like "plain", but leaves out the
# middle of output that is longer than EXCERPT_LIMIT.
LiveOutput = Literal["off", "plain", "cut", "labelled"]


class Stream:
    """The stdout or the stderr of one rank, for one job.

    A persistent rank writes the output of all its jobs to one file, and each job's ``Stream`` covers one part
    of that file. All positions are byte offsets from the start of that part. Once the file has been closed,
    the content comes from memory.
    """

    def __init__(self, name: str, rank: int, live_output: LiveOutput) -> None:
        self._name = name
        self._live_output = live_output
        self._label = f"[rank {rank}] " if live_output == "labelled" else ""
        self.path: str | None = None  # Set this before `open` to keep the file. By default it has no name.
        self.sizes_over_time: list[tuple[float, int]] = []  # This is kept only for the timeline.
        self._file: FileIO | None = None
        # These are the bounds of this stream's part of the file.
        self._start = 0
        self._end = sys.maxsize
        self._content = b""  # what remains after the file has been closed
        self._shown = 0  # how far the live output has got
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished_line = ""  # text that has been read for live output, and awaits its newline

    def open(self) -> FileIO:
        """Create the file, and return a second descriptor of it for the rank to write to."""
        file = private_fds.private(lambda: FileIO(self.path, "x+") if self.path else system.files.on_disk())
        self._own_file(file)
        return private_fds.private(lambda: system.files.appender(file))

    def follow(self, earlier: Stream) -> None:
        """Share the file of ``earlier``. That stream ends here, and later output belongs to this one."""
        self._own_file(earlier._duplicate_file())
        boundary = earlier._start + earlier.size()
        self._start = boundary
        earlier._end = boundary

    def text(self) -> str:
        """Return the whole output, however long it is."""
        return self._decode(0, self.size())

    def excerpt(self) -> str:
        """Return the output. If it exceeds ``EXCERPT_LIMIT`` bytes, a notice replaces its middle."""
        return self._excerpt(0, self.size())

    def unshown_since(self, start: int) -> tuple[str, int]:
        """Return an excerpt of the output from ``start`` that is not shown live, and where it ends."""
        end = self.size()
        if self._live_output != "off":
            return "", end
        return self._excerpt(max(start, self._shown), end), end

    def stop_live_output(self) -> None:
        """Show what is pending, and nothing that is written later."""
        self.show_new(final=True)
        self._live_output = "off"

    def note_time(self) -> None:
        """Record in ``sizes_over_time`` that the output has reached its current size by now."""
        size = self.size()
        if size > (self.sizes_over_time[-1][1] if self.sizes_over_time else 0):
            self.sizes_over_time.append((system.now(), size))

    def _excerpt(self, start: int, end: int) -> str:
        half = EXCERPT_LIMIT // 2
        if end - start <= EXCERPT_LIMIT:
            return self._decode(start, end - start)
        return (
            self._decode(start, half) + _cut_notice(end - start - 2 * half) + self._decode(end - half, half)
        )

    def copy_to(self, path: str) -> None:
        """Copy the whole output to a new file."""
        with io.open(path, "xb") as file:
            size = self.size()
            for start in range(0, size, EXCERPT_LIMIT):
                file.write(self.read(start, min(EXCERPT_LIMIT, size - start)))

    def tail(self, lines: int = 20) -> str:
        """Return the last lines of the output, taken from its last 4 KiB."""
        size = self.size()
        start = max(0, size - 4096)
        return "\n".join(self._decode(start, size - start).splitlines()[-lines:])

    def show_new(self, *, final: bool = False) -> None:
        """Copy new output to the controller's stream, if live output is on.

        Only whole lines are copied, so that ranks do not interrupt each other's lines. With ``final``, an
        unfinished last line is copied too.
        """
        if self._live_output != "off" and (final or self.size() > self._shown):
            self._show_pending(final)

    def catch_up(self) -> None:
        """Show the output that has not been shown yet. If live output is off, show only the end of it."""
        if self._live_output == "off":
            self._shown = max(self._shown, self.size() - _CATCH_UP_LIMIT)
        self._show_pending(final=True)

    def _show_pending(self, final: bool) -> None:
        """Show all pending output. In the mode "cut", the end of a long output waits until ``final``."""
        size = self.size()
        half = EXCERPT_LIMIT // 2
        if self._live_output == "cut" and size > EXCERPT_LIMIT:
            self._show_up_to(half)
            if not final:
                return
            skipped = size - half - self._shown
            if skipped > 0:
                self._show_unfinished_line()
                self._write(_cut_notice(skipped))
                self._shown += skipped
        self._show_up_to(size)
        if final and self._unfinished_line:
            self._show_unfinished_line()

    def _show_up_to(self, size: int) -> None:
        """Show the pending whole lines within the first ``size`` bytes."""
        while chunk := self.read(self._shown, min(size - self._shown, EXCERPT_LIMIT)):
            self._shown += len(chunk)
            text = self._unfinished_line + self._decoder.decode(chunk)
            lines = text.split("\n")
            self._unfinished_line = lines.pop()
            self._write("".join(f"{self._label}{line}\n" for line in lines))
            if len(self._unfinished_line) > EXCERPT_LIMIT:
                self._show_unfinished_line()

    def release(self) -> None:
        """Show the rest of the output, and move it to memory and close the file unless it is too large.

        Call this when every process that writes to the file has ended.
        """
        self.show_new(final=True)
        if self._file is not None:
            size = self.size()
            if size <= EXCERPT_LIMIT:
                self._replace_file_with(self.read(0, size))

    def shrink(self) -> None:
        """Keep only an excerpt, and close the file to free disk space. The rest cannot be read afterwards."""
        if self._file is not None:
            self._replace_file_with(self.excerpt().encode())
            self._shown = len(self._content)

    def is_open_in(self, pid: int) -> bool:
        """Return whether the process has this stream's file open, or True if the system does not say."""
        status = self._with_file(os.fstat)
        open_files = system.files.open_in(pid)
        if status is None:
            return False
        if open_files is None:
            return True
        return any(os.path.samestat(status, other) for other in open_files.values())

    def is_on_a_full_disk(self) -> bool:
        return self._file is not None and system.files.is_disk_full(self._file)

    def size(self) -> int:
        """Return the current length of the output in bytes."""
        status = self._with_file(os.fstat)
        if status is None:
            return len(self._content)
        end = min(status.st_size, self._end)
        return max(0, end - self._start)

    def read(self, start: int, length: int) -> bytes:
        """Return up to ``length`` bytes from the position ``start``. A negative length counts as 0."""
        length = max(0, length)
        data = self._with_file(lambda fd: system.files.read_at(fd, length, self._start + start))
        if data is None:
            return self._content[start : start + length]
        return data

    def _own_file(self, file: FileIO) -> None:
        """Take ownership of the file. It is closed at the latest when this stream is garbage collected."""
        self._file = file
        finalizer = weakref.finalize(self, private_fds.close, file)
        finalizer.atexit = False

    def _duplicate_file(self) -> FileIO:
        file = self._file
        assert file is not None
        return private_fds.private(lambda: FileIO(os.dup(file.fileno()), "r+"))

    def _with_file(self, operation: Callable[[int], T]) -> T | None:
        """Return ``operation(fd)`` for the file's descriptor, or None if the file has been closed.

        Another thread or a signal handler may close the file at any moment, even during the operation. Its
        result or its error is discarded then.
        """
        file = self._file
        try:
            result = operation(file.fileno()) if file else None
        except (OSError, ValueError):
            if self._file is not None:
                raise
        return result if self._file is not None else None

    def _replace_file_with(self, content: bytes) -> None:
        """Close the file, and serve later reads from ``content``."""
        self._content = content
        file, self._file = self._file, None
        private_fds.close(file)

    def _show_unfinished_line(self) -> None:
        """Show the unfinished line. A labelled one gets a newline, so that the next label starts a line."""
        self._write(f"{self._label}{self._unfinished_line}\n" if self._label else self._unfinished_line)
        self._unfinished_line = ""

    def _write(self, text: str) -> None:
        """Write to the controller's stream of the same name, escaping what its encoding cannot represent."""
        stream = getattr(sys, self._name)
        if text and stream is not None:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()

    def _decode(self, start: int, length: int) -> str:
        return self.read(start, length).decode("utf-8", "replace")


def _cut_notice(count: int) -> str:
    return f"\n[... {count:,} bytes cut from the middle ...]\n"


_WINDOW = 1 << 20  # A search reads this many bytes at a time.
_OVERLAP = 1 << 16  # Windows overlap by this many bytes, so a match up to this length is always found.


class Found(NamedTuple):
    """A match in a rank's output."""

    match: re.Match[str]
    end: int  # the position of the match's end in the stream, in bytes
    is_open: bool  # The match reaches into an unfinished line, so more output may extend it.


class Search:
    """A search for the first match at or after the position ``start``, in a stream that may still grow."""

    def __init__(self, stream: Stream, pattern: re.Pattern[str], start: int = 0) -> None:
        self._stream = stream
        self._pattern = pattern
        self._position = start

    def find(self) -> Found | None:
        """Return the first match, or None. Call it again to search the output that has been added since."""
        size = self._stream.size()
        while True:
            # Read one byte before the window too, so that ^ and \b can see what precedes it.
            lookbehind = min(self._position, 1)
            start = self._position - lookbehind
            end = min(size, self._position + _WINDOW)
            is_last_window = end == size
            raw = self._stream.read(start, end - start).decode("utf-8", "surrogateescape")
            text = raw.replace(os.linesep, "\n")
            match = self._pattern.search(text, lookbehind)
            # A match that starts in the overlap may be cut off, so leave it to the next window.
            if match and (is_last_window or start + _byte_offset(raw, text, match.start()) < end - _OVERLAP):
                last_line_start = text.rfind("\n") + 1
                is_open = is_last_window and match.end() > last_line_start
                return Found(match, start + _byte_offset(raw, text, match.end()), is_open)
            self._position = max(self._position, end - _OVERLAP)
            if is_last_window:
                return None


class LineReader:
    """Reads a growing stream line by line, and remembers how far it has read."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._position = 0

    def read(self, *, final: bool) -> Iterator[str]:
        """Yield the lines that have been added since the last call, without their line endings.

        An unfinished line is yielded only if ``final`` is true, or if it fills a whole window.
        """
        size = self._stream.size()
        while data := self._stream.read(self._position, min(size - self._position, _WINDOW)):
            last_newline = data.rfind(b"\n")
            if last_newline >= 0:
                length = last_newline + 1
            elif final or len(data) == _WINDOW:
                length = len(data)
            else:
                return
            self._position += length
            text = data[:length].decode("utf-8", "replace").replace(os.linesep, "\n")
            yield from text.removesuffix("\n").split("\n")


def matches(stream: Stream, regex: Regex) -> bool:
    """Return whether the regular expression matches anywhere in the stream."""
    return Search(stream, re.compile(regex)).find() is not None


def _byte_offset(raw: str, text: str, index: int) -> int:
    """Convert an index in ``text`` to an offset in the bytes from which ``raw`` was decoded.

    ``text`` is ``raw`` with each line ending replaced by a single character. The two differ on Windows, so
    the position is carried over by its line and column.
    """
    lines_before = text.count("\n", 0, index)
    column = index - text.rfind("\n", 0, index) - 1
    rest_of_raw = raw.split("\n", lines_before)[-1]
    line_start = len(raw) - len(rest_of_raw)
    return len(raw[: line_start + column].encode("utf-8", "surrogateescape"))
