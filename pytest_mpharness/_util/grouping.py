"""Groups ranks that have produced the same message or result, so that a report mentions it once."""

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
    distinct_pairs = dict.fromkeys(pairs)
    ranks: dict[K, list[int]] = {}
    for rank, key in distinct_pairs:
        ranks.setdefault(key, []).append(rank)
    return ranks


def group_across_ranks(
    by_rank: Mapping[int, Iterable[T]], key: Callable[[T], Hashable]
) -> list[tuple[T, dict[int, T]]]:
    """Match the messages of different ranks that have the same key.

    Return a pair for each match: its first message, and all of its messages by rank. A message that one rank
    has sent twice appears in two matches.
    """
    # A rank's nth message with some key matches the nth message with that key of every other rank.
    matches: dict[tuple[Hashable, int], tuple[T, dict[int, T]]] = {}
    for rank, messages in by_rank.items():
        occurrences: Counter[Hashable] = Counter()
        for message in messages:
            message_key = key(message)
            occurrences[message_key] += 1
            match_key = (message_key, occurrences[message_key])
            _, messages_by_rank = matches.setdefault(match_key, (message, {}))
            messages_by_rank[rank] = message
    return list(matches.values())
