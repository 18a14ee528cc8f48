"""Records what the controller's fixtures of wider scope patch and assign as they set up.

While such a fixture sets up, the methods through which ``unittest.mock`` and ``MonkeyPatch`` make a patch
are wrapped. That covers pytest-mock, and libraries such as responses and moto. Plain assignments are found
by comparing the globals of modules before and after.
"""

from __future__ import annotations

import contextlib
import functools
import importlib._bootstrap
import itertools
import operator
import os
import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import pytest

from ..._core import environment, limits, unpatched
from .. import internals, pytest_version
from ..keys import RANK
from ..origins import ProjectCode, is_standard
from ..placement import is_on_either_side
from ..plain_data import is_plain
from .slots import MISSING, Route, Slot, find_route

__tracebackhide__ = True

_MOCK_MODULES = ("unittest.mock", "mock.mock")
_PATCHING_TOOLS = {"_pytest", "mock", "pluggy", "pytest_mock", "pytest_mpharness"}

_serials = itertools.count()


@dataclass(eq=False)
class FixtureRun:
    """One set-up of a fixture."""

    definition: pytest.FixtureDef[object]
    is_active: bool = True
    gave_none: bool = False
    has_visible_effect: bool = False  # one that reaches the ranks
    lost_globals: list[str] = field(default_factory=list)  # it has assigned them what cannot be carried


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

    def is_in_force(self) -> bool:
        return not self.slot.holds(self.original)


class Recorder:
    """A pytest plugin. It is registered only in a session that has a test of ours."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._project = ProjectCode.of(config)
        self._changes: list[Change] = []
        self._runs: list[FixtureRun] = []
        self._setting_up: list[tuple[FixtureRun, _Globals]] = []  # one may ask for another
        self._wrappers = _Wrappers(self._add_patch, self._add_module)
        self._unreachable: set[Change] = set()

    def active_fixtures(self) -> list[FixtureRun]:
        self._runs = [run for run in self._runs if run.is_active]
        return self._runs

    def changes_in_force(self) -> list[Change]:
        """Return them in the order in which they were made. One that nobody undoes outlasts its fixture."""
        if self._wrappers.error is not None:
            raise self._wrappers.error
        for change in self._changes:
            if not change.is_patch and change.fixture.is_active:
                self._follow_assignment(change)
        self._changes = [x for x in self._changes if x.fixture.is_active or x.slot.holds(x.value)]
        return [change for change in self._changes if change.is_in_force()]

    def route_to(self, change: Change) -> Route | None:
        """Return the route to the change's slot, or None if no module holds the patched object."""
        if change.known_route is None and change not in self._unreachable:
            owner = find_route(change.slot.owner, self._project)
            if owner is None or not is_plain(change.slot.key):
                self._unreachable.add(change)
            else:
                change.known_route = owner.then(change.slot.key, change.slot.is_item)
        return change.known_route

    def _follow_assignment(self, change: Change) -> None:
        """A plain test would see the global's present value, whoever has assigned it since."""
        is_latest = not any(x.slot.is_same_as(change.slot) for x in self._changes if x.serial > change.serial)
        value = change.slot.read()
        if is_latest and value is not change.value and is_plain(value):
            change.value, change.serial = value, next(_serials)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if fixturedef.scope == "function" or RANK in self._config.stash or is_on_either_side(fixturedef):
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
        before, module_globals = _process_state(), _Globals(self._project)
        first_serial = next(_serials)
        self._setting_up.append((run, module_globals))
        try:
            with self._wrappers.installed() if len(self._setting_up) == 1 else contextlib.nullcontext():
                yield
        finally:
            self._setting_up.pop()
        made = [change for change in self._changes if change.serial > first_serial]
        for slot, original, is_own in module_globals.reassigned():
            for _, outer in self._setting_up:
                outer.accept(slot)
            if not any(change.slot.is_same_as(slot) for change in made):
                self._add_assignment(run, slot, original, is_own)
        # A library may make and undo patches of its own as it works.
        self._changes = [x for x in self._changes if x.fixture is not run or x.is_in_force()]
        run.has_visible_effect = _process_state() != before or any(x.fixture is run for x in self._changes)

    def _add_assignment(self, run: FixtureRun, slot: Slot, original: object, is_own: bool) -> None:
        value = slot.read()
        if is_own and is_plain(value):
            self._changes.append(Change(run, slot, original, value, is_patch=False))
        elif is_own or (callable(original) and not slot.key.startswith("_")):
            run.lost_globals.append(f"{slot.owner.__name__}.{slot.key}")

    def _add_patch(self, slot: Slot, original: object) -> None:
        if self._setting_up and slot.owner is not os.environ:  # the environment travels by itself
            run = self._setting_up[-1][0]
            self._changes.append(Change(run, slot, original, slot.read(), libraries=self._libraries()))

    def _add_module(self, module: ModuleType) -> None:
        for _, module_globals in self._setting_up:
            module_globals.add(module)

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


def _process_state() -> object:
    """Return the state that every rank takes over from its controller."""
    cwd = None
    with contextlib.suppress(OSError):
        cwd = unpatched.os.getcwd()
    return environment.current(), cwd, list(sys.path), limits.current()


class _Globals:
    """The globals of the project's modules and of the standard library, as a fixture found them."""

    def __init__(self, project: ProjectCode) -> None:
        self._project = project
        self._before: dict[int, tuple[ModuleType, dict[str, object], bool]] = {}
        for module in list(sys.modules.values()):
            self.add(module)

    def add(self, module: ModuleType) -> None:
        if issubclass(type(module), ModuleType):
            # Through the base class, so that a lazily loaded module stays so.
            names = ModuleType.__getattribute__(module, "__dict__")
            file, package = names.get("__file__"), str(names.get("__name__")).partition(".")[0]
            is_own = isinstance(file, str) and self._project.owns_file(file)
            if is_own or (package in sys.stdlib_module_names and package != "sys"):
                self._before[id(module)] = module, names.copy(), is_own

    def accept(self, slot: Slot) -> None:
        """Leave out an assignment that another fixture has made."""
        if id(slot.owner) in self._before:
            self._before[id(slot.owner)][1][slot.key] = slot.read()

    def reassigned(self) -> Iterator[tuple[Slot, object, bool]]:
        """Yield each global that has another value now, its old value, and whether it is the project's."""
        for module, before, is_own in self._before.values():
            now = ModuleType.__getattribute__(module, "__dict__").copy()
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            for name, value in now.items():
                original = before.get(name, MISSING)
                is_import = original is MISSING and issubclass(type(value), ModuleType)
                if value is not original and not is_import and not name.startswith("__"):
                    yield Slot(module, name), original, is_own


class _Wrappers:
    """Wraps the methods that make patches, and the function that imports a module."""

    def __init__(
        self, on_patch: Callable[[Slot, object], None], on_import: Callable[[ModuleType], None]
    ) -> None:
        self._on_patch = on_patch
        self._on_import = on_import
        self.error: BaseException | None = None  # set if a patch could not be recorded
        self._originals: dict[tuple[Any, str], object] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        for method in ("setattr", "delattr", "setitem", "delitem"):
            self._wrap(pytest.MonkeyPatch, method, self._monkeypatch)
        self._wrap(importlib._bootstrap, "_load_unlocked", self._load_module)
        self._wrap_mock()
        try:
            yield
        finally:
            while self._originals:
                (owner, name), original = self._originals.popitem()
                setattr(owner, name, original)

    def _wrap(self, owner: Any, name: str, around: Callable[..., object]) -> None:
        if (owner, name) not in self._originals:
            original = self._originals[owner, name] = getattr(owner, name)

            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> object:
                return around(original, *args, **kwargs)

            setattr(owner, name, wrapper)

    def _wrap_mock(self) -> None:
        for name in _MOCK_MODULES:
            mock: Any = sys.modules.get(name)
            if hasattr(mock, "_patch_dict"):  # else it is not loaded, or not yet whole
                self._wrap(mock._patch, "__enter__", self._mock_patch)
                self._wrap(mock._patch_dict, "_patch_dict", self._mock_patch_dict)

    def _load_module(self, load: Callable[..., ModuleType], /, spec: object) -> ModuleType:
        module = load(spec)
        self._wrap_mock()
        self._on_import(module)
        return module

    def _monkeypatch(self, method: Callable[..., None], patch: Any, /, *args: Any, **kwargs: Any) -> None:
        counts = None
        with self._sparing_plain_tests():
            counts = internals.count_patches(patch)
        method(patch, *args, **kwargs)
        if counts is not None:
            with self._sparing_plain_tests():
                for owner, key, original, is_item in internals.patches_since(patch, counts, missing=MISSING):
                    self._on_patch(Slot(owner, key, is_item), original)

    @contextlib.contextmanager
    def _sparing_plain_tests(self) -> Iterator[None]:
        try:
            with pytest_version.checked():
                yield
        except pytest_version.UnsupportedPytest as error:
            self.error = error

    def _mock_patch(self, enter: Callable[..., object], /, patcher: Any) -> object:
        result = enter(patcher)
        is_own = patcher.is_local or not issubclass(type(patcher.target), type | ModuleType)
        has_original = is_own and patcher.temp_original is not sys.modules[type(patcher).__module__].DEFAULT
        self._on_patch(
            Slot(patcher.target, patcher.attribute), patcher.temp_original if has_original else MISSING
        )
        return result

    def _mock_patch_dict(self, patch_dict: Callable[..., None], /, patcher: Any) -> None:
        patch_dict(patcher)
        before = patcher._original
        for key in dict.fromkeys([*(before if patcher.clear else ()), *patcher.values]):
            self._on_patch(Slot(patcher.in_dict, key, is_item=True), before.get(key, MISSING))
