"""Where each fixture of a rank test runs. It never depends on the start method."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from . import internals
from .markers import RANK_FIXTURES

_SHARED = {"tmp_path", "tmpdir"}

# Their fixtures are bound to a process, so they run on whichever side needs them and move no other.
# pytest's include parameters, and setUpClass and its kin, whose side effects would not travel.
_PLUGINS_ON_EITHER_SIDE = {"_pytest", "anyio", "pytest_asyncio", "pytest_mock"}
_OVERRIDES_ON_EITHER_SIDE = {"anyio_backend", "event_loop_policy"}


@dataclass(frozen=True)
class Placement:
    in_controller: tuple[str, ...]  # in the order of set-up
    sent: tuple[str, ...]  # those of them that the test, or a fixture in the ranks, takes as an argument


def place(item: pytest.Function) -> Placement:
    definitions = internals.fixture_definitions(item)

    def needs(name: str) -> Iterator[str]:
        for definition in reversed(definitions.get(name, ())):
            yield from (other for other in definition.argnames if other != name)
            if name not in definition.argnames:  # it does not use the fixture that it overrides
                return

    def needs_a_rank(name: str, seen: frozenset[str] = frozenset()) -> bool:
        others = (other for other in needs(name) if other not in seen)
        return name in RANK_FIXTURES or any(needs_a_rank(other, seen | {name}) for other in others)

    @functools.cache
    def in_controller(name: str) -> bool:
        if not definitions.get(name) or name in _OVERRIDES_ON_EITHER_SIDE:
            return False
        definition = definitions[name][-1]
        plugin = definition.func.__module__.partition(".")[0]
        is_wide = definition.scope != "function" and plugin not in _PLUGINS_ON_EITHER_SIDE
        return (is_wide or name in _SHARED) and not needs_a_rank(name)

    in_ranks = [name for name in item.fixturenames if not in_controller(name)]
    asked = {*internals.own_arguments(item), *(other for name in in_ranks for other in needs(name))}
    ours = tuple(filter(in_controller, item.fixturenames))
    return Placement(ours, tuple(name for name in ours if name in asked))


def describe_fixture(item: pytest.Function, name: str) -> str:
    """``fixture 'engine' (session scope, conftest.py:14)``."""
    definition = internals.fixture_definitions(item)[name][-1]
    code = inspect.unwrap(definition.func).__code__
    path = code.co_filename.removeprefix(str(item.config.rootpath)).lstrip("/\\")
    return f"fixture {name!r} ({definition.scope} scope, {path}:{code.co_firstlineno})"
