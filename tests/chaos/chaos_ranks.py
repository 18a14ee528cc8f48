"""What the ranks of a chaos round do."""

import atexit
import ctypes
import os
import resource
import signal
import time
from typing import NamedTuple

from support import block, die_of, hold_the_gil, ignore_stops, leave_child, leave_daemon


class Plan(NamedTuple):
    method: str
    nprocs: int
    victim: int
    fault: str | None
    moment: str  # load, body, exit, or stop: in the peers, as they are stopped for the victim's failure
    delay: float
    peers: str
    child: str


# What the victim does, and the kind of its outcome.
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
PEERS = {
    "return": int,
    "block": block,
    "ignore stops": lambda: (ignore_stops(), block()),
    "hold the GIL": hold_the_gil,
}
CHILDREN = {
    "none": int,
    "plain": leave_child,
    "detached": lambda: leave_child(start_new_session=True),
    "daemon": leave_daemon,
}


def strike(plan):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    time.sleep(plan.delay)
    FAULTS[plan.fault][0]()


def strike_on_load(plan):
    if plan.fault and plan.moment == "load" and int(os.environ["MP_RANK"]) == plan.victim:
        strike(plan)


class OnLoad:
    def __init__(self, plan):
        self.plan = plan

    def __reduce__(self):
        return strike_on_load, (self.plan,)


def work(rank, plan, loaded=None):
    CHILDREN[plan.child]()
    if plan.fault is None:
        PEERS[plan.peers]()
    elif plan.moment == "stop":
        if rank == plan.victim:
            strike(plan._replace(fault="raise"))
        try:
            block()
        finally:
            strike(plan._replace(delay=0))
    elif rank != plan.victim:
        PEERS[plan.peers]()
    elif plan.moment == "exit":
        atexit.register(strike, plan)
    else:
        strike(plan)
    return rank
