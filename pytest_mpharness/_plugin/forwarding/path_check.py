"""Warns of a fixture that gives each rank a file of its own, so that a test of a lock cannot fail."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import pytest

from ... import _system as system
from ..._util.records import light_dataclass
from ..fixture_placement import Fixture, FixturePlan
from ..stored_attributes import stored_attributes

_MAX_PARTS = 200
_MAX_LENGTH = 4096


@light_dataclass
class PathsGiven:
    fixture: Fixture
    paths: tuple[str, ...]


def paths_in(value: object) -> tuple[str, ...]:
    """The test's mocks are in force, so it calls no method of the value and nothing in ``os``."""
    parts = [value]
    for part in parts:  # breadth first, as the list grows
        parts += islice(_parts(part), _MAX_PARTS - len(parts))
    return tuple(sorted(set(filter(None, map(_path, parts)))))


def _path(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, PurePath):
        return str(value)
    if kind not in (str, bytes) or len(value) > _MAX_LENGTH:
        return None
    text: str = value if kind is str else value.decode(errors="surrogateescape")
    path = text.rpartition("://")[2]
    # Text is a path if it begins in a folder that exists, which a URL's route does not.
    end = path.find("/", 1)
    return path if system.exists(path if end < 0 else path[:end]) else None


def _parts(value: Any) -> Iterable[object]:
    kind = type(value)
    if issubclass(kind, type | ModuleType | FunctionType | pytest.FixtureRequest | pytest.Item):
        return ()
    if issubclass(kind, dict):
        return dict.values(value)
    if kind in (list, set) or issubclass(kind, tuple):
        return list(islice(value, _MAX_PARTS))
    return stored_attributes(value).values()


def warn_of_differing_paths(plan: FixturePlan, given: Mapping[int, Sequence[PathsGiven]]) -> None:
    by_fixture: dict[Fixture, dict[int, tuple[str, ...]]] = {}
    for rank, messages in given.items():
        for message in messages:
            by_fixture.setdefault(message.fixture, {})[rank] = message.paths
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
        definition = plan.definition(fixture)
        text = (
            f"{plan.describe(fixture)} runs in each rank, and gives them different paths: {shown}. "
            f"{plan.advice(definition, 'shared')} to give all ranks the same. "
            f"{plan.advice(definition, 'per_rank')} if each should have its own."
        )
        warnings.warn_explicit(text, pytest.PytestWarning, *plan.location(fixture))
