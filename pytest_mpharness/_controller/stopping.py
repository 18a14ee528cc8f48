"""Stops a rank, in steps that the supervisor runs when they are due.

    stack dump (for a stuck rank only) -> stop request -> stop signal (if needed) -> SIGKILL

The stop request is a signal of the harness's own. It makes the rank unwind and clean up. The harness
therefore needs no handler for the stop signal, which keeps its normal effect if other code sends it. The real
stop signal follows if the rank replies that its own code handles it, or if the rank does not reply.

No step blocks. Each one stores the next step and its time in the ``RankHandle``.

Runs in the controller.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from .. import _system as system
from .._model.outcomes import STUCK_REASONS, StopReason
from .._system.signal_names import SIGKILL
from .._util.records import light_dataclass
from .rank_handle import RankHandle

# A rank has this many seconds to begin its stack dump.
STACK_TIMEOUT = 1.0
# A dump has no end marker, but faulthandler writes it without pausing. So it is taken to be complete after
# this many seconds of silence.
STACK_QUIET_TIME = 0.05
# Collecting the stacks of stuck ranks and of all their descendants takes at most this many seconds.
DIAGNOSIS_TIMEOUT = 6.0
# The teardown of a failed or skipped rank may wait for a peer that has gone. It gets at least these seconds.
TEARDOWN_GRACE_PERIOD = 10
# A rank has at most this many seconds to reply to the stop request.
_REPLY_TIMEOUT = 1.0
# A failed rank whose interpreter is already shutting down has at least this many seconds to exit.
_FINALIZING_TIMEOUT = 10.0
# The stop request is repeated at this interval. If a signal arrives just before a blocking call, Python does
# not run its handler until another signal interrupts that call.
_REPEAT_INTERVAL = 0.05


def teardown_grace_period(kill_after: float) -> float:
    """Return the seconds for which a teardown may run if it could be waiting for a peer in vain."""
    return max(TEARDOWN_GRACE_PERIOD, kill_after)


@light_dataclass
class StopRoutine:
    """The steps that stop a rank. It holds no state of its own, so one instance serves many ranks."""

    stop_signal: int
    kill_after: float  # the seconds between the stop request and SIGKILL

    def begin(self, rank: RankHandle, reason: StopReason) -> None:
        """Take the first step, unless the rank has ended or is already being stopped."""
        record = rank.record
        if not rank.running or record.stop_reason is not None:
            return
        record.record_stop(reason, system.now())
        if reason in STUCK_REASONS and rank.channel is not None:
            if rank.stacks is not None:
                # The part of a dump that does not fit in the pipe is lost, and the main thread comes last.
                system.pipes.widen(rank.stacks)
            rank.send_request_signal(system.signals.STACK_REQUEST)
            # Resume the rank if it is suspended. It handles the request before it runs any more code.
            rank.send_request_signal(system.signals.CONTINUE)
            _schedule(rank, self._request_stop, system.now() + STACK_TIMEOUT)
        else:
            self._request_stop(rank)

    def stacks_arrived(self, rank: RankHandle) -> None:
        """If the routine is waiting for a stack dump, go on as soon as the stack pipe has fallen silent."""
        if rank.stop_step == self._request_stop:
            rank.stop_step_at = system.now() + STACK_QUIET_TIME

    def reply_arrived(self, rank: RankHandle) -> None:
        """Make the next step due at once, because the rank has replied to the stop request."""
        if rank.record.stop_reason is not None and rank.record.signalled_at is None:
            rank.stop_step_at = system.now()

    def kill(self, rank: RankHandle) -> None:
        """Send SIGKILL, which is the last step."""
        _send_signal(rank, SIGKILL)
        if rank.running and rank.process is not None:
            # A rank from a fork server is that server's child, so the server reaps it and passes on the exit
            # code. Resume the server in case it is suspended.
            rank.process.wake_reaper()
        _schedule(rank, None, float("inf"))

    def _request_stop(self, rank: RankHandle) -> None:
        """Start the ``kill_after`` clock, and begin to ask the rank to stop."""
        now = system.now()
        # A command cannot answer a request, and SIGKILL is meant to leave no chance to clean up.
        skips_request = self.stop_signal == SIGKILL or rank.record.is_command
        timeout = 0 if skips_request else min(_REPLY_TIMEOUT, self.kill_after / 2)
        self._await_reply(rank, give_up_at=now + timeout, kill_at=now + self.kill_after)

    def _await_reply(
        self, rank: RankHandle, give_up_at: float, kill_at: float, is_repeat: bool = False
    ) -> None:
        """Repeat the request until a reply or ``give_up_at`` comes. Then send the stop signal if needed."""
        if rank.is_finalizing_mpi and rank.record.stop_reason not in STUCK_REASONS:
            # The rank has nothing left to clean up, and may be waiting for a peer in vain.
            _schedule(rank, self.kill, system.now())
            return
        reply = rank.stop_reply
        now = system.now()
        if reply is None and is_repeat:
            rank.send_request_signal(system.signals.CONTINUE)  # The rank may be suspended.
        if reply is None and now < give_up_at:
            _send_stop_request(rank)
            again = partial(self._await_reply, give_up_at=give_up_at, kill_at=kill_at, is_repeat=True)
            _schedule(rank, again, min(now + _REPEAT_INTERVAL, give_up_at))
            return
        if rank.is_finalizing and rank.record.stop_reason == "failure":
            # The rank has failed by itself and is shutting down. With PyTorch that can take seconds, and a
            # kill would turn an expected failure into a real one.
            _schedule(rank, self.kill, max(kill_at, now + _FINALIZING_TIMEOUT))
            return
        if reply is None or reply.wants_signal:
            _send_signal(rank, self.stop_signal, is_handled=reply is not None)
            if rank.record.is_command:
                rank.send_request_signal(system.signals.CONTINUE)
        _schedule(rank, partial(self._wake_handler, kill_at=kill_at), min(now + _REPEAT_INTERVAL, kill_at))

    def _wake_handler(self, rank: RankHandle, kill_at: float) -> None:
        """Send one more request to a rank that handles the stop signal itself, and schedule SIGKILL.

        The stop signal may have arrived just before a blocking call. The request interrupts that call, so
        that Python runs the rank's handler.
        """
        if rank.stop_reply is not None and rank.stop_reply.wants_signal:
            _send_stop_request(rank)
        _schedule(rank, self.kill, kill_at)


def _send_stop_request(rank: RankHandle) -> None:
    """Send the stop request, if the rank can still answer it."""
    # A rank whose channel has closed is dying, or has replaced itself with another program.
    if rank.channel is not None:
        rank.send_request_signal(system.signals.STOP_REQUEST)


def _send_signal(rank: RankHandle, number: int, *, is_handled: bool = False) -> None:
    """Send a signal that may end the rank, and record it so that the verdict can attribute the death.

    ``is_handled`` says that the rank has its own handler for the signal.
    """
    record = rank.record
    record.signalled_at = record.signalled_at or system.now()
    record.signals.add(number)
    if is_handled:
        rank.send_request_signal(number)
    else:
        rank.signal(number)


def _schedule(rank: RankHandle, step: Callable[[RankHandle], None] | None, due: float) -> None:
    rank.stop_step = step
    rank.stop_step_at = due
