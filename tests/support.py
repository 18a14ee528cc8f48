"""What tests and their ranks share."""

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
PATIENCE = 60  # seconds: only a failing test waits this long


def in_controller():
    return multiprocessing.parent_process() is None


def block(*_):
    threading.Event().wait()


def announce_and_block(rank, ready):
    ready.release()
    block()


def await_ranks(ready, count=1):
    for _ in range(count):
        assert ready.acquire(timeout=PATIENCE)


def await_death_unseen(pid):
    """Wait without giving the supervisor a turn."""
    if sentinel := system.processes.exit_sentinel(pid):
        with sentinel:
            assert wait([sentinel], PATIENCE)
    else:
        assert not psutil.pid_exists(pid)


def announce():
    """Tell ``Project.running`` that this process has got here."""
    with open("announcements", "wb", buffering=0) as fifo:
        fifo.write(b"!")


def note(text):
    with open("notes", "a") as notes:
        notes.write(f"{text}\n")


def die_of(number):
    os.kill(os.getpid(), number)
    block()


def hold_the_gil():
    """Spins in C, where no Python signal handler runs."""
    sum(range(10**15))


def ignore_stops():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def leave_child(**options):
    child = subprocess.Popen(["sleep", "600"], **options)
    child.returncode = 0  # left on purpose
    return child.pid


def leave_daemon():
    """The classic one: two forks, a session of its own, no descriptors, and no exec."""
    read, write = os.pipe()
    if (child := os.fork()) == 0:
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


def lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kinds(group):
    return [outcome.kind for outcome in group.outcomes]


def tagged_processes(tag):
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

    Use this in a check that a module is not loaded. Such a check would pass for any name that is out of date.
    """
    path = Path(pytest_mpharness.__file__).parent.joinpath(*name.split("."))
    assert path.with_suffix(".py").is_file() or (path / "__init__.py").is_file(), f"there is no module {name}"
    return f"pytest_mpharness.{name}"
