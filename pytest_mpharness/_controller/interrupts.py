"""Postpones Ctrl-C and time limits while the supervisor updates its state.

Their signal handlers raise exceptions. If one were raised after a rank has been reaped but before that is
recorded, the supervisor would wait for the rank forever. So ``held`` replaces those handlers with one that
only records the signal, and calls the real handlers afterwards. A signal mask would not work: another thread
can receive the signal, and Python then still runs the handler in the main thread.

The module also remembers whether Ctrl-C has interrupted a stop. The user then does not want to wait, so the
remaining ranks are killed at once.

Runs in the controller.
"""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType

from .. import _system as system

__tracebackhide__ = True

# Once a signal has been postponed for this many seconds, a repeat of it is handled at once. Ctrl-C can
# therefore still interrupt a block that hangs.
_MAX_POSTPONEMENT = 1.0

# These are the real handlers, by signal number. The dict is empty outside `held`.
_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
# These are the postponed signals, each with the time at which it first arrived.
_pending: dict[int, float] = {}

# This is true from the moment when Ctrl-C interrupts a stop until the next launch.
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
    """Postpone the signal handlers that may raise until the block has ended.

    This does nothing inside another such block, or outside the main thread, where handlers never run.
    """
    if _handlers or not system.is_main_thread():
        yield
        return
    try:
        for number in system.signals.RAISING:
            handler = system.signals.handler_of(number)
            if callable(handler):
                _handlers[number] = handler
                system.signals.set_handler(number, _postpone)
        yield
    finally:
        handlers = _restore_handlers()
        postponed = list(_pending)
        _pending.clear()
        for number in postponed:
            if number in handlers:
                handlers[number](number, sys._getframe())


@contextlib.contextmanager
def force_kill_on_ctrl_c() -> Iterator[None]:
    """Wrap code that stops processes. If Ctrl-C interrupts it, ``must_force_kill`` becomes true."""
    global _force_kill
    try:
        yield
    except KeyboardInterrupt:
        _force_kill = True
        raise


@contextlib.contextmanager
def expecting_ctrl_c() -> Iterator[None]:
    """Make ``must_force_kill`` true if Ctrl-C is pressed anywhere in the block.

    Use this after a first Ctrl-C that came outside any stop, so that a second one skips the orderly clean-up.
    A SIGINT handler that the user has installed is left in place.
    """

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
    """Record the signal for later, or call its real handler if it has been postponed for too long."""
    __tracebackhide__ = True
    now = system.now()
    first_arrived_at = _pending.setdefault(number, now)
    if now > first_arrived_at + _MAX_POSTPONEMENT:
        del _pending[number]
        _handlers[number](number, frame)


def _restore_handlers() -> dict[int, Callable[[int, FrameType | None], object]]:
    """Reinstall the real handlers, and return them."""
    handlers = dict(_handlers)
    # A handler may raise as soon as it is reinstalled. ExitStack still runs the remaining steps then.
    with contextlib.ExitStack() as stack:
        stack.callback(_handlers.clear)
        for number, handler in handlers.items():
            stack.callback(system.signals.set_handler, number, handler)
    return handlers


def _reset_in_child() -> None:
    """Undo ``held`` in a child that was forked inside the block, and drop the parent's pending signals."""
    if _handlers:
        _pending.clear()
        _restore_handlers()


system.at_fork(after_in_child=_reset_in_child)
