"""Deadlines that hold while the main thread is busy elsewhere. The warden's signal brings it here.

Interrupts code in the main thread that runs for too long.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Protocol

from .. import _system as system
from . import watchdog
from .pauses import Pauses

__tracebackhide__ = True

_DEBUGGERS = ("bdb", "pydevd")


class Timed(Protocol):
    deadline: float

    def service(self) -> None:
        """Called in a signal handler, at the deadline of this or of any other. It may raise."""


_watched: list[Timed] = []


def listen() -> bool:
    """Whether this process can take ``system.signals.ALARM``. Only its main thread can make it so."""
    if system.signals.handler_of(system.signals.ALARM) == system.signals.DEFAULT:
        if not system.is_main_thread():
            return False
        # For good, since a signal may always be on its way.
        system.signals.set_handler(system.signals.ALARM, _on_alarm)
    return True


def watch(timed: Timed) -> None:
    """Raises OSError."""
    if listen():
        if timed.deadline != math.inf:
            watchdog.current.start()
        _watched.append(timed)
        reschedule()


def forget(timed: Timed) -> None:
    with contextlib.suppress(ValueError):
        _watched.remove(timed)
        reschedule()


def reschedule() -> None:
    watchdog.current.wake_at(min((timed.deadline for timed in list(_watched)), default=math.inf))


@contextlib.contextmanager
def paused(others: Iterable[Timed]) -> Iterator[None]:
    """Stop the clock for all that are watched, and for ``others``."""
    left = {timed: timed.deadline - system.now() for timed in (*_watched, *others)}
    for timed in left:
        timed.deadline = math.inf
    reschedule()
    try:
        yield
    finally:
        for timed, seconds in left.items():
            timed.deadline = system.now() + seconds
        reschedule()


def _on_alarm(number: int, frame: FrameType | None) -> None:
    while frame is not None:
        if frame.f_code is _on_alarm.__code__ or frame.f_globals.get("__name__") in _DEBUGGERS:
            return
        frame = frame.f_back
    try:
        for timed in _watched[::-1]:
            timed.service()
    finally:
        reschedule()


system.at_fork(after_in_child=_watched.clear)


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
                watch(self)
                code()
            finally:
                self._is_running = False
        finally:
            _running.discard(self)
            forget(self)

    def service(self) -> None:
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


def restart_limits() -> None:
    """A retry gets its own time, also from the limit of the test that has asked for it."""
    for limit in list(_running):
        limit.restart()
    reschedule()
