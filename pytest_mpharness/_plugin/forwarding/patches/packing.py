"""The controller's side of a launch: which recorded changes a rank gets, and in what form.

The values of patches go into the same pickle as the values of fixtures. A fixture often gives the test the
very object that it has patched in, or a list that the patch fills, and the two must stay one object.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

import pytest

from ...._protocol.imports import Modules
from ...._protocol.pickling import PickledValues, Unsendable
from ... import compat
from ...fixture_placement import FixturePlan
from ...stored_attributes import stored_attributes
from . import applying, findings
from .applying import PackedChange, PackedChanges
from .recorder import RECORDER, Change
from .slots import MISSING, Route

__tracebackhide__ = True

_FUNCTION_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__dict__", "__module__", "__qualname__", "__doc__")


class ChangePacker:
    """Packs the changes that are in force at one moment, for the ranks of one test."""

    def __init__(self, plan: FixturePlan, start_method: str) -> None:
        self._plan = plan
        self._start_method = start_method
        self._recorder = plan.item.config.stash[RECORDER]
        self._changes = self._recorder.changes_for(plan)
        self._routes: dict[Change, Route] = {}
        self._in_patches: dict[int, object] = {}  # the functions and cells that patches hold
        self._is_probing = False
        self.values: list[object] = []  # to be pickled with the fixtures', by ``reduce``

    def inherited(self) -> PackedChanges:
        """For ranks that are about to be forked, and so have the changes already."""
        return PackedChanges(tuple(change.serial for change in self._changes), inherited=self._changes)

    def pack(
        self,
        held: Collection[int],
        sent_with: Collection[pytest.FixtureDef[object]],
        unloadable: Collection[int],
    ) -> PackedChanges:
        """For ranks that have the changes whose serial numbers are in ``held``.

        The changes of the fixtures ``sent_with`` go again, since they may share objects with their values.
        Those in ``unloadable`` never do.
        """
        for change in self._changes:
            if route := self._recorder.route_to(change):
                self._routes[change] = route
            elif change.serial not in held:
                findings.note_unreachable(self._plan, change)
        due: list[Change] = []
        for change in self._routes:
            if change.serial in unloadable:
                continue
            is_new = change.serial not in held
            lies_on_top = any(change.slot.is_same_as(earlier.slot) for earlier in due if held)
            if is_new or lies_on_top or (change.fixture.definition in sent_with and self._probe(change)):
                due.append(change)
        packed = [self._pack(change) for change in due]
        names = [route.module for each in packed for route in (each.route, *each.switches)]
        serials = tuple(change.serial for change in self._changes)
        return PackedChanges(serials, packed, Modules.locate(names) if names else None)

    def _pack(self, change: Change) -> PackedChange:
        definition, route = change.fixture.definition, self._routes[change]
        fixture = self._plan.describe_definition(definition)
        advice = f"{self._plan.advice(definition, 'per_rank')}, so that each rank makes its own patch."
        if change.value is MISSING:
            return PackedChange(change.serial, route, fixture, advice, is_deletion=True)
        alone = self._probe(change)
        if alone is not None:
            self.values.append(change.value)
            return PackedChange(change.serial, route, fixture, advice, len(self.values) - 1, alone)
        reason = f"cannot be sent to {self._start_method} ranks: {change.pickling_error}"
        switches = [switch for library in change.libraries for switch in _switches_of(library)]
        return PackedChange(change.serial, route, fixture, advice, reason=reason, switches=switches)

    def _probe(self, change: Change) -> PickledValues | None:
        """Return the change's value in a parcel of its own, or None if it cannot be pickled."""
        if change.pickling_error is not None:
            return None
        self._is_probing = True
        try:
            conftests = compat.conftests(self._plan.item)
            return PickledValues.pack({"the patch": change.value}, "spawn", conftests, self.reduce)
        except Unsendable as error:
            change.pickling_error = error.explanation
            return None
        finally:
            self._is_probing = False

    def reduce(self, value: Any) -> Any:
        """Pickle what a patch has made ambiguous, or return NotImplemented to leave it to cloudpickle.

        pickle stores a function or a class by its name. While a patch is in force that name stands for the
        patch here, and for the original in a rank that has yet to apply it.
        """
        kind = type(value)
        if self._is_probing and any(base.__name__ == "NonCallableMock" for base in kind.__mro__):
            # cloudpickle accepts it, but no other process can load it.
            raise TypeError("a Mock cannot be pickled")
        if not self._routes or not (kind is CellType or issubclass(kind, ModuleType) or callable(value)):
            return NotImplemented
        for change, route in self._routes.items():
            if value is change.original and _has_name(value, route):
                return applying.original_at, (route,)
        takes_a_name = any(value is x.value and _has_name(value, route) for x, route in self._routes.items())
        goes_by_value = kind is CellType or (kind is FunctionType and (takes_a_name or _is_local(value)))
        if self._is_probing and goes_by_value:
            self._in_patches[id(value)] = value
        if id(value) in self._in_patches:
            if kind is CellType:
                return _reduce_cell(value)
            if module := self._module_of(value):
                return _reduce_function(value, module)
        if takes_a_name and issubclass(kind, ModuleType):
            attributes = {name: x for name, x in vars(value).items() if not name.startswith("__")}
            return ModuleType, (value.__name__,), attributes
        if takes_a_name and issubclass(kind, type | FunctionType):
            raise TypeError("it has the name of what it replaces, and pickle would store only that name")
        return NotImplemented

    def _module_of(self, function: FunctionType) -> ModuleType | None:
        """Return the module whose globals the function uses, if a rank can import that."""
        name = function.__globals__.get("__name__", "__main__")
        candidates = (sys.modules.get(name), *compat.conftests(self._plan.item))
        found = (x for x in candidates if x is not None and vars(x) is function.__globals__)
        return None if name == "__main__" else next(found, None)


def _has_name(value: Any, route: Route) -> bool:
    """Return whether pickle would store ``value`` under the name that ``route`` ends in."""
    with contextlib.suppress(Exception):
        return bool(value.__name__ == route.steps[-1].key)
    return False


def _is_local(function: FunctionType) -> bool:
    return "<" in function.__qualname__  # a lambda, or one that is defined in a function


def _reduce_function(function: FunctionType, module: ModuleType) -> Any:
    """Unlike cloudpickle's copy, this one shares its globals with the rank's own import of its module."""
    home = Route.to_module(module), Modules.locate([module.__name__])
    arguments = (function.__code__, *home, function.__name__, function.__closure__)
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    return applying.make_function, arguments, attributes, None, None, applying.set_attributes


def _reduce_cell(cell: CellType) -> Any:
    """Pickle the contents after the cell, since they may refer back to it."""
    try:
        contents = {"cell_contents": cell.cell_contents}
    except ValueError:  # it is empty
        return applying.make_cell, ()
    return applying.make_cell, (), contents, None, None, applying.set_attributes


def _switches_of(library: str) -> Iterator[Route]:
    """Yield the flags that are on in a library's globals, and in its own objects among those.

    A library whose patch cannot be sent is at work in the controller alone, and may do more than patch.
    moto, for one, also sets a flag without which botocore sends its requests to the real server.
    """
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] != library or not issubclass(type(module), ModuleType):
            continue
        route = Route.to_module(module, name)
        for key, value in list(vars(module).items()):
            if value is True:
                yield route.then(key)
            elif str(type(value).__module__).partition(".")[0] == library:
                flags = [flag for flag, state in stored_attributes(value).items() if state is True]
                yield from (route.then(key).then(flag) for flag in flags)
