"""Finds, awaits and kills the descendants of ranks.

A family is whoever wears a rank's mark or is in its process group, and their children in turn.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Container, Mapping
from typing import NamedTuple

from .. import _system as system
from .._util.callbacks import noop
from .._util.text import first_line
from .._util.unpatched import psutil
from . import process_tags
from .signal_names import SIGKILL

Members = dict[psutil.Process, int]  # and the mark of each one's family

_WATCHDOG = "pytest_mpharness._watchdog"
_TRACKER = "from multiprocessing.resource_tracker import main"
_FORK_SERVER = "from multiprocessing.forkserver import main"

_HELPER_TIMEOUT = 1.0  # a resource tracker unlinks its semaphores as it ends
_KILL_TIMEOUT = 5.0  # SIGKILL does not end a process that is stuck in a driver
_MAX_SCANS = 100
_POLL_INTERVAL = 0.05
_LONGEST_COMMAND = 200


class KilledProcess(NamedTuple):
    description: str
    tag: int


def members(wanted: Container[int], groups: Mapping[int, int]) -> Members:
    """Those that live. ``groups`` gives the mark of each process group that counts."""
    ended: set[int] = set()
    for _ in range(_MAX_SCANS):
        found, newly_ended = _scan(wanted, groups)
        # One that has ended since the processes were listed may have left a child that is not on the list.
        if found or newly_ended <= ended:
            break
        ended |= newly_ended
    return found


def _scan(wanted: Container[int], groups: Mapping[int, int]) -> tuple[Members, set[int]]:
    """The members that live, and the pids of those that have ended."""
    found: Members = {}
    tagged = set()
    children: dict[int, list[psutil.Process]] = {}
    for pid, tag in process_tags.survey():
        if pid <= 1 or pid == system.getpid():
            continue
        if tag is not None and tag in wanted:
            tagged.add(pid)
        with contextlib.suppress(psutil.Error, ProcessLookupError, PermissionError):
            process = psutil.Process(pid)  # from here on it knows if the pid is reused
            if tag is not None and pid in tagged and process_tags.tag_of(pid) == tag:
                found[process] = tag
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
    return living, tagged - {process.pid for process in living}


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
    return _TRACKER in command or _WATCHDOG in command


def describe(process: psutil.Process) -> str:
    command = first_line(" ".join(_command(process).split()), _LONGEST_COMMAND)
    return f"pid {process.pid} ({command})" if command else f"pid {process.pid}"


def wait(
    processes: Collection[psutil.Process], until: float, meanwhile: Callable[[], object] = noop
) -> list[psutil.Process]:
    """Those that still live at the time ``until``."""
    alive = list(processes)
    while (alive := list(filter(lives, alive))) and (left := until - system.now()) > 0:
        system.processes.await_exit(alive[0].pid, min(left, _POLL_INTERVAL))
        meanwhile()
    return alive


def kill(find: Callable[[], Members]) -> list[KilledProcess]:
    """Kill until ``find`` finds nobody. Returns the victims other than helpers."""
    start = system.now()
    victims: dict[psutil.Process, KilledProcess] = {}
    untouchable = set()
    while system.now() < start + _KILL_TIMEOUT:
        found = {process: tag for process, tag in find().items() if process not in untouchable}
        if not found:
            break
        due = [process for process in found if not is_helper(process)]
        # One that is already on its way out has no command line.
        victims |= {p: KilledProcess(describe(p), found[p]) for p in due if p not in victims and _command(p)}
        if not due and system.now() >= start + _HELPER_TIMEOUT:
            due = [process for process in found if _WATCHDOG not in _command(process)]
        # Children first, since some are known to be ours only through their parents.
        for process in sorted(due, key=_start_order, reverse=True):
            try:
                if process.is_running():
                    has_our_tag = functools.partial(_has_tag, found[process])
                    system.signalling.send_signal(process.pid, SIGKILL, has_our_tag=has_our_tag)
            except PermissionError:
                untouchable.add(process)
            except ProcessLookupError:
                pass
        wait(due or found, system.now() + 2 * _POLL_INTERVAL)
    return list(victims.values())


def kill_tagged(wanted: Container[int]) -> None:
    """The families of these marks."""
    kill(lambda: members(wanted, {}))


def _start_order(process: psutil.Process) -> tuple[float, int]:
    try:
        return process.create_time(), process.pid
    except psutil.Error:
        return 0, process.pid


def _has_tag(tag: int, pid: int) -> bool:
    return process_tags.tag_of(pid) == tag


def _command(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())
    except (psutil.Error, OSError, SystemError):  # on macOS, psutil lets the other two through
        return ""
