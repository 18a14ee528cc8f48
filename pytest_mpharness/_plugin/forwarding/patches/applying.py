"""A rank's side: it makes the controller's changes, and undoes those that the controller has undone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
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
    serial: int
    route: Route
    fixture: str  # its description
    advice: str
    index: int | None = None  # of its value, among those that come with the fixtures' values
    alone: PickledValues | None = None  # the same value, in case that joint pickle cannot be loaded
    is_deletion: bool = False
    reason: str | None = None  # why there is no value, as the end of "The patch ..."
    switches: Sequence[Route] = ()  # flags that are on in the library that has made the patch


@light_dataclass
class PackedChanges:
    in_force: tuple[int, ...]  # the serial numbers of all, of which the rank may hold some already
    new: Sequence[PackedChange] = ()
    modules: Modules | None = None
    inherited: Sequence[Change] = ()  # only for a fresh fork, whose job is not pickled


@light_dataclass
class _Write:
    slot: Slot
    original: object
    value: object


class AppliedChanges:
    """The controller's changes that are in force in this rank. They last from one test to the next."""

    def __init__(self, connection: ControllerConnection, trips: TripLog) -> None:
        self._connection = connection
        self._trips = trips
        self._writes: dict[int, list[_Write]] = {}  # by the serial number of their change
        self._load_errors: dict[int, str] = {}

    @property
    def serials(self) -> frozenset[int]:
        return frozenset(self._writes)

    @property
    def unloadable(self) -> frozenset[int]:
        """The serial numbers of the changes whose values could not be unpickled here."""
        return frozenset(self._load_errors)

    def undo_outdated(self, changes: PackedChanges) -> None:
        """The first step, which comes before any value is unpickled."""
        global _current
        _current = self
        kept = set(changes.in_force) - {change.serial for change in changes.new}
        for serial in reversed([serial for serial in self._writes if serial not in kept]):
            for write in reversed(self._writes.pop(serial)):
                if write.slot.may_hold(write.value):
                    write.slot.write(write.original)
        # The teardown of a function fixture may have put back what it found before a change came.
        for write in (write for writes in self._writes.values() for write in writes):
            if write.slot.holds(write.original):
                write.slot.write(write.value)
        if changes.modules is not None:
            changes.modules.install()

    def load_one_by_one(self, changes: PackedChanges) -> dict[int, object] | None:
        """After the joint pickle has failed, return the values that load by index, or None if all do."""
        values = {}
        for change in changes.new:
            if change.index is not None and change.alone is not None:
                try:
                    [values[change.index]] = change.alone.unpack().values()
                except Exception as error:
                    self._load_errors[change.serial] = f"cannot be rebuilt in a rank: {error!r}"
        return values if any(change.serial in self._load_errors for change in changes.new) else None

    def apply(self, changes: PackedChanges, values: Mapping[int, object]) -> None:
        for inherited in changes.inherited:
            self._writes[inherited.serial] = [_Write(inherited.slot, inherited.original, inherited.value)]
        # Import all targets first. A module that is imported under a patch may keep it for good.
        found = [(change, self._find(change), _slots_that_are_off(change.switches)) for change in changes.new]
        for change, slot, switches in found:
            writes = self._writes[change.serial] = []
            if slot is not None:
                writes.append(_write(slot, self._value(change, slot, values)))
            for route, switch in switches:
                if switch.holds(False):  # else another patch of the same library has come first
                    writes.append(_write(switch, self._tripwire(change, switch, route)))
        for serial in changes.in_force:
            self._writes.setdefault(serial, [])

    def original_of(self, slot: Slot) -> object:
        writes = (write for writes in self._writes.values() for write in writes)
        return next((write.original for write in writes if write.slot.is_same_as(slot)), slot.read())

    def _find(self, change: PackedChange) -> Slot | None:
        try:
            return change.route.slot()
        except OtherConftest:
            return None
        except Exception as error:
            text = f"{change.fixture} has changed {change.route}, which a rank cannot find: {error!r}."
            self._connection.send(Note(f"{text}\n{change.advice}"))
            return None

    def _value(self, change: PackedChange, slot: Slot, values: Mapping[int, object]) -> object:
        if change.is_deletion:
            return MISSING
        if change.index is not None and change.index in values:
            return values[change.index]
        return self._tripwire(change, slot, change.route)

    def _tripwire(self, change: PackedChange, slot: Slot, route: Route) -> Tripwire:
        reason = change.reason or self._load_errors[change.serial]
        if route is change.route:
            cause = f"patched in the controller alone.\nThe patch {reason}."
        else:
            cause = f"switched on in the controller alone.\nIts patch of {change.route} {reason}."
        message = f"the test used {route}, which {change.fixture} has {cause}\n{change.advice}"
        return Tripwire(self.original_of(slot), message, self._trips)


_current: AppliedChanges | None = None  # for the functions below, which pickles call


def _write(slot: Slot, value: object) -> _Write:
    write = _Write(slot, slot.read(), value)
    slot.write(value)
    return write


def _slots_that_are_off(routes: Sequence[Route]) -> list[tuple[Route, Slot]]:
    found = []
    for route in routes:
        try:
            slot = route.slot()
        except Exception:
            continue  # the library has made that object as it ran
        if slot.holds(False):
            found.append((route, slot))
    return found


def original_at(route: Route) -> object:
    """Return what the slot held before the controller's changes came."""
    assert _current is not None
    original = _current.original_of(route.slot())
    if original is MISSING:
        raise LookupError(f"there is no {route}")
    return original


def make_function(
    code: CodeType, module: Route, finder: Modules, name: str, closure: tuple[CellType, ...] | None
) -> FunctionType:
    finder.install()
    return FunctionType(code, vars(module.follow()), name, None, closure)


def make_cell() -> CellType:
    return CellType()


def set_attributes(target: object, attributes: Mapping[str, object]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)
