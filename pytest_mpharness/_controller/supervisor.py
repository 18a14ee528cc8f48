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
from .._protocol.messages import Question
from .._system import private_fds
from .._system.children import Ends, Lost, Starter
from .._util.unpatched import selectors
from . import interrupts, leaks, timers
from .output import Echo
from .pauses import Pauses
from .rank_handle import Rank
from .stopping import StopRoutine

__tracebackhide__ = True

_ECHO_INTERVAL = 0.05  # a file cannot be waited on
_EXIT_LAG = 0.5  # the most that an exit code is taken to trail the end of a channel

# Takes a note as soon as it has come. It may itself wait on the supervisor.
Listener = Callable[[Rank, Any], None]


class Supervisor:
    def __init__(self, routine: StopRoutine, deadline: float = math.inf, echo: Echo = "off") -> None:
        self.ranks: list[Rank] = []
        self.deadline = deadline
        self._pauses = Pauses()
        self.listeners: dict[type, Listener] = {}  # by the type of the note
        self.before_waiting: Callable[[], float] = lambda: math.inf  # gives the latest end of that wait
        self.resting: dict[int, Rank] = {}  # where lasting ranks go at the end of their turn
        self._mail: deque[tuple[Rank, object]] = deque()
        self._routine = routine
        self._echo = echo
        self._pid = system.getpid()
        self._running: list[Rank] = []
        # Any thread may wait. One of them blocks in select, and the others on the condition.
        self._condition = threading.Condition()
        self._selecting = self._was_woken = False
        self._guests: list[None] = []  # one for each call that waits on it
        self._selector: selectors.BaseSelector | None = None
        self._wake_read: Any = None
        self._wake_write: Any = None

    def start(self, starter: Starter, marks: Sequence[int], prepare: Callable[[Rank], object] = id) -> None:
        """Add a rank for each mark. If this raises, the last ones are on record as never created.

        No work comes between two forks, since after each this process must copy every page that it writes.
        """
        with interrupts.held(), self._condition:
            opened: dict[Rank, Ends] = {}
            try:
                for mark in marks:
                    rank = self.add_unstarted()
                    self._open()
                    prepare(rank)
                    opened[rank] = rank.open(mark)
            except BaseException:
                rank.abandon()
                raise
            finally:
                self._give_processes(opened, starter)

    def _give_processes(self, opened: Mapping[Rank, Ends], starter: Starter) -> None:
        try:
            for rank, process in zip(opened, starter(list(opened.values())), strict=False):
                rank.process = process
        finally:
            for rank in opened:
                if rank.process is None:
                    rank.abandon()
                else:
                    rank.tie()
                    self._watch(rank)

    def resume(self, index: int) -> Rank:
        """Add a rank that rests. It waits for a ``Begin``."""
        with interrupts.held(), self._condition:
            self._open()
            rank = self.resting.pop(index)
            rank.history.started_at = system.now()
            rank.history.has_died_idle = rank.has_died()
            self.ranks.append(rank)
            self._watch(rank)
        return rank

    def add_unstarted(self) -> Rank:
        rank = Rank(len(self.ranks), self._echo)
        rank.history.ended_at = system.now()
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
        self._guests.append(None)
        try:
            with self._condition:
                while True:
                    if self._selector is not None:
                        with interrupts.held():
                            self._step()
                    while self._mail:
                        rank, note = self._mail.popleft()
                        self.listeners[type(note)](rank, note)
                    if done():
                        return True
                    if system.now() >= until or not self._running:
                        return False
                    self._wait(min(until, self.before_waiting()))
        finally:
            self._guests.pop()

    def is_attended(self) -> bool:
        return bool(self._guests)

    def attend(self) -> None:
        if not self.is_attended():
            self.run_until(lambda: self.before_waiting() > 0)

    def poll(self) -> None:
        """Catch up, and wait a moment for the exit codes of ranks that are seen to be dying."""

        def caught_up() -> bool:
            return all(rank.hung_up_at + _EXIT_LAG < system.now() for rank in self._running)

        self.run_until(lambda: True)
        if not caught_up():
            self.run_until(caught_up, system.now() + _EXIT_LAG)

    def signal(self, rank: Rank, number: int) -> None:
        """A signal of the user's own: what comes of it is not the harness's doing."""
        with self._condition:
            self.poll()
            rank.was_signalled = True
            rank.signal(number)

    def answer(self, rank: Rank, question: Question, value: object, fds: Sequence[int] = ()) -> None:
        """From outside a listener, where another thread may be closing the rank's channel."""
        with self._condition:
            rank.answer(question, value, fds)

    def wake(self) -> None:
        """Have the threads that wait look at their conditions again."""
        with self._condition:
            self._wake()

    def stop(self, ranks: Iterable[Rank], reason: StopReason) -> None:
        """Begin the stop routine. It goes on while the supervisor runs."""
        with interrupts.held(), self._condition:
            for rank in ranks:
                self._routine.begin(rank, reason)
            self._wake()

    def close(self) -> None:
        """Kill and reap whatever is left, at once."""
        with self._condition:
            for rank in self._running:
                rank.history.note_stop("cancel", system.now())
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
            troubled = [key.data for key, _ in events if key.data and _is_first_sign(key.data, key.fileobj)]
            dying = []
            for key, _ in events:
                if key.data is None:
                    continue  # a wake-up, which is for the thread in select to take
                if key.fileobj is key.data.process.sentinel:
                    dying.append(key.data)
                else:
                    self._read(key.data, key.fileobj)
            dying += [rank for rank in self._running if rank.process and rank.process.sentinel is None]
            if buried := list(filter(self._bury_if_dead, dying)):
                suspects = leaks.suspects(buried)
                for rank in buried:
                    if rank not in suspects:
                        rank.release()
            for rank in [rank for rank in self._running if rank.has_rested]:
                self._send_to_rest(rank)
            _date_trouble(troubled)
            self._run_due_steps()
            for rank in self._running if self._echo != "off" else ():
                rank.stdout.echo()
                rank.stderr.echo()
            if events or not self._running:
                self._wake()
        self._close_if_idle()

    def _read(self, rank: Rank, file: object) -> None:
        if file is rank.channel and rank.channel is not None:
            answer = rank.stop_answer
            if not rank.read_messages(self._take_note):
                self._forget(rank.channel)
                rank.channel, rank.hung_up_at = None, system.now()
            if rank.history.fault:
                self._routine.kill(rank)
            elif rank.stop_answer is not answer:
                self._routine.answer_arrived(rank)
        elif file is rank.stacks and rank.stacks is not None:
            if not rank.read_stacks():
                self._forget(rank.stacks)
                rank.stacks = None
            self._routine.stacks_arrived(rank)

    def _take_note(self, rank: Rank, note: object) -> None:
        if type(note) in self.listeners:
            self._mail.append((rank, note))
        else:
            rank.notes.append(note)

    def _bury_if_dead(self, rank: Rank) -> bool:
        assert rank.process is not None
        try:
            if (code := rank.process.poll()) is None:
                return False
            rank.history.ended_at = system.now()  # its pid is no longer ours to signal
        except Lost as error:
            code, rank.history.fault = None, str(error)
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

    def _send_to_rest(self, rank: Rank) -> None:
        assert self._selector is not None
        self._read(rank, rank.stacks)
        self._note_overrun(rank)
        files = rank.watched()
        self.resting[rank.history.rank] = rank.hand_on()
        self._running.remove(rank)
        for file in files:
            self._selector.unregister(file)

    def _note_overrun(self, rank: Rank) -> None:
        if (report := rank.history.report) and self.is_past_deadline(report.at):
            rank.history.note_stop("timeout", self.deadline, "body")  # while nobody looked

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
        moments = [until, now + (system.LONGEST_WAIT if self._echo == "off" else _ECHO_INTERVAL)]
        for rank in self._running:
            moments.append(self.deadline if rank.history.stop_reason is None else rank.due)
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

    def _watch(self, rank: Rank) -> None:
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


def _is_first_sign(rank: Rank, file: object) -> bool:
    """A failure that is known may have caused the crashes that seem to come before its sign."""
    history = rank.history
    assert rank.process is not None
    is_sign = file is (rank.process.sentinel if history.is_command else rank.stacks)
    return is_sign and history.trouble_at is None and (history.report is None or history.report.success)


def _date_trouble(troubled: list[Rank]) -> None:
    """Date the crashes among failures that came while nobody looked. Only a report carries its time.

    A rank's stacks pipe is silent until it fails or dies, and epoll lists files in the order in which
    they became ready.
    """
    moment = system.now()
    for rank in reversed(troubled):
        report = rank.history.report
        moment = math.nextafter(moment if report is None or report.success else min(moment, report.at), 0)
        rank.history.trouble_at = moment
