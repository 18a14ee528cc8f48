"""Deadlines that hold while the main thread is busy elsewhere. The warden's signal brings it here."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Protocol

from .. import _system as system
from . import watchdog

__tracebackhide__ = True

_DEBUGGERS = ("bdb", "pydevd")


class Timed(Protocol):
    deadline: float

    def attend(self) -> None:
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
            watchdog.current.engage()
        _watched.append(timed)
        rewind()


def forget(timed: Timed) -> None:
    with contextlib.suppress(ValueError):
        _watched.remove(timed)
        rewind()


def rewind() -> None:
    watchdog.current.wake_at(min((timed.deadline for timed in list(_watched)), default=math.inf))


@contextlib.contextmanager
def paused(others: Iterable[Timed]) -> Iterator[None]:
    """Stop the clock for all that are watched, and for ``others``."""
    left = {timed: timed.deadline - system.now() for timed in (*_watched, *others)}
    for timed in left:
        timed.deadline = math.inf
    rewind()
    try:
        yield
    finally:
        for timed, seconds in left.items():
            timed.deadline = system.now() + seconds
        rewind()


def _on_alarm(number: int, frame: FrameType | None) -> None:
    while frame is not None:
        if frame.f_code is _on_alarm.__code__ or frame.f_globals.get("__name__") in _DEBUGGERS:
            return
        frame = frame.f_back
    try:
        for timed in _watched[::-1]:
            timed.attend()
    finally:
        rewind()


system.at_fork(after_in_child=_watched.clear)
