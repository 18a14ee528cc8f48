"""Implements the ``cpus`` option, which pins each rank to a set of CPUs on Linux.

The controller parses the option and assigns the CPUs. Each rank then pins itself.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, Literal

from .._util.unpatched import os

__tracebackhide__ = True

# The parsed option is "auto", one set of CPUs for each rank, or None for no pinning.
Cpus = Literal["auto"] | tuple[frozenset[int], ...] | None

_USAGE = """give "auto", or one list of CPUs for each rank, such as ["0-1", "2,3"]."""
_MAX_CPUS = 1 << 16
_os: Any = os  # Only Linux has the affinity calls, so mypy would reject them for other platforms.


def parse(value: object) -> Cpus:
    """Return the parsed value of the ``cpus`` option. Raise TypeError or ValueError if it is invalid."""
    if value is None:
        return None
    if value == "auto":
        return "auto"
    if isinstance(value, str):
        raise ValueError(_USAGE)
    if not isinstance(value, list | tuple):
        raise TypeError(_USAGE)
    return tuple(map(_parse_list, value))


def _parse_list(value: object) -> frozenset[int]:
    """Return the CPUs of one rank, given as text such as ``"0-2,5"``, as a number, or as several of those."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        text = ",".join(map(str, value))
    else:
        text = str(value)
    cpus: set[int] = set()
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
        if span:
            first = int(span[1])
            last = int(span[2]) if span[2] else first
            if first <= last < _MAX_CPUS:
                cpus.update(range(first, last + 1))
                continue
        raise ValueError(f"{value!r} is not a list of CPUs: {_USAGE}")
    return frozenset(cpus)


def assign_cpus(cpus: Cpus, count: int) -> list[frozenset[int] | None]:
    """Return the CPUs for each of ``count`` ranks, or None for each if they are not to be pinned.

    ``"auto"`` divides the CPUs that this process may use into equal blocks. If there are more ranks than
    CPUs, each rank gets one CPU, and some share it. Raise ValueError if the option cannot be satisfied.
    """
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
        raise ValueError(f"cpus has {len(cpus)} entries, and nprocs is {count}: {_USAGE}")
    requested = set().union(*cpus)
    missing = requested - set(usable)
    if missing:
        raise ValueError(
            f"cpus: there is no CPU {min(missing)} here. Choose from {', '.join(map(str, usable))}."
        )
    return list(cpus)


def pin(cpus: frozenset[int] | None) -> None:
    """Restrict this process to these CPUs. Do nothing if ``cpus`` is None."""
    if cpus is not None:
        _os.sched_setaffinity(0, cpus)
