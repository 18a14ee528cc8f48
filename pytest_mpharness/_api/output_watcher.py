"""Implements ``wait_for_output`` and ``lines`` for a group or for one of its ranks. Runs in the controller.

Ranks write their output to files. There is no portable way to wait for a file to grow, so this module polls,
and runs the group's supervisor between the polls. It stops when no process can write any more output.
"""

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


_FIRST_POLL_INTERVAL = 0.001
_MAX_POLL_INTERVAL = 0.02
# The seconds to wait for the rest of a line after a match in it. `print` writes a line in several pieces, and
# a pattern for a port number would also match the first half of the number.
_LINE_TIMEOUT = 0.25


class OutputWatcher:
    """Searches the stdout and stderr of some ranks, and remembers where the last match in each ended."""

    def __init__(self, group: Group, ranks: Sequence[RankHandle]) -> None:
        self._group = group
        self._ranks = ranks
        self._name = name_ranks(rank.record.rank for rank in ranks)
        # For each stream, this is the offset at which the next search starts.
        self._positions = {stream: 0 for rank in ranks for stream in (rank.stdout, rank.stderr)}

    def wait_for(self, regex: Regex, timeout: float | None, deadline: float) -> re.Match[str]:
        """Return the next match, or raise if none comes by ``deadline``. ``timeout`` is for the message."""
        pattern = compile_pattern(regex, "wait_for_output")
        searches = {stream: Search(stream, pattern, start) for stream, start in self._positions.items()}
        line_deadline = math.inf
        for may_grow in self._polls():
            now = system.now()
            for stream, search in searches.items():
                found = search.find()
                if found is None:
                    continue
                waits_for_line_end = found.is_open and may_grow and now < min(line_deadline, deadline)
                if not waits_for_line_end:
                    self._positions[stream] = found.end
                    return found.match
                line_deadline = min(line_deadline, now + _LINE_TIMEOUT)
            if may_grow and now >= deadline:
                raise TimeoutError(self._no_match_message(pattern, f" within {timeout:g} s"))
        first = self._ranks[0].record
        endings = "; ".join(f"rank {rank.record.rank} {describe(rank.record)}" for rank in self._ranks[:4])
        raise ProcessException(self._no_match_message(pattern, f": {endings}"), first.rank, first.pid)

    def lines(self, regex: Regex | None, *, follow: bool) -> Iterator[str]:
        """Return an iterator over the lines that match. With ``follow``, it waits for more output."""
        pattern = compile_pattern("" if regex is None else regex, "lines")
        readers = [LineReader(stream) for stream in self._positions]
        polls = self._polls() if follow else [False]

        def read_lines() -> Iterator[str]:
            for may_grow in polls:
                for reader in readers:
                    yield from reader.read(final=not may_grow)

        return filter(pattern.search, read_lines())

    def _polls(self) -> Iterator[bool]:
        """Yield each time the caller should read the output, and wait in between.

        Each value says whether more output may still be written, so only the last one is false.
        """
        supervisor = self._group.supervisor
        intervals = poll_intervals()
        supervisor.poll()
        while not self._have_ended():
            yield True
            supervisor.run_until(self._have_ended, system.now() + next(intervals))
        # The ranks have ended, but their descendants may still write. Follow those until the group's timeout.
        while system.now() < supervisor.deadline:
            writers = self._writing_descendants()
            if not writers:
                break
            from .._system import process_tree

            while system.now() < supervisor.deadline and writers:
                yield True
                alive = process_tree.wait(writers, system.now() + _MAX_POLL_INTERVAL, supervisor.poll)
                writers = [process for process in alive if self._may_write(process)]
        yield False

    def _writing_descendants(self) -> list[psutil.Process]:
        """Return the descendants of the ranks that still have the output files open.

        The descendants of a failed rank are left out, so that the failure is raised at once. They do count if
        the test has sent that rank a signal, because the test has then caused the failure itself.
        """
        failed = {failure.record.rank for failure in self._group.failures()}
        ranks = [rank for rank in self._ranks if rank.was_signalled or rank.record.rank not in failed]
        return [process for process in leaks.descendants(ranks) if self._may_write(process)]

    def _may_write(self, process: psutil.Process) -> bool:
        return any(stream.is_open_in(process.pid) for stream in self._positions)

    def _have_ended(self) -> bool:
        return not any(rank.running for rank in self._ranks)

    def _no_match_message(self, pattern: re.Pattern[str], reason: str) -> str:
        """Return the message for a search that has found nothing, with the last lines of the output."""
        more = " more" if any(self._positions.values()) else ""
        tails = last_lines(self._ranks[:4], 5)
        return "\n\n".join([f"no{more} output of {self._name} matched {pattern.pattern!r}{reason}", *tails])


def poll_intervals() -> Iterator[float]:
    """Yield the seconds to wait between polls. The intervals start short, and double up to a limit."""
    interval = _FIRST_POLL_INTERVAL
    while True:
        yield interval
        interval = min(2 * interval, _MAX_POLL_INTERVAL)


def last_lines(ranks: Sequence[RankHandle], count: int) -> list[str]:
    """Return the last ``count`` lines of each stream that is not empty, as paragraphs for a message."""
    paragraphs = []
    for rank in ranks:
        for name, stream in (("stdout", rank.stdout), ("stderr", rank.stderr)):
            tail = stream.tail(count)
            if tail:
                paragraphs.append(f"The {name} of rank {rank.record.rank} ends:\n{tail}")
    return paragraphs


def compile_pattern(regex: Regex, source: str) -> re.Pattern[str]:
    """Check a user's pattern, and compile a string with ``re.MULTILINE``. ``source`` is for messages."""
    if not isinstance(getattr(regex, "pattern", regex), str):
        raise TypeError(f"{source}: {regex!r} is not a text pattern. Give a str, or a compiled one.")
    try:
        return re.compile(regex, re.MULTILINE) if isinstance(regex, str) else regex
    except re.error as error:
        raise ValueError(
            f"{source}: {regex!r} is not a regular expression: {error}. Use re.escape()."
        ) from None
