"""The harness's own signals, where the system has none.

A request is a byte on the rank's lifeline, which a thread reads. To run a handler in the main thread,
it raises the one signal that Windows has to spare.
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

DEFAULT, IGNORE, ALL = _signal.SIG_DFL, _signal.SIG_IGN, _signal.valid_signals()
STOP_REQUEST, STACK_REQUEST, ALARM, CONTINUE = range(200, 204)
TO_RESET = (signal.SIGINT, signal.SIGTERM)
RAISING = (signal.SIGINT, ALARM)
UNCATCHABLE = {SIGKILL}

_CARRIER: int = getattr(signal, "SIGBREAK", signal.NSIG - 1)
_handlers: dict[int, Any] = dict.fromkeys((STOP_REQUEST, ALARM, CONTINUE), DEFAULT)
_due: set[int] = set()
_stacks: FileIO | None = None


def set_handler(number: int, handler: Any) -> Any:
    if number not in _handlers:
        return _signal.signal(number, handler)
    _signal.signal(_CARRIER, _dispatch)
    before, _handlers[number] = _handlers[number], handler
    return before


def handler_of(number: int) -> Any:
    return _handlers[number] if number in _handlers else _signal.getsignal(number)


def request(pid: int, parent_death_pipe: FileIO, number: int) -> None:
    parent_death_pipe.write(bytes([number]))


def deliver(number: int) -> None:
    """To this process, from any thread."""
    if number == STACK_REQUEST:
        if _stacks is not None:
            faulthandler.dump_traceback(_stacks)
    elif number not in _handlers:
        interrupt_main_thread(number)
    elif callable(_handlers[number]):
        _due.add(number)
        interrupt_main_thread(_CARRIER)


def _dispatch(carrier: int, frame: FrameType | None) -> None:
    while _due:
        if callable(handler := _handlers[number := _due.pop()]):
            handler(number, frame)


def blocked(numbers: Iterable[int]) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def unblock_all() -> None:
    pass


def is_blocked(number: int) -> bool:
    return False


def dump_stacks_on_request(file: FileIO | None) -> None:
    global _stacks
    _stacks = file
