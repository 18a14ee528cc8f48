"""Runs the ranks of one launch one step at a time, as a run's plan says.

The supervisor calls ``serve`` where it would otherwise block. Each time that all threads have come to rest,
the scheduler does the first of these that is possible:

1. It lets a deferred call go on, such as a child's exit.
2. It lets each waiting thread try again, in case the last step has freed what it waits for.
3. It has the plan's chooser pick one of the actors that are at points, unless all of them are put aside.
4. It moves the clock to the earliest end of a sleep, a timed wait or a pause.
5. It reports a deadlock.

Once the group's verdict is decided, or a stop has begun, all calls go on at once. The ranks are then stopped
and cleaned up like those of any other group.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from .. import _system as system
from .._controller import interrupts, timers
from .._controller.groups import Group
from .._controller.rank_handle import RankHandle
from .._controller.terminal import TerminalBroker
from .._model.option_table import DEFAULTS
from .._model.outcomes import StuckBecause
from .._model.timeline import Event
from .._protocol.messages import ExploreSetting
from .._protocol.scheduling import CallsAreHeld, CannotHoldCalls
from .._system import private_fds
from .._system.linux_proc import BlockingCall
from .._system.linux_seccomp import Listener
from . import limits, outside_events, table
from .clock import Clock
from .deadlocks import RUNS_WITHOUT_POINT, describe_waits, wait_only_for_each_other
from .dispatcher import Dispatcher
from .fairness import Fairness
from .idle_time import IdleTime
from .shared_things import SharedThings
from .stepper import Stepper
from .steps import Actor, Step
from .strategies import RunPlan
from .system_calls import PointReader
from .threads import RankThreads, Thread, all_threads, blocked_threads
from .waiters import Waiters

# `serve` returns after this many seconds at the latest, so that the supervisor can act on its deadlines.
_SERVING_TIME = 0.02
# No event tells the scheduler that a thread has blocked, so it looks at this interval.
_POLL_INTERVAL = 0.001
# The scheduler waits at most this long for the test's other threads and processes to come to rest, and defers
# a call for at most this long while a thread computes.
_MAX_WAIT_FOR_REST = 0.25
# Even when real time must pass, a sleep or a whole pause takes at most this many real seconds.
_MAX_REAL_SLEEP = 1.0
# Deadlines that are this close, in nanoseconds, count as equal. Ranks that run at the same time, as they do
# before their first points, read the clock in an order that differs between runs.
_SAME_TIME = 45_000
# A pause also ends after this many steps of the other ranks, so that a fast poller cannot use up the run.
_MAX_STEPS_IN_PAUSE = 5000


class RunScheduler:
    """Schedules one run.

    Attributes:
        refusal: Why the system cannot hold the ranks' calls, if that is so.
        waits: What each rank was waiting for, if the run has ended in a deadlock or at a limit.
        advice: What the user can do about the limit that has ended the run, if one has.
        has_timed_out: Whether the run has ended at its timeout or at another limit.
    """

    def __init__(
        self, plan: RunPlan, things: SharedThings, outsiders: outside_events.Outsiders, *, is_for_report: bool
    ) -> None:
        """With ``is_for_report``, the run records source lines, and the processes' state in a deadlock."""
        self.rank_setting: ExploreSetting = "steps with stacks" if is_for_report else "steps"
        self.wants_snapshots = True
        self.refusal: str | None = None
        self.waits: dict[int, str] = {}
        self.advice = ""
        self.has_timed_out = False
        self.group: Group | None = None
        self._chooser = plan.chooser
        self._things = things
        self._outsiders = outsiders
        self._is_for_report = is_for_report
        self._clock = Clock()
        reader = PointReader(things)
        self._dispatcher = Dispatcher(reader, self._clock)
        self._stepper = Stepper(
            self._dispatcher, reader, things, self._clock, plan.fault, finds_places=is_for_report
        )
        self._ranks = self._dispatcher.ranks
        self._fairness = Fairness()
        self._terminal: TerminalBroker
        self._cpu_limit = limits.CpuLimit()
        self._may_have_killed = False  # A held thread may have been killed since all were last at rest.
        self._has_signals = False  # A signal may have been sent, which a sleeping thread must get to handle.
        self._waiters = Waiters()
        self._idle = IdleTime(self._clock, self._waiters)
        self._pause_began_at = 0.0  # in real time
        self._steps_before_pause = 0

    @property
    def steps(self) -> list[Step]:
        return self._stepper.steps

    def attach(self, group: Group, terminal: TerminalBroker) -> None:
        self.group = group
        self._terminal = terminal
        group.supervisor.add_listeners(
            {CallsAreHeld: self._take_listener, CannotHoldCalls: self._take_refusal}
        )
        group.call_when_closed(self._close)

    def _take_listener(self, rank: RankHandle, message: CallsAreHeld) -> None:
        self._dispatcher.add(RankThreads(rank, Listener(message.files[0]), message))

    def _take_refusal(self, rank: RankHandle, message: CannotHoldCalls) -> None:
        self.refusal = message.reason

    def _close(self) -> None:
        private_fds.close(*(rank.listener.file for rank in self._ranks))

    def add_steps_to_records(self) -> None:
        """Give each rank's record its steps, for the timeline."""
        assert self.group is not None
        for number, step in enumerate(self.steps, 1):
            text = f"step {number}: {table.describe(step)}" + (f" at {step.place}" if step.place else "")
            self.group.records[step.actor.rank].step_events.append(Event(step.at, text))

    def before_timeout(self) -> None:
        if not self.waits:
            self.waits = describe_waits(self._ranks, self.steps)
            self.has_timed_out = True
            if any(RUNS_WITHOUT_POINT in text for text in self.waits.values()):
                self.advice = limits.SPINNING_ADVICE

    def run_freely(self, seconds: float) -> None:
        end = system.now() + seconds
        with interrupts.held():
            self._dispatcher.let_all_run()
            while self._dispatcher.has_clients() and system.now() < end:
                self._dispatcher.receive(max(0, end - system.now()))

    def serve(self, supervisor_fd: int, *, is_reply_due: bool) -> None:
        group = self.group
        assert group is not None
        dispatcher = self._dispatcher
        is_stopping = any(record.stop_reason for record in group.records)
        is_over = is_stopping or (not group.launching and group.is_decided())
        at_prompt = self._terminal.rank_at_prompt()
        dispatcher.unscheduled_rank = None if at_prompt is None else at_prompt.record.rank
        end = system.now() + _SERVING_TIME
        with interrupts.held():
            if is_over:
                dispatcher.let_all_run()
            elif not dispatcher.has_started and not group.launching and group.all_loaded():
                dispatcher.start()
                self._idle.restart()
            is_scheduling = dispatcher.has_started and not is_over and at_prompt is None
            seconds = 0.0
            while system.now() < end:
                has_received, is_supervisor_needed = dispatcher.receive(seconds, supervisor_fd)
                if is_supervisor_needed:
                    break
                seconds = _POLL_INTERVAL if is_scheduling else _SERVING_TIME
                # A thread whose call has just been answered is known to be running.
                is_worth_looking = not has_received or dispatcher.has_held_last_call
                if is_scheduling and is_worth_looking and not self._advance(supervisor_fd, is_reply_due):
                    return
            if is_scheduling:
                self._check_limits()

    def _check_limits(self) -> None:
        """End a run that has reached a limit, or release a call that a busy thread has delayed for long."""
        assert self.group is not None
        has_default_timeout = self.group.options.timeout == DEFAULTS.timeout
        if self._dispatcher.has_unreadable_process:
            self._end_run("the search cannot follow a process", limits.UNREADABLE_PROCESS)
        elif len(self.steps) >= limits.MAX_STEPS:
            self._end_run("the run never stops reaching points", limits.TOO_MANY_STEPS)
        elif has_default_timeout and self._cpu_limit.has_passed(self._ranks):
            self._end_run("the run does not reach its next point", limits.NO_NEXT_POINT)
        elif self._idle.seconds() > _MAX_WAIT_FOR_REST:
            self._let_a_deferred_call_run()

    def _end_run(self, reason: str, advice: str = "") -> None:
        """Stop the ranks as if they had timed out, and have the report give this reason instead."""
        assert self.group is not None
        self.waits = describe_waits(self._ranks, self.steps)
        self.advice = advice
        self.has_timed_out = bool(advice)
        self.wants_snapshots = self._is_for_report or self.has_timed_out
        for rank in self._ranks:
            if rank.number in self.waits:
                rank.handle.record.stuck_because = StuckBecause(reason, self.waits[rank.number])
        self.group.supervisor.stop(self.group.ranks, "timeout")

    def _advance(self, supervisor_fd: int, is_reply_due: bool) -> bool:
        """Do the next thing, if all threads are at rest. Return False if that has ended the run."""
        blocked = self._blocked_threads()
        if blocked is None or any(self._dispatcher.receive(0, supervisor_fd)):
            return True
        self._may_have_killed = False
        self._stepper.finish()
        if self._let_a_deferred_call_run() or self._let_a_thread_retry():
            return True

        for rank in self._ranks:
            rank.name_actors(self._things.pid_names)
        self._end_pause_if_due()
        held = [thread for thread in all_threads(self._unpaused_ranks()) if thread.call is not None]
        due = _first_to_wake(held)
        if self._choose(held, due):
            return True
        if due is None or due.deadline > self._clock.now:
            self._fairness.start_new_round()
            if self._choose(held, due):
                return True
        return self._let_time_pass(due, blocked, is_reply_due)

    def _unpaused_ranks(self) -> list[RankThreads]:
        return [rank for rank in self._ranks if rank.number != self._stepper.paused_rank]

    def _outside_threads(self) -> list[int]:
        return self._outsiders.threads({rank.pid for rank in self._ranks})

    def _blocked_threads(self) -> dict[Thread, BlockingCall] | None:
        """Return the result of ``blocked_threads``, but None while a server may be answering one of them."""
        blocked = blocked_threads(self._ranks, checks_held=self._may_have_killed)
        may_be_answered = blocked and any(map(outside_events.may_wait_for_other_programs, blocked.values()))
        servers = (
            self._outside_threads() if may_be_answered and self._idle.seconds() < _MAX_WAIT_FOR_REST else []
        )
        if not servers:
            return blocked
        if outside_events.is_any_running(servers):
            return None
        return blocked_threads(self._ranks, checks_held=self._may_have_killed)

    def _let_a_deferred_call_run(self) -> bool:
        for thread in all_threads(self._ranks):
            if thread.call is not None and thread.point is None and thread.question is None:
                thread.rank.listener.let_run(thread.take_call())
                self._may_have_killed = self._has_signals = True
                self._idle.restart()
                return True
        return False

    def _let_a_thread_retry(self) -> bool:
        if self._waiters.has_one_gone_on():
            self._idle.restart()  # It may have freed another thread.
        with_sleepers = self._has_signals or self._has_timers()
        return self._waiters.release_next(self._unpaused_ranks(), with_sleepers=with_sleepers)

    def _has_timers(self) -> bool:
        return any(rank.processes_with_timers for rank in self._ranks)

    def _choose(self, held: list[Thread], due: Thread | None) -> bool:
        """Take a step of one of the actors that are not put aside, and return False if there is none.

        ``due`` is the thread whose sleep or timed wait ends first.
        """
        # A sleep must not end before an earlier deadline, or before a real timer.
        latest_end = 0
        if due is not None and not self._has_timers():
            latest_end = max(due.deadline, self._clock.now) + _SAME_TIME
        threads: dict[Actor, Thread] = {}
        points = {}
        for thread in held:
            actor, point = thread.actor, thread.point
            is_too_early = point is not None and point.seconds and thread.deadline > latest_end
            if actor is not None and point is not None and not is_too_early:
                threads[actor] = thread
                points[actor] = point
        self._fairness.may_have_deadlines = any(thread.watches_clock for thread in all_threads(self._ranks))
        offered = self._fairness.offered(points)
        if offered:
            self._step(threads[self._chooser.choose(offered)], tuple(sorted(offered)))
        return bool(offered)

    def _step(self, thread: Thread, choices: tuple[Actor, ...]) -> None:
        step = self._stepper.take(thread, choices)
        if step.fault == "pauses":
            self._pause_began_at = system.now()
            self._steps_before_pause = len(self.steps)
        else:
            self._clock.advance_for_step(
                self._fairness.record(step.actor, step.point, was_chosen=bool(choices))
            )
        self._may_have_killed = step.fault == "kills"
        self._cpu_limit = limits.CpuLimit()
        self._idle.restart()

    def _end_pause_if_due(self) -> None:
        stepper = self._stepper
        if stepper.paused_rank is not None:
            steps_in_pause = len(self.steps) - self._steps_before_pause
            if self._clock.now >= stepper.pause_end or steps_in_pause >= _MAX_STEPS_IN_PAUSE:
                self._clock.advance_to(stepper.pause_end)
                stepper.paused_rank = None
                self._idle.restart()

    def _let_time_pass(
        self, due: Thread | None, blocked: Mapping[Thread, BlockingCall], is_reply_due: bool
    ) -> bool:
        """Move on to the end of the wait of ``due``, or of the pause. Return False after a deadlock."""
        is_paused = self._stepper.paused_rank is not None
        deadline = self._stepper.pause_end if is_paused else math.inf
        if due is not None and due.deadline <= deadline:
            deadline = due.deadline
        else:
            due = None

        outsiders = self._outside_threads()
        if self._has_spent_real_time(due):
            needs_real_time = False
        elif is_reply_due or timers.are_paused() or self._has_timers():
            needs_real_time = True
        elif deadline == math.inf and wait_only_for_each_other(self._ranks, self.steps):
            needs_real_time = False
        else:
            may_wake_by_itself = outside_events.may_wake_by_itself(self._ranks, blocked)
            needs_real_time = may_wake_by_itself or outside_events.may_any_act(outsiders)

        progress = self._idle.wait_until(
            deadline, needs_real_time=needs_real_time, has_outsiders=bool(outsiders)
        )
        if progress == "deadlock":
            self._end_run("deadlock")
        elif progress == "reached" and due is not None:
            self._step(due, ())
        elif progress == "reached":
            self._clock.advance_to(self._stepper.pause_end)
            self._end_pause_if_due()
        return progress != "deadlock"

    def _has_spent_real_time(self, due: Thread | None) -> bool:
        """Return whether the pause, or the sleep of ``due``, has taken as much real time as it may."""
        if self._stepper.paused_rank is not None and system.now() - self._pause_began_at > _MAX_REAL_SLEEP:
            return True
        is_sleep = due is not None and due.point is not None and not self._has_timers()
        return is_sleep and self._idle.seconds() > _MAX_REAL_SLEEP


def _first_to_wake(held: list[Thread]) -> Thread | None:
    """Return the thread whose sleep or timed wait ends first. A sleep of no length is an ordinary point."""
    timed = [thread for thread in held if thread.deadline and (thread.point is None or thread.point.seconds)]
    first_end = min((thread.deadline for thread in timed), default=0)
    ending_first = [thread for thread in timed if thread.deadline <= first_end + _SAME_TIME]
    return min(ending_first, key=lambda thread: thread.actor or Actor(0), default=None)
