"""Makes Python's clocks show the scheduler's simulated time.

Reading a clock normally needs no system call, so the kernel cannot hold it. The functions of ``time`` and
``datetime`` are therefore changed to ask the scheduler. While no scheduler is in control, they read the real
clocks. The harness's own copy of ``time`` is not affected.

Runs in the ranks of a search, and in their ``multiprocessing`` children.
"""

from __future__ import annotations

import _datetime  # type: ignore[import-not-found]
import sys
import time
from collections.abc import Callable
from typing import Any

from .._protocol.scheduling import MAY_SET_DEADLINE, Question
from .._util import unpatched
from .._util.code_origins import is_harness_file
from .builtin_patches import redirect, replace_method

__tracebackhide__ = True

_real: Any = unpatched.time

# These packages read the clock only to record it.
_PASSIVE_READERS = ("_pytest.", "logging", "coverage.")


def now_for_harness() -> int:
    """Return the monotonic clock's nanoseconds, for a deadline that the scheduler will be told."""
    return Question("clock").ask() or int(_real.monotonic_ns())


def _purpose() -> str:
    """Return ``MAY_SET_DEADLINE``, or "" if the code that reads the clock is known to set no deadline."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_harness_file(frame.f_code.co_filename):
        frame = frame.f_back
    return "" if str(frame.f_globals.get("__name__")).startswith(_PASSIVE_READERS) else MAY_SET_DEADLINE


def _monotonic_ns() -> int:
    return Question("clock", _purpose()).ask() or int(_real.monotonic_ns())


def _time_ns() -> int:
    return Question("wall clock", _purpose()).ask() or int(_real.time_ns())


def _clock_gettime_ns(clock: int) -> int:
    if clock == _real.CLOCK_REALTIME:
        return _time_ns()
    if clock in (_real.CLOCK_MONOTONIC, _real.CLOCK_MONOTONIC_RAW, _real.CLOCK_BOOTTIME):
        return _monotonic_ns()
    return int(_real.clock_gettime_ns(clock))


def _in_seconds(read_nanoseconds: Callable[..., int]) -> Callable[..., float]:
    return lambda *args: read_nanoseconds(*args) / 1e9


def _defaulting_to_now(convert: Callable[[float], object]) -> Callable[..., object]:
    return lambda seconds=None: convert(_time_ns() / 1e9 if seconds is None else seconds)


def _strftime(format: str, *moment: object) -> object:
    return _real.strftime(format, *(moment or [_real.localtime(_time_ns() / 1e9)]))


def _now(cls: Any, tz: object = None) -> object:
    return cls.fromtimestamp(_time_ns() / 1e9, tz)


def _utcnow(cls: Any) -> object:
    return _now(cls, _datetime.timezone.utc).replace(tzinfo=None)  # type: ignore[attr-defined]


def install() -> None:
    readers: dict[str, Callable[..., int]] = {
        "time": _time_ns,
        "monotonic": _monotonic_ns,
        "perf_counter": _monotonic_ns,
        "clock_gettime": _clock_gettime_ns,
    }
    for name, read in readers.items():
        redirect(getattr(time, name), _in_seconds(read))
        redirect(getattr(time, f"{name}_ns"), read)
    for name in ("gmtime", "localtime", "ctime"):
        redirect(getattr(time, name), _defaulting_to_now(getattr(_real, name)))
    redirect(time.strftime, _strftime)
    replace_method(_datetime.datetime, "now", classmethod(_now))
    replace_method(_datetime.datetime, "utcnow", classmethod(_utcnow))
