"""Keeps track of the threads of a rank and of its descendants, and finds out when they have all come to rest.

The scheduler may take the next step only when the last one has had all of its effects. So every thread must
have ended, be held in a call, or be blocked in the kernel. Waiting a fixed time for that would make the order
depend on the machine's load. Instead, the state of each thread is read from ``/proc``.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .._controller.rank_handle import RankHandle
from .._protocol.scheduling import CallsAreHeld, Question
from .._system import linux_proc, pid_counter
from .._system.linux_proc import BlockingCall, ThreadStatus
from .._system.linux_seccomp import HeldCall, Listener
from .steps import Actor, Point, Step

# A thread in the state "D" usually waits for a disk, and will go on by itself. In these calls it waits until
# its child has started another program, which may need a step.
_VFORK_CALLS = ("vfork", "clone", "clone3")


@dataclass(eq=False)
class Thread:
    """One thread of a rank or of a descendant.

    Attributes:
        call: The call in which the thread is held, or None if it is running or blocked in the kernel.
        point: The point at which it is held. A held thread without one either waits, as ``question`` says, or
            is in a call that is deferred until all threads are at rest.
        question: The question that its held call asks, if that is a call to the scheduler.
        deadline: The simulated time at which its sleep or wait ends, or 0 if there is none.
        is_repeating_call: Whether its next call only repeats the one that was interrupted to get its stack.
        is_really_sleeping: Whether it is in a sleep that takes real time, and so is not at rest.
        watches_clock: Whether it has read the clock, and so may have a deadline that the scheduler cannot
            see.
        actor: Its name in the search, once it has been held after the start of the run.
        role: How the table of steps names it, such as "thread 1". It is empty for a rank's main thread.
        last_call: The call of ``last_step``.
    """

    tid: int
    pid: int
    rank: RankThreads
    call: HeldCall | None = None
    point: Point | None = None
    question: Question | None = None
    deadline: int = 0
    is_repeating_call: bool = False
    is_really_sleeping: bool = False
    watches_clock: bool = False
    actor: Actor | None = None
    role: str = ""
    last_step: Step | None = None
    last_call: HeldCall | None = None

    def take_call(self) -> HeldCall:
        """Return the held call, which the caller must answer. The thread then counts as running."""
        call = self.call
        assert call is not None
        self.call = self.point = self.question = None
        self.deadline = 0
        self.rank.may_have_changed = True
        return call

    def is_waiting_at_last_step(self) -> bool:
        """Return whether the call of the thread's last step has not returned yet."""
        if self.last_step is None or self.last_call is None:
            return False
        if self.question is not None:
            return self.question.kind == "wait" and (self.question.thing,) == self.last_step.point.things
        blocked = None if self.call is not None else linux_proc.blocking_call(self.tid)
        return blocked is not None and blocked == (self.last_call.name, self.last_call.args)


class RankThreads:
    """The threads of one rank and of its descendants, which share one listener.

    Attributes:
        threads: The threads by id. ``scan`` puts them in the order in which they were started, so that a run
            does not depend on the ids that the kernel happens to assign.
        pipes: What the rank has said about the pipes that it had at the start.
        may_have_changed: Whether a thread has run since the last ``scan``, and so may have started another.
        may_have_sockets: Whether the rank has had a socket through which other programs could reach it.
        processes_with_timers: The pids of the processes that have set a timer of the operating system.
    """

    def __init__(self, handle: RankHandle, listener: Listener, pipes: CallsAreHeld) -> None:
        assert handle.record.pid is not None
        self.handle = handle
        self.number = handle.record.rank
        self.pid = handle.record.pid
        self.listener = listener
        self.pipes = pipes
        self.threads: dict[int, Thread] = {}
        self.pids = {self.pid}
        self.may_have_changed = True
        self.may_have_sockets = pipes.has_sockets
        self.processes_with_timers: set[int] = set()
        self._role_counts: Counter[str] = Counter()

    def thread(self, tid: int) -> Thread | None:
        """Return the thread that has made a call, or None if it has died since."""
        if tid not in self.threads:
            status = linux_proc.status(tid)
            if status is None:
                return None
            self.pids.add(status.pid)
            self.threads[tid] = Thread(tid, status.pid, self)
        return self.threads[tid]

    def scan(self) -> None:
        """Add new threads and processes, and drop those that have gone. An orphan stays once it is known."""
        found: dict[int, Thread] = {}
        seen = set(self.pids)
        to_visit = list(seen)
        while to_visit:
            pid = to_visit.pop()
            for tid in linux_proc.threads(pid):
                found[tid] = self.threads.get(tid) or Thread(tid, pid, self)
                new_children = set(linux_proc.children(pid, tid)) - seen
                seen |= new_children
                to_visit += new_children
        self.threads = {tid: found[tid] for tid in self.oldest_first(found)}
        self.pids = {thread.pid for thread in found.values()}
        self.processes_with_timers &= self.pids
        self.may_have_changed = any(thread.call is None for thread in found.values())

    def oldest_first(self, ids: Iterable[int]) -> list[int]:
        """Return the ids of some of these threads or processes in the order in which they were started."""
        return sorted(ids, key=lambda each: pid_counter.position(each, self.pid))

    def name_actors(self, pid_names: dict[int, str]) -> None:
        """Give an actor to each thread that is held for the first time, and add new pids to ``pid_names``."""
        pid_names[self.pid] = f"<pid{self.number}>"
        new = [thread for thread in self.threads.values() if thread.actor is None and thread.call is not None]
        for thread in new:
            if thread.tid == self.pid:
                thread.actor = Actor(self.number)
            else:
                kind = "child" if thread.tid == thread.pid else "thread"
                self._role_counts[kind] += 1
                thread.actor = Actor(self.number, self._role_counts.total())
                thread.role = f"{kind} {self._role_counts[kind]}"
                pid_names.setdefault(thread.pid, f"<pid{self.number}.{self._role_counts['child']}>")


def all_threads(ranks: Iterable[RankThreads]) -> list[Thread]:
    return [thread for rank in ranks for thread in rank.threads.values()]


def blocked_threads(ranks: Sequence[RankThreads], *, checks_held: bool) -> dict[Thread, BlockingCall] | None:
    """Return the threads that are blocked in the kernel with their calls, or None if any thread can run.

    A thread whose held call has not been received yet also looks blocked, so the caller must check for such
    calls afterwards. Pass ``checks_held=True`` if a held thread may have been killed.
    """
    # One thread may wake another and then block, between the readings of the two. So read them all twice.
    first = _statuses(ranks, checks_held)
    if not first:
        return None if first is None else {}
    blocked = {}
    for thread, status in first.items():
        if status.state != "Z":
            call = linux_proc.blocking_call(thread.tid)
            if status.state in "Tt":
                call = BlockingCall("", ())  # The thread is suspended.
            if call is None or (status.state == "D" and call.name not in _VFORK_CALLS):
                return None
            if thread.is_really_sleeping and call.name.endswith("nanosleep"):
                return None
            blocked[thread] = call
    return blocked if _statuses(ranks, checks_held) == first else None


def _statuses(ranks: Sequence[RankThreads], checks_held: bool) -> dict[Thread, ThreadStatus] | None:
    """Return the status of each thread that is not held, or None if one is running or a rank is dying."""
    statuses = {}
    for rank in ranks:
        if rank.may_have_changed or checks_held:
            rank.scan()
        is_alive = False
        for thread in rank.threads.values():
            if checks_held and thread.call is not None:
                held_status = linux_proc.status(thread.tid)
                if held_status is None or held_status.state == "R":
                    return None
                if not rank.listener.is_waiting(thread.call):
                    thread.take_call()
            status = None
            if thread.call is None:
                status = linux_proc.status(thread.tid)
                if status is None or status.state == "R":
                    return None
                statuses[thread] = status
            if thread.pid == rank.pid and (status is None or status.state != "Z"):
                is_alive = True
        if rank.handle.running and not is_alive:
            return None  # The supervisor has yet to learn of the exit, and to tell the rank's peers.
    return statuses
