"""Carries out the steps that the scheduler chooses, injects the run's fault, and records what happens."""

from __future__ import annotations

import contextlib
import errno

from .. import _system as system
from .._protocol.scheduling import SLEEP_CALLS, TIME_IS_UP
from .._system import linux_proc
from .._system.signal_names import SIGKILL
from .._util.unpatched import os
from . import source_lines
from .clock import Clock, modification_times, nanoseconds
from .deadlocks import LOCKING_VERBS
from .dispatcher import Dispatcher, can_skip_sleep
from .shared_things import SharedThings
from .steps import PAUSE_SECONDS, TIME_OUT, Actor, Fault, Point, Step, fault_applies
from .system_calls import SET_TIMES, PointReader, sleep_point
from .threads import RankThreads, Thread

_MAX_PLACED_STEPS = 2000  # Later steps get no source line, since the table would leave most of them out.


class Stepper:
    """Takes the steps of one run.

    Attributes:
        paused_rank: The rank that a pause is holding, until the simulated time ``pause_end``.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        reader: PointReader,
        things: SharedThings,
        clock: Clock,
        fault: Fault | None,
        *,
        finds_places: bool,
    ) -> None:
        self.steps: list[Step] = []
        self.paused_rank: int | None = None
        self.pause_end = 0
        self._dispatcher = dispatcher
        self._reader = reader
        self._things = things
        self._clock = clock
        self._fault = fault
        self._finds_places = finds_places
        self._possible_faults = 0  # how many points the fault's rank has passed at which the fault applies
        self._unfinished: Thread | None = None  # the thread of the last step, until `finish` is called
        self._modification_times: dict[str, int | None] = {}  # for the files that the last step may change
        self._clock_at_step = 0

    def take(self, thread: Thread, choices: tuple[Actor, ...]) -> Step:
        """Let a thread pass its point, or end its timed wait. ``choices`` are the offered actors."""
        assert thread.actor is not None
        assert thread.call is not None
        step = Step(thread.actor, self._current_point(thread), choices, thread.role)
        if self._finds_places and len(self.steps) < _MAX_PLACED_STEPS:
            step.place = source_lines.place_of(thread, self._dispatcher)
        step.at = system.now()
        step.fault = self._fault_at(step)
        self.steps.append(step)
        if step.fault == "pauses":
            self.paused_rank = thread.rank.number
            self.pause_end = self._clock.now + nanoseconds(PAUSE_SECONDS)
        elif step.fault == "kills":
            thread.rank.handle.record.injected_fault = "kill"
            _kill(thread.rank)
        elif step.fault == "errors":
            thread.rank.handle.record.injected_fault = "full disk"
            thread.rank.listener.fail(thread.take_call(), errno.ENOSPC)
        else:
            self._let_pass(thread, step)
        return step

    def finish(self) -> None:
        """Record what has come of the last step. Call this once all threads are at rest again."""
        thread, self._unfinished = self._unfinished, None
        if thread is None:
            return
        step, call = thread.last_step, thread.last_call
        assert step is not None
        assert call is not None
        self._clock.stamp_changed_files(self._modification_times, self._clock_at_step)
        if thread.is_waiting_at_last_step():
            step.outcome = "waits"
        elif call.name in ("flock", "fcntl") and step.point.verb in LOCKING_VERBS:
            # Only a thread that is held again is sure not to have taken the lock and released it.
            is_busy = thread.call is not None and not linux_proc.holds_lock(thread.tid, call.args[0])
            step.outcome = "busy" if is_busy else ""

    def _current_point(self, thread: Thread) -> Point:
        """Describe the thread's call again, since other steps may have changed what it will find."""
        assert thread.call is not None
        if thread.point is None:
            assert thread.question is not None
            return Point(TIME_OUT, f"after {sleep_point(thread.question.duration / 1e9).target}")
        if thread.question is not None or thread.call.name in SLEEP_CALLS:
            return thread.point
        return self._reader.of_call(thread, thread.call) or thread.point

    def _fault_at(self, step: Step) -> str:
        """Return the mode of the run's fault if it strikes at this step, or else an empty string."""
        fault = self._fault
        if fault is None or step.actor.rank != fault.rank or not fault_applies(fault.mode, step.point):
            return ""
        position = self._possible_faults
        self._possible_faults += 1
        # The disk stays full from then on. A single error would not be enough, because Python writes its
        # buffer again as it closes the file.
        strikes = position >= fault.position if fault.mode == "errors" else position == fault.position
        return fault.mode if strikes else ""

    def _let_pass(self, thread: Thread, step: Step) -> None:
        """Let the thread's call go on, and remember what ``finish`` needs to know about it."""
        self._modification_times = modification_times(
            filter(self._things.shared_path, _changed_paths(step.point))
        )
        self._clock.advance_to(thread.deadline)
        self._clock_at_step = self._clock.now

        listener = thread.rank.listener
        is_question = thread.question is not None
        call = thread.take_call()
        thread.last_step, thread.last_call = step, call
        self._unfinished = thread
        if is_question:
            listener.answer(call, TIME_IS_UP)
        elif call.name in SLEEP_CALLS and can_skip_sleep(call):
            listener.answer(call, 0)
        else:
            thread.is_really_sleeping = call.name in SLEEP_CALLS
            listener.let_run(call)


def _changed_paths(point: Point) -> list[str]:
    """Return the paths to which the kernel may give the current time, if it carries out the call."""
    paths = [thing for thing in point.things if thing.startswith("/")]
    if not point.changes or point.verb == SET_TIMES:
        return []
    folders = [os.path.dirname(path) for path in paths]
    if point.verb in ("rename", "link"):
        return folders  # The file keeps its time under its new name.
    return [*paths, *folders, *(os.path.realpath(path) for path in paths if os.path.islink(path))]


def _kill(rank: RankThreads) -> None:
    """Kill a rank with all of its descendants, since the point may be that of a child which does its work."""
    if rank.handle.children is not None:
        rank.handle.children.record_signal_to_all()
    pids = frozenset(rank.pids)
    for pid in rank.oldest_first(pids):
        with contextlib.suppress(ProcessLookupError):
            system.signalling.send_signal(pid, SIGKILL, has_our_tag=pids.__contains__)
