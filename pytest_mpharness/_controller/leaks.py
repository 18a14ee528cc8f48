"""Finds the descendants of ranks, and kills those that are still alive when their group closes.

A full search of the process tree is slow and needs psutil. So ``may_have_leaked`` first makes a cheap check,
and ``process_tree`` is imported only when it is needed. For a rank that a launcher has started, its agent
does the search.

Runs in the controller.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from .. import _system as system
from .._model.outcomes import STUCK_REASONS
from .._system import process_tags
from .._util.callbacks import noop
from .rank_handle import RankHandle

if TYPE_CHECKING:
    from .._system.process_tree import Members


def may_have_leaked(ranks: Sequence[RankHandle]) -> list[RankHandle]:
    """Return those of the ended ranks that may have left a process. This is quick, and needs no psutil."""
    # The supervisor releases a rank's files only once the rank is known to have no descendants.
    unreleased = [rank for rank in ranks if rank.holds_files]
    if not unreleased:
        return []
    if unreleased[0].remote is not None:
        return [rank for rank in unreleased if rank.remote is not None and rank.remote.may_have_leaked]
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
    """Return the live descendants of local ranks, except helper processes such as a resource tracker."""
    if not any(rank.holds_files for rank in ranks):
        return {}
    from .._system import process_tree

    rank_pids = {rank.record.pid for rank in ranks if rank.running}
    return {
        process: tag
        for process, tag in members(ranks).items()
        if process.pid not in rank_pids and not process_tree.is_helper(process)
    }


def describe_descendants(rank: RankHandle) -> dict[int, str]:
    """Return a description of each of the rank's ``descendants``, by its pid on the rank's host."""
    if rank.remote is not None:
        return rank.remote.descendants() if rank.holds_files else {}
    from .._system import process_tree

    return {process.pid: process_tree.describe(process) for process in descendants([rank])}


def allow_to_end(ranks: Sequence[RankHandle], meanwhile: Callable[[], object] = noop) -> None:
    """Give the descendants of ended ranks a moment to exit, and call ``meanwhile`` often during that time."""
    ranks = may_have_leaked(ranks)
    if not ranks:
        return
    remote = [rank.remote for rank in ranks if rank.remote is not None]
    if remote:
        from .launchers import host_tasks, remote_process

        remote_process.call_for_trees(host_tasks.allow_to_end, remote)
        return
    from .._system import process_tree

    ended_at = max(rank.record.ended_at or 0 for rank in ranks)
    process_tree.wait_briefly(descendants(ranks), ended_at, meanwhile)


def describe_still_alive(tag: int) -> list[str]:
    """Give the processes that carry this tag a moment to exit, and describe those that do not."""
    from .._system import process_tree

    found = [process for process in process_tree.members({tag}, {}) if not process_tree.is_helper(process)]
    return [process_tree.describe(process) for process in process_tree.wait_briefly(found, system.now())]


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
        victims = _kill_trees(ranks)
        for rank in ranks:
            # A stuck rank had no chance to end its descendants, and its report already shows them.
            if rank.record.stop_reason not in STUCK_REASONS:
                rank.leaks += [description for description, tag in victims if tag == rank.tag]


def _kill_trees(ranks: Sequence[RankHandle]) -> Sequence[tuple[str, int]]:
    """Kill the processes in the ranks' trees, and return the description and the tag of each."""
    remote = [rank.remote for rank in ranks if rank.remote is not None]
    if not remote:
        from .._system import process_tree

        return process_tree.kill(lambda: members(ranks))
    from .launchers import host_tasks, remote_process

    victims = []
    for process, descriptions in remote_process.call_for_trees(host_tasks.kill_descendants, remote).items():
        victims += [(f"{description} on {process.place.host}", process.tag) for description in descriptions]
    return victims


def members(ranks: Sequence[RankHandle]) -> Members:
    """Return the live processes in the process trees of local ranks, including the ranks themselves."""
    from .._system import process_tree

    ranks = [rank for rank in ranks if rank.holds_files and rank.remote is None]
    tags_by_process_group: dict[int, int] = {}
    for rank in ranks:
        if rank.record.pid and (rank.running or _has_process_group_members(rank)):
            tags_by_process_group[rank.record.pid] = rank.tag
    return process_tree.members({rank.tag for rank in ranks}, tags_by_process_group)


def _has_process_group_members(rank: RankHandle) -> bool:
    """Return whether any process is left in the process group of a rank that has ended."""
    return rank.record.pid is not None and system.processes.group_has_members(rank.record.pid)
