"""What ranks have started: who still lives, and their end when the group closes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .. import _system as system
from .._system import process_tags
from .rank_handle import RankHandle

if TYPE_CHECKING:
    from .._system.process_tree import Members

# From a rank's end. A child that was told to end, or is tied to its parent, needs a moment to die.
_EXIT_TIMEOUT = 0.25
_EXIT_TIMEOUT_IF_BUSY = 1.0


def may_have_leaked(ranks: Sequence[RankHandle]) -> list[RankHandle]:
    """Of ranks that have ended: those that may have left a process. It is quick, and needs no psutil."""
    if not (holding := [rank for rank in ranks if rank.holds_files]):
        return []
    oldest = min(holding, key=lambda rank: rank.process_started_at)
    try:
        tags_in_use = process_tags.in_use_since(
            {rank.tag for rank in holding}, oldest.record.pid or 0, oldest.process_started_at
        )
    except OSError:  # out of descriptors
        return holding
    return [rank for rank in holding if rank.tag in tags_in_use or _has_group(rank)]


def descendants(ranks: Sequence[RankHandle]) -> Members:
    """Those that live, without helpers."""
    if not any(rank.holds_files for rank in ranks):
        return {}
    from .._system import process_tree

    own = {rank.record.pid for rank in ranks if rank.running}
    found = _members(ranks).items()
    return {each: tag for each, tag in found if each.pid not in own and not process_tree.is_helper(each)}


def allow_to_end(ranks: Sequence[RankHandle]) -> None:
    """Wait for the descendants of ended ranks that are about to end by themselves."""
    if not (ranks := may_have_leaked(ranks)):
        return
    from .._system import process_tree

    ended_at = max(rank.record.ended_at or 0 for rank in ranks)
    alive = process_tree.wait(descendants(ranks), ended_at + _EXIT_TIMEOUT)
    while any(map(process_tree.is_busy, alive)) and system.now() < ended_at + _EXIT_TIMEOUT_IF_BUSY:
        alive = process_tree.wait(alive, system.now() + 10 * system.TICK)


def kill(ranks: Sequence[RankHandle]) -> None:
    """Of ranks that have ended, or are lost and so may still run. Each keeps the names of its leaks."""
    if not (ranks := may_have_leaked(ranks)):
        return
    # Without descriptors it cannot look. The lifeline still acts, and so will the warden.
    with contextlib.suppress(OSError):
        from .._system import process_tree

        victims = process_tree.kill(lambda: _members(ranks))
        for rank in ranks:
            rank.leaks += [victim.description for victim in victims if victim.tag == rank.tag]


def _members(ranks: Sequence[RankHandle]) -> Members:
    from .._system import process_tree

    ranks = [rank for rank in ranks if rank.holds_files]
    groups = {r.record.pid: r.tag for r in ranks if r.record.pid and (r.running or _has_group(r))}
    return process_tree.members({rank.tag for rank in ranks}, groups)


def _has_group(rank: RankHandle) -> bool:
    return rank.record.pid is not None and system.processes.group_has_members(rank.record.pid)
