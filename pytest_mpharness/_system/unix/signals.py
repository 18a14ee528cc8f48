"""The harness's own signals, and the masks and handlers of all others."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import _signal  # type: ignore[import-not-found]
import contextlib
import faulthandler
import signal
from collections.abc import Iterable, Iterator
from io import FileIO

from ..common import getpid
from ..signalling import send_signal

# Without the enums of `signal`, which cost more than the calls, and before a rank wraps these.
set_handler, handler_of, _set_mask = _signal.signal, _signal.getsignal, _signal.pthread_sigmask
DEFAULT, IGNORE, ALL = _signal.SIG_DFL, _signal.SIG_IGN, _signal.valid_signals()

# The controller's two requests to a rank, and its own wake-up call. Every signal in common use is the user's.
if _first := getattr(signal, "SIGRTMIN", None):
    STOP_REQUEST, STACK_REQUEST, ALARM = range(_first + 5, _first + 8)
else:
    STOP_REQUEST, STACK_REQUEST, ALARM = signal.SIGURG, signal.SIGVTALRM, signal.SIGIO
CONTINUE: int = signal.SIGCONT

# What a controller does with these must not decide how its ranks end. A background job ignores some.
TO_RESET = (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
RAISING = (signal.SIGINT, signal.SIGALRM, ALARM)  # pytest-timeout uses the second
UNCATCHABLE = {signal.SIGKILL, signal.SIGSTOP}


def request(pid: int, parent_death_pipe: FileIO, number: int) -> None:
    """Have a rank handle the signal."""
    send_signal(pid, number)


def deliver(number: int) -> None:
    """To this process, from any thread."""
    send_signal(getpid(), number)


@contextlib.contextmanager
def blocked(numbers: Iterable[int]) -> Iterator[None]:
    before = _set_mask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        _set_mask(signal.SIG_SETMASK, before)


def unblock_all() -> None:
    _set_mask(signal.SIG_SETMASK, ())


def is_blocked(number: int) -> bool:
    return number in _set_mask(signal.SIG_BLOCK, ())


def dump_stacks_on_request(file: FileIO | None) -> None:
    """From C, and so without the GIL. None ends that."""
    if file is None:
        _signal.signal, _signal.pthread_sigmask = set_handler, _set_mask
        faulthandler.unregister(STACK_REQUEST)
        return
    set_handler(STACK_REQUEST, IGNORE)  # what faulthandler goes back to
    faulthandler.register(STACK_REQUEST, file)
    if _first:
        # Code that ignores or blocks every signal then passes over this one, as it does over libc's own.
        _signal.signal, _signal.pthread_sigmask = _set_other_handler, _set_other_mask


def _set_other_handler(number: int, handler: object) -> object:
    __tracebackhide__ = True
    return handler_of(number) if number == STACK_REQUEST else set_handler(number, handler)


def _set_other_mask(how: int, numbers: Iterable[int]) -> object:
    __tracebackhide__ = True
    return _set_mask(how, {*numbers} - {STACK_REQUEST})
