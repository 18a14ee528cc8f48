"""Finds, awaits and kills the descendants of ranks.

A family is whoever wears a rank's mark or is in its process group, and their children in turn.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Container, Mapping
from typing import NamedTuple

from .. import _system as system
from .._util.text import first_line
from .._util.unpatched import psutil
from . import process_tags
from .signal_names import SIGKILL

Members = dict[psutil.Process, int]  # and the mark of each one's family

_WARDEN = "pytest_mpharness._watchdog"
_TRACKER = "from multiprocessing.resource_tracker import main"
_FORK_SERVER = "from multiprocessing.forkserver import main"

_HELPER_PATIENCE = 1.0  # a resource tracker unlinks its semaphores as it ends
_KILL_PATIENCE = 5.0  # SIGKILL does not end a process that is stuck in a driver
_LOOKS = 100
_LOOK_UP = 0.05
_LONGEST_COMMAND = 200


class Victim(NamedTuple):
    description: str
    mark: int


def members(wanted: Container[int], groups: Mapping[int, int]) -> Members:
    """Those that live. ``groups`` gives the mark of each process group that counts."""
    ended: set[int] = set()
    for _ in range(_LOOKS):
        found, newly_ended = _look(wanted, groups)
        # One that has ended since the processes were listed may have left a child that is not on the list.
        if found or newly_ended <= ended:
            break
        ended |= newly_ended
    return found


def _look(wanted: Container[int], groups: Mapping[int, int]) -> tuple[Members, set[int]]:
    """The members that live, and the pids of those that have ended."""
    found: Members = {}
    marked = set()
    children: dict[int, list[psutil.Process]] = {}
    for pid, mark in process_tags.survey():
        if pid <= 1 or pid == system.getpid():
            continue
        if mark is not None and mark in wanted:
            marked.add(pid)
        with contextlib.suppress(psutil.Error, ProcessLookupError, PermissionError):
            process = psutil.Process(pid)  # from here on it knows if the pid is reused
            if mark is not None and pid in marked and process_tags.worn_by(pid) == mark:
                found[process] = mark
            elif groups and (group := system.processes.group_of(pid)) in groups:
                found[process] = groups[group]
            else:
                children.setdefault(process.ppid(), []).append(process)
    parents = [process for process in found if lives(process)]
    for parent in parents:
        for child in children.pop(parent.pid, ()):
            with contextlib.suppress(psutil.Error):
                if child.create_time() >= parent.create_time() and lives(child):
                    found[child] = found[parent]
                    parents.append(child)
    living = {process: found[process] for process in sorted(parents, key=lambda each: each.pid)}
    return living, marked - {process.pid for process in living}


def lives(process: psutil.Process) -> bool:
    """A zombie has ended, once its last thread has."""
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def is_busy(process: psutil.Process) -> bool:
    """As one is that has been killed, and waits for its turn to die."""
    try:
        return process.status() not in (psutil.STATUS_SLEEPING, psutil.STATUS_STOPPED)
    except psutil.Error:
        return False


def is_helper(process: psutil.Process) -> bool:
    """Whether it is multiprocessing's or the harness's, and so ends by itself after those that it serves."""
    command = _command(process)
    if _FORK_SERVER in command:  # what it has forked has the same command line
        if (is_a_fork := system.processes.is_a_bare_fork(process.pid)) is not None:
            return not is_a_fork
        with contextlib.suppress(psutil.Error):
            return _command(psutil.Process(process.ppid())) != command
    return _TRACKER in command or _WARDEN in command


def describe(process: psutil.Process) -> str:
    command = first_line(" ".join(_command(process).split()), _LONGEST_COMMAND)
    return f"pid {process.pid} ({command})" if command else f"pid {process.pid}"


def wait(
    processes: Collection[psutil.Process], until: float, meanwhile: Callable[[], object] = int
) -> list[psutil.Process]:
    """Those that still live at the time ``until``."""
    alive = list(processes)
    while (alive := list(filter(lives, alive))) and (left := until - system.now()) > 0:
        system.processes.await_exit(alive[0].pid, min(left, _LOOK_UP))
        meanwhile()
    return alive


def kill(find: Callable[[], Members]) -> list[Victim]:
    """Kill until ``find`` finds nobody. Returns the victims other than helpers."""
    start = system.now()
    victims: dict[psutil.Process, Victim] = {}
    untouchable = set()
    while system.now() < start + _KILL_PATIENCE:
        found = {process: mark for process, mark in find().items() if process not in untouchable}
        if not found:
            break
        due = [process for process in found if not is_helper(process)]
        # One that is already on its way out has no command line.
        victims |= {p: Victim(describe(p), found[p]) for p in due if p not in victims and _command(p)}
        if not due and system.now() >= start + _HELPER_PATIENCE:
            due = [process for process in found if _WARDEN not in _command(process)]
        # Children first, since some are known to be ours only through their parents.
        for process in sorted(due, key=_start_order, reverse=True):
            try:
                if process.is_running():
                    has_our_mark = functools.partial(_wears, found[process])
                    system.signalling.send_signal(process.pid, SIGKILL, has_our_mark=has_our_mark)
            except PermissionError:
                untouchable.add(process)
            except ProcessLookupError:
                pass
        wait(due or found, system.now() + 2 * _LOOK_UP)
    return list(victims.values())


def kill_wearers(wanted: Container[int]) -> None:
    """The families of these marks."""
    kill(lambda: members(wanted, {}))


def _start_order(process: psutil.Process) -> tuple[float, int]:
    try:
        return process.create_time(), process.pid
    except psutil.Error:
        return 0, process.pid


def _wears(mark: int, pid: int) -> bool:
    return process_tags.worn_by(pid) == mark


def _command(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())
    except (psutil.Error, OSError, SystemError):  # on macOS, psutil lets the other two through
        return ""
