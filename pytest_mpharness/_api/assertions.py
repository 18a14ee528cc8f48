"""The implementations of ``assert_dead`` and ``assert_no_orphans``. Runs in the controller.

This module imports psutil, which is slow to load, so its callers import it only when they need it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from .. import _host as host
from .. import _system as system
from .._controller import leaks, open_groups
from .._controller.groups import Group
from .._model.options import check_seconds
from .._system import process_tree
from .._util.unpatched import psutil

__tracebackhide__ = True

# Wait at least this many seconds for a rank to end. A rank that the test has just killed by its pid takes a
# moment to die, and must count as ended.
_MIN_WAIT_FOR_EXIT = 0.25


def assert_dead(pids: int | Iterable[int], within: float) -> None:
    """Raise AssertionError unless all the processes end within ``within`` seconds."""
    deadline = system.now() + check_seconds(within, f"assert_dead(within={within!r})")
    processes = []
    if isinstance(pids, int):
        pids = [pids]
    for pid in pids:
        if type(pid) is not int or pid <= 0:
            raise TypeError(f"assert_dead: {pid!r} is not a process id.")
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))
    alive = process_tree.wait(processes, deadline, open_groups.poll)
    if alive:
        records = [rank.record for group in open_groups.every() for rank in group.ranks if rank.running]
        ranks = {record.pid: f"pid {record.pid} (rank {record.rank})" for record in records}
        descriptions = "; ".join(ranks.get(each.pid) or process_tree.describe(each) for each in alive)
        raise AssertionError(f"still alive after {within:g} s: {descriptions}")
    open_groups.poll()


def assert_no_orphans(group: Group, within: float) -> None:
    """Raise AssertionError if a descendant of an ended rank stays alive, or has been killed as a leak."""
    within = check_seconds(within, f"assert_no_orphans(within={within!r})")
    _wait_for_ranks_to_end(group, within)
    if all(rank.running for rank in group.ranks):
        host.current.warn(f"assert_no_orphans has checked nothing: no rank has ended within {within:g} s.")
    deadline = system.now() + within
    ended = [rank for rank in group.ranks if not rank.running]
    # Search again after each wait, because a descendant may have started another process before it ended.
    found = leaks.descendants(ended)
    while found and system.now() < deadline:
        process_tree.wait(found, deadline, open_groups.poll)
        found = leaks.descendants(ended)

    lines = []
    for rank in ended:
        alive = [process_tree.describe(process) for process, tag in found.items() if tag == rank.tag]
        lines += [f"rank {rank.record.rank}: {name} is still alive after {within:g} s" for name in alive]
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
