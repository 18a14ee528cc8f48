"""Keeps Ctrl-C and time limits from cutting into the supervisor's bookkeeping.

An exception between a death and its record would leave the supervisor waiting for good.
A signal mask would not do: another thread can take the signal, and Python still runs the handler here.
"""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType

from .. import _system as system

__tracebackhide__ = True

_TIMEOUT = 1.0  # after that a repeated signal gets through

_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
_pending: dict[int, float] = {}

# Ctrl-C has cut a stop short. Until the next launch, whatever is closed is killed at once.
_force_kill = False


def must_force_kill() -> bool:
    """Return whether Ctrl-C has interrupted a stop. Whatever is closed must then be killed at once."""
    return _force_kill


def reset_force_kill() -> None:
    """Give the next stop its full time again. Each launch calls this."""
    global _force_kill
    _force_kill = False


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Handlers that may raise run after the block."""
    if _handlers or not system.is_main_thread():
        yield
        return
    try:
        for number in system.signals.RAISING:
            if callable(handler := system.signals.handler_of(number)):
                _handlers[number] = handler
                system.signals.set_handler(number, _postpone)
        yield
    finally:
        handlers = _restore()
        due = [*_pending]
        _pending.clear()
        for each in due:
            if each in handlers:
                handlers[each](each, sys._getframe())


@contextlib.contextmanager
def force_kill_on_ctrl_c() -> Iterator[None]:
    """Around a stop."""
    global _force_kill
    try:
        yield
    except KeyboardInterrupt:
        _force_kill = True
        raise


@contextlib.contextmanager
def expecting_ctrl_c() -> Iterator[None]:
    """After a first one that came outside any stop."""

    def force_kill_now(number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        with force_kill_on_ctrl_c():
            raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        if system.is_main_thread() and system.signals.handler_of(signal.SIGINT) is signal.default_int_handler:
            before = system.signals.set_handler(signal.SIGINT, force_kill_now)
            stack.callback(system.signals.set_handler, signal.SIGINT, before)
        yield


def _postpone(number: int, frame: FrameType | None) -> None:
    __tracebackhide__ = True
    if system.now() > _pending.setdefault(number, system.now()) + _TIMEOUT:
        del _pending[number]
        _handlers[number](number, frame)


def _restore() -> dict[int, Callable[[int, FrameType | None], object]]:
    handlers = dict(_handlers)
    with contextlib.ExitStack() as stack:  # a handler that is back may raise at once
        stack.callback(_handlers.clear)
        for number, handler in handlers.items():
            stack.callback(system.signals.set_handler, number, handler)
    return handlers


def _reset_in_child() -> None:
    _pending.clear()
    _restore()


system.at_fork(after_in_child=_reset_in_child)
