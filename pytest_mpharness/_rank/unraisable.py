"""Python cannot raise out of a finalizer, a weak reference's callback or an at-fork hook.

A stop that lands in one would be printed and lost, and the rank would run on until SIGKILL.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType

from .. import _system as system
from .._util.unpatched import _thread, time

_PAUSE = 0.01
_TAG = "_mpharness_stop"  # a reference to the exception would keep the locals of all that it unwinds


def watched(stop: BaseException, when_lost: Callable[[], object], renew: Callable[[], bool]) -> BaseException:
    """If it is lost, the stop request comes again for as long as ``renew`` returns true."""
    other_hook = sys.unraisablehook

    def take_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        if not hasattr(unraisable.exc_value, _TAG):
            other_hook(unraisable)
            return
        sys.unraisablehook = other_hook
        when_lost()
        _thread.start_new_thread(_ask_again, (renew,))

    sys.unraisablehook = take_unraisable
    setattr(stop, _TAG, True)
    return stop


def is_in_the_hook(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals is globals()


def _ask_again(renew: Callable[[], bool]) -> None:
    time.sleep(_PAUSE)
    while renew():
        system.signals.deliver(system.signals.STOP_REQUEST)
        time.sleep(_PAUSE)
