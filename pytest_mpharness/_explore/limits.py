"""Ends a run that would go on until its timeout, with a message that says what to change."""

from __future__ import annotations

from collections.abc import Sequence

from .. import _system as system
from .._system import linux_proc
from .threads import RankThreads, Thread, all_threads

MAX_STEPS = 30_000
MAX_CPU_SECONDS = 10
_CPU_CHECK_INTERVAL = 0.5

TOO_MANY_STEPS = (
    f"The run has taken {MAX_STEPS:,} steps, and has not ended. If a rank polls for something that never "
    "happens, the table shows its loop. Otherwise, explore a smaller piece of work."
)
SPINNING_ADVICE = (
    "While one thread computes, all others stay held. If it spins until another changes something in "
    "memory, call pytest_mpharness.point() in its loop."
)
NO_NEXT_POINT = (
    f"A thread has computed for {MAX_CPU_SECONDS} s without reaching a point. {SPINNING_ADVICE} If it needs "
    "that much time, give the test a timeout of its own, which replaces this limit."
)
UNREADABLE_PROCESS = (
    "The search is not allowed to read the memory of one of the rank's processes, and so cannot see which "
    "files it uses. That happens to a daemon whose parent has ended, and to a program that forbids "
    "debuggers."
)


class CpuLimit:
    """Notices a thread that computes for too long between two steps.

    The limit is on CPU time, so a busy machine does not make it pass sooner.
    """

    def __init__(self) -> None:
        self._used_before: dict[Thread, float] = {}
        self._check_at = system.now() + _CPU_CHECK_INTERVAL

    def has_passed(self, ranks: Sequence[RankThreads]) -> bool:
        """Return whether a thread has exceeded the limit. Only one call in each interval really checks."""
        if system.now() < self._check_at:
            return False
        self._check_at = system.now() + _CPU_CHECK_INTERVAL
        for thread in all_threads(ranks):
            used = linux_proc.cpu_seconds(thread.pid, thread.tid)
            if used - self._used_before.setdefault(thread, used) > MAX_CPU_SECONDS:
                return True
        return False
