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
from .._util.records import light_dataclass
from .rank_handle import RankHandle

STACK_TIMEOUT = 1.0  # for a dump to begin
_STACK_QUIET = 0.05  # a dump has no end mark, but faulthandler writes it without a pause
_ANSWER_TIMEOUT = 1.0
_FINALIZING_TIMEOUT = 10.0
# Python runs no handler for a signal that comes just before a blocking call, until another one comes.
_REPEAT = 0.05


@light_dataclass
class StopRoutine:
    stop_signal: int
    kill_after: float

    def begin(self, rank: RankHandle, reason: StopReason) -> None:
        record = rank.record
        if not rank.running or record.stop_reason is not None:
            return
        record.record_stop(reason, system.now())
        if reason == "timeout" and rank.channel is not None:
            if rank.stacks is not None:
                system.pipes.widen(rank.stacks)  # what does not fit is lost, and the main thread comes last
            rank.send_request_signal(system.signals.STACK_REQUEST)
            rank.send_request_signal(
                system.signals.CONTINUE
            )  # a suspended rank takes the request before it moves on
            _schedule(rank, self._request, system.now() + STACK_TIMEOUT)
        else:
            self._request(rank)

    def stacks_arrived(self, rank: RankHandle) -> None:
        if rank.step == self._request:
            rank.due = system.now() + _STACK_QUIET

    def reply_arrived(self, rank: RankHandle) -> None:
        if rank.record.stop_reason is not None and rank.record.signalled_at is None:
            rank.due = system.now()

    def kill(self, rank: RankHandle) -> None:
        _send(rank, SIGKILL)
        if rank.running and rank.process is not None:
            rank.process.wake_reaper()
        _schedule(rank, None, float("inf"))

    def _request(self, rank: RankHandle) -> None:
        now = system.now()
        is_blunt = self.stop_signal == SIGKILL or rank.record.is_command
        timeout = 0 if is_blunt else min(_ANSWER_TIMEOUT, self.kill_after / 2)
        self._await_reply(rank, give_up_at=now + timeout, kill_at=now + self.kill_after)

    def _await_reply(
        self, rank: RankHandle, give_up_at: float, kill_at: float, is_repeat: bool = False
    ) -> None:
        reply, now = rank.stop_reply, system.now()
        if reply is None and is_repeat:
            rank.send_request_signal(system.signals.CONTINUE)  # it may be suspended
        if reply is None and now < give_up_at:
            _ask(rank)
            again = partial(self._await_reply, give_up_at=give_up_at, kill_at=kill_at, is_repeat=True)
            _schedule(rank, again, min(now + _REPEAT, give_up_at))
            return
        if rank.is_finalizing and rank.record.stop_reason == "failure":
            # With PyTorch that can take seconds, and a kill would turn an expected failure into a real one.
            _schedule(rank, self.kill, max(kill_at, now + _FINALIZING_TIMEOUT))
            return
        if reply is None or reply.wants_signal:
            _send(rank, self.stop_signal, is_handled=reply is not None)
            if rank.record.is_command:
                rank.send_request_signal(system.signals.CONTINUE)
        _schedule(rank, partial(self._nudge, kill_at=kill_at), min(now + _REPEAT, kill_at))

    def _nudge(self, rank: RankHandle, kill_at: float) -> None:
        """The rank's own handler can miss its moment in the same way."""
        if rank.stop_reply is not None and rank.stop_reply.wants_signal:
            _ask(rank)
        _schedule(rank, self.kill, kill_at)


def _ask(rank: RankHandle) -> None:
    if rank.channel is not None:  # else it is dying, or has replaced itself with another program
        rank.send_request_signal(system.signals.STOP_REQUEST)


def _send(rank: RankHandle, number: int, *, is_handled: bool = False) -> None:
    record = rank.record
    record.signalled_at = record.signalled_at or system.now()
    record.signals.add(number)
    (rank.send_request_signal if is_handled else rank.signal)(number)


def _schedule(rank: RankHandle, step: Callable[[RankHandle], None] | None, due: float) -> None:
    rank.step, rank.due = step, due
