"""Where each fixture of a rank test runs. The controller and every rank work it out alike."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import NamedTuple

import pytest

from .._core.records import record
from . import internals
from .keys import RANK_FIXTURES
from .refusals import refuse
from .sides import Lists, Side, decorated_side

_SHARED = {"tmp_path", "tmpdir"}

# Their fixtures are bound to a process, so they run on whichever side needs them and move no other.
# pytest's include parameters, and setUpClass and its kin, whose side effects would not travel.
_PLUGINS_ON_EITHER_SIDE = {"_pytest", "anyio", "pytest_asyncio", "pytest_mock", "pytest_mpharness"}
_OVERRIDES_ON_EITHER_SIDE = {"anyio_backend", "event_loop_policy"}

SCOPES = ("session", "package", "module", "class", "function")


class Fixture(NamedTuple):
    name: str
    depth: int = 0  # 1 for the fixture that the test's overrides, and so on


@record
class Choices:
    """The options ``shared`` and ``per_rank``. A decorator ranks between their two sources."""

    marked: Lists
    configured: Lists


class Placement:
    def __init__(self, item: pytest.Function, choices: Choices) -> None:
        self.item = item
        self.choices = choices
        self._find = internals.definition_finder(item)
        self._needs: dict[Fixture, list[Fixture]] = {}
        self._sides: dict[Fixture, Side | None] = {}
        self._verdicts: dict[Fixture, bool] = {}

        listed = self._resolve(item.fixturenames, ())
        initial = self._resolve(internals.initial_fixtures(item), ())
        reached = self.closure(initial)
        roots = [*initial, *(fixture for fixture in listed if fixture not in reached)]  # added by plugins
        # In pytest's order of set-up.
        self.used = sorted(self.closure([*listed, *roots]), key=self._width)
        self.in_ranks = [
            f for f in self.closure(roots, stop_at_controller=True) if not self.is_in_controller(f)
        ]
        arguments = self._resolve(internals.own_arguments(item), ())
        asked = {*arguments, *(need for fixture in self.in_ranks for need in self.needs(fixture))}
        self.in_controller = [fixture for fixture in self.used if self.is_in_controller(fixture)]
        self.sent = [fixture for fixture in self.in_controller if fixture in asked]

    def definitions(self, name: str) -> list[pytest.FixtureDef[object]]:
        """By depth."""
        return list(reversed(self._find(name)))

    def definition(self, fixture: Fixture) -> pytest.FixtureDef[object]:
        return self._find(fixture.name)[-1 - fixture.depth]

    def needs(self, fixture: Fixture) -> list[Fixture]:
        if fixture not in self._needs:
            self._resolve([fixture.name], (fixture.name,) * fixture.depth)
        return self._needs[fixture]

    def is_in_controller(self, fixture: Fixture) -> bool:
        """Whether the ranks get the controller's value. The controller also runs what such a one needs."""
        if fixture not in self._verdicts:
            self._verdicts[fixture] = self._place(fixture)
        return self._verdicts[fixture]

    def _place(self, fixture: Fixture) -> bool:
        reason = self._tie_to_ranks(fixture)
        if self._chosen(fixture) == "shared" and reason is not None:
            refuse(
                f"{self.describe(fixture)} is shared, so it runs in the controller, but it needs "
                f"{reason.name!r}, which exists only in ranks.\n"
                f"Do not share {fixture.name!r}, or build it without {reason.name!r}."
            )
        if reason is not None:
            return False
        is_wide = self.definition(fixture).scope != "function" and not self._is_on_either_side(fixture)
        return is_wide or self._chosen(fixture) == "shared" or fixture.name in _SHARED

    def is_per_rank_by_default(self, fixture: Fixture) -> bool:
        """Whether it runs in each rank for its scope alone, and nothing shows that the user means it to."""
        meant = self._tie_to_ranks(fixture) or self._is_on_either_side(fixture)
        return not (meant or self.is_in_controller(fixture))

    def location(self, fixture: Fixture) -> internals.Location:
        code = getattr(inspect.unwrap(self.definition(fixture).func), "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else (str(self.item.path), 0)

    def describe(self, fixture: Fixture) -> str:
        """``fixture 'engine' (session scope, conftest.py:14)``."""
        file, line = self.location(fixture)
        path = file.removeprefix(str(self.item.config.rootpath / "_")[:-1])
        return f"fixture {fixture.name!r} ({self.definition(fixture).scope} scope, {path}:{line})"

    def _resolve(self, names: Iterable[str], askers: tuple[str, ...]) -> list[Fixture]:
        """As in pytest, a name that is asked for under itself stands for the fixture that it overrides."""
        found = [Fixture(name, askers.count(name)) for name in names]
        found = [fixture for fixture in found if fixture.depth < len(self._find(fixture.name))]
        for fixture in found:
            if fixture not in self._needs:
                self._needs[fixture] = self._resolve(
                    self.definition(fixture).argnames, (*askers, fixture.name)
                )
        return found

    def closure(self, roots: Iterable[Fixture], *, stop_at_controller: bool = False) -> list[Fixture]:
        found = list(dict.fromkeys(roots))
        for fixture in found:
            if not (stop_at_controller and self.is_in_controller(fixture)):
                found += [need for need in self.needs(fixture) if need not in found]
        return found

    def _tie_to_ranks(self, fixture: Fixture) -> Fixture | None:
        """The fixture, or one that it needs, that can only be in a rank."""
        closure = self.closure([fixture])
        return next((f for f in closure if f.name in RANK_FIXTURES or self._chosen(f) == "per_rank"), None)

    def _chosen(self, fixture: Fixture) -> Side | None:
        def listed_in(lists: Lists) -> Side | None:
            return next((side for side, names in lists.items() if fixture.name in names), None)

        if fixture not in self._sides:
            decorated = decorated_side(self.definition(fixture).func)
            self._sides[fixture] = (
                listed_in(self.choices.marked) or decorated or listed_in(self.choices.configured)
            )
        return self._sides[fixture]

    def _is_on_either_side(self, fixture: Fixture) -> bool:
        plugin = (getattr(self.definition(fixture).func, "__module__", None) or "").partition(".")[0]
        return plugin in _PLUGINS_ON_EITHER_SIDE or fixture.name in _OVERRIDES_ON_EITHER_SIDE

    def _width(self, fixture: Fixture) -> int:
        return SCOPES.index(self.definition(fixture).scope)
