"""Finds the descendants of ranks, and kills those that are still alive when their group closes.

A full search of the process tree is slow and needs psutil. So ``may_have_leaked`` first makes a cheap check,
and ``process_tree`` is imported only when it is needed.

Runs in the controller.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from .. import _system as system
from .._model.outcomes import STUCK_REASONS
from .._system import process_tags
from .._util.callbacks import noop
from .rank_handle import RankHandle

if TYPE_CHECKING:
    import psutil

    from .._system.process_tree import Members

# A child that was told to exit, or that dies with its parent, needs a moment to do so. It counts as a leak
# only this many seconds after the ranks have ended. The longer time applies while a process is not sleeping
# or suspended.
_EXIT_TIMEOUT = 0.25
_EXIT_TIMEOUT_IF_BUSY = 1.0


def may_have_leaked(ranks: Sequence[RankHandle]) -> list[RankHandle]:
    """Return those of the ended ranks that may have left a process. This is quick, and needs no psutil."""
    # The supervisor releases a rank's files only once the rank is known to have no descendants.
    unreleased = [rank for rank in ranks if rank.holds_files]
    if not unreleased:
        return []
    oldest = min(unreleased, key=lambda rank: rank.process_started_at)
    try:
        tags_in_use = process_tags.in_use_since(
            {rank.tag for rank in unreleased}, oldest.record.pid or 0, oldest.process_started_at
        )
    except OSError:
        # This process has run out of descriptors and cannot check, so assume the worst.
        return unreleased
    return [rank for rank in unreleased if rank.tag in tags_in_use or _has_process_group_members(rank)]


def descendants(ranks: Sequence[RankHandle]) -> Members:
    """Return the live descendants of the ranks, except helper processes such as a resource tracker."""
    if not any(rank.holds_files for rank in ranks):
        return {}
    from .._system import process_tree

    rank_pids = {rank.record.pid for rank in ranks if rank.running}
    return {
        process: tag
        for process, tag in members(ranks).items()
        if process.pid not in rank_pids and not process_tree.is_helper(process)
    }


def allow_to_end(ranks: Sequence[RankHandle], meanwhile: Callable[[], object] = noop) -> None:
    """Give the descendants of ended ranks a moment to exit, and call ``meanwhile`` often during that time."""
    ranks = may_have_leaked(ranks)
    if not ranks:
        return
    ended_at = max(rank.record.ended_at or 0 for rank in ranks)
    _still_alive(descendants(ranks), ended_at, meanwhile)


def describe_still_alive(tag: int) -> list[str]:
    """Give the processes that carry this tag a moment to exit, and describe those that do not."""
    from .._system import process_tree

    found = [process for process in process_tree.members({tag}, {}) if not process_tree.is_helper(process)]
    return [process_tree.describe(process) for process in _still_alive(found, system.now())]


def _still_alive(
    processes: Collection[psutil.Process], since: float, meanwhile: Callable[[], object] = noop
) -> list[psutil.Process]:
    """Wait for processes that should have begun to exit at the time ``since``, and return the others."""
    from .._system import process_tree

    alive = process_tree.wait(processes, since + _EXIT_TIMEOUT, meanwhile)
    while any(map(process_tree.is_busy, alive)) and system.now() < since + _EXIT_TIMEOUT_IF_BUSY:
        alive = process_tree.wait(alive, system.now() + 10 * system.TICK, meanwhile)
    return alive


def kill(ranks: Sequence[RankHandle]) -> None:
    """Kill the ranks' descendants, and add a description of each to its rank's ``leaks``.

    Each rank must have ended or been lost. A rank is lost if its exit status cannot be learnt, for example
    because its fork server has died. Such a rank may still be running, and is then killed too.
    """
    ranks = may_have_leaked(ranks)
    if not ranks:
        return
    # The search fails if this process has run out of descriptors. Closing the parent-death pipe still kills
    # the rank's process group, and the watchdog kills the rest when this process exits.
    with contextlib.suppress(OSError):
        from .._system import process_tree

        victims = process_tree.kill(lambda: members(ranks))
        for rank in ranks:
            # A stuck rank had no chance to end its descendants, and its report already shows them.
            if rank.record.stop_reason not in STUCK_REASONS:
                rank.leaks += [victim.description for victim in victims if victim.tag == rank.tag]


def members(ranks: Sequence[RankHandle]) -> Members:
    """Return the live processes in the ranks' process trees, including the ranks themselves."""
    from .._system import process_tree

    ranks = [rank for rank in ranks if rank.holds_files]
    tags_by_process_group: dict[int, int] = {}
    for rank in ranks:
        if rank.record.pid and (rank.running or _has_process_group_members(rank)):
            tags_by_process_group[rank.record.pid] = rank.tag
    return process_tree.members({rank.tag for rank in ranks}, tags_by_process_group)


def _has_process_group_members(rank: RankHandle) -> bool:
    """Return whether any process is left in the process group of a rank that has ended."""
    return rank.record.pid is not None and system.processes.group_has_members(rank.record.pid)
