"""Applies the controller's changes in a rank, and undoes them when the controller has undone them.

A rank gets ``PackedChanges`` with each test, and with each fixture that it asks for. It handles them in three
steps: it calls ``undo_outdated``, unpickles the new values, and calls ``apply``. Each change has a serial
number, so that the controller need not send a reused rank the changes that it already has.

The public functions at the end of this module are called by the pickles that ``packing`` writes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING

from ...._protocol.imports import Modules
from ...._protocol.pickling import PickledValues
from ...._rank.connection import ControllerConnection
from ...._util.records import light_dataclass
from ...notes import Note
from .slots import MISSING, OtherConftest, Route, Slot
from .tripwires import TripLog, Tripwire

if TYPE_CHECKING:
    from .recorder import Change

__tracebackhide__ = True


@light_dataclass
class PackedChange:
    """One change, in the form in which it is sent to a rank. It is a value, a deletion or a tripwire."""

    serial: int
    route: Route  # the route to the slot that is changed
    fixture: str  # a description of the fixture that made the change, for messages
    advice: str  # a sentence that tells the user what to do if the change cannot be applied
    value_index: int | None = None  # the value's position in the joint pickle of patches and fixture values
    separate_pickle: PickledValues | None = None  # the same value, in case the joint pickle cannot be loaded
    is_deletion: bool = False
    # These two are set only if the value could not be pickled. The reason completes "The patch ...". The
    # flags are those that are True, in the controller, in the libraries that made the patch.
    tripwire_reason: str | None = None
    library_flags: Sequence[Route] = ()


@light_dataclass
class PackedChanges:
    """Everything that a rank needs to bring its changes up to date with the controller's."""

    in_force: tuple[int, ...]  # the serial numbers of all changes in force, including those that the rank has
    new: Sequence[PackedChange] = ()  # the changes that the rank must apply, or apply again
    modules: Modules | None = None  # where to find the modules at which the routes start
    inherited: Sequence[Change] = ()  # This is set only for a newly forked rank, whose job is not pickled.


@light_dataclass
class _Write:
    """The record of a write to a slot, which allows the write to be undone."""

    slot: Slot
    original: object
    value: object


class AppliedChanges:
    """The controller's changes that are in force in this rank. They last from one test to the next."""

    def __init__(self, connection: ControllerConnection, trip_log: TripLog) -> None:
        self._connection = connection
        self._trip_log = trip_log
        # The keys of these two are the serial numbers of changes.
        self._writes: dict[int, list[_Write]] = {}
        self._load_errors: dict[int, str] = {}

    @property
    def serials(self) -> frozenset[int]:
        """The serial numbers of the changes that this rank has."""
        return frozenset(self._writes)

    @property
    def unloadable(self) -> frozenset[int]:
        """The serial numbers of the changes whose values could not be unpickled here."""
        return frozenset(self._load_errors)

    def undo_outdated(self, changes: PackedChanges) -> None:
        """Undo the changes that are no longer in force or have been sent again, the newest first.

        Call this before any of the values is unpickled, since it also sets up what the unpickling needs.
        """
        global _current
        _current = self
        kept = set(changes.in_force) - {change.serial for change in changes.new}
        outdated = [serial for serial in self._writes if serial not in kept]
        for serial in reversed(outdated):
            for write in reversed(self._writes.pop(serial)):
                if write.slot.may_hold(write.value):
                    write.slot.write(write.original)
        # A function-scoped fixture may have saved a slot's value before a change arrived, and restored it in
        # its teardown. Such a change has to be made again.
        for write in self._all_writes():
            if write.slot.holds(write.original):
                write.slot.write(write.value)
        if changes.modules is not None:
            changes.modules.install()

    def load_one_by_one(self, changes: PackedChanges) -> dict[int, object] | None:
        """Unpickle each new change on its own, after the joint pickle has failed to load.

        Return the values that load, by their index. The other changes will become tripwires. Return None if
        all of them load, which means that no patch has caused the failure.
        """
        values = {}
        for change in changes.new:
            if change.value_index is not None and change.separate_pickle is not None:
                try:
                    loaded = list(change.separate_pickle.unpack().values())
                    values[change.value_index] = loaded[0]
                except Exception as error:
                    self._load_errors[change.serial] = f"cannot be rebuilt in a rank: {error!r}"
        has_load_error = any(change.serial in self._load_errors for change in changes.new)
        return values if has_load_error else None

    def apply(self, changes: PackedChanges, values: Mapping[int, object]) -> None:
        """Make the new changes, and record the inherited ones. ``values`` holds the patches by index."""
        for inherited in changes.inherited:
            self._writes[inherited.serial] = [_Write(inherited.slot, inherited.original, inherited.value)]
        # Find all slots before writing to any, because finding a slot may import modules. A module that is
        # imported while a patch is in force may keep a reference to the patch permanently.
        targets = [
            (change, self._find_slot(change), _disabled_flags(change.library_flags)) for change in changes.new
        ]
        for change, slot, flags in targets:
            writes: list[_Write] = []
            self._writes[change.serial] = writes
            if slot is not None:
                writes.append(_write(slot, self._new_value(change, slot, values)))
            for route, flag in flags:
                # The flag is a tripwire already if an earlier patch came from the same library.
                if flag.holds(False):
                    writes.append(_write(flag, self._make_tripwire(change, flag, route)))
        # A change that has no route is never sent. It counts as held all the same.
        for serial in changes.in_force:
            self._writes.setdefault(serial, [])

    def original_of(self, slot: Slot) -> object:
        """Return the value that a slot had before any of the controller's changes was applied to it."""
        current_value = slot.read()
        for write in self._all_writes():
            if write.slot.is_same_as(slot):
                return write.original
        return current_value

    def _all_writes(self) -> Iterator[_Write]:
        """Yield the writes of all changes, the oldest first."""
        for writes in self._writes.values():
            yield from writes

    def _find_slot(self, change: PackedChange) -> Slot | None:
        """Return the change's slot in this rank, or None. Send a note if the slot should have been found."""
        try:
            return change.route.slot()
        except OtherConftest:
            return None
        except Exception as error:
            text = f"{change.fixture} has changed {change.route}, which a rank cannot find: {error!r}."
            self._connection.send(Note(f"{text}\n{change.advice}"))
            return None

    def _new_value(self, change: PackedChange, slot: Slot, values: Mapping[int, object]) -> object:
        """Return what to write to the change's slot: ``MISSING``, the unpickled value, or a tripwire."""
        if change.is_deletion:
            return MISSING
        if change.value_index is not None and change.value_index in values:
            return values[change.value_index]
        return self._make_tripwire(change, slot, change.route)

    def _make_tripwire(self, change: PackedChange, slot: Slot, route: Route) -> Tripwire:
        """Return a tripwire for ``slot``, which is the change's own slot or one of its library's flags."""
        reason = change.tripwire_reason or self._load_errors[change.serial]
        if route is change.route:
            cause = f"patched in the controller alone.\nThe patch {reason}."
        else:
            cause = f"switched on in the controller alone.\nIts patch of {change.route} {reason}."
        message = f"the test used {route}, which {change.fixture} has {cause}\n{change.advice}"
        return Tripwire(self.original_of(slot), message, self._trip_log)


# This is a global because pickle calls `original_at`, and cannot pass it the rank's `AppliedChanges`.
_current: AppliedChanges | None = None


def _write(slot: Slot, value: object) -> _Write:
    """Write a value to a slot, and return the record of that write."""
    write = _Write(slot, slot.read(), value)
    slot.write(value)
    return write


def _disabled_flags(routes: Sequence[Route]) -> list[tuple[Route, Slot]]:
    """Return the route and the slot of each of these flags that is False in this rank."""
    found = []
    for route in routes:
        try:
            slot = route.slot()
        except Exception:
            continue  # The library has created the flag's owner while it ran in the controller.
        if slot.holds(False):
            found.append((route, slot))
    return found


def original_at(route: Route) -> object:
    """Return what the route's slot held in this rank before the controller's changes were applied."""
    assert _current is not None
    original = _current.original_of(route.slot())
    if original is MISSING:
        raise LookupError(f"there is no {route}")
    return original


def make_function(
    code: CodeType, module: Route, finder: Modules, name: str, closure: tuple[CellType, ...] | None
) -> FunctionType:
    """Rebuild a function that was pickled by value, with the globals of this rank's own ``module``."""
    finder.install()
    return FunctionType(code, vars(module.follow()), name, None, closure)


def make_cell() -> CellType:
    """Return an empty closure cell. pickle cannot refer to ``CellType`` itself by name."""
    return CellType()


def set_attributes(target: object, attributes: Mapping[str, object]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)
