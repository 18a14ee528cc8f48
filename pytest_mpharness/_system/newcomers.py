"""The pids given out since a moment. A rank's descendants are among them, however crowded the machine is."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from .. import _system as system
from .._util.unpatched import os

_MOST_PIDS = 512  # to try more would take longer than to list all processes
# More processes and threads a second than a kernel can create: 10 µs each, and under one lock.
_FASTEST_RATE = min(os.cpu_count() or 5, 5) * 100_000


class Unknown(Exception):
    """The system does not tell which pids are new, or too many are."""


def since(first: int, moment: float) -> Iterator[int]:
    """From ``first``, given out after ``moment``, until no more have come. Some are threads'."""
    start = first
    while True:
        last = _number("ns_last_pid")
        is_in_reach = max(first, start - 1) <= last < first + _MOST_PIDS
        if not is_in_reach or system.now() > moment + _shortest_lap():
            raise Unknown
        if last < start:
            return
        # One of these may fork and end before its turn, as a daemon does. The next round has its child.
        yield from range(start, last + 1)
        start = last + 1


@functools.cache
def _shortest_lap() -> float:
    """After this time the kernel may have gone once around the pids."""
    return _number("pid_max") / _FASTEST_RATE


def _number(name: str) -> int:
    try:
        fd = os.open(f"/proc/sys/kernel/{name}", os.O_RDONLY)
        try:
            return int(os.read(fd, 32))
        finally:
            os.close(fd)
    except (OSError, ValueError):
        raise Unknown from None
