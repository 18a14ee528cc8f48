"""Small phrases that messages share."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 1``, ``ranks 0, 2`` or ``ranks 0-3``."""
    ordered = sorted(ranks)
    spans = []
    for _, run in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(spans)}"


def suggest(word: str, valid: Iterable[str]) -> str:
    """The nearest valid spelling or, where none is near, all of them."""
    import difflib  # only errors pay for it

    choices = list(valid)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from {', '.join(choices)}."


def first_line(text: str, limit: int = 300) -> str:
    line = text[: limit + 1].partition("\n")[0]
    return line if len(line) <= limit else f"{line[:limit]}..."
