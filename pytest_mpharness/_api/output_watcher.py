"""Follows the output of a group, or of one of its ranks."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from .. import _system as system
from .._controller import leaks
from .._controller.groups import Group
from .._controller.output import LineReader, Search
from .._controller.rank_handle import RankHandle
from .._model.errors import ProcessException
from .._model.expectations import Regex
from .._model.verdicts import describe
from .._util.text import name_ranks

if TYPE_CHECKING:
    import psutil

__tracebackhide__ = True


_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02
_LINE_TIMEOUT = 0.25  # print writes a line in pieces, and half a port number would match too


class Watcher:
    def __init__(self, group: Group, ranks: Sequence[RankHandle]) -> None:
        self._group = group
        self._ranks = ranks
        self._name = name_ranks(rank.record.rank for rank in ranks)
        self._resume = {stream: 0 for rank in ranks for stream in (rank.stdout, rank.stderr)}

    def wait_for(self, regex: Regex, timeout: float | None, until: float) -> re.Match[str]:
        pattern = compile_pattern(regex, "wait_for_output")
        searches = {stream: Search(stream, pattern, start) for stream, start in self._resume.items()}
        settled_at = math.inf
        for may_grow in self._looks():
            now = system.now()
            for stream, search in searches.items():
                if found := search.find():
                    if not (found.is_open and may_grow and now < min(settled_at, until)):
                        self._resume[stream] = found.end
                        return found.match
                    settled_at = min(settled_at, now + _LINE_TIMEOUT)
            if may_grow and now >= until:
                raise TimeoutError(self._miss(pattern, f" within {timeout:g} s"))
        first = self._ranks[0].record
        endings = "; ".join(f"rank {r.record.rank} {describe(r.record)}" for r in self._ranks[:4])
        raise ProcessException(self._miss(pattern, f": {endings}"), first.rank, first.pid)

    def lines(self, regex: Regex | None, *, follow: bool) -> Iterator[str]:
        pattern = compile_pattern("" if regex is None else regex, "lines")
        readers = [LineReader(stream) for stream in self._resume]
        looks = self._looks() if follow else [False]
        lines = (line for may_grow in looks for reader in readers for line in reader.read(final=not may_grow))
        return filter(pattern.search, lines)

    def _looks(self) -> Iterator[bool]:
        """Whether more may be written, at each moment to look. The last one is false."""
        supervisor, lengths = self._group.supervisor, pauses()
        supervisor.poll()
        while not self._have_ended():
            yield True
            supervisor.run_until(self._have_ended, system.now() + next(lengths))
        while system.now() < supervisor.deadline and (writers := self._other_writers()):
            from .._system import process_tree

            while system.now() < supervisor.deadline and writers:
                yield True
                alive = process_tree.wait(writers, system.now() + _LONGEST_PAUSE, supervisor.poll)
                writers = list(filter(self._may_write, alive))
        yield False

    def _other_writers(self) -> list[psutil.Process]:
        """The descendants of ended ranks. After a failure that the test has not caused, they do not count."""
        failed = {failure.record.rank for failure in self._group.failures()}
        ranks = [rank for rank in self._ranks if rank.was_signalled or rank.record.rank not in failed]
        return list(filter(self._may_write, leaks.descendants(ranks)))

    def _may_write(self, process: psutil.Process) -> bool:
        return any(stream.is_open_in(process.pid) for stream in self._resume)

    def _have_ended(self) -> bool:
        return not any(rank.running for rank in self._ranks)

    def _miss(self, pattern: re.Pattern[str], reason: str) -> str:
        more = " more" if any(self._resume.values()) else ""
        tails = last_lines(self._ranks[:4], 5)
        return "\n\n".join([f"no{more} output of {self._name} matched {pattern.pattern!r}{reason}", *tails])


def pauses() -> Iterator[float]:
    """A file cannot be waited on, so it is looked at: soon at first, and then less often."""
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)


def last_lines(ranks: Sequence[RankHandle], count: int) -> list[str]:
    return [
        f"The {name} of rank {rank.record.rank} ends:\n{tail}"
        for rank in ranks
        for name, stream in (("stdout", rank.stdout), ("stderr", rank.stderr))
        if (tail := stream.tail(count))
    ]


def compile_pattern(regex: Regex, source: str) -> re.Pattern[str]:
    if not isinstance(getattr(regex, "pattern", regex), str):
        raise TypeError(f"{source}: {regex!r} is not a text pattern. Give a str, or a compiled one.")
    try:
        return re.compile(regex, re.MULTILINE) if isinstance(regex, str) else regex
    except re.error as error:
        raise ValueError(
            f"{source}: {regex!r} is not a regular expression: {error}. Use re.escape()."
        ) from None
