"""Formats the pieces of text that several of the harness's messages share."""

from __future__ import annotations

from collections.abc import Iterable


def name_ranks(ranks: Iterable[int], noun: str = "rank") -> str:
    """Return a phrase such as ``rank 1``, ``ranks 0, 2`` or ``ranks 0-3``."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []  # Each run holds consecutive numbers.
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    plural = "s" if len(ordered) > 1 else ""
    return f"{noun}{plural} {', '.join(spans)}"


def name_with_role(ranks: Iterable[int], role: str | None) -> str:
    """Return a phrase such as ``ranks 1-3 (client)``, or ``ranks 1-3`` if ``role`` is None."""
    name = name_ranks(ranks)
    return name if role is None else f"{name} ({role})"


def suggest(word: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the valid word nearest to ``word``, or lists all if none is near."""
    choices = list(valid)
    closest = nearest(word, choices)
    return f"Did you mean {closest!r}?" if closest else f"Choose from {', '.join(choices)}."


def nearest(word: str, valid: Iterable[str]) -> str | None:
    """Return the valid word whose spelling is nearest to ``word``, or None if none is near."""
    import difflib  # Only error messages need this module, so it is not imported at start-up.

    matches = difflib.get_close_matches(word, list(valid), n=1)
    return matches[0] if matches else None


def encodable(text: str) -> str:
    """Return the text with its lone surrogates replaced by backslash escapes.

    File names that cannot be decoded contain such characters, and xdist cannot send them.
    """
    return text.encode(errors="backslashreplace").decode()


def first_line(text: str, limit: int = 300) -> str:
    """Return the first line of the text. A line longer than ``limit`` is cut, and ends in ``...``."""
    line = text[: limit + 1].partition("\n")[0]
    return line if len(line) <= limit else f"{line[:limit]}..."
