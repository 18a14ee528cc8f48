"""Lets the threads that are in simulated waits try again, one at a time and always in the same order.

Such a thread is held, and so cannot notice that its lock has been released or that a signal has arrived.
After each change, each of them is therefore released once. It either goes on, or asks the same question
again.
"""

from __future__ import annotations

from collections.abc import Sequence

from .._protocol.scheduling import TRY_AGAIN, Question
from .threads import RankThreads, Thread, all_threads


class Waiters:
    """Remembers which threads have tried since the last change."""

    def __init__(self) -> None:
        self._have_tried: set[Thread] = set()
        self._trying: tuple[Thread, Question] | None = None

    def note_change(self) -> None:
        self._have_tried.clear()

    def has_one_gone_on(self) -> bool:
        """Return whether the thread that was released last has stopped waiting.

        Call this only when all threads are at rest.
        """
        if self._trying is None:
            return False
        thread, question = self._trying
        self._trying = None
        return thread.question != question

    def release_next(self, ranks: Sequence[RankThreads], *, with_sleepers: bool) -> bool:
        """Let one thread try again, and return False if all have tried. Only a signal can wake a sleeper."""
        kinds = ("wait", "sleep") if with_sleepers else ("wait",)
        for thread in all_threads(ranks):
            question = thread.question
            if question is not None and question.kind in kinds and thread not in self._have_tried:
                self._have_tried.add(thread)
                self._trying = thread, question
                thread.rank.listener.answer(thread.take_call(), TRY_AGAIN)
                return True
        return False
