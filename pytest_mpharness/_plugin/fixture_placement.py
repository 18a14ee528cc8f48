"""Where each fixture of a rank test runs. The controller and every rank work it out alike."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Literal, NamedTuple

import pytest

from .._util.records import light_dataclass
from . import compat
from .common import RANK_FIXTURES, project_code, reject
from .fixture_options import FixtureLists, Placement, decorated_placement

_SHARED = {"tmp_path", "tmpdir"}

# Their fixtures are bound to a process, so they run on whichever side needs them and move no other.
# pytest's include parameters, and setUpClass and its kin, whose side effects would not travel.
_PLUGINS_THAT_RUN_WHERE_NEEDED = {"_pytest", "anyio", "pytest_asyncio", "pytest_mock", "pytest_mpharness"}
_OVERRIDES_THAT_RUN_WHERE_NEEDED = {"anyio_backend", "event_loop_policy"}

SCOPES = ("session", "package", "module", "class", "function")


PluginPlacement = Placement | Literal["both"]


class Fixture(NamedTuple):
    name: str
    depth: int = 0  # 1 for the fixture that the test's overrides, and so on


@light_dataclass
class PlacementOptions:
    """The options ``shared`` and ``per_rank``. A decorator ranks between their two sources."""

    marked: FixtureLists
    configured: FixtureLists


class FixturePlan:
    def __init__(self, item: pytest.Function, placement_options: PlacementOptions) -> None:
        self.item = item
        self.placement_options = placement_options
        self._find = compat.definition_finder(item)
        self._needs: dict[Fixture, list[Fixture]] = {}
        self._placements: dict[Fixture, PluginPlacement | None] = {}
        self._verdicts: dict[Fixture, bool] = {}

        listed = self._resolve(item.fixturenames, ())
        initial = self._resolve(compat.initial_fixtures(item), ())
        reached = self.closure(initial)
        roots = [*initial, *(fixture for fixture in listed if fixture not in reached)]  # added by plugins
        # In pytest's order of set-up.
        self.used = sorted(self.closure([*listed, *roots]), key=self._width)
        self.in_ranks = [
            f for f in self.closure(roots, stop_at_controller=True) if not self.is_in_controller(f)
        ]
        arguments = self._resolve(compat.own_arguments(item), ())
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
        if self._placement(fixture) == "shared" and reason is not None:
            reject(
                f"{self.describe(fixture)} is shared, so it runs in the controller, but it needs "
                f"{reason.name!r}, which exists only in ranks.\n"
                f"Do not share {fixture.name!r}, or build it without {reason.name!r}."
            )
        if reason is not None:
            return False
        is_wide = self.definition(fixture).scope != "function" and not self._runs_where_needed(fixture)
        return is_wide or self._placement(fixture) == "shared" or fixture.name in _SHARED

    def is_per_rank_by_default(self, fixture: Fixture) -> bool:
        """Whether it runs in each rank for its scope alone, and nothing shows that the user means it to."""
        meant = self._tie_to_ranks(fixture) or self._runs_where_needed(fixture)
        return not (meant or self.is_in_controller(fixture))

    def carries_effects_of(self, definition: pytest.FixtureDef[object]) -> bool:
        """Return whether the ranks get the patches of a fixture that is set up in the controller.

        They do unless they run it themselves, or the user has chosen its side.
        """
        runs_in_ranks = any(self.definition(fixture) is definition for fixture in self.in_ranks)
        return not runs_in_ranks and self._placement_by_user(definition) is None

    def placement_by_plugin(self, definition: pytest.FixtureDef[object]) -> PluginPlacement | None:
        placement: PluginPlacement | None = self.item.ihook.pytest_mp_fixture_side(fixturedef=definition)
        if placement not in (None, "shared", "per_rank", "both"):
            reject(
                f"pytest_mp_fixture_side returned {placement!r} for {definition.argname!r}. "
                "Return 'shared', 'per_rank', 'both' or None."
            )
        return placement

    def location(self, fixture: Fixture) -> compat.Location:
        return self._location(self.definition(fixture))

    def describe(self, fixture: Fixture) -> str:
        return self.describe_definition(self.definition(fixture))

    def describe_definition(self, definition: pytest.FixtureDef[object]) -> str:
        """``fixture 'engine' (session scope, conftest.py:14)``."""
        file, line = self._location(definition)
        path = file.removeprefix(str(self.item.config.rootpath / "_")[:-1])
        if "site-packages" in file:
            path = path.rpartition("site-packages")[2].lstrip("/\\")
        return f"fixture {definition.argname!r} ({definition.scope} scope, {path}:{line})"

    def advice(self, definition: pytest.FixtureDef[object], placement: Placement) -> str:
        """Return the start of a sentence that tells the user how to move a fixture to ``placement``."""
        name = definition.argname
        if project_code(self.item.config).owns_file(self._location(definition)[0]):
            return f"Put @pytest_mpharness.{placement} above it"
        return (
            f'Add {placement}=["{name}"] to the mp marker, or {name} to the ini key mp_{placement}_fixtures'
        )

    def _location(self, definition: pytest.FixtureDef[object]) -> compat.Location:
        code = getattr(inspect.unwrap(definition.func), "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else (str(self.item.path), 0)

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
        return next((f for f in closure if f.name in RANK_FIXTURES or self._placement(f) == "per_rank"), None)

    def _placement(self, fixture: Fixture) -> PluginPlacement | None:
        if fixture not in self._placements:
            definition = self.definition(fixture)
            self._placements[fixture] = self._placement_by_user(definition) or self.placement_by_plugin(
                definition
            )
        return self._placements[fixture]

    def _placement_by_user(self, definition: pytest.FixtureDef[object]) -> Placement | None:
        def listed_in(lists: FixtureLists) -> Placement | None:
            return next(
                (placement for placement, names in lists.items() if definition.argname in names), None
            )

        marked, configured = (
            listed_in(self.placement_options.marked),
            listed_in(self.placement_options.configured),
        )
        return marked or decorated_placement(definition.func) or configured

    def _runs_where_needed(self, fixture: Fixture) -> bool:
        return runs_where_needed(self.definition(fixture)) or self._placement(fixture) == "both"

    def _width(self, fixture: Fixture) -> int:
        return SCOPES.index(self.definition(fixture).scope)


def runs_where_needed(definition: pytest.FixtureDef[object]) -> bool:
    plugin = (getattr(definition.func, "__module__", None) or "").partition(".")[0]
    return plugin in _PLUGINS_THAT_RUN_WHERE_NEEDED or definition.argname in _OVERRIDES_THAT_RUN_WHERE_NEEDED
