"""Waits for processes to end, whoever started them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from multiprocessing.connection import wait

import psutil

from .._core import system
from .._core.launching import poll_groups

__tracebackhide__ = True

_LOOK_UP = 0.05  # so that groups act on their timeouts meanwhile


def assert_dead(pids: int | Iterable[int], within: float) -> None:
    deadline = system.now() + within
    alive = []
    for pid in [pids] if isinstance(pids, int) else pids:
        if type(pid) is not int or pid <= 0:
            raise TypeError(f"assert_dead: {pid!r} is not a process id.")
        with contextlib.suppress(psutil.NoSuchProcess):
            alive.append(psutil.Process(pid))
    while alive := [process for process in alive if _lives(process)]:
        if (left := deadline - system.now()) <= 0:
            raise AssertionError(f"still alive after {within:g} s: {'; '.join(map(_describe, alive))}")
        with system.exit_sentinel(alive[0].pid) or contextlib.nullcontext() as sentinel:
            wait([sentinel.fileno()] if sentinel else [], min(left, _LOOK_UP))
        poll_groups()
    poll_groups()


def _lives(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _describe(process: psutil.Process) -> str:
    try:
        return f"pid {process.pid} ({' '.join(process.cmdline())})"
    except psutil.Error:
        return f"pid {process.pid}"
