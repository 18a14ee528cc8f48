"""Records what wide fixtures patch and assign while the controller sets them up.

``Recorder`` wraps the set-up of each wide fixture. It learns about patches from ``interception``, and about
plain assignments and changes in place from ``snapshots``. It sorts what it finds into two kinds:

- A patch, or an assignment of plain data to one of the project's globals, becomes a ``Change``. Changes are
  sent to the ranks for as long as they are in force.
- Any other change to a global cannot be repeated in a rank. The global's name is stored in the fixture's
  ``FixtureRun``, so that ``findings`` can add a note about it.
"""

from __future__ import annotations

import contextlib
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

# These packages are on the stack when a patch is made, but they do not count as the library that made it.
_PATCHING_TOOLS = {"_pytest", "mock", "pluggy", "pytest_mock", "pytest_mpharness"}

_serials = itertools.count()


@dataclass(eq=False)
class FixtureRun:
    """What is known about one set-up of a wide fixture."""

    definition: pytest.FixtureDef[object]
    is_active: bool = True  # This becomes False when the fixture is torn down.
    gave_none: bool = False  # whether the fixture's value is None
    has_visible_effect: bool = False  # whether it has done something that is sent to the ranks
    # These are the names of the globals that the fixture has changed in a way that cannot be sent.
    lost_globals: list[str] = field(default_factory=list)
    # These are the lost globals that look like lazy caches, because they are private and were None before.
    filled_caches: list[str] = field(default_factory=list)

    def deactivate(self) -> None:
        self.is_active = False


@dataclass(eq=False)
class Change:
    """A patch, or an assignment of plain data to one of the project's globals."""

    fixture: FixtureRun
    slot: Slot
    original: object  # This is `MISSING` if the change has created the attribute or item.
    value: object  # This is `MISSING` if the change has deleted it.
    is_patch: bool = True  # This is False for an assignment.
    libraries: tuple[str, ...] = ()  # the installed packages that made the patch for the fixture
    # Ranks identify a change by its serial number. It gets a new one when its value changes.
    serial: int = field(default_factory=lambda: next(_serials))
    known_route: Route | None = None  # the cached result of `Recorder.route_to`
    pickling_error: str | None = None  # why the value cannot be pickled, once an attempt has failed
    # If the value is a plain dict, list or set, this is its pickle at the last launch.
    contents: bytes | None = None

    def is_in_force(self) -> bool:
        """Return whether the change has not been undone. A later patch on top of it does not undo it."""
        return not self.slot.holds(self.original)


@dataclass(eq=False)
class _SetUp:
    """The state that the recorder needs while a fixture's set-up is in progress."""

    run: FixtureRun
    snapshot: Snapshot
    # This holds each dict that `patch.dict` has been used on, with its original contents.
    patched_dicts: list[tuple[Any, Mapping[object, object]]] = field(default_factory=list)


class Recorder:
    """A pytest plugin that records the changes of wide fixtures.

    It is registered only in a session that has a test which uses the harness. It is also the ``Listener`` of
    its ``Interceptor``.
    """

    def __init__(self, config: pytest.Config, state_of_plugins: Callable[[], object]) -> None:
        """``state_of_plugins`` returns the state that the integrations send to ranks by themselves."""
        self._config = config
        self._state_of_plugins = state_of_plugins
        self._project = project_code(config)
        self._changes: list[Change] = []  # oldest first
        self._runs: list[FixtureRun] = []
        self._setting_up: list[_SetUp] = []  # This is a stack, since one fixture may ask for another.
        self._interceptor = Interceptor(self)
        self._unreachable: set[Change] = set()  # the changes for which no route has been found

    def active_fixtures(self) -> list[FixtureRun]:
        """Return the wide fixtures that are set up, and forget those that have been torn down."""
        self._runs = [run for run in self._runs if run.is_active]
        return self._runs

    def has_changes(self) -> bool:
        return bool(self._changes)

    def changes_for(self, plan: FixturePlan) -> list[Change]:
        """Return the changes that a test's ranks get, oldest first.

        They include any change that its fixture has left in place after its teardown.
        """
        if self._interceptor.error is not None:
            raise self._interceptor.error
        for change in self._changes:
            if change.fixture.is_active:
                self._update_value(change)
        self._changes = [
            change for change in self._changes if change.fixture.is_active or change.slot.holds(change.value)
        ]
        return [
            change
            for change in self._changes
            if change.is_in_force() and plan.sends_patches_of(change.fixture.definition)
        ]

    def route_to(self, change: Change) -> Route | None:
        """Return the route to the change's slot. The search is slow, so its result is cached.

        The result is None if no module holds the patched object, or if the slot's key is not plain data.
        """
        if change.known_route is None and change not in self._unreachable:
            owner_route = find_route(change.slot.owner, self._project, self._plugins())
            if owner_route is None or not is_plain(change.slot.key):
                self._unreachable.add(change)
            else:
                change.known_route = owner_route.then(change.slot.key, change.slot.is_item)
        return change.known_route

    def _update_value(self, change: Change) -> None:
        """Bring a change up to date if its global has been reassigned, or its value changed in place.

        An ordinary test would see the current value, whoever has set it, so the ranks must see it too. The
        change gets a new serial number, which makes reused ranks replace their copy.
        """
        value = change.slot.read()
        if not change.is_patch and value is not change.value and self._is_latest(change) and is_plain(value):
            change.value = value
            change.serial = next(_serials)
        if type(change.value) in (dict, list, set) and is_plain(change.value, builtin=True):
            previous_contents = change.contents
            change.contents = dumps(change.value)
            if previous_contents is not None and previous_contents != change.contents:
                change.serial = next(_serials)

    def _is_latest(self, change: Change) -> bool:
        """Return whether no later change has been made to the same slot."""
        later = self._changes[self._changes.index(change) + 1 :]
        return not any(other.slot.is_same_as(change.slot) for other in later)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        """Watch the set-up of a wide fixture. A forked rank inherits this plugin, but records nothing."""
        if fixturedef.scope == "function" or RANK in self._config.stash or runs_where_needed(fixturedef):
            return (yield)
        run = FixtureRun(fixturedef)
        request.addfinalizer(run.deactivate)
        with self._watching(run):
            value = yield
        run.gave_none = value is None
        self._runs.append(run)
        return value

    @contextlib.contextmanager
    def _watching(self, run: FixtureRun) -> Iterator[None]:
        """Record what the block changes as the work of ``run``."""
        state_before = self._state_sent_separately()
        snapshot = Snapshot(self._project, [*sys.modules.copy().values(), *self._plugins()])
        set_up = _SetUp(run, snapshot)
        self._setting_up.append(set_up)
        is_outermost = len(self._setting_up) == 1
        interception = self._interceptor.installed() if is_outermost else contextlib.nullcontext()
        try:
            with interception:
                yield
        finally:
            self._setting_up.pop()
        self._finish_patches(set_up)
        assignments = list(snapshot.assignments())
        mutations = list(snapshot.mutations())
        for outer in self._setting_up:
            outer.snapshot.ignore_changes(assignments, mutations)
        mutated_globals = [mutation.root for mutation in mutations if not self._is_sent(mutation)]
        self._add_assignments(run, assignments, mutated_globals)
        has_changes = any(change.fixture is run for change in self._changes)
        run.has_visible_effect = has_changes or self._state_sent_separately() != state_before

    def patched(self, slot: Slot, original: object) -> None:
        """Record a patch for the fixture that is being set up. The environment is sent separately."""
        if self._setting_up and slot.owner is not os.environ:
            run = self._setting_up[-1].run
            self._changes.append(
                Change(run, slot, original, slot.read(), libraries=self._libraries_on_stack())
            )

    def patched_dict(self, target: Any, original: Mapping[object, object]) -> None:
        """Remember a dict's original contents, for ``_finish_patches`` to compare."""
        if self._setting_up and target is not os.environ and target is not sys.modules:
            self._setting_up[-1].patched_dicts.append((target, original))

    def imported(self, module: ModuleType) -> None:
        """Add a new module to the snapshots of all fixtures that are being set up."""
        for set_up in self._setting_up:
            set_up.snapshot.add([module])

    def _finish_patches(self, set_up: _SetUp) -> None:
        """Update the record of a fixture's patches to their state at the end of its set-up."""
        run = set_up.run
        # Inside a `patch.dict` block, a fixture may change any item directly. Record all items as patches.
        for target, original in set_up.patched_dicts:
            for key in {**original, **dict(target)}:
                slot = Slot(target, key, is_item=True)
                if not any(
                    change.fixture is run and change.slot.is_same_as(slot) for change in self._changes
                ):
                    self._changes.append(Change(run, slot, original.get(key, MISSING), slot.read()))
        # Drop the items that have not changed, and any patch that a library has made and undone as it worked.
        self._changes = [
            change for change in self._changes if change.fixture is not run or change.is_in_force()
        ]
        for change in self._changes:
            if change.fixture is run and self._is_latest(change):
                change.value = change.slot.read()

    def _is_sent(self, mutation: Mutation) -> bool:
        """Return whether a change in place is a recorded patch, or lies inside a value that is sent."""
        if any(change.slot.is_same_as(mutation.root) for change in self._changes):
            return True
        patched_keys = [change.slot.key for change in self._changes if change.slot.owner is mutation.holder]
        # If a property has been patched, its setter has stored the value under some other name.
        has_patched_property = any(
            isinstance(getattr(type(mutation.holder), str(key), None), property) for key in patched_keys
        )
        return has_patched_property or all(key in patched_keys for key in mutation.keys)

    def _add_assignments(
        self, run: FixtureRun, assignments: list[Assignment], mutated_globals: list[Slot]
    ) -> None:
        """Record the assignments that can be sent as changes, and list the lost globals in ``run``."""
        sendable = []
        lost = list(mutated_globals)
        for slot, original, is_in_project in assignments:
            if self._is_recorded(slot):
                continue  # The snapshot has seen the effect of a patch.
            if is_in_project and is_plain(slot.read()):
                sendable.append(Change(run, slot, original, slot.read(), is_patch=False))
            elif is_in_project or self._replaces_a_function(slot, original):
                lost.append(slot)
                if slot.key.startswith("_") and original is None:
                    run.filled_caches.append(_global_name(slot))
        run.lost_globals = [_global_name(slot) for slot in lost]
        for change in sendable:
            # Hold back a private global if another change to its module is lost. It may be a flag which says
            # that some work has been done, and a rank that lacks the result must do that work itself.
            is_private = change.slot.key.startswith("_")
            if is_private and any(lost_slot.owner is change.slot.owner for lost_slot in lost):
                continue
            self._changes.append(change)

    def _is_recorded(self, slot: Slot) -> bool:
        """Return whether the slot's current value comes from a change that has already been recorded."""
        return any(
            change.slot.is_same_as(slot) and change.slot.holds(change.value) for change in self._changes
        )

    def _replaces_a_function(self, slot: Slot, original: object) -> bool:
        """Return whether a library's public function or class has been replaced by code from elsewhere.

        freezegun does that, for example. Assignments in the ``sys`` module do not count.
        """
        package = str(vars(slot.owner).get("__name__")).partition(".")[0]
        if not callable(original) or slot.key.startswith("_") or package == "sys":
            return False
        value: Any = slot.read()
        class_or_function = value if issubclass(type(value), type | FunctionType) else type(value)
        return str(class_or_function.__module__).partition(".")[0] != package

    def _state_sent_separately(self) -> object:
        """Return the state that ranks get from their controller without a recorded change, for comparison."""
        plugin_state = self._state_of_plugins()
        return (
            environment.current(),
            current_directory(),
            list(sys.path),
            resource_limits.current(),
            plugin_state,
        )

    def _plugins(self) -> list[object]:
        """Return the plugins. They include all conftests, while ``sys.modules`` may have only the last."""
        return list(self._config.pluginmanager.get_plugins())

    def _libraries_on_stack(self) -> tuple[str, ...]:
        """Return the installed packages on the stack between pytest's call of the fixture and the patch."""
        found: list[str] = []
        frame: Any = sys._getframe()
        while frame is not None and frame.f_globals.get("__name__") != "_pytest.fixtures":
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            file = frame.f_code.co_filename
            is_ignored = package in _PATCHING_TOOLS or is_standard(file) or self._project.owns_file(file)
            if not is_ignored and package not in found:
                found.append(package)
            frame = frame.f_back
        return tuple(found)


RECORDER: pytest.StashKey[Recorder] = pytest.StashKey()


def _global_name(slot: Slot) -> str:
    """Return the dotted name of a module's global, such as ``app.SETTINGS``."""
    return f"{vars(slot.owner).get('__name__')}.{slot.key}"
