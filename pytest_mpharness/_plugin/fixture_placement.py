"""Decides where each fixture of a rank test runs: once in the controller, or in each rank.

The first of these rules that applies to a fixture decides:

1. It runs in each rank if it is ``mp_rank``, ``mp_world``, ``mp_torch`` or a per-rank fixture, or if it
   depends on one of those. It is an error if such a fixture is also shared.
2. It runs in the controller if it is shared. ``tmp_path`` and ``tmpdir`` are shared by default.
3. It runs in every process that needs it if it belongs to pytest or to one of a few plugins, or if the hook
   ``pytest_mp_fixture_side`` says ``"both"``.
4. It runs in each rank if it has function scope, and otherwise in the controller.

The plan is not sent between processes. The controller and every rank compute it from the same inputs.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterable
from typing import Literal, NamedTuple

import pytest

from .._util.records import light_dataclass
from . import compat
from .common import RANK_FIXTURES, project_code, reject
from .fixture_options import FixtureLists, Placement, decorated_placement

_SHARED_BY_DEFAULT = {"tmp_path", "tmpdir"}

# The fixtures of these packages are bound to one process. So they run in every process that needs them, and
# depending on one does not change where another fixture runs. pytest's own fixtures include those that supply
# parameters, and those that call setUpClass and similar methods, whose side effects could not be sent to
# ranks.
_PLUGINS_THAT_RUN_WHERE_NEEDED = {"_pytest", "anyio", "pytest_asyncio", "pytest_mock", "pytest_mpharness"}
# Users override these fixtures of anyio and pytest-asyncio. An override is treated like the original.
_OVERRIDES_THAT_RUN_WHERE_NEEDED = {"anyio_backend", "event_loop_policy"}

SCOPES = ("session", "package", "module", "class", "function")


# The hook `pytest_mp_fixture_side` may also answer "both", which means in every process that needs the
# fixture.
PluginPlacement = Placement | Literal["both"]


class Fixture(NamedTuple):
    """Identifies one definition of a fixture, in a form that is valid in the controller and in ranks."""

    name: str
    # Depth 0 is the definition that the test sees, depth 1 is the one that it overrides, and so on.
    depth: int = 0


@light_dataclass
class PlacementOptions:
    """The ``shared`` and ``per_rank`` lists that apply to a test.

    The marker's lists and the ini file's are kept apart, because a decorator on a fixture overrides the ini
    file but not the marker.
    """

    from_marker: FixtureLists
    from_ini: FixtureLists


class FixturePlan:
    """The placement of the fixtures of one rank test.

    Attributes:
        used: All fixtures that the test needs, directly or indirectly, in the order in which pytest sets them
            up.
        in_ranks: The fixtures that each rank runs.
        in_controller: The fixtures in ``used`` that are placed in the controller.
        sent: The fixtures in ``in_controller`` whose values the ranks need, because they are arguments of the
            test or of a fixture in ``in_ranks``.
    """

    def __init__(self, item: pytest.Function, placement_options: PlacementOptions) -> None:
        self.item = item
        self.placement_options = placement_options
        self._find_definitions = compat.definition_finder(item)
        self._needs: dict[Fixture, list[Fixture]] = {}
        self._placements: dict[Fixture, PluginPlacement | None] = {}
        self._is_in_controller_cache: dict[Fixture, bool] = {}

        listed = self._resolve(item.fixturenames, ())
        initial = self._resolve(compat.initial_fixtures(item), ())
        reached = self.closure(initial)
        added_by_plugins = [fixture for fixture in listed if fixture not in reached]
        roots = [*initial, *added_by_plugins]
        self.used = sorted(self.closure([*listed, *roots]), key=self._scope_order)
        reached_in_ranks = self.closure(roots, stop_at_controller=True)
        self.in_ranks = [fixture for fixture in reached_in_ranks if not self.is_in_controller(fixture)]
        requested_in_ranks = set(self._resolve(compat.argument_names(item), ()))
        for fixture in self.in_ranks:
            requested_in_ranks.update(self.dependencies(fixture))
        self.in_controller = [fixture for fixture in self.used if self.is_in_controller(fixture)]
        self.sent = [fixture for fixture in self.in_controller if fixture in requested_in_ranks]

    @classmethod
    def of(cls, item: pytest.Function, placement_options: PlacementOptions) -> FixturePlan:
        """Return the test's plan. It is worked out once for consecutive tests that have the same fixtures.

        A ``fork`` rank inherits that work from the controller.
        """
        assert item.parent is not None
        inputs = (compat.fixture_requests(item), placement_options.from_marker, placement_options.from_ini)
        latest_inputs, latest_plan = item.parent.stash.get(_LATEST_PLAN, (None, None))
        if latest_plan is None or inputs != latest_inputs:
            latest_plan = cls(item, placement_options)
            item.parent.stash[_LATEST_PLAN] = inputs, latest_plan
        return latest_plan._copy_for(item)

    def _copy_for(self, item: pytest.Function) -> FixturePlan:
        """Return a copy with caches of its own, because a test may request more fixtures while it runs."""
        plan = copy.copy(self)
        plan.item = item
        plan._find_definitions = compat.definition_finder(item)
        plan._needs = dict(self._needs)
        plan._placements = dict(self._placements)
        plan._is_in_controller_cache = dict(self._is_in_controller_cache)
        return plan

    def definitions(self, name: str) -> list[pytest.FixtureDef[object]]:
        """Return the definitions of a fixture name, indexed by depth."""
        return list(reversed(self._find_definitions(name)))

    def definition(self, fixture: Fixture) -> pytest.FixtureDef[object]:
        return self._find_definitions(fixture.name)[-1 - fixture.depth]

    def dependencies(self, fixture: Fixture) -> list[Fixture]:
        """Return the fixtures that ``fixture`` takes as arguments."""
        if fixture not in self._needs:
            self._resolve([fixture.name], (fixture.name,) * fixture.depth)
        return self._needs[fixture]

    def is_in_controller(self, fixture: Fixture) -> bool:
        """Return whether the fixture runs in the controller, so that the ranks get the controller's value.

        The controller also runs the dependencies of such a fixture, including those for which this is false.
        """
        if fixture not in self._is_in_controller_cache:
            self._is_in_controller_cache[fixture] = self._belongs_in_controller(fixture)
        return self._is_in_controller_cache[fixture]

    def _belongs_in_controller(self, fixture: Fixture) -> bool:
        """Apply the rules in the module's docstring. Fail the test if a shared fixture needs a rank."""
        rank_only = self._rank_only_dependency(fixture)
        if self._placement(fixture) == "shared" and rank_only is not None:
            reject(
                f"{self.describe(fixture)} is shared, so it runs in the controller, but it needs "
                f"{rank_only.name!r}, which exists only in ranks.\n"
                f"Do not share {fixture.name!r}, or build it without {rank_only.name!r}."
            )
        if rank_only is not None:
            return False
        is_wide = self.definition(fixture).scope != "function" and not self._runs_where_needed(fixture)
        return is_wide or self._placement(fixture) == "shared" or fixture.name in _SHARED_BY_DEFAULT

    def is_per_rank_by_default(self, fixture: Fixture) -> bool:
        """Return whether the fixture runs in each rank only because of its scope, and not by choice."""
        if self._rank_only_dependency(fixture) is not None or self._runs_where_needed(fixture):
            return False
        return not self.is_in_controller(fixture)

    def sends_patches_of(self, definition: pytest.FixtureDef[object]) -> bool:
        """Return whether the ranks get the patches of a fixture that is set up in the controller.

        They get them unless they run the fixture themselves, or the user has chosen its placement.
        """
        runs_in_ranks = any(self.definition(fixture) is definition for fixture in self.in_ranks)
        return not runs_in_ranks and self._placement_by_user(definition) is None

    def placement_by_plugin(self, definition: pytest.FixtureDef[object]) -> PluginPlacement | None:
        """Return the answer of the hook ``pytest_mp_fixture_side``. Fail the test if it is invalid."""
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
        """Return a description for messages, such as ``fixture 'engine' (session scope, conftest.py:14)``."""
        file, line = self._location(definition)
        # Joining a dummy name gives exactly one trailing separator, even for the file system's root.
        root_prefix = str(self.item.config.rootpath / "_").removesuffix("_")
        path = file.removeprefix(root_prefix)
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
        """Return the file and line of a definition, or the test's file if it has no Python code."""
        code = getattr(inspect.unwrap(definition.func), "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else (str(self.item.path), 0)

    def _resolve(self, names: Iterable[str], requesters: tuple[str, ...]) -> list[Fixture]:
        """Return the fixtures that ``names`` refer to, and record the dependencies of each in ``_needs``.

        ``requesters`` is the chain of fixture names that has led to this request. As in pytest, a fixture
        that requests its own name, directly or indirectly, gets the definition that it overrides. Names that
        have no definition are left out.
        """
        found = [Fixture(name, requesters.count(name)) for name in names]
        found = [fixture for fixture in found if fixture.depth < len(self._find_definitions(fixture.name))]
        for fixture in found:
            if fixture not in self._needs:
                self._needs[fixture] = self._resolve(
                    self.definition(fixture).argnames, (*requesters, fixture.name)
                )
        return found

    def closure(self, roots: Iterable[Fixture], *, stop_at_controller: bool = False) -> list[Fixture]:
        """Return the roots and all of their direct and indirect dependencies, without duplicates.

        With ``stop_at_controller``, do not follow the dependencies of a fixture that runs in the controller.
        """
        found = list(dict.fromkeys(roots))
        for fixture in found:  # The loop also visits the fixtures that it appends.
            if not (stop_at_controller and self.is_in_controller(fixture)):
                found += [other for other in self.dependencies(fixture) if other not in found]
        return found

    def _rank_only_dependency(self, fixture: Fixture) -> Fixture | None:
        """Return the fixture itself, or the first of its dependencies, that can run only in a rank."""
        for candidate in self.closure([fixture]):
            if candidate.name in RANK_FIXTURES or self._placement(candidate) == "per_rank":
                return candidate
        return None

    def _placement(self, fixture: Fixture) -> PluginPlacement | None:
        """Return the placement that the user has chosen or, failing that, the one that a plugin has."""
        if fixture not in self._placements:
            definition = self.definition(fixture)
            placement: PluginPlacement | None = self._placement_by_user(definition)
            if placement is None:
                placement = self.placement_by_plugin(definition)
            self._placements[fixture] = placement
        return self._placements[fixture]

    def _placement_by_user(self, definition: pytest.FixtureDef[object]) -> Placement | None:
        """Return the user's choice. The marker overrides a decorator, which overrides the ini file."""

        def listed_in(lists: FixtureLists) -> Placement | None:
            for placement, names in lists.items():
                if definition.argname in names:
                    return placement
            return None

        marked = listed_in(self.placement_options.from_marker)
        configured = listed_in(self.placement_options.from_ini)
        return marked or decorated_placement(definition.func) or configured

    def _runs_where_needed(self, fixture: Fixture) -> bool:
        return runs_where_needed(self.definition(fixture)) or self._placement(fixture) == "both"

    def _scope_order(self, fixture: Fixture) -> int:
        """Return a sort key that puts fixtures of wider scope first."""
        return SCOPES.index(self.definition(fixture).scope)


# This key is used in the stash of a module or a class. It holds the inputs of the latest plan, and that plan.
_LATEST_PLAN: pytest.StashKey[tuple[object, FixturePlan]] = pytest.StashKey()


def runs_where_needed(definition: pytest.FixtureDef[object]) -> bool:
    """Return whether this is one of the known fixtures that run in every process that needs them."""
    plugin = (getattr(definition.func, "__module__", None) or "").partition(".")[0]
    return plugin in _PLUGINS_THAT_RUN_WHERE_NEEDED or definition.argname in _OVERRIDES_THAT_RUN_WHERE_NEEDED
