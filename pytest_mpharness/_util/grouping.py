"""Groups the ranks that have said or done the same thing, so that a report mentions it once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return the items by key. The keys and the items keep their order."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def ranks_by_key(pairs: Iterable[tuple[int, K]]) -> dict[K, list[int]]:
    """Take pairs of a rank and a key, and return the distinct ranks of each key."""
    groups = group_by(dict.fromkeys(pairs), key=lambda pair: pair[1])
    return {key: [rank for rank, _ in group] for key, group in groups.items()}


def group_across_ranks(
    by_rank: Mapping[int, Iterable[T]], key: Callable[[T], Hashable]
) -> list[tuple[T, dict[int, T]]]:
    """Match the messages of different ranks that have the same key.

    Return a pair for each match: its first message, and all of its messages by rank. A message that one rank has
    sent twice appears in two matches.
    """
    numbered: list[tuple[Hashable, int, T]] = []
    for rank, messages in by_rank.items():
        seen: Counter[Hashable] = Counter()
        for message in messages:
            kind = key(message)
            seen[kind] += 1
            numbered.append(((kind, seen[kind]), rank, message))
    matches = group_by(numbered, key=lambda entry: entry[0]).values()
    return [(match[0][2], {rank: message for _, rank, message in match}) for match in matches]
