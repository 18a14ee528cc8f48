"""Warns of a fixture that gives each rank a file of its own, so that a test of a lock cannot fail."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from types import ModuleType
from typing import Any

import pytest

from .placement import Fixture, Placement

_MAX_DEPTH = 3
_MAX_PARTS = 50


@dataclass(frozen=True)
class PathsGiven:
    fixture: Fixture
    paths: tuple[str, ...]


def paths_in(value: object) -> tuple[str, ...]:
    return tuple(sorted(set(_search(value, _MAX_DEPTH))))


def _search(value: object, depth: int) -> Iterator[str]:
    """It goes by ``type`` and calls no method of the value, which a mock or a lazy object would notice."""
    kind = type(value)
    if issubclass(kind, PurePath):
        yield str(value)
    elif type(value) is str or type(value) is bytes:
        path = os.fsdecode(value).rpartition("://")[2] if len(value) < 4096 else ""
        folder = os.path.dirname(path)
        if os.path.isabs(path) and os.path.exists(folder if folder != os.sep else path):
            yield path
    elif depth and not issubclass(kind, type | ModuleType | pytest.FixtureRequest | pytest.Item):
        for part in islice(_parts(value), _MAX_PARTS):
            yield from _search(part, depth - 1)


def _parts(value: Any) -> Iterator[object]:
    if issubclass(type(value), dict):
        yield from dict.values(value)
    elif type(value) in (list, set) or issubclass(type(value), tuple):
        yield from value
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return
    yield from list(attributes.values())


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
