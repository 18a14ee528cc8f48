"""Records what the controller's fixtures of wider scope patch and assign as they set up.

``interception`` sees the patches, and ``snapshots`` the plain assignments and the changes in place.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from pickle import dumps
from types import FunctionType, ModuleType
from typing import Any

import pytest

from ...._rank.saved_state import current_directory
from ...._system import environment, resource_limits
from ...._util.code_origins import is_standard
from ...common import RANK, project_code
from ...fixture_placement import FixturePlan, runs_where_needed
from ...plain_data import is_plain
from .interception import Interceptor
from .slots import MISSING, Route, Slot, find_route
from .snapshots import Assignment, Mutation, Snapshot

__tracebackhide__ = True

_PATCHING_TOOLS = {"_pytest", "mock", "pluggy", "pytest_mock", "pytest_mpharness"}

_serials = itertools.count()


@dataclass(eq=False)
class FixtureRun:
    """One set-up of a fixture."""

    definition: pytest.FixtureDef[object]
    is_active: bool = True
    gave_none: bool = False
    has_visible_effect: bool = False  # one that reaches the ranks
    lost_globals: list[str] = field(default_factory=list)  # it has changed them in a way that is not sent
    filled_caches: list[str] = field(default_factory=list)  # those of them that were private, and None


@dataclass(eq=False)
class Change:
    """A patch, or an assignment of plain data to a global."""

    fixture: FixtureRun
    slot: Slot
    original: object
    value: object
    is_patch: bool = True
    libraries: tuple[str, ...] = ()  # the installed packages that made the patch for the fixture
    serial: int = field(default_factory=lambda: next(_serials))
    known_route: Route | None = None
    pickling_error: str | None = None
    contents: bytes | None = None  # of a plain container, as they were at the last launch

    def is_in_force(self) -> bool:
        return not self.slot.holds(self.original)


@dataclass(eq=False)
class _SetUp:
    """A fixture that is setting up."""

    run: FixtureRun
    snapshot: Snapshot
    # Each dict that patch.dict has been used on, and its original contents.
    patched_dicts: list[tuple[Any, Mapping[object, object]]] = field(default_factory=list)


class Recorder:
    """A pytest plugin. It is registered only in a session that has a test of ours."""

    def __init__(self, config: pytest.Config, state_of_plugins: Callable[[], object]) -> None:
        """``state_of_plugins`` returns the state that integrations send to ranks by themselves."""
        self._config = config
        self._state_of_plugins = state_of_plugins
        self._project = project_code(config)
        self._changes: list[Change] = []
        self._runs: list[FixtureRun] = []
        self._setting_up: list[_SetUp] = []  # one may ask for another
        self._interceptor = Interceptor(self)
        self._unreachable: set[Change] = set()

    def active_fixtures(self) -> list[FixtureRun]:
        self._runs = [run for run in self._runs if run.is_active]
        return self._runs

    def has_changes(self) -> bool:
        return bool(self._changes)

    def changes_for(self, plan: FixturePlan) -> list[Change]:
        """Return the changes that a test's ranks get, oldest first, including any that were never undone."""
        if self._interceptor.error is not None:
            raise self._interceptor.error
        for change in self._changes:
            if change.fixture.is_active:
                self._update_value(change)
        self._changes = [x for x in self._changes if x.fixture.is_active or x.slot.holds(x.value)]
        return [x for x in self._changes if x.is_in_force() and plan.carries_effects_of(x.fixture.definition)]

    def route_to(self, change: Change) -> Route | None:
        """Return the route to the change's slot, or None if no module holds the patched object."""
        if change.known_route is None and change not in self._unreachable:
            owner = find_route(change.slot.owner, self._project, self._plugins())
            if owner is None or not is_plain(change.slot.key):
                self._unreachable.add(change)
            else:
                change.known_route = owner.then(change.slot.key, change.slot.is_item)
        return change.known_route

    def _update_value(self, change: Change) -> None:
        """A plain test would see the present value, whoever has assigned it or changed it in place since.

        A new serial number makes reused ranks replace their copy.
        """
        value = change.slot.read()
        if not change.is_patch and value is not change.value and self._is_latest(change) and is_plain(value):
            change.value, change.serial = value, next(_serials)
        if type(change.value) in (dict, list, set) and is_plain(change.value, builtin=True):
            earlier, change.contents = change.contents, dumps(change.value)
            if earlier not in (None, change.contents):
                change.serial = next(_serials)

    def _is_latest(self, change: Change) -> bool:
        later = self._changes[self._changes.index(change) + 1 :]
        return not any(other.slot.is_same_as(change.slot) for other in later)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if fixturedef.scope == "function" or RANK in self._config.stash or runs_where_needed(fixturedef):
            return (yield)
        run = FixtureRun(fixturedef)
        request.addfinalizer(functools.partial(setattr, run, "is_active", False))
        with self._watching(run):
            value = yield
        run.gave_none = value is None
        self._runs.append(run)
        return value

    @contextlib.contextmanager
    def _watching(self, run: FixtureRun) -> Iterator[None]:
        state_before = self._carried_state()
        snapshot = Snapshot(self._project, [*sys.modules.copy().values(), *self._plugins()])
        set_up = _SetUp(run, snapshot)
        self._setting_up.append(set_up)
        try:
            with self._interceptor.installed() if len(self._setting_up) == 1 else contextlib.nullcontext():
                yield
        finally:
            self._setting_up.pop()
        self._finish_patches(set_up)
        assignments, mutations = list(snapshot.assignments()), list(snapshot.mutations())
        for outer in self._setting_up:
            outer.snapshot.catch_up(assignments, mutations)
        self._add_assignments(run, assignments, [each.root for each in mutations if not self._is_sent(each)])
        has_changes = any(change.fixture is run for change in self._changes)
        run.has_visible_effect = has_changes or self._carried_state() != state_before

    def patched(self, slot: Slot, original: object) -> None:
        if self._setting_up and slot.owner is not os.environ:  # the environment travels by itself
            run = self._setting_up[-1].run
            self._changes.append(Change(run, slot, original, slot.read(), libraries=self._libraries()))

    def patched_dict(self, target: Any, original: Mapping[object, object]) -> None:
        if self._setting_up and target is not os.environ and target is not sys.modules:
            self._setting_up[-1].patched_dicts.append((target, original))

    def imported(self, module: ModuleType) -> None:
        for set_up in self._setting_up:
            set_up.snapshot.add([module])

    def _finish_patches(self, set_up: _SetUp) -> None:
        """Update the record of a fixture's patches to their state at the end of its set-up."""
        run = set_up.run
        for target, original in set_up.patched_dicts:  # the block of patch.dict may change any item
            for key in {**original, **dict(target)}:
                slot = Slot(target, key, is_item=True)
                if not any(x.fixture is run and x.slot.is_same_as(slot) for x in self._changes):
                    self._changes.append(Change(run, slot, original.get(key, MISSING), slot.read()))
        # A library may make and undo patches of its own as it works.
        self._changes = [x for x in self._changes if x.fixture is not run or x.is_in_force()]
        for change in self._changes:
            if change.fixture is run and self._is_latest(change):
                change.value = change.slot.read()

    def _is_sent(self, mutation: Mutation) -> bool:
        """Return whether a change in place is a recorded patch, or lies inside a value that is sent."""
        if any(change.slot.is_same_as(mutation.root) for change in self._changes):
            return True
        patched_keys = [change.slot.key for change in self._changes if change.slot.owner is mutation.holder]
        # A property's setter stores the patch under a name of its own.
        has_setter = any(
            isinstance(getattr(type(mutation.holder), str(key), None), property) for key in patched_keys
        )
        return has_setter or all(key in patched_keys for key in mutation.keys)

    def _add_assignments(self, run: FixtureRun, assignments: list[Assignment], mutated: list[Slot]) -> None:
        plain, lost = [], list(mutated)
        for slot, original, is_in_project in assignments:
            if any(x.slot.is_same_as(slot) and x.slot.holds(x.value) for x in self._changes):
                continue  # it is a patch
            if is_in_project and is_plain(slot.read()):
                plain.append(Change(run, slot, original, slot.read(), is_patch=False))
            elif is_in_project or self._replaces_a_function(slot, original):
                lost.append(slot)
                if slot.key.startswith("_") and original is None:
                    run.filled_caches.append(_name(slot))
        run.lost_globals = [_name(slot) for slot in lost]
        # A private flag may say that work is done, and a rank that lacks the result must do that work itself.
        for change in plain:
            if not (change.slot.key.startswith("_") and any(x.owner is change.slot.owner for x in lost)):
                self._changes.append(change)

    def _replaces_a_function(self, slot: Slot, original: object) -> bool:
        """Return whether a library's global is replaced by other code than that library's own."""
        package = str(vars(slot.owner).get("__name__")).partition(".")[0]
        if not callable(original) or slot.key.startswith("_") or package == "sys":
            return False
        value: Any = slot.read()
        maker = value if issubclass(type(value), type | FunctionType) else type(value)
        return str(maker.__module__).partition(".")[0] != package

    def _carried_state(self) -> object:
        """Return the state that ranks take over from their controller without a recorded change."""
        of_plugins = self._state_of_plugins()
        return (
            environment.current(),
            current_directory(),
            list(sys.path),
            resource_limits.current(),
            of_plugins,
        )

    def _plugins(self) -> list[object]:
        """Return the plugins. They include all conftests, while ``sys.modules`` may have only the last."""
        return list(self._config.pluginmanager.get_plugins())

    def _libraries(self) -> tuple[str, ...]:
        """Return the installed packages on the stack between the fixture and its patch."""
        found: dict[str, None] = {}
        frame: Any = sys._getframe()
        while frame is not None and frame.f_globals.get("__name__") != "_pytest.fixtures":
            package, file = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_filename
            if not (package in _PATCHING_TOOLS or is_standard(file) or self._project.owns_file(file)):
                found[package] = None
            frame = frame.f_back
        return tuple(found)


RECORDER: pytest.StashKey[Recorder] = pytest.StashKey()


def _name(slot: Slot) -> str:
    return f"{vars(slot.owner).get('__name__')}.{slot.key}"
