"""Finds the descendants of ranks, waits for them and kills them.

A rank's process tree consists of every process that carries the rank's tag or is in its process group, and
of all their descendants. Following parents alone would miss a daemon, whose parent has ended.

The controller uses this module to find and kill leaks, and the watchdog uses it when the controller has died.
Where there is no watchdog process, a rank uses it for that. The module imports psutil, which is slow to load,
so those callers import it only when there may be a process to find.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import NamedTuple

from .. import _system as system
from .._util.callbacks import noop
from .._util.text import first_line
from .._util.unpatched import psutil
from . import pid_counter, process_tags, stack_files
from .signal_names import SIGKILL

# This maps each process to the tag of the rank in whose process tree it is.
Members = dict[psutil.Process, int]

# A helper process is recognised by one of these strings in its command line.
_WATCHDOG = "pytest_mpharness._watchdog"
_RESOURCE_TRACKER = ".resource_tracker import main"  # multiprocessing and loky each have one.
_STDLIB_FORK_SERVER = "from multiprocessing.forkserver import main"
# A spawned rank and a fork server have this in their command line, and so do the processes forked from them.
_RANK = "pytest_mpharness._rank.main"

# A child that was told to exit, or that dies with its parent, needs a moment to do so. It counts as a leak
# only this many seconds after the ranks have ended. The longer time applies while a process is not sleeping
# or suspended.
_EXIT_TIMEOUT = 0.25
_EXIT_TIMEOUT_IF_BUSY = 1.0
# Helpers get this long to end by themselves, because a resource tracker unlinks its semaphores as it ends.
_HELPER_TIMEOUT = 1.0
# kill() gives up after this time, because SIGKILL does not end a process that is stuck in a device driver.
_KILL_TIMEOUT = 5.0
_MAX_SCANS = 100
_POLL_INTERVAL = 0.05
_MAX_COMMAND_LENGTH = 200


class KilledProcess(NamedTuple):
    """A process that ``kill`` has killed, and the tag of the rank in whose process tree it was."""

    description: str
    tag: int


def members(wanted: Container[int], groups: Mapping[int, int]) -> Members:
    """Return the living processes in the process trees of the ``wanted`` tags.

    ``groups`` maps the id of each process group to include to the tag of its rank.
    """
    ended: set[int] = set()
    for _ in range(_MAX_SCANS):
        found, newly_ended = _scan(wanted, groups)
        # A tagged process that has ended during the scan may have left a child that the scan has missed.
        # So an empty result is trusted only if the scan has seen no ended process for the first time.
        if found or newly_ended <= ended:
            break
        ended |= newly_ended
    return found


def _scan(wanted: Container[int], groups: Mapping[int, int]) -> tuple[Members, set[int]]:
    """Look at every process once. Return the living members, and the pids of tagged ones that have ended."""
    found: Members = {}
    tagged_pids = set()
    others_by_parent: dict[int, list[psutil.Process]] = {}
    for pid, tag in process_tags.survey():
        if pid <= 1 or pid == system.getpid():
            continue
        if tag is not None and tag in wanted:
            tagged_pids.add(pid)
        with contextlib.suppress(psutil.Error, ProcessLookupError, PermissionError):
            # This object detects any later reuse of the pid. The tag is read again, in case the pid was
            # reused before the object was created.
            process = psutil.Process(pid)
            if tag is not None and pid in tagged_pids and process_tags.tag_of(pid) == tag:
                found[process] = tag
                continue
            if groups:
                group = system.processes.group_of(pid)
                if group in groups:
                    found[process] = groups[group]
                    continue
            others_by_parent.setdefault(process.ppid(), []).append(process)

    # Add the descendants. The list grows during the loop, so the loop reaches every generation.
    alive = [process for process in found if lives(process)]
    for parent in alive:
        for child in others_by_parent.pop(parent.pid, ()):
            with contextlib.suppress(psutil.Error):
                # A child that is older than its parent belongs to an earlier process with the same pid.
                if child.create_time() >= parent.create_time() and lives(child):
                    found[child] = found[parent]
                    alive.append(child)
    living_members = {process: found[process] for process in oldest_first(alive)}
    living_pids = {process.pid for process in living_members}
    return living_members, tagged_pids - living_pids


def lives(process: psutil.Process) -> bool:
    """Return whether the process is alive.

    A zombie counts as ended, unless it has several threads. A process is shown as a zombie as soon as its
    main thread has exited, even if other threads still run.
    """
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def is_busy(process: psutil.Process) -> bool:
    """Return whether the process is neither sleeping nor suspended.

    A killed process stays runnable until it is scheduled and exits, so callers wait a little longer before
    they report such a process as a leak.
    """
    try:
        return process.status() not in (psutil.STATUS_SLEEPING, psutil.STATUS_STOPPED)
    except psutil.Error:
        return False


def is_helper(process: psutil.Process) -> bool:
    """Return whether the process is a watchdog, or multiprocessing's resource tracker or fork server.

    Such a helper is not a leak, because it ends by itself after the processes that it serves.
    """
    command = _command_line(process)
    if _STDLIB_FORK_SERVER in command:
        # The children of that fork server have the same command line, and are not helpers.
        is_a_fork = system.processes.is_a_bare_fork(process.pid)
        if is_a_fork is not None:
            return not is_a_fork
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(process.ppid())
            return _command_line(parent) != command
    return _RESOURCE_TRACKER in command or _WATCHDOG in command


def is_part_of_harness(process: psutil.Process) -> bool:
    """Return whether the process is a helper or one of the harness's fork servers."""
    return is_helper(process) or name_of(process) == stack_files.FORK_SERVER_NAME


def describe(process: psutil.Process) -> str:
    """Return the pid and the name of a process, on one line, for use in a message."""
    name = name_of(process)
    return f"pid {process.pid} ({name})" if name else f"pid {process.pid}"


def name_of(process: psutil.Process) -> str:
    """Return the function that a process runs, or else its shortened command line, which may be empty."""
    path = stack_files.find(process.pid)
    name = stack_files.read(path)[0] if path else ""
    if name:
        return name
    # A fork inherits its command line, so that of the harness or of pytest would only mislead.
    command = _command_line(process)
    is_forked = system.processes.is_a_bare_fork(process.pid) is not False
    if _RANK in command or (is_forked and command == _command_line(psutil.Process(system.getpid()))):
        return "a forked Python process"
    return first_line(" ".join(command.split()), _MAX_COMMAND_LENGTH)


def wait(
    processes: Collection[psutil.Process], until: float, meanwhile: Callable[[], object] = noop
) -> list[psutil.Process]:
    """Wait for the processes to end, and return those that are still alive at the time ``until``.

    ``meanwhile`` is called at short intervals during the wait.
    """
    alive = list(processes)
    while True:
        alive = [process for process in alive if lives(process)]
        if not alive:
            return alive
        remaining = until - system.now()
        if remaining > 0:
            system.processes.await_exit(alive[0].pid, min(remaining, _POLL_INTERVAL))
            meanwhile()
        else:
            return alive


def wait_briefly(
    processes: Collection[psutil.Process], since: float, meanwhile: Callable[[], object] = noop
) -> list[psutil.Process]:
    """Wait for processes that should have begun to exit at the time ``since``, and return the others."""
    alive = wait(processes, since + _EXIT_TIMEOUT, meanwhile)
    while any(map(is_busy, alive)) and system.now() < since + _EXIT_TIMEOUT_IF_BUSY:
        alive = wait(alive, system.now() + 10 * system.TICK, meanwhile)
    return alive


def kill(find: Callable[[], Members]) -> list[KilledProcess]:
    """Kill the processes that ``find`` returns, and return those that were not helpers.

    This repeats until ``find`` returns no more, because a process may start others before it dies.
    multiprocessing's helpers are killed last, and only if they do not end by themselves. A watchdog is never
    killed.
    """
    start = system.now()
    victims: dict[psutil.Process, KilledProcess] = {}
    forbidden = set()  # We have no permission to signal these processes.
    while system.now() < start + _KILL_TIMEOUT:
        found = {process: tag for process, tag in find().items() if process not in forbidden}
        if not found:
            break
        to_kill = [process for process in found if not is_helper(process)]
        for process in to_kill:
            # A process that is already exiting has no command line, and is not reported.
            if process not in victims and _command_line(process):
                victims[process] = KilledProcess(describe(process), found[process])
        if not to_kill and system.now() >= start + _HELPER_TIMEOUT:
            to_kill = [process for process in found if _WATCHDOG not in _command_line(process)]
        # Kill the youngest first, because send_signal recognises some children only through their parents.
        for process in reversed(oldest_first(to_kill)):
            try:
                if process.is_running():  # This is False if the pid has been reused.
                    has_our_tag = functools.partial(_has_tag, found[process])
                    system.signalling.send_signal(process.pid, SIGKILL, has_our_tag=has_our_tag)
            except PermissionError:
                forbidden.add(process)
            except ProcessLookupError:
                pass
        wait(to_kill or found, system.now() + 2 * _POLL_INTERVAL)
    return list(victims.values())


def kill_tagged(wanted: Container[int]) -> None:
    """Kill the processes that carry one of these tags, and their descendants."""
    kill(lambda: members(wanted, {}))


def oldest_first(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Return the processes in the order in which they were started."""
    # Linux records start times in steps of 10 ms. Within such a step, the pids give the order.
    next_pid = pid_counter.next_pid()
    return sorted(
        processes, key=lambda process: (_start_time(process), pid_counter.position(process.pid, next_pid))
    )


def _start_time(process: psutil.Process) -> float:
    try:
        return process.create_time()
    except psutil.Error:
        return 0


def _has_tag(tag: int, pid: int) -> bool:
    return process_tags.tag_of(pid) == tag


def _command_line(process: psutil.Process) -> str:
    """Return the command line of a process, or an empty string if it cannot be read."""
    try:
        return " ".join(process.cmdline())
    except (psutil.Error, OSError, SystemError):  # On macOS, psutil also raises the last two.
        return ""
