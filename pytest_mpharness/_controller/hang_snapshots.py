"""Finds out what every process below a hung rank or test is doing, before any of them is stopped.

The process that hangs is often not the rank but one of its workers. A snapshot has three sources:

- each Python descendant dumps its stacks to its stack file on request;
- py-spy, if it is installed, adds native frames and the stacks of Python commands;
- the kernel says what each process waits in.

Taking a snapshot blocks for at most ``stopping.DIAGNOSIS_TIMEOUT`` seconds. The module imports psutil, so it
is itself imported only after a timeout. Runs in the controller, and in the agent of a remote rank.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence

from .. import _system as system
from .._model.process_snapshots import ProcessSnapshot
from .._protocol.launcher_messages import AgentCall
from .._protocol.stacks import format_stacks
from .._system import process_tags, process_tree, stack_files
from .._util.unpatched import psutil, time
from . import leaks, py_spy
from .rank_handle import RankHandle
from .stopping import STACK_QUIET_TIME, STACK_TIMEOUT

# A function of this type lets the given seconds pass, while the processes write their stacks.
Sleep = Callable[[float], object]

# This describes the kernel function in which a process sleeps. The first key that occurs in its name applies.
_WAITS = {
    "do_wait": "waits for a child process",
    "pipe_read": "waits to read from a pipe",
    "pipe_write": "waits to write to a full pipe",
    "wait_for_partner": "waits to open a FIFO",
    "futex": "waits for a lock",
    "lock_inode_wait": "waits for a file lock",
    "fcntl_setlk": "waits for a file lock",
    "nanosleep": "sleeps",
    "poll": "waits in poll or select",
    "select": "waits in poll or select",
    "accept": "waits for a connection",
    "unix_stream": "waits to read from a socket",
    "sk_wait_data": "waits to read from a socket",
    "sock_alloc_send": "waits to write to a full socket",
    "sigtimedwait": "waits for a signal",
    "sigsuspend": "waits for a signal",
    "pause": "waits for a signal",
}


def snapshot_ranks(ranks: Sequence[RankHandle], sleep: Sleep) -> None:
    """Store a snapshot of each rank and its descendants in the rank's record."""
    if ranks[0].remote is not None:
        _snapshot_remote_ranks(ranks)
        return
    with contextlib.suppress(OSError):  # The controller may have run out of descriptors.
        tags = {process.pid: tag for process, tag in leaks.members(ranks).items()}
        python_ranks = {
            rank.record.pid or 0: f"rank {rank.record.rank}" for rank in ranks if not rank.record.is_command
        }
        roots, advice = snapshot(tags, python_ranks, sleep)
        for rank in ranks:
            own = [root for root in roots if tags[root.pid] == rank.tag]
            # The rank comes first. The other roots are descendants whose parents have ended.
            rank.record.processes = sorted(own, key=lambda root: root.pid != rank.record.pid)
            rank.record.stack_advice = advice


def _snapshot_remote_ranks(ranks: Sequence[RankHandle]) -> None:
    from .launchers.remote_process import call_all

    records = {rank.remote: rank.record for rank in ranks if rank.remote is not None}
    calls = [
        (process, AgentCall(_snapshot_in_agent, (process.pid, process.tag, f"rank {record.rank}")))
        for process, record in records.items()
    ]
    for process, (roots, advice) in call_all(calls).items():
        records[process].processes = sorted(roots, key=lambda root: root.pid != process.pid)
        records[process].stack_advice = advice


def _snapshot_in_agent(pid: int, tag: int, name: str) -> tuple[list[ProcessSnapshot], str]:
    return snapshot([each.pid for each in process_tree.members({tag}, {pid: tag})], {pid: name}, time.sleep)


def snapshot_test(tags: Collection[int]) -> tuple[list[ProcessSnapshot], str]:
    """Return the result of ``snapshot`` for the processes of a driver test that are not in a group.

    Those are the processes that carry one of the ``tags``, and any that were started without the harness.
    """
    try:
        pids = {process.pid for process in process_tree.members(tags, {})} if tags else set()
        own_tag = process_tags.tag_of(system.getpid())
        for process in psutil.Process(system.getpid()).children(recursive=True):
            with contextlib.suppress(ProcessLookupError):
                if process_tags.tag_of(process.pid) == own_tag and process_tree.lives(process):
                    pids.add(process.pid)
        return snapshot(pids, {}, time.sleep)
    except OSError:
        return [], ""


def snapshot(
    pids: Collection[int], python_ranks: Mapping[int, str], sleep: Sleep
) -> tuple[list[ProcessSnapshot], str]:
    """Return the processes as trees, and a line that says how to get more stacks, if one applies.

    All the processes must descend from ranks or from this process. Helper processes are left out.
    ``python_ranks`` gives the names of the processes that send their Python stacks in another way, by pid.
    """
    processes = {}
    parents = {}
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            parents[pid] = process.ppid()
            if pid in python_ranks or not process_tree.is_part_of_harness(process):
                processes[pid] = process

    names = {
        pid: python_ranks.get(pid) or process_tree.name_of(process) for pid, process in processes.items()
    }
    stacks = _request_stacks([pid for pid in processes if pid not in python_ranks], sleep)
    has_stack = {*stacks, *python_ranks}
    # py-spy cannot read a process that is suspended.
    for_py_spy = [
        pid
        for pid, process in processes.items()
        if (pid in has_stack or _is_python(process)) and not system.processes.is_suspended(pid)
    ]
    for_py_spy.sort(key=lambda pid: pid in has_stack)  # It matters most for a process with no other stack.
    states = _states(processes, sleep)
    dumps, advice = py_spy.dump(for_py_spy) if for_py_spy else ({}, "")

    children: dict[int | None, list[int]] = {}
    for process in process_tree.oldest_first(processes.values()):
        parent = parents[process.pid]
        while parent in parents and parent not in processes:  # Skip helpers, such as a fork server.
            parent = parents[parent]
        children.setdefault(parent if parent in processes else None, []).append(process.pid)

    def tree(pid: int) -> ProcessSnapshot:
        dump = dumps.get(pid, py_spy.Dump("", ""))
        stack = "" if pid in python_ranks else stacks.get(pid) or dump.python
        subtrees = [tree(child) for child in children.get(pid, ())]
        return ProcessSnapshot(pid, names[pid], states[pid], stack, dump.native, subtrees)

    return [tree(pid) for pid in children.get(None, ())], advice


def _request_stacks(pids: Collection[int], sleep: Sleep) -> dict[int, str]:
    """Ask the processes that have a stack file for their stacks, and return those that arrive in time."""
    paths = {}
    offsets = {}  # Earlier dumps end here.
    for pid in pids:
        path = stack_files.find(pid)
        if path is not None and not system.processes.is_suspended(pid):
            offset = len(stack_files.read(path)[1])
            with contextlib.suppress(ProcessLookupError, PermissionError):
                request = system.signals.DESCENDANT_STACK_REQUEST
                system.signalling.send_signal(pid, request, has_our_tag=pids.__contains__)
                paths[pid] = path
                offsets[pid] = offset

    # A dump has no end marker, so wait until all have begun, and none has grown for a moment.
    give_up_at = system.now() + STACK_TIMEOUT
    dumps: dict[int, str] = {}
    while paths and system.now() < give_up_at:
        sleep(STACK_QUIET_TIME)
        earlier = dumps
        dumps = {pid: stack_files.read(path)[1][offsets[pid] :] for pid, path in paths.items()}
        if dumps == earlier and all(dumps.values()):
            break
    return {pid: format_stacks(dump) for pid, dump in dumps.items() if dump}


def _is_python(process: psutil.Process) -> bool:
    try:
        return "python" in process.exe().lower().rpartition("/")[2]
    except (psutil.Error, OSError):
        return False


def _states(processes: dict[int, psutil.Process], sleep: Sleep) -> dict[int, str]:
    """Return what each process is doing.

    This looks more than once. A request for stacks wakes a process, and the kernel does not say what it waits
    in until a moment after it has gone back to sleep.
    """
    states = {pid: _state(process) for pid, process in processes.items()}
    for _ in range(5):
        unsettled = [pid for pid, state in states.items() if state in ("is running", "")]
        if unsettled:
            sleep(2 * system.TICK)
            states.update({pid: _state(processes[pid]) for pid in unsettled})
    return states


def _state(process: psutil.Process) -> str:
    """Return what the process's main thread is doing, or an empty string if that is not known."""
    try:
        status = process.status()
    except psutil.Error:
        return "has ended"
    if status == psutil.STATUS_STOPPED:
        return "is suspended"
    function = system.processes.kernel_wait_function(process.pid)
    if function is None:
        return ""
    if status == psutil.STATUS_RUNNING:
        return "is running"
    if "seccomp" in function:
        return "is held at a system call by the search"
    if status == psutil.STATUS_DISK_SLEEP:
        return f"waits for a disk or a device, in {function or 'the kernel'}"
    for part, text in _WAITS.items():
        if part in function:
            return text
    return f"waits in the kernel's {function}" if function else ""
