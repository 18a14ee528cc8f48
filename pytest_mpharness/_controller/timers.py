"""Enforces deadlines while the controller's main thread is busy with other code.

The controller uses neither a timer thread, which would make forks unsafe, nor SIGALRM, which belongs to the
user. Instead it tells the watchdog its earliest deadline, and the watchdog sends ``system.signals.ALARM`` at
that time. The signal's handler calls ``service`` on everything that is being watched. A rank sends the same
signal when it needs an answer from a busy controller.

Two kinds of object are watched. A ``Supervisor`` stops its ranks at its deadline. A ``TimeLimit`` interrupts
code in the main thread that has run for too long.

Runs in the controller.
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

_DEBUGGER_MODULES = ("bdb", "pydevd")  # Alarms are ignored while one of these modules is on the stack.


class Timed(Protocol):
    """An object with a deadline, which ``watch`` accepts."""

    deadline: float

    def service(self) -> None:
        """Do whatever is due. This is called in a signal handler on every alarm, and may raise.

        The alarm may be for another object, so this object's deadline need not have passed.
        """


_watched: list[Timed] = []
_pauses: list[None] = []  # This has one item for each active `paused` block.


def listen() -> bool:
    """Install the handler for ``system.signals.ALARM`` if needed, and return whether there is one.

    Only the main thread can install it.
    """
    if system.signals.handler_of(system.signals.ALARM) == system.signals.DEFAULT:
        if not system.is_main_thread():
            return False
        # Never remove this handler. The watchdog may already have sent the signal, and its default action
        # kills the process.
        system.signals.set_handler(system.signals.ALARM, _on_alarm)
    return True


def watch(timed: Timed) -> None:
    """Arrange for ``timed.service()`` to be called at its deadline.

    This does nothing if the handler cannot be installed. Raises OSError if the watchdog cannot be started.
    """
    if listen():
        if timed.deadline != math.inf:
            watchdog.current.start()
        _watched.append(timed)
        reschedule()


def forget(timed: Timed) -> None:
    """Stop watching ``timed``, if it is being watched."""
    with contextlib.suppress(ValueError):
        _watched.remove(timed)
        reschedule()


def reschedule() -> None:
    """Tell the watchdog the earliest deadline. Call this after a watched deadline has changed."""
    deadlines = [timed.deadline for timed in list(_watched)]
    watchdog.current.wake_at(min(deadlines, default=math.inf))


@contextlib.contextmanager
def paused(others: Iterable[Timed]) -> Iterator[None]:
    """Pause the deadlines of all watched objects, and of ``others``, for the duration of the block."""
    remaining = {timed: timed.deadline - system.now() for timed in (*_watched, *others)}
    for timed in remaining:
        timed.deadline = math.inf
    reschedule()
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()
        for timed, seconds in remaining.items():
            timed.deadline = system.now() + seconds
        reschedule()


def are_paused() -> bool:
    """Return whether a ``paused`` block is active, as it is while a debugger is open."""
    return bool(_pauses)


def _on_alarm(number: int, frame: FrameType | None) -> None:
    """Service every watched object, newest first.

    Do nothing if the signal has interrupted this handler or a debugger. The watchdog repeats the signal, so
    the deadline is not lost.
    """
    while frame is not None:
        if frame.f_code is _on_alarm.__code__ or frame.f_globals.get("__name__") in _DEBUGGER_MODULES:
            return
        frame = frame.f_back
    try:
        for timed in _watched[::-1]:
            timed.service()
    finally:
        reschedule()


system.at_fork(after_in_child=_watched.clear)


class TimeLimitExceeded(SystemExit):
    """Interrupts a driver test whose timeout has passed.

    The harness raises it in the test's own code, at whichever line is running. It derives from
    ``SystemExit``, so ``except Exception`` does not catch it, and the event loops of asyncio, gevent and
    eventlet let it propagate.
    """

    __module__ = "pytest_mpharness"


class TimeLimit:
    """Runs a function in the main thread, and raises ``TimeLimitExceeded`` in it if it takes too long."""

    def __init__(self, seconds: float, again_after: float = 1.0) -> None:
        """Create a limit of ``seconds``, which starts to count when ``run`` is called.

        The code may block again while it unwinds, so it is interrupted again every ``again_after`` seconds.
        """
        self.deadline = math.inf
        self.interruption: TimeLimitExceeded | None = None  # the first exception that was raised
        self._seconds = seconds
        self._again_after = again_after
        self._is_running = False
        self._pauses = Pauses()

    def run(self, code: Callable[[], object]) -> None:
        """Call ``code`` under the limit. Outside the main thread, there is no limit.

        Raises TimeLimitExceeded if the limit passes, unless the code swallows that exception.
        """
        self.deadline = system.now() + self._seconds
        self._is_running = system.is_main_thread()
        # The alarm can raise inside the inner `finally`. The outer one is safe, and still cleans up then.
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
        """Raise TimeLimitExceeded if the deadline has passed. The signal handler calls this."""
        if not self._is_running or system.now() < self.deadline:
            return
        self.deadline += self._pauses.take()
        if system.now() < self.deadline:
            return
        if self.interruption is None and not self.expire():
            return
        self.deadline = system.now() + self._again_after
        error = TimeLimitExceeded(f"the limit of {self._seconds:g} s has passed")
        if self.interruption is None:
            self.interruption = error
        raise error

    def restart(self) -> None:
        """Give the code its full time again, unless it has already been interrupted."""
        if self.interruption is None:
            self.deadline = system.now() + self._seconds

    def cut_short(self) -> None:
        """React to the news that a child has failed the test. Only a test's own limit then ends early."""

    def expire(self) -> bool:
        """Return whether to interrupt the code. This is called just before the first interruption.

        A subclass may move the deadline and return False instead.
        """
        return True


_running: set[TimeLimit] = set()  # the limits whose `run` is in progress


def restart_limits() -> None:
    """Restart every running limit, so that the retry of a launch is not cut short by its test's limit."""
    for limit in list(_running):
        limit.restart()
    reschedule()


def cut_limits_short() -> None:
    """Make the limit of the running driver test pass now, because one of its children has failed it."""
    for limit in list(_running):
        limit.cut_short()
