"""The implementations of ``assert_dead`` and ``assert_no_orphans``. Runs in the controller.

This module imports psutil, which is slow to load, so its callers import it only when they need it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence

from .. import _host as host
from .. import _system as system
from .._controller import leaks, open_groups
from .._controller.groups import Group
from .._controller.rank_handle import RankHandle
from .._model.options import check_seconds
from .._system import process_tree
from .._util.unpatched import psutil, time

__tracebackhide__ = True

# Wait at least this many seconds for a rank to end. A rank that the test has just killed by its pid takes a
# moment to die, and must count as ended.
_MIN_WAIT_FOR_EXIT = 0.25
_POLL_INTERVAL = 0.02


def assert_dead(pids: int | Iterable[int], within: float) -> None:
    """Raise AssertionError unless all the processes end within ``within`` seconds."""
    deadline = system.now() + check_seconds(within, f"assert_dead(within={within!r})")
    pids = [pids] if isinstance(pids, int) else list(pids)
    for pid in pids:
        if type(pid) is not int or pid <= 0:
            raise TypeError(f"assert_dead: {pid!r} is not a process id.")
    all_ranks = [rank for group in open_groups.every() for rank in group.ranks]
    remote_ranks = [rank for rank in all_ranks if rank.remote is not None]
    # The pid of a launcher's rank or of its descendant may belong to an unrelated process on this machine.
    remote_pids = {*_remote_processes(remote_ranks), *(rank.record.pid for rank in remote_ranks)}
    if not remote_pids.isdisjoint(pids):
        # It may also belong to a local rank or a child of this process, which must then be checked too.
        remote_pids -= {child.pid for child in psutil.Process().children()}
        remote_pids -= {rank.record.pid for rank in all_ranks if rank.remote is None and rank.running}
    processes = []
    for pid in pids:
        if pid not in remote_pids:
            with contextlib.suppress(psutil.NoSuchProcess):
                processes.append(psutil.Process(pid))
    alive = process_tree.wait(processes, deadline, open_groups.poll)
    ranks = {
        rank.record.pid: f"pid {rank.record.pid} (rank {rank.record.rank})"
        for rank in all_ranks
        if rank.running
    }
    descriptions = [ranks.get(each.pid) or process_tree.describe(each) for each in alive]
    descriptions += _wait_until_none(
        lambda: [text for pid, text in _remote_processes(remote_ranks).items() if pid in pids], deadline
    )
    if descriptions:
        raise AssertionError(f"still alive after {within:g} s: {'; '.join(descriptions)}")
    open_groups.poll()


def _remote_processes(ranks: Sequence[RankHandle]) -> dict[int, str]:
    """Return a description of each live process in the trees of these remote ranks, by pid."""
    found: dict[int, str] = {}
    for rank in ranks:
        record = rank.record
        found |= {pid: f"{text} on {record.host}" for pid, text in leaks.describe_descendants(rank).items()}
        if rank.running and record.pid is not None:
            found[record.pid] = f"pid {record.pid} (rank {record.rank}) on {record.host}"
    return found


def _wait_until_none(find: Callable[[], list[str]], deadline: float) -> list[str]:
    """Call ``find`` until it returns nothing or the deadline has passed, and return its last result."""
    found = find()
    while found and system.now() < deadline:
        time.sleep(min(_POLL_INTERVAL, max(0, deadline - system.now())))
        open_groups.poll()
        found = find()
    return found


def assert_no_orphans(group: Group, within: float) -> None:
    """Raise AssertionError if a descendant of an ended rank stays alive, or has been killed as a leak."""
    within = check_seconds(within, f"assert_no_orphans(within={within!r})")
    _wait_for_ranks_to_end(group, within)
    if all(rank.running for rank in group.ranks):
        host.current.warn(f"assert_no_orphans has checked nothing: no rank has ended within {within:g} s.")
    deadline = system.now() + within
    ended = [rank for rank in group.ranks if not rank.running]
    # Waiting for known processes costs less than the repeated search below, which also finds newer ones.
    local = [rank for rank in leaks.may_have_leaked(ended) if rank.remote is None]
    process_tree.wait(leaks.descendants(local), deadline, open_groups.poll)

    def describe_alive() -> list[str]:
        return [
            f"rank {rank.record.rank}: {name} is still alive after {within:g} s"
            for rank in leaks.may_have_leaked(ended)
            for name in leaks.describe_descendants(rank).values()
        ]

    lines = _wait_until_none(describe_alive, deadline)
    for rank in ended:
        lines += [f"rank {rank.record.rank}: {name} lived until the harness killed it" for name in rank.leaks]
    if lines:
        count = f"{len(lines)} processes have" if len(lines) > 1 else "a process has"
        raise AssertionError("\n".join([f"{count} outlived a rank", *lines]))


def _wait_for_ranks_to_end(group: Group, within: float) -> None:
    """Wait until at least one rank has ended, and so has every rank that the test has sent a signal to."""
    signalled = [rank for rank in group.ranks if rank.was_signalled]

    def have_ended() -> bool:
        return not any(rank.running for rank in signalled) and not all(rank.running for rank in group.ranks)

    group.supervisor.run_until(have_ended, system.now() + max(within, _MIN_WAIT_FOR_EXIT))
