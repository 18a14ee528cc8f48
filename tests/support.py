"""Helpers that the tests and their ranks share.

Inner tests get every name in this module, including its imports, through ``from support import *``.
"""

import multiprocessing
import os
import signal
import subprocess
import threading
from multiprocessing.connection import wait
from pathlib import Path

import psutil

import pytest_mpharness
from pytest_mpharness import _system as system

METHODS = ["fork", "spawn", "forkserver"]
# The timeout, in seconds, for waits that should succeed. Only a failing test waits this long.
WAIT_TIMEOUT = 60
# This launcher needs no engine. It starts its processes on this machine, and numbers them as mpiexec does.
_START_EACH = 'n=$1; shift; for i in $(seq 0 $((n - 1))); do PMI_RANK=$i PMI_SIZE=$n "$@" & done; wait'
SHELL_LAUNCHER = ["sh", "-c", _START_EACH, "sh", "${nprocs}"]


def in_controller():
    return multiprocessing.parent_process() is None


def block(*_):
    """Block forever. Any arguments are ignored, so this can be the target of a launch.

    If a signal arrives just before a wait begins, CPython calls its handler only after that wait. One endless
    wait would therefore sometimes lose the signal.
    """
    while True:
        threading.Event().wait(1)


def announce_and_block(rank, ready):
    """Release the semaphore ``ready``, and then block forever."""
    ready.release()
    block()


def await_ranks(ready, count=1):
    """Wait until the semaphore ``ready`` has been released ``count`` times."""
    for _ in range(count):
        assert ready.acquire(timeout=WAIT_TIMEOUT)


def wait_for_exit_unsupervised(pid):
    """Wait for a process to exit, without running the supervisor, which would notice the exit."""
    sentinel = system.processes.exit_sentinel(pid)
    if sentinel:
        with sentinel:
            assert wait([sentinel], WAIT_TIMEOUT)
    else:
        assert not psutil.pid_exists(pid)


def announce():
    """Notify ``Project.running`` that this process has reached this point."""
    with open("announcements", "wb", buffering=0) as fifo:
        fifo.write(b"!")


def note(text):
    """Append a line to the file ``notes`` in the working directory, for the outer test to read."""
    with open("notes", "a") as notes:
        notes.write(f"{text}\n")


def die_of(number):
    """Send a signal to this process, and block until it takes effect."""
    os.kill(os.getpid(), number)
    block()


def hold_the_gil():
    """Spin in C code that holds the GIL, so that no Python signal handler can run."""
    sum(range(10**15))


def ignore_stops():
    """Ignore SIGTERM, which is the default stop signal."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def leak_child(**options):
    """Start a long-running child with the given ``Popen`` options, and return its pid."""
    child = subprocess.Popen(["sleep", "600"], **options)
    child.returncode = 0  # The child is leaked on purpose, so Popen must not warn that it still runs.
    return child.pid


def leak_daemon():
    """Start a classic Unix daemon, and return its pid.

    The daemon is hard to trace to its creator. It is forked twice, is in a new session, closes its
    descriptors, clears its environment, and never calls exec.
    """
    read, write = os.pipe()
    child = os.fork()
    if child == 0:
        os.setsid()
        if os.fork() == 0:
            os.write(write, b"%d" % os.getpid())
            os.closerange(0, 1024)
            os.environ.clear()
            block()
        os._exit(0)
    os.waitpid(child, 0)
    os.close(write)
    with open(read, "rb", buffering=0) as pipe:
        return int(pipe.read(20))


def is_alive(pid):
    """Return whether the process exists and is not a zombie."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kinds(group):
    """Return the kind of each rank's outcome."""
    return [outcome.kind for outcome in group.outcomes]


def tagged_processes(tag):
    """Return the processes in whose environment ``MPH_TEST_TAG`` has this value."""
    found = []
    for process in psutil.process_iter():
        try:
            if process.environ().get("MPH_TEST_TAG") == tag:
                found.append(process)
        except psutil.Error:
            continue
    return found


def harness_module(name):
    """Return the full name of one of the harness's modules or packages, without importing it.

    Use this in a check that a module is not loaded. Such a check would always pass if the module had been
    renamed, so this function asserts that the module exists.
    """
    path = Path(pytest_mpharness.__file__).parent.joinpath(*name.split("."))
    assert path.with_suffix(".py").is_file() or (path / "__init__.py").is_file(), f"there is no module {name}"
    return f"pytest_mpharness.{name}"
