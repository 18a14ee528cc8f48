"""Repeats a stop whose exception Python has discarded. Runs in a rank.

A rank stops by raising an exception from a signal handler. Python cannot raise out of a finalizer, a weak
reference's callback or an at-fork hook. If the handler runs inside one of those, Python passes the exception
to ``sys.unraisablehook`` and carries on, and the rank would keep running until it got SIGKILL.

So this module installs a hook that recognises the stop's exception, and starts a thread that repeats the stop
request. ``is_in_the_hook`` recognises frames by this module's globals, so do not add unrelated code here.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType

from .. import _system as system
from .._util.unpatched import _thread, time

_REPEAT_INTERVAL = 0.01
# The hook recognises the stop's exception by this attribute. A reference to the exception itself would keep
# alive the local variables of every frame that it has unwound.
_STOP_ATTRIBUTE = "_mpharness_stop"


def repeat_if_lost(
    stop: BaseException, when_lost: Callable[[], object], renew: Callable[[], bool]
) -> BaseException:
    """Arrange to repeat the stop request if Python discards the exception ``stop``, and return ``stop``.

    Args:
        stop: The exception that the caller is about to raise.
        when_lost: Called when Python has discarded the exception.
        renew: Called in another thread before each repetition. The repetitions end when it returns false.
    """
    previous_hook = sys.unraisablehook

    def on_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        if not hasattr(unraisable.exc_value, _STOP_ATTRIBUTE):
            previous_hook(unraisable)
            return
        sys.unraisablehook = previous_hook
        when_lost()
        _thread.start_new_thread(_repeat_stop_request, (renew,))

    sys.unraisablehook = on_unraisable
    setattr(stop, _STOP_ATTRIBUTE, True)
    return stop


def is_in_the_hook(frame: FrameType | None) -> bool:
    """Return whether the frame runs this module's code, where another stop would be discarded too."""
    return frame is not None and frame.f_globals is globals()


def _repeat_stop_request(renew: Callable[[], bool]) -> None:
    time.sleep(_REPEAT_INTERVAL)
    while renew():
        system.signals.deliver(system.signals.STOP_REQUEST)
        time.sleep(_REPEAT_INTERVAL)
