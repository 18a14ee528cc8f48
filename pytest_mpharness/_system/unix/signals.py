"""Defines the harness's own signals, and manages signal handlers and masks, on Unix.

The harness needs four signals of its own:

- ``STOP_REQUEST`` asks a rank to stop.
- ``STACK_REQUEST`` asks a rank to dump the stacks of its threads.
- ``DESCENDANT_STACK_REQUEST`` asks the same of a process below a rank.
- ``ALARM`` wakes the controller, at a deadline or when a rank needs its attention.

Every signal in common use must stay available to the user's code. So these are real-time signals, or else
signals that are rarely used.
"""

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

# These names come from the C module, because `signal` converts values to enums, which costs more than the
# calls themselves. They are bound here, before dump_stacks_on_request() replaces two of them in a rank.
set_handler = _signal.signal
handler_of = _signal.getsignal
_set_mask = _signal.pthread_sigmask
DEFAULT = _signal.SIG_DFL
IGNORE = _signal.SIG_IGN
ALL = _signal.valid_signals()

_FIRST_REALTIME = getattr(signal, "SIGRTMIN", None)
if _FIRST_REALTIME:
    STOP_REQUEST = _FIRST_REALTIME + 5
    STACK_REQUEST = _FIRST_REALTIME + 6
    ALARM = _FIRST_REALTIME + 7
else:
    STOP_REQUEST = signal.SIGURG
    STACK_REQUEST = signal.SIGVTALRM
    ALARM = signal.SIGIO
CONTINUE: int = signal.SIGCONT
# This asks a descendant of a rank for its stacks. The harness knows less about such a process than about a
# rank, so it uses a signal that is ignored by default, and so cannot kill a process that has no handler.
DESCENDANT_STACK_REQUEST: int = signal.SIGURG if _FIRST_REALTIME else signal.SIGWINCH

# A new rank resets the handlers of these signals, so that the controller's handlers do not decide how the
# rank ends. For example, a controller that runs as a shell's background job ignores some of them.
TO_RESET = (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
# The handlers of these signals may raise an exception in the controller. pytest-timeout uses SIGALRM.
RAISING = (signal.SIGINT, signal.SIGALRM, ALARM)
UNCATCHABLE = {signal.SIGKILL, signal.SIGSTOP}


def request(pid: int, parent_death_pipe: FileIO, number: int) -> None:
    """Send a rank a signal that it should handle. Only ``emulated_signals`` needs the pipe for that."""
    send_signal(pid, number)


def deliver(number: int) -> None:
    """Send a signal to this process. Any thread may call this."""
    send_signal(getpid(), number)


@contextlib.contextmanager
def blocked(numbers: Iterable[int]) -> Iterator[None]:
    """Block these signals in this thread during the ``with`` block, and then restore the previous mask."""
    previous_mask = _set_mask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        _set_mask(signal.SIG_SETMASK, previous_mask)


def unblock_all() -> None:
    _set_mask(signal.SIG_SETMASK, ())


def is_blocked(number: int) -> bool:
    current_mask = _set_mask(signal.SIG_BLOCK, ())  # Blocking no signals only reads the mask.
    return number in current_mask


def dump_stacks_on_request(file: FileIO | None) -> None:
    """Make ``STACK_REQUEST`` write the stacks of all threads to ``file``. Pass None to turn that off.

    faulthandler's handler is written in C, so it works even while another thread holds the GIL.
    """
    if file is None:
        _signal.signal = set_handler
        _signal.pthread_sigmask = _set_mask
        faulthandler.unregister(STACK_REQUEST)
        return
    set_handler(STACK_REQUEST, IGNORE)  # faulthandler restores this action when it is unregistered.
    faulthandler.register(STACK_REQUEST, file)
    if _FIRST_REALTIME:
        # The user's code may ignore or block every signal. Wrap Python's functions so that they leave this
        # signal alone, as libc does with the real-time signals that it uses itself.
        _signal.signal = _set_handler_except_stack_request
        _signal.pthread_sigmask = _set_mask_except_stack_request


def dump_descendant_stacks_on_request(file: FileIO | None) -> None:
    """Make ``DESCENDANT_STACK_REQUEST`` write the stacks of all threads to ``file``, or stop that with None.

    Any handler that the signal already has is still called.
    """
    if file is None:
        faulthandler.unregister(DESCENDANT_STACK_REQUEST)
    else:
        has_handler = handler_of(DESCENDANT_STACK_REQUEST) not in (DEFAULT, IGNORE)
        faulthandler.register(DESCENDANT_STACK_REQUEST, file, chain=has_handler)


def _set_handler_except_stack_request(number: int, handler: object) -> object:
    __tracebackhide__ = True
    if number == STACK_REQUEST:
        return handler_of(number)
    return set_handler(number, handler)


def _set_mask_except_stack_request(how: int, numbers: Iterable[int]) -> object:
    __tracebackhide__ = True
    return _set_mask(how, set(numbers) - {STACK_REQUEST})
