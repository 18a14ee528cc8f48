"""Lets time pass while no actor can take a step.

If only the ranks can wake each other, the simulated clock jumps to the next deadline, and having no deadline
is a deadlock. If something outside the search could wake a rank, the clock moves at the speed of the real
one.
"""

from __future__ import annotations

import math
from typing import Literal

from .. import _system as system
from .clock import Clock, nanoseconds
from .waiters import Waiters

# While real time passes, waiting threads try again at this interval.
_RETRY_INTERVAL = 0.003
# A deadlock is reported after this many seconds, since the kernel delivers some events with a short delay.
_DEADLOCK_DELAY = 0.05


class IdleTime:
    """Measures the time since the ranks of one run last moved."""

    def __init__(self, clock: Clock, waiters: Waiters) -> None:
        self._clock = clock
        self._waiters = waiters
        self._retry_at = 0.0
        self.restart()

    def restart(self) -> None:
        """Record that a thread has moved, which may have freed the threads that wait."""
        self._began_at = system.now()
        self._clock_at_start = self._clock.now
        self._quiet_since: float | None = None  # Nothing outside can have woken a thread since then.
        self._waiters.note_change()

    def seconds(self) -> float:
        return system.now() - self._began_at

    def wait_until(
        self, deadline: float, *, needs_real_time: bool, has_outsiders: bool
    ) -> Literal["waiting", "reached", "deadlock"]:
        """Move the clock towards ``deadline``, which may be infinite.

        This never blocks, so call it again for as long as it returns "waiting". ``has_outsiders`` says that
        the test has threads or processes that are not part of the explored group.
        """
        if needs_real_time:
            self._quiet_since = None
            self._clock.advance_to(int(min(deadline, self._clock_at_start + nanoseconds(self.seconds()))))
            if self._clock.now >= deadline:
                return "reached"
        elif self._quiet_since is None:
            self._quiet_since = system.now()
            if has_outsiders or deadline == math.inf:
                # An outsider may have woken a rank just before it came to rest, so look at the ranks again.
                self._retry_at = 0
            else:
                return "reached"
        elif deadline != math.inf:
            return "reached"
        elif system.now() - self._quiet_since > _DEADLOCK_DELAY:
            return "deadlock"
        if system.now() >= self._retry_at:
            self._retry_at = system.now() + _RETRY_INTERVAL
            self._waiters.note_change()
        return "waiting"
