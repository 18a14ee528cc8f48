"""The simulated clock of one run, which all of its ranks read.

It starts at the real time, and moves only when the scheduler moves it. Code that compares the time with a
deadline therefore takes the same steps in every run, however busy the machine is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from .. import _system as system
from .._util.unpatched import os

# The first readings after a step take almost no time, so it does not matter which thread reads first. Later
# ones take about as long as they really do, so that a loop which only watches the clock ends.
_QUICK_READINGS = 500
_QUICK_READING_SECONDS = 3e-7
_READING_SECONDS = 50e-6


class Clock:
    """The simulated time of one run.

    Attributes:
        now: The reading of the simulated monotonic clock, in nanoseconds.
    """

    def __init__(self) -> None:
        self.now = nanoseconds(system.now())
        self._wall_offset = nanoseconds(system.wall_clock()) - self.now
        self._real_offset: int | None = None
        self._readings = 0  # since the last step

    def start(self) -> None:
        """Catch up with the real time, which the ranks have read while they were loading."""
        self.advance_to(nanoseconds(system.now()))

    def run_freely(self) -> None:
        """Move at the speed of the real clock from now on."""
        self._real_offset = self.now - nanoseconds(system.now())

    def read(self, *, wall: bool) -> int:
        """Return a rank's reading of the wall or the monotonic clock. Each one advances the time a little."""
        self._readings += 1
        self.now += nanoseconds(
            _QUICK_READING_SECONDS if self._readings <= _QUICK_READINGS else _READING_SECONDS
        )
        if self._real_offset is not None:
            self.advance_to(nanoseconds(system.now()) + self._real_offset)
        return self.now + self._wall_offset if wall else self.now

    def advance_for_step(self, seconds: float) -> None:
        self._readings = 0
        self.now += nanoseconds(seconds)

    def advance_to(self, moment: int) -> None:
        self.now = max(self.now, moment)

    def stamp_changed_files(self, earlier_times: dict[str, int | None], at: int) -> None:
        """Give the simulated time ``at`` to the files that have changed since they had ``earlier_times``.

        The kernel uses the real time. After a long sleep, a file that was just written would look old, and a
        lock that ages by its modification time would be broken for no reason.
        """
        moment = at + self._wall_offset
        for path, time in modification_times(earlier_times).items():
            if time is not None and time != earlier_times[path]:
                with contextlib.suppress(OSError):
                    os.utime(path, ns=(moment, moment), follow_symlinks=False)


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def modification_times(paths: Iterable[str]) -> dict[str, int | None]:
    """Return the modification time of each path, or None if it does not exist."""
    times: dict[str, int | None] = {}
    for path in paths:
        try:
            times[path] = os.lstat(path).st_mtime_ns
        except OSError:
            times[path] = None
    return times
