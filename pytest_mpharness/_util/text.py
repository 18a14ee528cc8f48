"""Small phrases that messages share."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby


def name_ranks(ranks: Iterable[int], noun: str = "rank") -> str:
    """``rank 1``, ``ranks 0, 2`` or ``ranks 0-3``."""
    ordered = sorted(ranks)
    spans = []
    for _, run in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{noun}{'s' if len(ordered) > 1 else ''} {', '.join(spans)}"


def name_with_role(ranks: Iterable[int], role: str | None) -> str:
    """``ranks 1-3 (client)``."""
    return name_ranks(ranks) + ("" if role is None else f" ({role})")


def suggest(word: str, valid: Iterable[str]) -> str:
    """The nearest valid spelling or, where none is near, all of them."""
    choices = list(valid)
    meant = nearest(word, choices)
    return f"Did you mean {meant!r}?" if meant else f"Choose from {', '.join(choices)}."


def nearest(word: str, valid: Iterable[str]) -> str | None:
    import difflib  # only errors pay for it

    return next(iter(difflib.get_close_matches(word, list(valid), n=1)), None)


def encodable(text: str) -> str:
    """Without the lone surrogates that undecodable file names bring, and that xdist cannot send."""
    return text.encode(errors="backslashreplace").decode()


def first_line(text: str, limit: int = 300) -> str:
    line = text[: limit + 1].partition("\n")[0]
    return line if len(line) <= limit else f"{line[:limit]}..."
