"""The one loop that watches ranks. It waits on messages, deaths and deadlines together.

It has no thread, since one would make every later fork unsafe: it runs in whichever thread waits on it.
If none does, an alarm runs it at its deadline.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .. import _system as system
from .._model.outcomes import StopReason
from .._protocol.messages import Request
from .._system import private_fds
from .._system.children import ChildFiles, Lost, Process, Starter
from .._util.callbacks import noop
from .._util.unpatched import selectors
from . import interrupts, leaks, timers
from .output import LiveOutput
from .pauses import Pauses
from .rank_handle import RankHandle
from .stopping import StopRoutine

__tracebackhide__ = True

_LIVE_OUTPUT_INTERVAL = 0.05  # a file cannot be waited on
_EXIT_LAG = 0.5  # the most that an exit code is taken to trail the end of a channel

# Takes a note as soon as it has come. It may itself wait on the supervisor.
Listener = Callable[[RankHandle, Any], None]


class Supervisor:
    def __init__(
        self,
        routine: StopRoutine,
        deadline: float = math.inf,
        live_output: LiveOutput = "off",
        idle: dict[int, RankHandle] | None = None,
    ) -> None:
        self.ranks: list[RankHandle] = []
        self.deadline = deadline
        self._pauses = Pauses()
        self._listeners: dict[type, Listener] = {}  # by the type of the note
        self._before_waiting: Callable[[], float] = lambda: math.inf  # gives the latest end of that wait
        self.idle = {} if idle is None else idle  # where lasting ranks go at the end of their turn
        self._inbox: deque[tuple[RankHandle, object]] = deque()
        self._routine = routine
        self._live_output = live_output
        self._pid = system.getpid()
        self._running: list[RankHandle] = []
        # Any thread may wait. One of them blocks in select, and the others on the condition.
        self._condition = threading.Condition()
        self._selecting = self._was_woken = False
        self._waiters: list[None] = []  # one for each call that waits on it
        self._selector: selectors.BaseSelector | None = None
        self._wake_read: Any = None
        self._wake_write: Any = None

    def add_listeners(
        self, listeners: Mapping[type, Listener], before_waiting: Callable[[], float] | None = None
    ) -> None:
        """Give messages of these types to these functions.

        ``before_waiting`` is called each time the supervisor is about to block, and returns the latest time at
        which to call it again. A supervisor has at most one such function.
        """
        self._listeners.update(listeners)
        if before_waiting is not None:
            self._before_waiting = before_waiting

    def start(
        self, starter: Starter, tags: Sequence[int], prepare: Callable[[RankHandle], object] = noop
    ) -> None:
        """Add a rank for each mark. If this raises, the last ones are on record as never created.

        No work comes between two forks, since after each this process must copy every page that it writes.
        """
        with interrupts.held(), self._condition:
            opened: dict[RankHandle, ChildFiles] = {}
            try:
                for tag in tags:
                    rank = self.add_unstarted()
                    self._open()
                    prepare(rank)
                    opened[rank] = rank.open(tag)
            except BaseException:
                rank.abandon()
                raise
            finally:
                self._give_processes(opened, starter)

    def _give_processes(self, opened: Mapping[RankHandle, ChildFiles], starter: Starter) -> None:
        try:
            for rank, process in zip(opened, starter(list(opened.values())), strict=False):
                rank.process = process
        finally:
            for rank in opened:
                if rank.process is None:
                    rank.abandon()
                else:
                    rank.attach_process()
                    self._watch(rank)

    def resume(self, index: int) -> RankHandle:
        """Add a rank that rests. It waits for a ``StartJob``."""
        with interrupts.held(), self._condition:
            self._open()
            rank = self.idle.pop(index)
            rank.record.started_at = system.now()
            rank.record.has_died_idle = rank.has_died()
            self.ranks.append(rank)
            self._watch(rank)
        return rank

    def adopt(self, process: Process) -> None:
        """Add a process that other code has started, so that the stop routine can end it."""
        with interrupts.held(), self._condition:
            self._open()
            rank = self.add_unstarted()
            rank.adopt(process)
            self._watch(rank)

    def add_unstarted(self) -> RankHandle:
        rank = RankHandle(len(self.ranks), self._live_output)
        rank.record.ended_at = system.now()
        self.ranks.append(rank)
        return rank

    def set_deadline(self, deadline: float) -> None:
        self.deadline, self._pauses = deadline, Pauses()

    def is_past_deadline(self, moment: float) -> bool:
        if moment >= self.deadline:
            self.deadline += self._pauses.take()
        return moment >= self.deadline

    def all_ended(self) -> bool:
        return not self._running

    def run_until(self, done: Callable[[], bool], until: float = math.inf) -> bool:
        """Supervise until ``done()``, which sees a settled state. False if the time ``until`` comes first."""
        if system.getpid() != self._pid:
            raise RuntimeError("only the process that launched a group can wait for it or signal it")
        self._waiters.append(None)
        try:
            with self._condition:
                while True:
                    if self._selector is not None:
                        with interrupts.held():
                            self._step()
                    while self._inbox:
                        rank, message = self._inbox.popleft()
                        self._listeners[type(message)](rank, message)
                    if done():
                        return True
                    if system.now() >= until or not self._running:
                        return False
                    self._wait(min(until, self._before_waiting()))
        finally:
            self._waiters.pop()

    def has_waiters(self) -> bool:
        return bool(self._waiters)

    def service(self) -> None:
        if not self.has_waiters():
            self.run_until(lambda: self._before_waiting() > 0)

    def poll(self) -> None:
        """Catch up, and wait a moment for the exit codes of ranks that are seen to be dying."""

        def caught_up() -> bool:
            return all(rank.hung_up_at + _EXIT_LAG < system.now() for rank in self._running)

        self.run_until(lambda: True)
        if not caught_up():
            self.run_until(caught_up, system.now() + _EXIT_LAG)

    def signal(self, rank: RankHandle, number: int) -> None:
        """A signal of the user's own: what comes of it is not the harness's doing."""
        with self._condition:
            self.poll()
            rank.was_signalled = True
            rank.signal(number)

    def reply(self, rank: RankHandle, request: Request, value: object, fds: Sequence[int] = ()) -> None:
        """From outside a listener, where another thread may be closing the rank's channel."""
        with self._condition:
            rank.reply(request, value, fds)

    def wake(self) -> None:
        """Have the threads that wait look at their conditions again."""
        with self._condition:
            self._wake()

    def stop(self, ranks: Iterable[RankHandle], reason: StopReason) -> None:
        """Begin the stop routine. It goes on while the supervisor runs."""
        with interrupts.held(), self._condition:
            for rank in ranks:
                self._routine.begin(rank, reason)
            self._wake()

    def close(self) -> None:
        """Kill and reap whatever is left, at once."""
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
                self._close_if_idle()

    def _step(self) -> None:
        """Take in all that has happened, and then do what is due."""
        if self._running:
            assert self._selector is not None
            events = self._selector.select(0)
            failing = [key.data for key, _ in events if key.data and _is_first_sign(key.data, key.fileobj)]
            dying = []
            for key, _ in events:
                if key.data is None:
                    continue  # a wake-up, which is for the thread in select to take
                if key.fileobj is key.data.process.sentinel:
                    dying.append(key.data)
                else:
                    self._read(key.data, key.fileobj)
            dying += [rank for rank in self._running if rank.process and rank.process.sentinel is None]
            if reaped := list(filter(self._reap_if_dead, dying)):
                may_have_leaked = leaks.may_have_leaked(reaped)
                for rank in reaped:
                    if rank not in may_have_leaked:
                        rank.release()
            for rank in [rank for rank in self._running if rank.is_job_done]:
                self._make_idle(rank)
            _date_first_signs(failing)
            self._run_due_steps()
            for rank in self._running if self._live_output != "off" else ():
                rank.stdout.show_new()
                rank.stderr.show_new()
            if events or not self._running:
                self._wake()
        self._close_if_idle()

    def _read(self, rank: RankHandle, file: object) -> None:
        if file is rank.channel and rank.channel is not None:
            reply = rank.stop_reply
            if not rank.read_messages(self._take_message):
                self._forget(rank.channel)
                rank.channel, rank.hung_up_at = None, system.now()
            if rank.record.fault:
                self._routine.kill(rank)
            elif rank.stop_reply is not reply:
                self._routine.reply_arrived(rank)
        elif file is rank.stacks and rank.stacks is not None:
            if not rank.read_stacks():
                self._forget(rank.stacks)
                rank.stacks = None
            self._routine.stacks_arrived(rank)

    def _take_message(self, rank: RankHandle, message: object) -> None:
        if type(message) in self._listeners:
            self._inbox.append((rank, message))
        else:
            rank.messages.append(message)

    def _reap_if_dead(self, rank: RankHandle) -> bool:
        assert rank.process is not None
        try:
            if (code := rank.process.poll()) is None:
                return False
            rank.record.ended_at = system.now()  # its pid is no longer ours to signal
        except Lost as error:
            code, rank.record.fault = None, str(error)
        self._running.remove(rank)
        self._read(rank, rank.channel)
        self._read(rank, rank.stacks)
        for file in rank.watched():
            self._forget(file)
        self._note_overrun(rank)
        rank.end(code, system.now())
        if code is None:
            leaks.kill([rank])
            rank.leaks.clear()  # it had no chance to end them
        return True

    def _make_idle(self, rank: RankHandle) -> None:
        assert self._selector is not None
        self._read(rank, rank.stacks)
        self._note_overrun(rank)
        files = rank.watched()
        self.idle[rank.record.rank] = rank.pass_to_next_job()
        self._running.remove(rank)
        for file in files:
            self._selector.unregister(file)

    def _note_overrun(self, rank: RankHandle) -> None:
        if (result := rank.record.result) and self.is_past_deadline(result.at):
            rank.record.record_stop("timeout", self.deadline, "body")  # while nobody looked

    def _run_due_steps(self) -> None:
        now = system.now()
        is_late = self.is_past_deadline(now)
        for rank in self._running:
            if is_late:
                self._routine.begin(rank, "timeout")
            if rank.step is not None and now >= rank.due:
                rank.step(rank)

    def _wait(self, until: float) -> None:
        now = system.now()
        moments = [
            until,
            now + (system.LONGEST_WAIT if self._live_output == "off" else _LIVE_OUTPUT_INTERVAL),
        ]
        for rank in self._running:
            moments.append(self.deadline if rank.record.stop_reason is None else rank.due)
            if rank.process is not None and rank.process.sentinel is None:
                # A rank's channel closes as it dies, so look more often from then on.
                moments.append(now + system.TICK * (10 if rank.channel else 0.2))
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
            finally:  # Ctrl-C can strike as that waits, or as it returns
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
        for file in rank.watched():
            self._selector.register(file, selectors.EVENT_READ, rank)
        self._wake()

    def _wake(self) -> None:
        if self._selecting:
            self._was_woken = True
            self._wake_write.write(b"!")

    def _open(self) -> None:
        if self._selector is None:
            self._selector = private_fds.private(system.pipes.Selector)
            self._wake_read, self._wake_write = private_fds.pipe()
            system.pipes.never_wait(self._wake_read, self._wake_write)
            self._selector.register(self._wake_read, selectors.EVENT_READ)

    def _close_if_idle(self) -> None:
        if self._selector is not None and not self._running and not self._selecting:
            selector, self._selector = self._selector, None
            private_fds.close(selector, self._wake_read, self._wake_write)
            timers.forget(self)

    def _forget(self, file: Any) -> None:
        assert self._selector is not None
        with contextlib.suppress(KeyError):
            self._selector.unregister(file)
        private_fds.close(file)


def _is_first_sign(rank: RankHandle, file: object) -> bool:
    """A failure that is known may have caused the crashes that seem to come before its sign."""
    record = rank.record
    assert rank.process is not None
    is_sign = file is (rank.process.sentinel if record.is_command else rank.stacks)
    return is_sign and record.first_sign_at is None and (record.result is None or record.result.success)


def _date_first_signs(failing: list[RankHandle]) -> None:
    """Date the crashes among failures that came while nobody looked. Only a report carries its time.

    A rank's stacks pipe is silent until it fails or dies, and epoll lists files in the order in which
    they became ready.
    """
    moment = system.now()
    for rank in reversed(failing):
        result = rank.record.result
        moment = math.nextafter(moment if result is None or result.success else min(moment, result.at), 0)
        rank.record.first_sign_at = moment
