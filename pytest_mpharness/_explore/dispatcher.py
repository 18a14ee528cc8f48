"""Receives the calls that the kernel holds, and answers at once those that need no decision.

Any other call stays held, and is recorded in its ``Thread`` for the scheduler:

- a point;
- a thread's question whether it should go on waiting;
- a child's exit or the sending of a signal. These are deferred until all threads are at rest. A signal then
  always arrives at the same step, and cannot interrupt a call that the controller has yet to receive.
"""

from __future__ import annotations

import errno
from typing import Any

from .._protocol import scheduling
from .._protocol.scheduling import SCHEDULER_FD, Question
from .._system import linux_proc
from .._system.linux_seccomp import HeldCall
from .._util import unpatched
from .clock import Clock, nanoseconds
from .steps import Point
from .system_calls import PointReader, read_seconds, sleep_point
from .threads import RankThreads, Thread, all_threads

_select: Any = unpatched.select

_TIMER_ABSTIME = 1
# A program that reads the real clock must really sleep. A sleep up to this length is still a point, and the
# scheduler waits for its end. A longer one runs in the background.
_LONGEST_REAL_SLEEP = 1.0


class Dispatcher:
    """Serves the listeners of one run.

    Attributes:
        has_started: Whether all ranks have loaded. Until then, a thread that reads the clock is held, so that
            the time which the ranks take to load has no effect on the run.
        unscheduled_rank: A rank whose calls all go on at once, because it is at a debugger's prompt.
        has_held_last_call: Whether the latest call is still held. If it is not, its thread is running.
        has_unreadable_process: Whether the controller was not allowed to read the memory of some process.
    """

    def __init__(self, reader: PointReader, clock: Clock) -> None:
        self.ranks: list[RankThreads] = []
        self.has_started = False
        self.unscheduled_rank: int | None = None
        self.has_held_last_call = False
        self.has_unreadable_process = False
        self._reader = reader
        self._clock = clock
        self._is_free = False  # This becomes true in `let_all_run`.
        self._poller = _select.poll()
        self._ranks_by_fd: dict[int, RankThreads] = {}

    def add(self, rank: RankThreads) -> None:
        self.ranks.append(rank)
        self.ranks.sort(key=lambda each: each.number)
        self._ranks_by_fd[rank.listener.file.fileno()] = rank
        self._poller.register(rank.listener.file, _select.POLLIN)

    def has_clients(self) -> bool:
        """Return whether any process is left that could make a call."""
        return bool(self._ranks_by_fd)

    def start(self) -> None:
        """Start the simulated clock, and answer the threads that have been waiting to read it."""
        self.has_started = True
        self._clock.start()
        self._dispatch_held_calls_again()

    def let_all_run(self) -> None:
        """Let the held calls and all later ones go on, and let time pass at its real speed."""
        if not self._is_free:
            self._is_free = True
            self._clock.run_freely()
            self._dispatch_held_calls_again()

    def _dispatch_held_calls_again(self) -> None:
        for thread in all_threads(self.ranks):
            if thread.call is not None:
                self._dispatch(thread, thread.take_call())

    def receive(self, seconds: float, other_fd: int | None = None) -> tuple[bool, bool]:
        """Wait up to ``seconds`` for calls or for ``other_fd``, and deal with the calls.

        Return whether any call has arrived, and whether ``other_fd`` is readable.
        """
        if other_fd is not None:
            self._poller.register(other_fd, _select.POLLIN)
        events = dict(self._poller.poll(seconds * 1000))
        if other_fd is not None:
            self._poller.unregister(other_fd)
        is_other_readable = bool(events.pop(other_fd, 0))
        if is_other_readable and self.unscheduled_rank is not None:
            return False, True  # The rank may have left its prompt, and its calls must then be held again.
        for fd, event in events.items():
            rank = self._ranks_by_fd[fd]
            if event & _select.POLLIN:
                self._receive_from(rank)
            elif event & _select.POLLHUP:
                self._poller.unregister(fd)
                del self._ranks_by_fd[fd]
        return bool(events), is_other_readable

    def _receive_from(self, rank: RankThreads) -> None:
        call = rank.listener.receive()
        if call is None:
            return
        thread = rank.thread(call.tid)
        rank.may_have_changed = True
        if thread is None:
            rank.listener.let_run(call)
        elif thread.is_repeating_call and not self._is_free:
            thread.is_repeating_call = False
            thread.call = call
        else:
            self._dispatch(thread, call)
        self.has_held_last_call = thread is not None and thread.call is not None

    def _dispatch(self, thread: Thread, call: HeldCall) -> None:
        """Answer the call, or record it in the thread."""
        listener = thread.rank.listener
        is_scheduled = not self._is_free and thread.rank.number != self.unscheduled_rank
        thread.call = call
        thread.point = thread.question = None
        thread.deadline = 0
        thread.is_really_sleeping = False
        try:
            if call.name == "write" and call.args[0] == SCHEDULER_FD:
                self._take_question(thread, call, is_scheduled)
            elif not (is_scheduled and self._must_hold(thread, call)):
                listener.let_run(thread.take_call())
        except PermissionError:
            if listener.is_waiting(call):
                self.has_unreadable_process = True
            listener.let_run(thread.take_call())

    def _take_question(self, thread: Thread, call: HeldCall, is_scheduled: bool) -> None:
        """Answer a question for the time at once, and record any other question in the thread."""
        data = linux_proc.read_memory(call.tid, call.args[1], call.args[2])
        question = Question.decode(data) if data else None
        if question is not None and question.kind in ("clock", "wall clock"):
            thread.watches_clock = thread.watches_clock or question.verb == scheduling.MAY_SET_DEADLINE
            if self.has_started or self._is_free:
                now = self._clock.read(wall=question.kind == "wall clock")
                thread.rank.listener.answer(thread.take_call(), now)
        elif question is None or not is_scheduled:
            thread.rank.listener.fail(thread.take_call(), errno.EBADF)
        else:
            thread.question = question
            thread.deadline = question.deadline
            thread.point = None if question.kind == "wait" else self._reader.of_question(question)

    def _must_hold(self, thread: Thread, call: HeldCall) -> bool:
        """Take note of a system call, and return whether it must wait for the scheduler."""
        rank = thread.rank
        if call.name == "exit_group":
            rank.scan()  # This is the last chance to find the process's children.
            return thread.pid != rank.pid
        if call.name == "kill":
            return linux_proc.as_int(call.args[1]) != 0
        if call.name == "socket":
            rank.may_have_sockets = True
        elif call.name in scheduling.TIMER_CALLS:
            if _sets_timer(call):
                rank.processes_with_timers.add(thread.pid)
            elif call.name in ("alarm", "setitimer"):
                rank.processes_with_timers.discard(thread.pid)
        elif call.name in scheduling.SLEEP_CALLS:
            thread.point = _point_of_native_sleep(call)
            if thread.point is not None:
                thread.deadline = self._clock.now + nanoseconds(thread.point.seconds or 0)
        else:
            thread.point = self._reader.of_call(thread, call)
        return thread.point is not None


def can_skip_sleep(call: HeldCall) -> bool:
    """Return whether a sleep in native code can end at once, without its program noticing.

    That holds in a process with the simulated clock, and in the program ``sleep``. A sleep until a given time
    always refers to the real clock.
    """
    if _is_until_a_time(call):
        return False
    status = linux_proc.status(call.tid)
    is_prepared = status is not None and status.has_handler(scheduling.STACK_SIGNAL)
    return is_prepared or linux_proc.program_name(call.tid) == "sleep"


def _is_until_a_time(call: HeldCall) -> bool:
    return call.name == "clock_nanosleep" and bool(call.args[1] & _TIMER_ABSTIME)


def _point_of_native_sleep(call: HeldCall) -> Point | None:
    """Return the point of a sleep in native code, or None if it must really sleep and is too long."""
    seconds = read_seconds(call.tid, call.args[0 if call.name == "nanosleep" else 2])
    if _is_until_a_time(call):
        real_time: Any = unpatched.time
        is_wall_clock = linux_proc.as_int(call.args[0]) == real_time.CLOCK_REALTIME
        remaining = seconds - (real_time.time() if is_wall_clock else real_time.monotonic())
        # Part of the sleep has already passed. Rounding gives it the same length in most runs.
        seconds = max(0.01, round(remaining, 2))
    return sleep_point(seconds) if can_skip_sleep(call) or seconds <= _LONGEST_REAL_SLEEP else None


def _sets_timer(call: HeldCall) -> bool:
    """Return whether the call starts a timer, as opposed to cancelling one."""
    if call.name == "alarm":
        return linux_proc.as_int(call.args[0]) != 0
    # The structure has an interval, and then the time until the timer first expires.
    return read_seconds(call.tid, call.args[1 if call.name == "setitimer" else 2] + 16) != 0
