"""Compares a serial start with a parallel one."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .launcher import Launcher

__tracebackhide__ = True


@dataclass(frozen=True)
class StartTimes:
    """Median seconds from a launch until its last rank had loaded the target."""

    serial: float
    parallel: float

    @property
    def speedup(self) -> float:
        return self.serial / self.parallel

    def __str__(self) -> str:
        return (
            f"serial    {self.serial:8.3f} s\n"
            f"parallel  {self.parallel:8.3f} s\n"
            f"speedup   {self.speedup:8.2f} x"
        )


def compare_start_times(
    launcher: Launcher, fn: Callable[..., object], args: Iterable[Any], nprocs: int | None, repeats: int
) -> StartTimes:
    if type(repeats) is not int or repeats < 1:
        raise ValueError(f"compare_start_times: repeats={repeats!r}: give a whole number from 1 up.")

    args = list(args) if isinstance(args, Iterator) else args

    def measure(parallel: bool) -> float:
        options = {"nprocs": nprocs, "parallel_start": parallel, "preload": False}
        return launcher.start(fn, args, None, options, join=True).start_seconds

    # The first launch starts the template, and neither side should pay for that.
    launcher.start(int, (), None, {"nprocs": 1, "preload": False, "expect": None}, join=True)
    serial, parallel = zip(*((measure(False), measure(True)) for _ in range(repeats)), strict=True)
    return StartTimes(statistics.median(serial), statistics.median(parallel))
