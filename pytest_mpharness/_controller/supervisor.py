"""The event loop that watches ranks. It waits for their messages, exits and deadlines together.

The supervisor writes what it learns to each rank's record, passes other messages to listeners, and runs the
steps of the stop routine. The only decision that it makes is to stop ranks that are late, whose channel is
broken, or whose child has failed. ``Group`` holds the rest of the policy.

The supervisor has no thread, because a thread in the controller would make every later fork unsafe. It runs
in whichever thread calls ``run_until``. If no thread does, ``timers`` runs it from a signal handler at its
deadline. Several threads may wait at once: one blocks on the selector, and the others on a condition variable
whose lock guards the supervisor's state.

Runs in the controller.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from .. import _system as system
from .._model.outcomes import STUCK_REASONS, StopReason
from .._protocol.messages import ExploreSetting, Request
from .._system import private_fds
from .._system.children import ChildFiles, Lost, Process, Starter
from .._util import unpatched
from .._util.callbacks import noop
from .._util.unpatched import selectors
from . import interrupts, leaks, timers
from .output import LiveOutput
from .pauses import Pauses
from .rank_handle import RankHandle
from .stopping import StopRoutine, teardown_grace_period

__tracebackhide__ = True

# A selector cannot wait for a regular file to grow, so live output is polled at this interval.
_LIVE_OUTPUT_INTERVAL = 0.05
_OUTPUT_TIMING_INTERVAL = 0.005
# A dying rank's exit code is assumed to arrive within this many seconds after its channel has closed.
_EXIT_LAG = 0.5

# A listener is called with a rank and its message as soon as that has been read. It may call `run_until`.
Listener = Callable[[RankHandle, Any], None]


class Scheduler(Protocol):
    """Holds the ranks of a search at their points. The supervisor gives it the time in which it would block.

    Attributes:
        rank_setting: The value of ``StartJob.explore``.
        wants_snapshots: Whether to record the state of the ranks' processes if they are stuck.
    """

    rank_setting: ExploreSetting
    wants_snapshots: bool

    def serve(self, supervisor_fd: int, *, is_reply_due: bool) -> None:
        """Serve the ranks for a moment, or until ``supervisor_fd`` is readable.

        ``is_reply_due`` says that the controller will soon answer a rank of its own accord.
        """

    def before_timeout(self) -> None:
        """Record what the ranks are waiting for, because they are about to be stopped as stuck."""

    def run_freely(self, seconds: float) -> None:
        """Stop holding any call, and serve the calls for this long, or until no process is left."""


class Supervisor:
    """Starts, watches and reaps a set of ranks."""

    def __init__(
        self,
        routine: StopRoutine,
        deadline: float = math.inf,
        live_output: LiveOutput = "off",
        idle: dict[int, RankHandle] | None = None,
        *,
        times_output: bool = False,
    ) -> None:
        self.ranks: list[RankHandle] = []
        self.deadline = deadline  # Ranks that still run at this time are stopped as timed out.
        self.scheduler: Scheduler | None = None  # `launch` sets this for a run of a search.
        self._pauses = Pauses()
        self._listeners: dict[type, Listener] = {}  # the listener for each type of message
        self._before_waiting: Callable[[], float] = lambda: math.inf  # See `add_listeners`.
        self.idle = {} if idle is None else idle  # Persistent ranks are put here when their job is done.
        self._inbox: deque[tuple[RankHandle, object]] = deque()  # messages that await their listeners
        self._routine = routine
        self._live_output = live_output
        self._times_output = times_output  # Whether to record when output is written, for the timeline.
        self._pid = system.getpid()
        self._running: list[RankHandle] = []
        self._condition = threading.Condition()
        self._selecting = False  # A thread is blocked on the selector.
        self._was_woken = False  # The wake-up pipe has unread bytes.
        # This has one item for each active call of `run_until`. It is a list and not a counter, because
        # append and pop are atomic without the lock.
        self._waiters: list[None] = []
        # The selector and the wake-up pipe are open only while there are ranks to watch.
        self._selector: selectors.BaseSelector | None = None
        self._wake_read: Any = None
        self._wake_write: Any = None

    def add_listeners(
        self, listeners: Mapping[type, Listener], before_waiting: Callable[[], float] | None = None
    ) -> None:
        """Pass messages of these types to these functions.

        ``before_waiting`` is called each time the supervisor is about to block, and returns the latest time
        at which to call it again. A supervisor has at most one such function.
        """
        self._listeners.update(listeners)
        if before_waiting is not None:
            self._before_waiting = before_waiting

    def start(
        self, starter: Starter, tags: Sequence[int], prepare: Callable[[RankHandle], object] = noop
    ) -> None:
        """Start one rank for each process tag. ``prepare`` is called with each before its files are opened.

        The files of all ranks are opened first, so that no work comes between two forks. After each fork,
        this process has to copy every memory page that it writes to.

        If this raises, the earlier ranks may be running, and the later ones are recorded as never created.
        """
        with interrupts.held(), self._condition:
            opened: dict[RankHandle, ChildFiles] = {}
            try:
                for tag in tags:
                    rank = self.add_unstarted()
                    self._open_selector()
                    prepare(rank)
                    opened[rank] = rank.open(tag)
            except BaseException:
                rank.abandon()
                raise
            finally:
                self._create_processes(opened, starter)

    def _create_processes(self, opened: Mapping[RankHandle, ChildFiles], starter: Starter) -> None:
        """Create a process for each opened rank, and watch it. Abandon the ranks that do not get one."""
        try:
            processes = starter(list(opened.values()))
            for rank, process in zip(opened, processes, strict=False):
                rank.process = process
        finally:
            for rank in opened:
                if rank.process is None:
                    rank.abandon()
                else:
                    rank.attach_process()
                    self._watch(rank)

    def resume(self, index: int) -> RankHandle:
        """Take a persistent rank out of ``idle``, and watch it again. It still waits for a ``StartJob``."""
        with interrupts.held(), self._condition:
            self._open_selector()
            rank = self.idle.pop(index)
            rank.record.started_at = system.now()
            rank.record.has_died_idle = rank.has_died()
            self.ranks.append(rank)
            self._watch(rank)
        return rank

    def adopt(self, process: Process) -> None:
        """Add a process that other code has started, so that the stop routine can end it."""
        with interrupts.held(), self._condition:
            self._open_selector()
            rank = self.add_unstarted()
            rank.adopt(process)
            self._watch(rank)

    def add_unstarted(self) -> RankHandle:
        """Add and return a rank that has no process. It counts as ended unless it is given one."""
        rank = RankHandle(len(self.ranks), self._live_output)
        rank.record.ended_at = system.now()
        self.ranks.append(rank)
        return rank

    def set_deadline(self, deadline: float) -> None:
        """Replace the deadline. Pauses that came before this call do not extend the new one."""
        self.deadline, self._pauses = deadline, Pauses()

    def is_past_deadline(self, moment: float) -> bool:
        """Return whether ``moment`` has reached the deadline, after extending the deadline by any pauses."""
        if moment >= self.deadline:
            self.deadline += self._pauses.take()
        return moment >= self.deadline

    def all_ended(self) -> bool:
        return not self._running

    def run_until(self, done: Callable[[], bool], until: float = math.inf) -> bool:
        """Supervise the ranks until ``done()`` returns true, and then return True.

        Return False if the time ``until`` comes first, or if no rank is left running. ``done`` is called with
        the lock held, after all pending events and messages have been handled.
        """
        if system.getpid() != self._pid:
            raise RuntimeError("only the process that launched a group can wait for it or signal it")
        self._waiters.append(None)
        try:
            with self._condition:
                while True:
                    if self._selector is not None:
                        with interrupts.held():
                            self._handle_events()
                    while self._inbox:
                        rank, message = self._inbox.popleft()
                        self._listeners[type(message)](rank, message)
                    if done():
                        return True
                    if system.now() >= until or not self._running:
                        return False
                    due = self._before_waiting()
                    if self.scheduler is not None:
                        assert self._selector is not None
                        selector: Any = self._selector
                        self.scheduler.serve(selector.fileno(), is_reply_due=due != math.inf)
                        due = 0
                    self._wait(min(until, due))
        finally:
            self._waiters.pop()

    def has_waiters(self) -> bool:
        """Return whether any thread is inside ``run_until``."""
        return bool(self._waiters)

    def service(self) -> None:
        """Handle pending events without blocking, unless a thread is already supervising.

        This is how ranks are served while the controller is busy elsewhere. It may run in a signal handler.
        """

        def finish_pass() -> bool:
            # This pass never blocks, so `run_until` would not call the function itself.
            self._before_waiting()
            return True

        if not self.has_waiters():
            self.run_until(finish_pass)

    def poll(self) -> None:
        """Handle pending events, and wait briefly for the exit of any rank whose channel has just closed."""

        def caught_up() -> bool:
            return all(rank.hung_up_at + _EXIT_LAG < system.now() for rank in self._running)

        self.run_until(lambda: True)
        if not caught_up():
            self.run_until(caught_up, system.now() + _EXIT_LAG)

    def signal(self, rank: RankHandle, number: int, *, to_group: bool = False) -> None:
        """Send a signal for the user. A death that it causes does not count as a stop by the harness."""
        with self._condition:
            self.poll()
            rank.was_signalled = True
            if to_group:
                rank.signal_process_group(number)
            else:
                rank.signal(number)

    def reply(self, rank: RankHandle, request: Request, value: object, fds: Sequence[int] = ()) -> None:
        """Reply to a request from outside a listener.

        This takes the lock, because another thread may be closing the rank's channel.
        """
        with self._condition:
            rank.reply(request, value, fds)

    def wake(self) -> None:
        """Make the threads in ``run_until`` check their conditions again."""
        with self._condition:
            self._wake()

    def stop(self, ranks: Iterable[RankHandle], reason: StopReason) -> None:
        """Begin to stop the ranks. The later steps are taken only while the supervisor runs."""
        with interrupts.held(), self._condition:
            self._begin_stop(ranks, reason)
            self._wake()

    def _begin_stop(self, ranks: Iterable[RankHandle], reason: StopReason) -> None:
        """Take the first step of the stop routine. For stuck ranks, also record what their processes do."""
        ranks = [rank for rank in ranks if rank.running and rank.record.stop_reason is None]
        # The snapshot takes time, and must come before anything that can end a process. The first step of a
        # Python rank only asks for its stacks, but that of a command sends the stop signal.
        if ranks and reason in STUCK_REASONS:
            scheduler = self.scheduler
            if scheduler is not None and reason == "timeout":
                scheduler.before_timeout()
            for rank in ranks:
                if not rank.record.is_command:
                    self._routine.begin(rank, reason)
            if scheduler is None or scheduler.wants_snapshots:
                # A process in a search cannot write its stacks unless its calls are being served.
                sleep = unpatched.time.sleep if scheduler is None else scheduler.run_freely
                unpatched.import_part(f"{__package__}.hang_snapshots").snapshot_ranks(ranks, sleep)
        for rank in ranks:
            self._routine.begin(rank, reason)

    def close(self) -> None:
        """Kill and reap the remaining ranks at once, kill their descendants, and release their files."""
        with self._condition:
            for rank in self._running:
                rank.record.record_stop("cancel", system.now())
                self._routine.kill(rank)
            self._wake()
            try:
                self.run_until(self.all_ended)
                leaks.kill(self.ranks)
            finally:
                for rank in self.ranks:
                    rank.release()
                self._close_selector_if_unused()

    def _handle_events(self) -> None:
        """Handle the events that are ready, and run the stop steps that are due, without waiting."""
        if self._running:
            assert self._selector is not None
            events = self._selector.select(0)
            if self._times_output:
                # Do this before reading, so that a line gets an earlier time than the message after it.
                for rank in self._running:
                    rank.stdout.note_time()
                    rank.stderr.note_time()
            # The wake-up pipe has no rank. It is left for the thread that is blocked on the selector to read.
            ready = [(key.data, key.fileobj) for key, _ in events if key.data is not None]
            # Look for signs of failure before reading, which changes the ranks' records.
            failing = [rank for rank, file in ready if _is_first_sign_of_failure(rank, file)]
            maybe_dead = []
            for rank, file in ready:
                if file is rank.process.sentinel:
                    maybe_dead.append(rank)
                else:
                    self._read(rank, file)
            # A process without a sentinel gives no event when it exits, so it is polled on every pass.
            maybe_dead += [rank for rank in self._running if rank.process and rank.process.sentinel is None]
            reaped = []
            for rank in maybe_dead:
                if self._reap_if_dead(rank):
                    reaped.append(rank)
            if reaped:
                # A rank that may have live descendants is released only when the supervisor closes.
                may_have_leaked = leaks.may_have_leaked(reaped)
                for rank in reaped:
                    if rank not in may_have_leaked:
                        rank.release()
            done_with_job = [rank for rank in self._running if rank.is_job_done]
            for rank in done_with_job:
                self._make_idle(rank)
            _timestamp_first_signs(failing)
            self._run_due_steps()
            if self._live_output != "off":
                for rank in self._running:
                    rank.stdout.show_new()
                    rank.stderr.show_new()
            if events or not self._running:
                self._wake()
        self._close_selector_if_unused()

    def _read(self, rank: RankHandle, file: object) -> None:
        """Read from the rank's channel or stack pipe, and tell the stop routine what has arrived."""
        if file is rank.channel and rank.channel is not None:
            earlier_reply = rank.stop_reply
            if not rank.read_messages(self._take_message):
                self._unwatch_and_close(rank.channel)
                rank.channel, rank.hung_up_at = None, system.now()
            if rank.record.fault:
                self._routine.kill(rank)
            elif rank.stop_reply is not earlier_reply:
                self._routine.reply_arrived(rank)
        elif file is rank.stacks and rank.stacks is not None:
            if not rank.read_stacks():
                self._unwatch_and_close(rank.stacks)
                rank.stacks = None
            self._routine.stacks_arrived(rank)

    def _take_message(self, rank: RankHandle, message: object) -> None:
        """Queue a message for its listener, or store it in the rank's handle if it has no listener."""
        if type(message) in self._listeners:
            self._inbox.append((rank, message))
        else:
            rank.messages.append(message)

    def _reap_if_dead(self, rank: RankHandle) -> bool:
        """Record the rank's end if its process has exited or been lost, and return whether it has."""
        assert rank.process is not None
        try:
            code = rank.process.poll()
            if code is None:
                return False
            # Mark the rank as ended at once, so that nothing below signals a pid that may have been reused.
            rank.record.ended_at = system.now()
        except Lost as error:
            code = None
            rank.record.fault = str(error)
        if rank.remote is not None and rank.remote.ending is not None:
            # The order in which the news arrives from several hosts need not be the order of the events.
            rank.record.first_sign_at = min(rank.record.first_sign_at or math.inf, rank.remote.ending.at)
        self._running.remove(rank)
        self._read(rank, rank.channel)
        self._read(rank, rank.stacks)
        for file in rank.watched_files():
            self._unwatch_and_close(file)
        self._record_missed_timeout(rank)
        self._judge_children(rank, code)
        rank.end(code, system.now())
        if code is None:
            # A lost rank may still be running, so kill its whole process tree. Its descendants do not count
            # as leaks, because it had no chance to end them.
            leaks.kill([rank])
            rank.leaks.clear()
            # leaks.kill finds processes by their tag, so it misses a new rank that has not yet set its own.
            rank.kill_through_parent_death_pipe()
        return True

    def _make_idle(self, rank: RankHandle) -> None:
        """Stop watching a persistent rank that has finished its job, and put its next handle in ``idle``."""
        assert self._selector is not None
        self._read(rank, rank.stacks)
        self._record_missed_timeout(rank)
        assert rank.record.result is not None
        self._judge_children(rank, rank.record.result.exit_code)
        files = rank.watched_files()
        self.idle[rank.record.rank] = rank.pass_to_next_job()
        self._running.remove(rank)
        for file in files:
            self._selector.unregister(file)

    def _record_missed_timeout(self, rank: RankHandle) -> None:
        """Record a timeout if the rank's result is dated after the deadline.

        This happens when the supervisor was not running at the deadline, and so did not stop the rank.
        """
        result = rank.record.result
        if result and self.is_past_deadline(result.at):
            rank.record.record_stop("timeout", self.deadline, "body")

    def _run_due_steps(self) -> None:
        """Begin to stop the ranks if the deadline has passed, and run each stop step that is due."""
        now = system.now()
        if self.is_past_deadline(now):
            self._begin_stop(self._running, "timeout")
        for rank in self._running:
            if now >= _next_children_check(rank):
                self._check_children(rank)
            if now >= self._likely_result_due_at(rank):
                rank.record.result, rank.likely_result = rank.likely_result, None
            if rank.stop_step is not None and now >= rank.stop_step_at:
                rank.stop_step(rank)

    def _likely_result_due_at(self, rank: RankHandle) -> float:
        """Return when to stop waiting for the rank's real result, and to use its likely result instead."""
        if rank.likely_result is None or rank.record.stop_reason is not None or timers.are_paused():
            return math.inf
        return rank.likely_result.at + teardown_grace_period(self._routine.kill_after)

    def _check_children(self, rank: RankHandle) -> None:
        """Read what a running rank's children have reported, and stop it if one has failed it long ago."""
        assert rank.children is not None
        rank.children.read(partial(self._take_message, rank))
        if rank.children.is_overdue() and not timers.are_paused():
            rank.record.child_problems = rank.children.take_problems()
            self._begin_stop([rank], "child")

    def _judge_children(self, rank: RankHandle, exit_code: int | None) -> None:
        """Record the problems of the children of a rank whose process or job has just ended."""
        record = rank.record
        if rank.children is not None:
            rank.children.read(partial(self._take_message, rank))
            if record.stopped_at is not None:
                rank.children.record_stop_of_rank(record.stopped_at)
            elif record.result is None or record.result.exit_code != exit_code:
                rank.children.record_death_of_rank()
            record.child_problems = [*record.child_problems, *rank.children.take_problems()]

    def _wait(self, until: float) -> None:
        """Block until an event arrives, something is due, or the time ``until`` comes.

        The caller holds the lock, which is released during the wait.
        """
        now = system.now()
        longest_wait = system.LONGEST_WAIT if self._live_output == "off" else _LIVE_OUTPUT_INTERVAL
        if self._times_output:
            longest_wait = _OUTPUT_TIMING_INTERVAL
        moments = [until, now + longest_wait]
        for rank in self._running:
            moments.append(self.deadline if rank.record.stop_reason is None else rank.stop_step_at)
            moments += [_next_children_check(rank), self._likely_result_due_at(rank)]
            if rank.process is not None and rank.process.sentinel is None:
                # This process must be polled. Its channel closes as it dies, so poll faster from then on.
                ticks = 10 if rank.channel else 0.2
                moments.append(now + system.TICK * ticks)
        seconds = max(0, min(moments) - now)
        if self._selecting:
            self._condition.wait(seconds)
            return
        assert self._selector is not None
        try:
            self._selecting = True
            self._condition.release()
            system.pipes.wait_for_any(self._selector, seconds)
        finally:
            try:
                self._condition.acquire()
            finally:
                # Ctrl-C can interrupt `acquire` either before or after it has taken the lock.
                if not self._condition._is_owned():  # type: ignore[attr-defined]
                    self._condition.acquire()
                self._selecting = False
                self._condition.notify_all()
            if self._was_woken:
                self._wake_read.read(1 << 16)
                self._was_woken = False

    def _watch(self, rank: RankHandle) -> None:
        assert self._selector is not None
        self._running.append(rank)
        for file in rank.watched_files():
            self._selector.register(file, selectors.EVENT_READ, rank)
        self._wake()

    def _wake(self) -> None:
        """Wake the thread that is blocked on the selector, which then wakes the others. Hold the lock."""
        if self._selecting:
            self._was_woken = True
            self._wake_write.write(b"!")

    def _open_selector(self) -> None:
        """Create the selector and the wake-up pipe, unless they exist."""
        if self._selector is None:
            self._selector = private_fds.private(system.pipes.Selector)
            self._wake_read, self._wake_write = private_fds.pipe()
            system.pipes.never_wait(self._wake_read, self._wake_write)
            self._selector.register(self._wake_read, selectors.EVENT_READ)

    def _close_selector_if_unused(self) -> None:
        """Close the selector and cancel the alarm, unless a rank is running or a thread is selecting."""
        if self._selector is not None and not self._running and not self._selecting:
            selector, self._selector = self._selector, None
            private_fds.close(selector, self._wake_read, self._wake_write)
            timers.forget(self)

    def _unwatch_and_close(self, file: Any) -> None:
        assert self._selector is not None
        with contextlib.suppress(KeyError):
            self._selector.unregister(file)
        private_fds.close(file)


def _next_children_check(rank: RankHandle) -> float:
    if rank.children is None or rank.record.stop_reason is not None:
        return math.inf
    return rank.children.next_read_at


def _is_first_sign_of_failure(rank: RankHandle, file: object) -> bool:
    """Return whether this readable file is the first sign that the rank has failed or died.

    For a Python rank that sign is activity on its stack pipe, and for a command it is the exit. A rank whose
    failure has already been read does not count. That failure may have caused crashes in its peers, which
    would be dated before it if their pipes happened to become readable before its own.
    """
    record = rank.record
    assert rank.process is not None
    sign = rank.process.sentinel if record.is_command else rank.stacks
    has_reported_failure = record.result is not None and not record.result.success
    return file is sign and record.first_sign_at is None and not has_reported_failure


def _timestamp_first_signs(failing: list[RankHandle]) -> None:
    """Give the failing ranks timestamps in the order in which they failed.

    Several ranks may fail while the supervisor is not running. A reported failure carries its time, but a
    crash does not. However, a rank's stack pipe is silent until the rank fails or dies, and epoll lists files
    in the order in which they became ready. So this goes through ``failing`` backwards, and dates each rank
    just before the next one, and before its own reported failure if it has one.
    """
    moment = system.now()
    for rank in reversed(failing):
        result = rank.record.result
        if result is not None and not result.success:
            moment = min(moment, result.at)
        moment = math.nextafter(moment, 0)
        rank.record.first_sign_at = min(moment, rank.record.first_sign_at or moment)
