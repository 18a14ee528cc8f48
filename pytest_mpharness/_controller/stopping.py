"""The stop routine, as steps that the supervisor runs when they are due.

    timeout -> stacks -> request -> (soft signal) -> SIGKILL

The request lets a rank unwind and clean up without a handler on the soft signal. That signal follows
if the rank's own code handles it, or if the rank is in no state to answer.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from .. import _system as system
from .._model.outcomes import StopReason
from .._system.signal_names import SIGKILL
from .._util.records import record
from .rank_handle import Rank

STACK_PATIENCE = 1.0  # for a dump to begin
_STACK_QUIET = 0.05  # a dump has no end mark, but faulthandler writes it without a pause
_ANSWER_PATIENCE = 1.0
_FINALIZING_PATIENCE = 10.0
# Python runs no handler for a signal that comes just before a blocking call, until another one comes.
_REPEAT = 0.05


@record
class StopRoutine:
    stop_signal: int
    kill_after: float

    def begin(self, rank: Rank, reason: StopReason) -> None:
        history = rank.history
        if not rank.running or history.stop_reason is not None:
            return
        history.note_stop(reason, system.now())
        if reason == "timeout" and rank.channel is not None:
            if rank.stacks is not None:
                system.pipes.widen(rank.stacks)  # what does not fit is lost, and the main thread comes last
            rank.request(system.signals.STACK_REQUEST)
            rank.request(system.signals.CONTINUE)  # a suspended rank takes the request before it moves on
            _schedule(rank, self._request, system.now() + STACK_PATIENCE)
        else:
            self._request(rank)

    def stacks_arrived(self, rank: Rank) -> None:
        if rank.step == self._request:
            rank.due = system.now() + _STACK_QUIET

    def answer_arrived(self, rank: Rank) -> None:
        if rank.history.stop_reason is not None and rank.history.signalled_at is None:
            rank.due = system.now()

    def kill(self, rank: Rank) -> None:
        _send(rank, SIGKILL)
        if rank.running and rank.process is not None:
            rank.process.wake_reaper()
        _schedule(rank, None, float("inf"))

    def _request(self, rank: Rank) -> None:
        now = system.now()
        is_blunt = self.stop_signal == SIGKILL or rank.history.is_command
        patience = 0 if is_blunt else min(_ANSWER_PATIENCE, self.kill_after / 2)
        self._await_answer(rank, give_up_at=now + patience, kill_at=now + self.kill_after)

    def _await_answer(self, rank: Rank, give_up_at: float, kill_at: float, is_repeat: bool = False) -> None:
        answer, now = rank.stop_answer, system.now()
        if answer is None and is_repeat:
            rank.request(system.signals.CONTINUE)  # it may be suspended
        if answer is None and now < give_up_at:
            _ask(rank)
            again = partial(self._await_answer, give_up_at=give_up_at, kill_at=kill_at, is_repeat=True)
            _schedule(rank, again, min(now + _REPEAT, give_up_at))
            return
        if rank.is_finalizing and rank.history.stop_reason == "failure":
            # With PyTorch that can take seconds, and a kill would turn an expected failure into a real one.
            _schedule(rank, self.kill, max(kill_at, now + _FINALIZING_PATIENCE))
            return
        if answer is None or answer.wants_signal:
            _send(rank, self.stop_signal, is_handled=answer is not None)
            if rank.history.is_command:
                rank.request(system.signals.CONTINUE)
        _schedule(rank, partial(self._nudge, kill_at=kill_at), min(now + _REPEAT, kill_at))

    def _nudge(self, rank: Rank, kill_at: float) -> None:
        """The rank's own handler can miss its moment in the same way."""
        if rank.stop_answer is not None and rank.stop_answer.wants_signal:
            _ask(rank)
        _schedule(rank, self.kill, kill_at)


def _ask(rank: Rank) -> None:
    if rank.channel is not None:  # else it is dying, or has replaced itself with another program
        rank.request(system.signals.STOP_REQUEST)


def _send(rank: Rank, number: int, *, is_handled: bool = False) -> None:
    history = rank.history
    history.signalled_at = history.signalled_at or system.now()
    history.signals.add(number)
    (rank.request if is_handled else rank.signal)(number)


def _schedule(rank: Rank, step: Callable[[Rank], None] | None, due: float) -> None:
    rank.step, rank.due = step, due
