"""The timed events of a rank, and the pure functions that turn them into the parts of its lane in a timeline.

``_plugin/timeline.py`` builds the page. Runs in the controller.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# A record keeps this many events of collectives, two for each call. Older ones are dropped.
MAX_COLLECTIVE_EVENTS = 4000


class Event(NamedTuple):
    """At the time ``at``, the rank has entered a stage or a collective, or with None, has left one."""

    at: float
    label: str | None


def spans(events: Iterable[Event], end: float) -> list[tuple[float, float, str]]:
    """Return the start, the end and the label of each period. It lasts until the next event, or ``end``."""
    ordered = list(events)
    ends = [event.at for event in ordered[1:]] + [end]
    return [
        (event.at, max(event.at, until), event.label)
        for event, until in zip(ordered, ends, strict=False)
        if event.label is not None
    ]


def timed_lines(
    data: bytes, offset: int, sizes_over_time: Sequence[tuple[float, int]], end: float
) -> list[tuple[float, str]]:
    """Split output into lines, and give each the time at which its first byte was first seen.

    Args:
        data: A part of a stream.
        offset: The position of that part in the stream.
        sizes_over_time: Pairs of a time and the size that the stream had then, in order.
        end: The time for output that came after the last of those.
    """
    sizes = [size for _, size in sizes_over_time]
    lines = []
    for line in data.splitlines(keepends=True):
        index = bisect.bisect_right(sizes, offset)
        at = sizes_over_time[index][0] if index < len(sizes) else end
        lines.append((at, line.rstrip(b"\r\n").decode(errors="replace")))
        offset += len(line)
    return lines
