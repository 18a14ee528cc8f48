"""What several ranks have said alike is told once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def group_across_ranks(
    by_rank: Mapping[int, Iterable[T]], key: Callable[[T], Hashable]
) -> list[tuple[T, dict[int, T]]]:
    """The first of each kind, and all of that kind by rank. What one rank says twice is told twice."""
    groups: dict[Hashable, tuple[T, dict[int, T]]] = {}
    for rank, messages in by_rank.items():
        seen: Counter[Hashable] = Counter()
        for message in messages:
            kind = key(message)
            seen[kind] += 1
            groups.setdefault((kind, seen[kind]), (message, {}))[1][rank] = message
    return list(groups.values())
