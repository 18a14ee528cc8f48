"""Finds out whether something that the scheduler does not control could still wake a rank.

When no actor can take a step, the scheduler normally moves the clock to the next deadline, or reports a
deadlock if there is none. Both would be wrong if an answer is on its way over a socket, if native code waits
with a real timeout, or if one of the test's other threads or processes is still at work. The scheduler then
lets real time pass instead.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Mapping, Sequence

from .. import _system as system
from .._system import linux_proc
from .._system.linux_proc import BlockingCall, as_int
from .._util import unpatched
from .threads import RankThreads, Thread

# Only another process or thread of the same machine can end these calls.
_LOCAL_CALLS = (
    *("flock", "fcntl", "open", "openat", "wait4", "waitid", "vfork", "clone", "clone3"),
    *("pause", "rt_sigsuspend"),
)
_TRANSFER_CALLS = ("read", "readv", "write", "writev", "recvfrom", "recvmsg", "sendto", "sendmsg", "splice")
# These calls have a timeout at the given index. It is either a pointer, or milliseconds with -1 for none.
_POINTER_TIMEOUTS = {
    "futex": 3,
    "ppoll": 2,
    "select": 4,
    "pselect6": 4,
    "epoll_pwait2": 3,
    "rt_sigtimedwait": 2,
}
_NUMBER_TIMEOUTS = {"poll": 2, "epoll_wait": 3, "epoll_pwait": 3}


def may_wait_for_other_programs(call: BlockingCall) -> bool:
    """Return whether the call may be waiting for data from a server."""
    return call.name not in (*_LOCAL_CALLS, "futex")


def may_wake_by_itself(ranks: Sequence[RankThreads], blocked: Mapping[Thread, BlockingCall]) -> bool:
    """Return whether a socket or a real timeout could wake one of the ranks' threads."""
    if any(map(_has_open_socket, ranks)):
        return True
    return any(_may_end_by_itself(thread.tid, call) for thread, call in blocked.items())


def _has_open_socket(rank: RankThreads) -> bool:
    if not rank.may_have_sockets:
        return False
    known = rank.pipes.given_pipes | rank.pipes.own_pipes
    names = [name for pid in rank.pids for name in linux_proc.open_files(pid).values()]
    return any(name.startswith("socket:") and name not in known for name in names)


def _may_end_by_itself(tid: int, call: BlockingCall) -> bool:
    """Return whether the call has a timeout, waits for a device, or is not known."""
    if call.name in _POINTER_TIMEOUTS:
        return call.args[_POINTER_TIMEOUTS[call.name]] != 0
    if call.name in _NUMBER_TIMEOUTS:
        return as_int(call.args[_NUMBER_TIMEOUTS[call.name]]) >= 0
    if call.name in _TRANSFER_CALLS:
        return linux_proc.open_file(tid, call.args[0]).startswith(("/dev/", "anon_inode:[timerfd]"))
    return call.name not in (*_LOCAL_CALLS, "accept", "accept4")


class Outsiders:
    """The test's threads and processes that are not part of the explored group, such as a ``Manager``.

    One object serves all runs of a search, because recognising the harness's own helpers is slow.
    """

    def __init__(self, plugin_threads: Collection[threading.Thread]) -> None:
        """``plugin_threads`` are the threads that have run since before the first test, which are ignored."""
        self._plugin_threads = plugin_threads
        self._is_helper: dict[int, bool] = {}

    def threads(self, rank_pids: Collection[int]) -> list[int]:
        """Return the kernel's ids of their threads."""
        tids = [
            thread.native_id
            for thread in threading.enumerate()
            if thread is not threading.current_thread()
            and thread not in self._plugin_threads
            and not thread.name.startswith("pytest_timeout")  # That thread only ever ends the session.
        ]
        known, self._is_helper = self._is_helper, {}
        to_visit = [system.getpid()]
        while to_visit:
            pid = to_visit.pop()
            own_threads = linux_proc.threads(pid)
            if pid != system.getpid():
                self._is_helper[pid] = known[pid] if pid in known else _is_part_of_harness(pid)
                if not self._is_helper[pid]:
                    tids += own_threads
            for tid in own_threads:
                to_visit += [child for child in linux_proc.children(pid, tid) if child not in rank_pids]
        return [tid for tid in tids if tid is not None]


def is_any_running(tids: Collection[int]) -> bool:
    statuses = map(linux_proc.status, tids)
    return any(status is not None and status.state in "RD" for status in statuses)


def may_any_act(tids: Collection[int]) -> bool:
    """Return whether one of these threads is running, or may wake without the help of a rank."""
    for tid in tids:
        status = linux_proc.status(tid)
        if status is not None and status.state != "Z":
            call = linux_proc.blocking_call(tid)
            if call is None or status.state != "S" or _may_end_by_itself(tid, call):
                return True
    return False


def _is_part_of_harness(pid: int) -> bool:
    process_tree = unpatched.import_part("pytest_mpharness._system.process_tree")
    with contextlib.suppress(unpatched.psutil.Error):
        return bool(process_tree.is_part_of_harness(unpatched.psutil.Process(pid)))
    return False
