"""Interrupts code in the main thread that runs for too long."""

from __future__ import annotations

import math
from collections.abc import Callable

from .. import _system as system
from . import timers
from .pauses import Pauses

__tracebackhide__ = True


class TimeLimitExceeded(SystemExit):
    """Interrupts a driver test at its timeout.

    No ``except Exception`` takes it, and the event loops of asyncio, gevent and eventlet pass it on.
    """

    __module__ = "pytest_mpharness"


class TimeLimit:
    def __init__(self, seconds: float, again_after: float = 1.0) -> None:
        """``again_after`` is for code that blocks again as it unwinds."""
        self.deadline = math.inf
        self.interruption: TimeLimitExceeded | None = None  # the first
        self._seconds = seconds
        self._again_after = again_after
        self._is_running = False
        self._pauses = Pauses()

    def run(self, code: Callable[[], object]) -> None:
        """Raises TimeLimitExceeded, unless the code swallows it. In any other thread there is no limit."""
        self.deadline = system.now() + self._seconds
        self._is_running = system.is_main_thread()
        try:
            try:
                _running.add(self)
                timers.watch(self)
                code()
            finally:
                self._is_running = False
        finally:
            _running.discard(self)
            timers.forget(self)

    def attend(self) -> None:
        if not self._is_running or system.now() < self.deadline:
            return
        self.deadline += self._pauses.take()
        if system.now() < self.deadline or (self.interruption is None and not self.expire()):
            return
        self.deadline = system.now() + self._again_after
        error = TimeLimitExceeded(f"the limit of {self._seconds:g} s has passed")
        self.interruption = self.interruption or error
        raise error

    def restart(self) -> None:
        if self.interruption is None:
            self.deadline = system.now() + self._seconds

    def expire(self) -> bool:
        """Just before the first interruption. It may move the deadline instead, and return false."""
        return True


_running: set[TimeLimit] = set()


def restart() -> None:
    """A retry gets its own time, also from the limit of the test that has asked for it."""
    for limit in list(_running):
        limit.restart()
    timers.rewind()
