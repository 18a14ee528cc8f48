"""The code that runs in the ranks of a chaos round. ``chaos.py`` explains the rounds."""

import atexit
import ctypes
import multiprocessing
import os
import resource
import signal
import time
from typing import NamedTuple

from support import block, die_of, hold_the_gil, ignore_stops, leak_child, leak_daemon

import pytest_mpharness as mph


class Plan(NamedTuple):
    """The random choices for one round.

    Attributes:
        method: The start method.
        nprocs: The number of ranks.
        victim: The rank that fails.
        fault: A key of ``FAULTS``, or None if no rank fails by itself.
        moment: When the fault happens. With "load", "body" or "exit", it happens in that stage of the victim.
            With "stop", the victim raises, and the fault happens in its peers as they are stopped.
        delay: The time to wait before the fault, in seconds.
        peers: A key of ``PEERS``.
        child: A key of ``CHILDREN``.
    """

    method: str
    nprocs: int
    victim: int
    fault: str | None
    moment: str
    delay: float
    peers: str
    child: str


def do_nothing():
    pass


def ignore_stops_and_block():
    ignore_stops()
    block()


# Each entry holds the function that causes the fault, and the kind of outcome that the rank should get.
FAULTS = {
    "raise": (lambda: 1 / 0, "raised"),
    "exit 0": (lambda: os._exit(0), "exited"),
    "exit 3": (lambda: os._exit(3), "exited"),
    "segfault": (lambda: ctypes.string_at(0), "killed"),
    "SIGKILL": (lambda: die_of(signal.SIGKILL), "killed"),
    "SIGTERM": (lambda: die_of(signal.SIGTERM), "killed"),
    "block": (block, "timed_out"),
    "hold the GIL": (hold_the_gil, "timed_out"),
    "suspend": (lambda: die_of(signal.SIGSTOP), "timed_out"),
}
HANGS = [name for name, (_, kind) in FAULTS.items() if kind == "timed_out"]
# These are the things that a rank without a fault can do.
PEERS = {
    "return": do_nothing,
    "block": block,
    "ignore stops": ignore_stops_and_block,
    "hold the GIL": hold_the_gil,
}
# These are the kinds of child process that every rank can leak before it does anything else.
CHILDREN = {
    "none": do_nothing,
    "plain": leak_child,
    "detached": lambda: leak_child(start_new_session=True),
    "daemon": leak_daemon,
}


def inject_fault(plan):
    """Wait for the plan's delay, and then cause its fault. A crash writes no core file."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    time.sleep(plan.delay)
    cause_fault, _kind = FAULTS[plan.fault]
    cause_fault()


def inject_fault_on_load(plan):
    if plan.fault and plan.moment == "load" and int(os.environ["MP_RANK"]) == plan.victim:
        inject_fault(plan)


class OnLoad:
    """An argument that causes a "load" fault when the victim unpickles it."""

    def __init__(self, plan):
        self.plan = plan

    def __reduce__(self):
        return inject_fault_on_load, (self.plan,)


def work(rank, plan, loaded=None):
    """Carry out one rank's part of the plan. ``loaded`` exists only to receive the ``OnLoad`` argument."""
    CHILDREN[plan.child]()
    if plan.fault is None:
        PEERS[plan.peers]()
    elif plan.moment == "stop":
        if rank == plan.victim:
            inject_fault(plan._replace(fault="raise"))
        try:
            block()
        finally:
            inject_fault(plan._replace(delay=0))
    elif rank != plan.victim:
        PEERS[plan.peers]()
    elif plan.moment == "exit":
        atexit.register(inject_fault, plan)
    else:
        inject_fault(plan)
    return rank


def fail_in_child(rank, plan):
    """Cause the plan's fault in a child of the victim, which ignores how that child has ended."""
    CHILDREN[plan.child]()
    if rank == plan.victim:
        child = multiprocessing.get_context(plan.method).Process(target=inject_fault, args=(plan,))
        child.start()
        child.join()


def count_survivors(rank, plan):
    """Cause the plan's fault in the victim. In the other ranks, return how many of them meet afterwards."""
    CHILDREN[plan.child]()
    if rank == plan.victim:
        inject_fault(plan)
    return mph.current_world().survivors().all_reduce(1)
