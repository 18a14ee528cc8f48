"""Works out what each rank is waiting for, and who holds it, to detect and to explain a deadlock."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from .._system import linux_proc
from .._util.text import name_ranks
from .steps import Actor, Step
from .threads import RankThreads, Thread, all_threads

LOCKING_VERBS = ("acquire", "lock", "read-lock")
RUNS_WITHOUT_POINT = "runs without reaching a point"
_UNLOCKING_VERBS = ("release", "unlock", "close")
_OTHER_WAITS = {
    "futex": "waits for a thread, or for a lock of its threads",
    "wait4": "waits for a child process",
    "waitid": "waits for a child process",
}


def wait_only_for_each_other(ranks: Sequence[RankThreads], steps: Sequence[Step]) -> bool:
    """Return whether each rank is in a collective, or waits for a lock whose holder waits too or has ended.

    Nothing outside the search can end such a deadlock, so it is certain even if the ranks have sockets.
    """
    waiting = _waiting_steps(ranks)
    unfinished = list(waiting.values())
    holders = {thread.actor: _holders(step, steps, unfinished) for thread, step in waiting.items()}
    stuck = {actor for actor, its_holders in holders.items() if its_holders}
    running = [rank for rank in ranks if rank.handle.running]
    if not stuck:
        return False
    stuck |= {Actor(rank.number) for rank in running if rank.handle.record.waits_in}
    able_to_release = {thread.actor for thread in all_threads(ranks)} - stuck
    is_any_holder_able = any(its_holders & able_to_release for its_holders in holders.values())
    return not is_any_holder_able and all(Actor(rank.number) in stuck for rank in running)


def _waiting_steps(ranks: Sequence[RankThreads]) -> dict[Thread, Step]:
    """Return the threads that still wait in their last step, with that step."""
    return {
        thread: thread.last_step
        for thread in all_threads(ranks)
        if thread.last_step is not None and thread.is_waiting_at_last_step()
    }


def describe_waits(ranks: Sequence[RankThreads], steps: Sequence[Step]) -> dict[int, str]:
    """Return a phrase such as "waits to acquire lock 2, which rank 1 holds" for each running rank."""
    waiting = _waiting_steps(ranks)
    unfinished = list(waiting.values())
    texts = {}
    for rank in ranks:
        if not rank.handle.running:
            continue
        phrases = []
        if rank.handle.record.waits_in:
            phrases.append(f"waits in {rank.handle.record.waits_in}")
        for thread in rank.threads.values():
            step = waiting.get(thread)
            phrase = _describe_held(thread) if step is None else _describe_wait(step, steps, unfinished)
            if phrase:
                phrases.append(f"{thread.role} {phrase}".lstrip())
        main_thread = rank.threads.get(rank.pid)
        is_main_described = main_thread is not None and (
            main_thread in waiting or main_thread.point is not None
        )
        if not (is_main_described or rank.handle.record.waits_in):
            phrases.insert(0, _describe_main_thread(rank))
        texts[rank.number] = "; ".join(phrases)
    return texts


def _describe_wait(step: Step, steps: Sequence[Step], unfinished: Collection[Step]) -> str:
    phrase = f"waits to {step.point}"
    holders = {actor.rank for actor in _holders(step, steps, unfinished)}
    if holders:
        phrase += f", which {name_ranks(holders)} {'holds' if len(holders) == 1 else 'hold'}"
    return phrase


def _holders(waiting: Step, steps: Sequence[Step], unfinished: Collection[Step]) -> set[Actor]:
    """Return the actors that have taken the lock for which a step waits, and have not released it."""
    if waiting.point.verb not in LOCKING_VERBS or waiting.point.target.startswith("semaphore"):
        return set()
    holders: set[Actor] = set()
    for step in steps:
        if step.point.things != waiting.point.things:
            continue
        if step.fault == "kills" or any(step is other for other in unfinished):
            continue  # The step's call has had no effect.
        if step.point.verb in LOCKING_VERBS and step.outcome != "busy":
            holders.add(step.actor)
        elif step.point.verb == "release" and step.actor not in holders:
            holders.clear()  # Any process may release a multiprocessing lock.
        elif step.point.verb in _UNLOCKING_VERBS:
            holders.discard(step.actor)
    return holders


def _describe_held(thread: Thread) -> str:
    if thread.call is None or thread.point is None:
        return ""
    return (
        f"is about to {thread.point}" if thread.point.things != ("collective",) else f"is at {thread.point}"
    )


def _describe_main_thread(rank: RankThreads) -> str:
    thread = rank.threads.get(rank.pid)
    if thread is not None and thread.question is not None:
        return "waits with a timeout"
    call = linux_proc.blocking_call(rank.pid)
    if call is None:
        return RUNS_WITHOUT_POINT
    return _OTHER_WAITS.get(call.name, f"waits in the system call {call.name}" if call.name else "waits")
