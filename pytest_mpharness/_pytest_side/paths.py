"""Warns of a fixture that gives each rank a file of its own, so that a test of a lock cannot fail."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from types import GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import pytest

from .._core import system
from .placement import Fixture, Placement

_MAX_DEPTH = 3
_MAX_PARTS = 50
_MAX_LENGTH = 4096


@dataclass(frozen=True)
class PathsGiven:
    fixture: Fixture
    paths: tuple[str, ...]


def paths_in(value: object) -> tuple[str, ...]:
    """The test's mocks are in force, so it calls no method of the value and nothing in ``os``."""
    return tuple(sorted(set(_search(value, _MAX_DEPTH))))


def _search(value: Any, depth: int) -> Iterator[str]:
    kind = type(value)
    if issubclass(kind, PurePath):
        yield str(value)
    elif kind in (str, bytes):
        text = value if kind is str else value[:_MAX_LENGTH].decode(errors="surrogateescape")
        path = text[:_MAX_LENGTH].rpartition("://")[2]
        if path.startswith("/") and system.exists(path.rpartition("/")[0] or path):
            yield path
    elif depth and not issubclass(kind, type | ModuleType | pytest.FixtureRequest | pytest.Item):
        for part in _parts(value):
            yield from _search(part, depth - 1)


def _parts(value: Any) -> list[object]:
    kind = type(value)
    if issubclass(kind, dict):
        return list(islice(dict.values(value), _MAX_PARTS))
    if kind in (list, set) or issubclass(kind, tuple):
        return list(islice(value, _MAX_PARTS))
    # A lazy proxy has a property here.
    getter = next((vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)), None)
    is_stored = isinstance(getter, GetSetDescriptorType | MemberDescriptorType)
    return _parts(object.__getattribute__(value, "__dict__")) if is_stored else []


def warn_of_differing_paths(placement: Placement, given: Mapping[int, Sequence[PathsGiven]]) -> None:
    by_fixture: dict[Fixture, dict[int, tuple[str, ...]]] = {}
    for rank, notes in given.items():
        for note in notes:
            by_fixture.setdefault(note.fixture, {})[rank] = note.paths
    explained: set[str] = set()  # a later fixture may only pass on what an earlier one has made
    for fixture, by_rank in by_fixture.items():
        common = set.intersection(*map(set, by_rank.values()))
        own = {
            rank: new
            for rank, paths in by_rank.items()
            if (
                new := [
                    path for path in paths if path not in common and not path.startswith(tuple(explained))
                ]
            )
        }
        if len(own) < 2:
            continue
        explained.update(path for paths in own.values() for path in paths)
        shown = ", ".join(f"{paths[0]} in rank {rank}" for rank, paths in islice(own.items(), 2))
        message = (
            f"{placement.describe(fixture)} runs in each rank, and gives them different paths: {shown}. "
            "Put @pytest_mpharness.shared above it to give all ranks the same, "
            "or @pytest_mpharness.per_rank if each should have its own."
        )
        warnings.warn_explicit(message, pytest.PytestWarning, *placement.location(fixture))
