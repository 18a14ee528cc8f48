"""Formats the steps of a run as a table, with one column for each rank and time running downwards."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .steps import PAUSE_SECONDS, Step

_MAX_COLUMNS = 4  # With more ranks than this, each row names its rank instead.
_MIN_COLUMN_WIDTH = 20
_MAX_VERBS = 4  # A row with more verbs than this is shortened.
_LONGEST_CYCLE = 16  # A series of up to this many rows is shown once if it repeats.
# A longer table is cut in the middle.
_FIRST_ROWS = 25
_LAST_ROWS = 55
_ROWS_AROUND_FAULT = 10


class _Row(NamedTuple):
    rank: int | None  # This is None for a remark about other rows.
    text: str
    place: str = ""
    note: str = ""
    is_fault: bool = False


def describe(step: Step) -> str:
    """Return what happened at one step, as a row of the table shows it."""
    return _describe_together([step])


def format_table(steps: Sequence[Step], nprocs: int, endings: Mapping[int, str]) -> str:
    """Return the table. ``endings`` says, by rank, what happened after that rank's last step."""
    rows = _shortened(_fold_cycles(_rows(steps)))
    rows += [_Row(rank, text) for rank, text in endings.items()]
    if nprocs > _MAX_COLUMNS:
        texts = [row.text if row.rank is None else f"rank {row.rank}: {row.text}" for row in rows]
        lines = []
    else:
        # Rows never share a line, so a long text may reach into the next rank's column.
        lengths = [len(row.text) for row in rows if row.place and not row.is_fault]
        width = min(max([_MIN_COLUMN_WIDTH, *lengths]), 72 // nprocs) + 2
        texts = [" " * width * (row.rank or 0) + row.text for row in rows]
        lines = ["".join(f"rank {rank}".ljust(width) for rank in range(nprocs))]
    text_width = max(
        (len(text) for text, row in zip(texts, rows, strict=True) if row.place or row.note), default=0
    )
    place_width = max((len(row.place) for row in rows), default=0)
    for text, row in zip(texts, rows, strict=True):
        lines.append(f"{text:{text_width}}   {row.place:{place_width}}  {row.note}")
    return "\n".join(f"  {line}".rstrip() for line in lines)


def _rows(steps: Sequence[Step]) -> list[_Row]:
    """Return one row for each series of steps that one line of code takes on one thing."""

    def key(step: Step) -> object:
        point = step.point
        return step.actor, step.place, point.target, point.remark, step.outcome, step.fault

    groups = [list(group) for _, group in itertools.groupby(steps, key)]
    rows = []
    for group, following in itertools.zip_longest(groups, groups[1:]):
        step = group[-1]
        note = ""
        if step.fault == "errors":
            note = "fails with ENOSPC: the disk is full"
        elif following and following[0].actor != step.actor and step.actor in following[0].choices:
            note = "held here"
        rows.append(_Row(step.actor.rank, _describe_together(group), step.place, note, bool(step.fault)))
    return rows


def _describe_together(steps: Sequence[Step]) -> str:
    step = steps[-1]
    verbs = [verb for verb, _ in itertools.groupby(each.point.verb for each in steps)]
    repeats = ""
    if len(verbs) > _MAX_VERBS:
        verbs = list(dict.fromkeys(verbs))
        if len(verbs) > _MAX_VERBS:
            verbs = [*verbs[: _MAX_VERBS - 1], "..."]
        repeats = f"{len(steps):,} calls"
    elif len(verbs) == 1 and len(steps) > 1 and verbs[0] not in ("read", "list"):
        # Reading a file or a folder to its end always takes several calls.
        repeats = f"{len(steps):,} times"
    text = f"{', '.join(verbs)} {step.point.target}".rstrip()
    if step.fault == "kills":
        text = f"KILLED before: {text}"
    elif step.fault == "pauses":
        text = f"PAUSED for {PAUSE_SECONDS} s before: {text}"
    else:
        remarks = ", ".join(filter(None, [step.point.remark, step.outcome, repeats]))
        text += f" ({remarks})" if remarks else ""
    return f"{step.role}: {text}" if step.role else text


def _fold_cycles(rows: Sequence[_Row]) -> list[_Row]:
    """Show a series of rows that occurs three or more times in succession only once."""
    plain = [row._replace(note="") for row in rows]
    folded: list[_Row] = []
    start = 0
    while start < len(rows):
        for length in range(1, _LONGEST_CYCLE + 1):
            cycle = plain[start : start + length]
            count = 1
            while plain[start + count * length : start + (count + 1) * length] == cycle:
                count += 1
            if count >= 3:
                what = "that row repeats" if length == 1 else f"those {length} rows repeat"
                folded += [
                    *rows[start : start + length],
                    _Row(cycle[-1].rank, f"... {what} {count - 1:,} times"),
                ]
                start += count * length
                break
        else:
            folded.append(rows[start])
            start += 1
    return folded


def _shortened(rows: Sequence[_Row]) -> list[_Row]:
    """Keep the start, the end and the rows around the first fault."""
    fault_index = next((index for index, row in enumerate(rows) if row.is_fault), 0)

    def is_kept(index: int) -> bool:
        is_near_fault = abs(index - fault_index) <= _ROWS_AROUND_FAULT
        return index < _FIRST_ROWS or index >= len(rows) - _LAST_ROWS or is_near_fault

    shortened: list[_Row] = []
    for kept, indices in itertools.groupby(range(len(rows)), is_kept):
        part = [rows[index] for index in indices]
        shortened += part if kept or len(part) < 3 else [_Row(None, f"... {len(part):,} rows are left out")]
    return shortened
