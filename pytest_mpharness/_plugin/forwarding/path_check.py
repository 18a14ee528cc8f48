"""Warns when a fixture gives each rank a different path, although nobody has asked for that.

A function-scoped fixture runs in each rank by default. If it creates a temporary file, each rank gets a file
of its own, and a test of a file lock passes even if the lock is broken.

Each rank searches the values of such fixtures for paths with ``paths_in``, and sends them as ``PathsGiven``.
The controller compares them in ``warn_of_differing_paths``.
"""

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

_MAX_PARTS = 200  # The search looks at no more than this many objects in a fixture's value.
_MAX_PATH_LENGTH = 4096  # Longer text is not taken for a path.


@light_dataclass
class PathsGiven:
    """The paths that a rank has found in the value of one fixture."""

    fixture: Fixture
    paths: tuple[str, ...]


def paths_in(value: object) -> tuple[str, ...]:
    """Return the paths in a fixture's value and in its items and attributes, sorted and without repeats.

    The test's mocks are active during the search, so it avoids the value's own methods and the ``os`` module.
    """
    parts = [value]
    # The loop also visits the parts that it appends, which makes the search breadth first.
    for part in parts:
        room = _MAX_PARTS - len(parts)
        parts.extend(islice(_parts_of(part), room))
    paths = set()
    for part in parts:
        path = _as_path(part)
        if path:
            paths.add(path)
    return tuple(sorted(paths))


def _as_path(value: Any) -> str | None:
    """Return the value as text if it is a path, or None. A URL such as ``file:///a/b`` gives its path."""
    kind = type(value)
    if issubclass(kind, PurePath):
        return str(value)
    if kind not in (str, bytes) or len(value) > _MAX_PATH_LENGTH:
        return None
    text: str = value if kind is str else value.decode(errors="surrogateescape")
    path = text.rpartition("://")[2]
    # Text counts as a path if its first component exists. That rules out a URL's route, such as "/api/users".
    end = path.find("/", 1)
    first_component = path if end < 0 else path[:end]
    return path if system.exists(first_component) else None


def _parts_of(value: Any) -> Iterable[object]:
    """Return the items or attributes of a value. Code, pytest's requests and its items are not searched."""
    kind = type(value)
    if issubclass(kind, type | ModuleType | FunctionType | pytest.FixtureRequest | pytest.Item):
        return ()
    if issubclass(kind, dict):
        return dict.values(value)
    if kind in (list, set) or issubclass(kind, tuple):
        return list(islice(value, _MAX_PARTS))
    return stored_attributes(value).values()


def warn_of_differing_paths(plan: FixturePlan, given: Mapping[int, Sequence[PathsGiven]]) -> None:
    """Warn about each fixture for which at least two ranks have a path that not all of the ranks share."""
    by_fixture: dict[Fixture, dict[int, tuple[str, ...]]] = {}
    for rank, messages in given.items():
        for message in messages:
            by_fixture.setdefault(message.fixture, {})[rank] = message.paths
    # A later fixture may just pass on a path that an earlier one has made, or a path below it. Only the
    # earlier fixture gets a warning.
    reported: set[str] = set()
    for fixture, by_rank in by_fixture.items():
        differing = _differing_paths(by_rank, ignored_prefixes=tuple(reported))
        if len(differing) < 2:
            continue
        for paths in differing.values():
            reported.update(paths)
        shown = ", ".join(f"{paths[0]} in rank {rank}" for rank, paths in islice(differing.items(), 2))
        definition = plan.definition(fixture)
        text = (
            f"{plan.describe(fixture)} runs in each rank, and gives them different paths: {shown}. "
            f"{plan.advice(definition, 'shared')} to give all ranks the same. "
            f"{plan.advice(definition, 'per_rank')} if each should have its own."
        )
        filename, lineno = plan.location(fixture)
        warnings.warn_explicit(text, pytest.PytestWarning, filename, lineno)


def _differing_paths(
    by_rank: Mapping[int, Sequence[str]], ignored_prefixes: tuple[str, ...]
) -> dict[int, list[str]]:
    """Return each rank's paths that some other rank lacks. Ranks that have no such path are left out."""
    path_sets = [set(paths) for paths in by_rank.values()]
    common = set.intersection(*path_sets)
    differing = {}
    for rank, paths in by_rank.items():
        uncommon = [path for path in paths if path not in common and not path.startswith(ignored_prefixes)]
        if uncommon:
            differing[rank] = uncommon
    return differing
