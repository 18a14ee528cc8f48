"""Decides in the controller which recorded changes a rank needs, and pickles them.

The values of patches go into the same pickle as the values of fixtures. A fixture often gives the test the
very object that it has patched in, or a list that the patch fills, and those must still be one object in the
rank.

Each patch is first *probed*, which means that it is pickled on its own. A patch that fails the probe stays
out of the joint pickle, and becomes a tripwire. The probe's pickle is sent too, so that a rank which cannot
load the joint pickle can find out which patch is at fault.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

import pytest

from ...._protocol.imports import Modules
from ...._protocol.pickling import PackError, PickledValues
from ... import compat
from ...fixture_placement import FixturePlan
from ...stored_attributes import stored_attributes
from . import applying, findings
from .applying import PackedChange, PackedChanges
from .recorder import RECORDER, Change
from .slots import MISSING, Route

__tracebackhide__ = True

# These are copied to a function that is pickled by value, after the rank has built it from its code.
_FUNCTION_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__dict__", "__module__", "__qualname__", "__doc__")


class ChangePacker:
    """Packs the changes that are in force at one moment, for the ranks of one test."""

    def __init__(self, plan: FixturePlan, ranks_description: str) -> None:
        """Messages put ``ranks_description`` before the word "ranks". It is a start method, or "running"."""
        self._plan = plan
        self._ranks_description = ranks_description
        self._recorder = plan.item.config.stash[RECORDER]
        self._changes = self._recorder.changes_for(plan)
        self._routes: dict[Change, Route] = {}  # for the changes that have a route, oldest first
        # The probes have found these functions and closure cells in patches. The key is the object's id.
        self._by_value: dict[int, object] = {}
        self._is_probing = False
        # `pack` puts the patches' values here. The caller pickles them with the fixtures', using `reduce`.
        self.values: list[object] = []

    def inherited(self) -> PackedChanges:
        """Return the changes for ranks that are about to be forked, and so inherit them without pickling."""
        return PackedChanges(tuple(change.serial for change in self._changes), inherited=self._changes)

    def pack(
        self,
        held: Collection[int],
        sent_fixtures: Collection[pytest.FixtureDef[object]],
        unloadable: Collection[int],
    ) -> PackedChanges:
        """Return the changes for ranks that already have the ones whose serial numbers are in ``held``.

        ``sent_fixtures`` are the fixtures whose values go into the same pickle. ``unloadable`` holds the
        serial numbers of the changes that the rank has failed to unpickle, which are never sent again.
        """
        for change in self._changes:
            route = self._recorder.route_to(change)
            if route is not None:
                self._routes[change] = route
            elif change.serial not in held:
                findings.note_unreachable(self._plan, change)
        to_send: list[Change] = []
        for change in self._routes:
            if change.serial in unloadable:
                continue
            if change.serial not in held or self._must_resend(change, to_send, sent_fixtures):
                to_send.append(change)
        packed = [self._pack_change(change) for change in to_send]
        module_names = []
        for packed_change in packed:
            module_names.append(packed_change.route.module)
            module_names += [flag.module for flag in packed_change.library_flags]
        serials = tuple(change.serial for change in self._changes)
        return PackedChanges(serials, packed, Modules.locate(module_names) if module_names else None)

    def _must_resend(
        self, change: Change, earlier: list[Change], sent_fixtures: Collection[pytest.FixtureDef[object]]
    ) -> bool:
        """Return whether a change that the rank has must be sent again. ``earlier`` are being sent."""
        # An older change to the same slot is being sent, and would otherwise overwrite this one.
        if any(change.slot.is_same_as(other.slot) for other in earlier):
            return True
        # The value of its fixture is being sent, and the two may share objects.
        return change.fixture.definition in sent_fixtures and self._probe(change) is not None

    def _pack_change(self, change: Change) -> PackedChange:
        """Pack a change as a deletion, as a value or, if the value cannot be pickled, as a tripwire."""
        definition, route = change.fixture.definition, self._routes[change]
        fixture = self._plan.describe_definition(definition)
        advice = f"{self._plan.advice(definition, 'per_rank')}, so that each rank makes its own patch."
        if change.value is MISSING:
            return PackedChange(change.serial, route, fixture, advice, is_deletion=True)
        separate_pickle = self._probe(change)
        if separate_pickle is not None:
            value_index = len(self.values)
            self.values.append(change.value)
            return PackedChange(change.serial, route, fixture, advice, value_index, separate_pickle)
        reason = f"cannot be sent to {self._ranks_description} ranks: {change.pickling_error}"
        flags: list[Route] = []
        for library in change.libraries:
            flags.extend(_enabled_flags_of(library))
        return PackedChange(
            change.serial, route, fixture, advice, tripwire_reason=reason, library_flags=flags
        )

    def _probe(self, change: Change) -> PickledValues | None:
        """Return the change's value in a pickle of its own, or None if it cannot be pickled.

        The reason for a failure is stored in ``change.pickling_error``, and that change is not tried again.
        """
        if change.pickling_error is not None:
            return None
        self._is_probing = True
        try:
            conftests = compat.conftests(self._plan.item)
            return PickledValues.pack({"the patch": change.value}, "spawn", conftests, self.reduce)
        except PackError as error:
            change.pickling_error = error.explanation
            return None
        finally:
            self._is_probing = False

    def reduce(self, value: Any) -> Any:
        """Return how to pickle an object that patches affect, or NotImplemented to leave it to cloudpickle.

        pickle stores a function, a class or a module by its name. A patch makes that name ambiguous: it means
        the patch in the controller, and the original in a rank that has not yet applied the patch.
        """
        kind = type(value)
        if self._is_probing and any(base.__name__ == "NonCallableMock" for base in kind.__mro__):
            # cloudpickle accepts a mock, but no other process can load the result.
            raise TypeError("a Mock cannot be pickled")
        if not self._routes:
            return NotImplemented
        if not (kind is CellType or issubclass(kind, ModuleType) or callable(value)):
            return NotImplemented

        # A patch may refer to the original that it replaces. The rank then uses its own original.
        for change, route in self._routes.items():
            if value is change.original and _is_named_like_slot(value, route):
                return applying.original_at, (route,)

        # A patch may have the name of the original, as after `functools.wraps`. It must be pickled by value.
        has_name_of_original = any(
            value is change.value and _is_named_like_slot(value, route)
            for change, route in self._routes.items()
        )
        # A probe records the functions and cells in a patch that must be pickled by value. The joint pickle
        # then treats just those in the same way, and leaves the fixtures' other functions to cloudpickle.
        is_function_by_value = kind is FunctionType and (has_name_of_original or _is_local(value))
        if self._is_probing and (kind is CellType or is_function_by_value):
            self._by_value[id(value)] = value
        if id(value) in self._by_value:
            if kind is CellType:
                return _reduce_cell(value)
            module = self._module_of(value)
            if module is not None:
                return _reduce_function(value, module)
        if has_name_of_original and issubclass(kind, ModuleType):
            attributes = {name: part for name, part in vars(value).items() if not name.startswith("__")}
            return ModuleType, (value.__name__,), attributes
        if has_name_of_original and issubclass(kind, type | FunctionType):
            raise TypeError("it has the name of what it replaces, and pickle would store only that name")
        return NotImplemented

    def _module_of(self, function: FunctionType) -> ModuleType | None:
        """Return the module whose globals the function uses, or None if a rank could not import it."""
        name = function.__globals__.get("__name__", "__main__")
        candidates = (sys.modules.get(name), *compat.conftests(self._plan.item))
        if name == "__main__":
            return None
        for module in candidates:
            if module is not None and vars(module) is function.__globals__:
                return module
        return None


def _is_named_like_slot(value: Any, route: Route) -> bool:
    """Return whether pickle would store ``value`` under the name that ``route`` ends in."""
    with contextlib.suppress(Exception):
        return bool(value.__name__ == route.steps[-1].key)
    return False


def _is_local(function: FunctionType) -> bool:
    """Return whether the function is a lambda, or is defined inside another function."""
    return "<" in function.__qualname__


def _reduce_function(function: FunctionType, module: ModuleType) -> Any:
    """Return how to pickle a function by value, so that it uses the globals of the rank's own ``module``.

    cloudpickle would give the function a private copy of the globals, which the rank's code could not see.
    """
    module_route = Route.to_module(module)
    finder = Modules.locate([module.__name__])
    arguments = (function.__code__, module_route, finder, function.__name__, function.__closure__)
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    # The last item of a reduce tuple is the function that pickle calls to set the object's state.
    return applying.make_function, arguments, attributes, None, None, applying.set_attributes


def _reduce_cell(cell: CellType) -> Any:
    """Return how to pickle a closure cell. Its contents are set afterwards, since they may refer to it."""
    try:
        contents = {"cell_contents": cell.cell_contents}
    except ValueError:  # The cell is empty.
        return applying.make_cell, ()
    return applying.make_cell, (), contents, None, None, applying.set_attributes


def _enabled_flags_of(library: str) -> Iterator[Route]:
    """Yield a route to each flag that is True in a library's globals, or in its own objects among those.

    If a library's patch cannot be sent, the library is active only in the controller, and it may have done
    more than patch. moto, for example, also sets a flag without which botocore sends its requests to the real
    server. A rank puts a tripwire in place of each of these flags that is False there.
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
                for flag in flags:
                    yield route.then(key).then(flag)
