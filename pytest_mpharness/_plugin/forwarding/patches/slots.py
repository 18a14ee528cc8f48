"""Describes the places that fixtures patch, so that a rank can find the same places in its own process.

A ``Slot`` is an attribute or an item of one particular object, and so is valid in only one process. A
``Route`` names a module and the steps that lead from it to an object, and so can be sent to another process.
The controller searches for a route to a patched object with ``find_route``, and a rank follows that route.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ...._protocol import pickling
from ...._util import unpatched
from ...._util.code_origins import ProjectCode
from ...._util.records import light_dataclass
from ...plain_data import is_plain
from ...stored_attributes import stored_attributes

MISSING: Any = object()  # This is the value of a slot whose attribute or item does not exist.

# The search for a route takes at most this many steps from a module, and visits about this many objects.
_MAX_SEARCH_DEPTH = 4
_MAX_SEARCHED_OBJECTS = 200_000

# The search does not look inside objects of these types.
_LEAF_TYPES = (str, bytes, int, float, bool, FunctionType, type(None))


@light_dataclass
class Slot:
    """An attribute or an item of an object."""

    owner: Any
    key: Any
    is_item: bool = False  # whether the slot is `owner[key]`, rather than the attribute named `key`

    def read(self) -> object:
        """Return the slot's value, or ``MISSING`` if it has none or reading it raises an exception."""
        try:
            if self.is_item:
                if self.key in self.owner:
                    return self.owner[self.key]
                return MISSING
            if issubclass(type(self.owner), type | ModuleType):
                # Read the value as it is stored. `getattr` would bind it, or find an inherited one.
                return vars(self.owner).get(self.key, MISSING)
            return getattr(self.owner, self.key)
        except Exception:
            return MISSING

    def write(self, value: object) -> None:
        """Set the slot's value. ``MISSING`` deletes the attribute or item, if it exists."""
        if value is MISSING:
            if self.read() is MISSING:
                return
            if self.is_item:
                self.owner.__delitem__(self.key)
            else:
                delattr(self.owner, self.key)
        elif self.is_item:
            self.owner[self.key] = value
        else:
            setattr(self.owner, self.key, value)

    def holds(self, value: object) -> bool:
        """Return whether the slot's value is this very object."""
        found = self.read()
        if type(found) is MethodType and type(value) is MethodType:
            return found == value  # Each read creates a new bound method, so `is` would be false.
        return found is value

    def may_hold(self, value: object) -> bool:
        """Return whether the slot holds the value, or is a property that builds a new object at each read."""
        return self.holds(value) or not self.holds(self.read())

    def is_same_as(self, other: Slot) -> bool:
        """Return whether both slots are the same attribute or item of the same object."""
        return self.owner is other.owner and self.is_item == other.is_item and self.key == other.key


class Step(NamedTuple):
    """One attribute access or item access in a ``Route``."""

    key: Any
    is_item: bool = False

    def __str__(self) -> str:
        return f"[{self.key!r}]" if self.is_item else f".{self.key}"


@light_dataclass
class Route:
    """The steps from a module to an object, such as ``app.SETTINGS['mail']``.

    A route can be pickled, and has the same meaning in every process.
    """

    module: str
    file: str | None  # The module's file distinguishes modules that have the same name, such as conftests.
    steps: tuple[Step, ...] = ()

    @classmethod
    def to_module(cls, module: ModuleType, name: str | None = None) -> Route:
        """Return the route to a module. ``name`` is its key in ``sys.modules``, by default its own name."""
        return cls(name or module.__name__, vars(module).get("__file__"))

    def __str__(self) -> str:
        return self.module + "".join(map(str, self.steps))

    def then(self, key: object, is_item: bool = False) -> Route:
        """Return a route that has one more step."""
        return Route(self.module, self.file, (*self.steps, Step(key, is_item)))

    def follow(self) -> Any:
        """Return the object that the route leads to in this process, and import its module if necessary.

        This raises ``OtherConftest``, or whatever the import or one of the steps raises.
        """
        found: Any = pickling.module_at(self.file)
        if found is None and self.module == "conftest":
            raise OtherConftest
        if found is None:
            found = unpatched.import_module(self.module)
        for step in self.steps:
            found = found[step.key] if step.is_item else getattr(found, step.key)
        return found

    def slot(self) -> Slot:
        """Return the slot that the last step reads in this process."""
        owner = Route(self.module, self.file, self.steps[:-1]).follow()
        last_step = self.steps[-1]
        return Slot(owner, last_step.key, last_step.is_item)


class OtherConftest(LookupError):
    """The route starts at the conftest of another folder, which this rank's test does not use."""


def find_route(target: object, project: ProjectCode, plugins: Iterable[Any]) -> Route | None:
    """Return a route to ``target``, or None if the search finds it in no loaded module or conftest.

    ``plugins`` are pytest's plugins, which include the conftests that ``sys.modules`` has lost.
    """
    if issubclass(type(target), ModuleType):
        return _route_to_module(target)
    if issubclass(type(target), type | FunctionType):
        named_route = _route_by_name(target)
        if named_route is not None:
            return named_route

    # The search is breadth first. In `sys.modules`, a module comes after the modules that it imports, so an
    # object is found in the module that defines it before it is found in one that has imported it.
    candidates: list[tuple[str | None, Any]] = list(sys.modules.copy().items())
    candidates += [(None, plugin) for plugin in plugins]
    level: list[tuple[Route, object]] = [
        (Route.to_module(module, name), module)
        for name, module in candidates
        if issubclass(type(module), ModuleType) and name != "__main__"
    ]
    seen = {id(module) for _, module in level}
    for depth in range(_MAX_SEARCH_DEPTH):
        for route, holder in level:
            for key, is_item, part in _parts_of(holder):
                if part is target:
                    return route.then(key, is_item)
        if depth == 0:
            # The libraries are too large to search deeply, so the project's own modules go first.
            level = _project_modules_first(level, project)
        level = _next_level(level, seen)
    return None


def _project_modules_first(
    modules: list[tuple[Route, object]], project: ProjectCode
) -> list[tuple[Route, object]]:
    in_project, others = [], []
    for route, module in modules:
        if project.owns_file(route.file or ""):
            in_project.append((route, module))
        else:
            others.append((route, module))
    return in_project + others


def _next_level(level: list[tuple[Route, object]], seen: set[int]) -> list[tuple[Route, object]]:
    """Return the unseen objects one step beyond those in ``level``, and add their ids to ``seen``."""
    found: list[tuple[Route, object]] = []
    for route, holder in level:
        for key, is_item, part in _parts_of(holder):
            is_leaf = type(part) in _LEAF_TYPES
            if not is_leaf and id(part) not in seen and len(seen) < _MAX_SEARCHED_OBJECTS:
                seen.add(id(part))
                found.append((route.then(key, is_item), part))
    return found


def _parts_of(holder: Any) -> Iterator[tuple[object, bool, object]]:
    """Yield ``(key, is_item, value)`` for the holder's items and attributes, without running its code."""
    kind = type(holder)
    if issubclass(kind, dict):
        for key, part in list(dict.items(holder)):
            if is_plain(key, builtin=True):  # The key will be copied to a rank as part of the route.
                yield key, True, part
    elif kind in (list, tuple):
        for index, part in enumerate(holder):
            yield index, True, part
    attributes = vars(holder) if issubclass(kind, type | ModuleType) else stored_attributes(holder)
    for name, part in list(attributes.items()):
        if type(name) is str and not name.startswith("__"):
            yield name, False, part


def _route_to_module(module: Any) -> Route | None:
    """Return the route to a module, or None if it is neither a conftest nor in ``sys.modules``."""
    # Several conftests can have this name, and `sys.modules` holds only the one that was loaded last.
    if vars(module).get("__name__") == "conftest":
        return Route.to_module(module)
    for name, found in sys.modules.copy().items():
        if found is module:
            return Route.to_module(module, name)
    return None


def _route_by_name(target: Any) -> Route | None:
    """Return the route that a class's or function's qualified name gives, or None if that leads elsewhere."""
    found: Any = sys.modules.get(target.__module__)
    if not issubclass(type(found), ModuleType):
        return None
    route = Route.to_module(found, target.__module__)
    for name in target.__qualname__.split("."):
        found = getattr(found, name, None)
        route = route.then(name)
    return route if found is target else None
