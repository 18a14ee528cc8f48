"""What several ranks have said alike is told once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def fold(by_rank: Mapping[int, Iterable[T]], key: Callable[[T], Hashable]) -> list[tuple[T, dict[int, T]]]:
    """The first of each kind, and all of that kind by rank. What one rank says twice is told twice."""
    folds: dict[Hashable, tuple[T, dict[int, T]]] = {}
    for rank, notes in by_rank.items():
        seen: Counter[Hashable] = Counter()
        for note in notes:
            kind = key(note)
            seen[kind] += 1
            folds.setdefault((kind, seen[kind]), (note, {}))[1][rank] = note
    return list(folds.values())
