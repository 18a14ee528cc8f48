"""The option ``cpus``."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, Literal

from .._util.unpatched import os

__tracebackhide__ = True

Cpus = Literal["auto"] | tuple[frozenset[int], ...] | None

_FORM = """give "auto", or one list of CPUs for each rank, such as ["0-1", "2,3"]."""
_MAX_CPUS = 1 << 16
_os: Any = os  # only Linux has these calls


def parse(value: object) -> Cpus:
    if value is None or value == "auto":
        return None if value is None else "auto"
    if not isinstance(value, list | tuple):
        raise (ValueError if isinstance(value, str) else TypeError)(_FORM)
    return tuple(map(_parse_list, value))


def _parse_list(value: object) -> frozenset[int]:
    is_numbers = isinstance(value, Iterable) and not isinstance(value, str)
    text = ",".join(map(str, value)) if is_numbers else str(value)  # type: ignore[call-overload]
    cpus: set[int] = set()
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
        if not span or not int(span[1]) <= int(span[2] or span[1]) < _MAX_CPUS:
            raise ValueError(f"{value!r} is not a list of CPUs: {_FORM}")
        cpus.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return frozenset(cpus)


def assign_cpus(cpus: Cpus, count: int) -> list[frozenset[int] | None]:
    """For each of ``count`` ranks. Raises ValueError."""
    if cpus is None:
        return [None] * count
    if not hasattr(_os, "sched_setaffinity"):
        raise ValueError("cpus: this platform cannot pin processes. Leave the option out here.")
    usable = sorted(_os.sched_getaffinity(0))
    if cpus == "auto":
        if count > len(usable):
            return [frozenset([usable[rank % len(usable)]]) for rank in range(count)]
        edges = [rank * len(usable) // count for rank in range(count + 1)]
        return [frozenset(usable[edges[rank] : edges[rank + 1]]) for rank in range(count)]
    if len(cpus) != count:
        raise ValueError(f"cpus has {len(cpus)} entries, and nprocs is {count}: {_FORM}")
    if missing := set().union(*cpus) - set(usable):
        raise ValueError(
            f"cpus: there is no CPU {min(missing)} here. Choose from {', '.join(map(str, usable))}."
        )
    return list(cpus)


def pin(cpus: frozenset[int] | None) -> None:
    if cpus is not None:
        _os.sched_setaffinity(0, cpus)
