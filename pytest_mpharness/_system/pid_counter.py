"""Follows the counter from which Linux assigns the ids of processes and threads.

The counter goes up until it reaches ``pid_max``, which is often 32,768, and then wraps around to a low
number. A long test run sees that several times, so a lower id does not mean an older process.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from .. import _system as system
from .._util.unpatched import os

# Trying more recent pids than this would take longer than listing all processes.
_MAX_RECENT_PIDS = 512
# No kernel creates this many processes and threads in a second. Each takes at least 10 µs, and creation
# shares one lock, so more than five CPUs do not make it faster.
_MAX_PIDS_PER_SECOND = min(os.cpu_count() or 5, 5) * 100_000


class RecentPidsUnknown(Exception):
    """The recent pids cannot be determined, or there are too many to try one by one."""


def position(pid: int, first: int) -> tuple[bool, int]:
    """Return a key that sorts ids in the order in which the kernel assigns them, starting with ``first``."""
    return pid < first, pid


def next_pid() -> int:
    """Return the id that the kernel will try next, or 0 if that is not known."""
    try:
        return _number("ns_last_pid") + 1
    except RecentPidsUnknown:
        return 0


def pids_since(first: int, moment: float) -> Iterator[int]:
    """Yield ``first``, which was assigned after the time ``moment``, and every pid assigned since then.

    Some of these pids belong to threads, or to processes that have ended. Raise RecentPidsUnknown if there
    are too many, or if the kernel's pid counter may have wrapped around.
    """
    start = first
    while True:
        last = _number("ns_last_pid")
        # If the counter has gone backwards, it has wrapped around.
        is_in_range = max(first, start - 1) <= last < first + _MAX_RECENT_PIDS
        if not is_in_range or system.now() > moment + _shortest_lap():
            raise RecentPidsUnknown
        if last < start:
            return
        # One of these processes may fork and end before the caller looks at it, as a daemon does. The next
        # round then yields its child.
        yield from range(start, last + 1)
        start = last + 1


@functools.cache
def _shortest_lap() -> float:
    """Return the fewest seconds in which the kernel's pid counter could go through all pids once."""
    return _number("pid_max") / _MAX_PIDS_PER_SECOND


def _number(name: str) -> int:
    """Return the number in the file ``/proc/sys/kernel/<name>``, or raise RecentPidsUnknown."""
    try:
        fd = os.open(f"/proc/sys/kernel/{name}", os.O_RDONLY)
        try:
            return int(os.read(fd, 32))
        finally:
            os.close(fd)
    except (OSError, ValueError):
        raise RecentPidsUnknown from None
