"""What ranks have started: who still lives, and their end when the group closes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .. import _system as system
from .._system import process_tags
from .rank_handle import Rank

if TYPE_CHECKING:
    from .._system.process_tree import Members

# From a rank's end. A child that was told to end, or is tied to its parent, needs a moment to die.
_PATIENCE = 0.25
_PATIENCE_IF_BUSY = 1.0


def suspects(ranks: Sequence[Rank]) -> list[Rank]:
    """Of ranks that have ended: those that may have left a process. It is quick, and needs no psutil."""
    if not (holding := [rank for rank in ranks if rank.holds_files]):
        return []
    oldest = min(holding, key=lambda rank: rank.born_at)
    try:
        worn = process_tags.in_use_since(
            {rank.mark for rank in holding}, oldest.history.pid or 0, oldest.born_at
        )
    except OSError:  # out of descriptors
        return holding
    return [rank for rank in holding if rank.mark in worn or _has_group(rank)]


def descendants(ranks: Sequence[Rank]) -> Members:
    """Those that live, without helpers."""
    if not any(rank.holds_files for rank in ranks):
        return {}
    from .._system import process_tree

    own = {rank.history.pid for rank in ranks if rank.running}
    found = _members(ranks).items()
    return {each: mark for each, mark in found if each.pid not in own and not process_tree.is_helper(each)}


def allow_to_end(ranks: Sequence[Rank]) -> None:
    """Wait for the descendants of ended ranks that are about to end by themselves."""
    if not (ranks := suspects(ranks)):
        return
    from .._system import process_tree

    ended_at = max(rank.history.ended_at or 0 for rank in ranks)
    alive = process_tree.wait(descendants(ranks), ended_at + _PATIENCE)
    while any(map(process_tree.is_busy, alive)) and system.now() < ended_at + _PATIENCE_IF_BUSY:
        alive = process_tree.wait(alive, system.now() + 10 * system.TICK)


def kill(ranks: Sequence[Rank]) -> None:
    """Of ranks that have ended, or are lost and so may still run. Each keeps the names of its leaks."""
    if not (ranks := suspects(ranks)):
        return
    # Without descriptors it cannot look. The lifeline still acts, and so will the warden.
    with contextlib.suppress(OSError):
        from .._system import process_tree

        victims = process_tree.kill(lambda: _members(ranks))
        for rank in ranks:
            rank.leaks += [victim.description for victim in victims if victim.mark == rank.mark]


def _members(ranks: Sequence[Rank]) -> Members:
    from .._system import process_tree

    ranks = [rank for rank in ranks if rank.holds_files]
    groups = {r.history.pid: r.mark for r in ranks if r.history.pid and (r.running or _has_group(r))}
    return process_tree.members({rank.mark for rank in ranks}, groups)


def _has_group(rank: Rank) -> bool:
    return rank.history.pid is not None and system.processes.has_leftovers(rank.history.pid)
