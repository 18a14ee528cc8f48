"""Searches a rank's output a window at a time, so that its size does not matter."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from .._model.expectations import Regex
from .._util.unpatched import os
from .output import Stream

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
