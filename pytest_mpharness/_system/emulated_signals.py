"""Emulates the harness's own signals on a system without POSIX signals, such as Windows.

This module replaces ``unix/signals.py``, which documents the names that the two share.

The controller sends a request to a rank by writing one byte to the rank's parent-death pipe. A thread in the
rank reads that byte and calls ``deliver``. Handlers must run in the main thread, so ``deliver`` records the
request and raises a real signal, the carrier, whose handler then calls the handlers of the recorded requests.
On Windows the carrier is SIGBREAK, the only signal that is free for this use.

Signals cannot be blocked here, so the functions for signal masks do nothing.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import faulthandler
import signal
import sys
from collections.abc import Iterable
from io import FileIO
from types import FrameType
from typing import Any

from .signal_names import SIGKILL

if sys.platform == "win32":
    from .windows.processes import interrupt_main_thread
else:
    from .common import getpid
    from .signalling import send_signal

    def interrupt_main_thread(number: int) -> None:
        send_signal(getpid(), number)


__tracebackhide__ = True

DEFAULT = _signal.SIG_DFL
IGNORE = _signal.SIG_IGN
ALL = _signal.valid_signals()

# These numbers fit in one byte, and no real signal has them.
STOP_REQUEST = 200
STACK_REQUEST = 201
ALARM = 202
CONTINUE = 203
DESCENDANT_STACK_REQUEST = 204  # This is never sent, because no stack file is ever found here.

TO_RESET = (signal.SIGINT, signal.SIGTERM)
RAISING = (signal.SIGINT, ALARM)
UNCATCHABLE = {SIGKILL}

_CARRIER: int = getattr(signal, "SIGBREAK", signal.NSIG - 1)
_handlers: dict[int, Any] = dict.fromkeys((STOP_REQUEST, ALARM, CONTINUE), DEFAULT)
_due: set[int] = set()  # These emulated signals have arrived, and their handlers have not run yet.
_stacks: FileIO | None = None  # STACK_REQUEST writes the stacks to this file.


def set_handler(number: int, handler: Any) -> Any:
    """Set the handler of a real or emulated signal, and return the previous handler."""
    if number not in _handlers:
        return _signal.signal(number, handler)
    _signal.signal(_CARRIER, _run_pending_handlers)
    previous = _handlers[number]
    _handlers[number] = handler
    return previous


def handler_of(number: int) -> Any:
    """Return the handler of a real or emulated signal."""
    return _handlers[number] if number in _handlers else _signal.getsignal(number)


def request(pid: int, parent_death_pipe: FileIO, number: int) -> None:
    """Make a rank handle a signal, by writing its number to the rank's parent-death pipe."""
    parent_death_pipe.write(bytes([number]))


def deliver(number: int) -> None:
    """Deliver a real or emulated signal to this process. Any thread may call this."""
    if number == STACK_REQUEST:
        if _stacks is not None:
            faulthandler.dump_traceback(_stacks)
    elif number not in _handlers:
        interrupt_main_thread(number)
    elif callable(_handlers[number]):
        _due.add(number)
        interrupt_main_thread(_CARRIER)


def _run_pending_handlers(carrier: int, frame: FrameType | None) -> None:
    """Call the handler of each pending emulated signal. This is the carrier signal's handler."""
    while _due:
        number = _due.pop()
        handler = _handlers[number]
        if callable(handler):
            handler(number, frame)


def blocked(numbers: Iterable[int]) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def unblock_all() -> None:
    pass


def is_blocked(number: int) -> bool:
    return False


def dump_stacks_on_request(file: FileIO | None) -> None:
    """Make ``STACK_REQUEST`` write the stacks of all threads to ``file``. Pass None to turn that off."""
    global _stacks
    _stacks = file


def dump_descendant_stacks_on_request(file: FileIO | None) -> None:
    """Do nothing. A descendant of a rank has no pipe through which a request could reach it."""
