"""The stop routine, as steps that the supervisor runs when they are due.

    timeout -> stacks -> request -> (soft signal) -> SIGKILL

The request lets a rank unwind and clean up without a handler on the soft signal. That signal follows
if the rank's own code handles it, or if the rank is in no state to answer.
"""

from __future__ import annotations

import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from . import system
from .outcomes import StopReason
from .ranks import Rank

_STACK_PATIENCE = 1.0  # for a dump to begin
_STACK_QUIET = 0.05  # a dump has no end mark, but faulthandler writes it without a pause
_ANSWER_PATIENCE = 1.0


@dataclass(frozen=True)
class StopRoutine:
    stop_signal: int
    kill_after: float

    def begin(self, rank: Rank, reason: StopReason) -> None:
        history = rank.history
        if not rank.running or history.stop_reason is not None:
            return
        history.note_stop(reason, system.now())
        if reason == "timeout" and rank.channel is not None:
            rank.signal(system.STACK_REQUEST)
            _schedule(rank, self._request, system.now() + _STACK_PATIENCE)
        else:
            self._request(rank)

    def stacks_arrived(self, rank: Rank) -> None:
        if rank.step == self._request:
            rank.due = system.now() + _STACK_QUIET

    def answer_arrived(self, rank: Rank) -> None:
        if rank.stop_answer is not None and rank.history.signalled_at is None:
            rank.due = min(rank.due, system.now())

    def kill(self, rank: Rank) -> None:
        _send(rank, signal.SIGKILL)
        _schedule(rank, None, float("inf"))

    def _request(self, rank: Rank) -> None:
        soften = partial(self._soft_signal, kill_at=system.now() + self.kill_after)
        if rank.channel is None or self.stop_signal == signal.SIGKILL:
            soften(rank)
        else:
            rank.signal(system.STOP_REQUEST)
            _schedule(rank, soften, system.now() + min(_ANSWER_PATIENCE, self.kill_after / 2))

    def _soft_signal(self, rank: Rank, kill_at: float) -> None:
        answer, rank.stop_answer = rank.stop_answer, None
        if answer is None or answer.wants_signal:
            _send(rank, self.stop_signal)
        _schedule(rank, self.kill, kill_at)


def _send(rank: Rank, number: int) -> None:
    history = rank.history
    history.signalled_at = history.signalled_at or system.now()
    history.signals.add(number)
    rank.signal(number)


def _schedule(rank: Rank, step: Callable[[Rank], None] | None, due: float) -> None:
    rank.step, rank.due = step, due
