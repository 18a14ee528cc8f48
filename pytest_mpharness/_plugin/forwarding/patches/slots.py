"""The places that fixtures patch, and how a rank finds the same place in its own process."""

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

MISSING: Any = object()  # the value of a slot that has none

_SEARCH_DEPTH = 4
_MAX_SEARCHED = 200_000


@light_dataclass
class Slot:
    """An attribute or an item of an object."""

    owner: Any
    key: Any
    is_item: bool = False

    def read(self) -> object:
        try:
            if self.is_item:
                return self.owner[self.key] if self.key in self.owner else MISSING  # noqa: SIM401
            if issubclass(type(self.owner), type | ModuleType):
                return vars(self.owner).get(self.key, MISSING)  # as it is stored, and not bound or inherited
            return getattr(self.owner, self.key)
        except Exception:
            return MISSING

    def write(self, value: object) -> None:
        if value is MISSING:
            if self.read() is not MISSING:
                self.owner.__delitem__(self.key) if self.is_item else delattr(self.owner, self.key)
        elif self.is_item:
            self.owner[self.key] = value
        else:
            setattr(self.owner, self.key, value)

    def holds(self, value: object) -> bool:
        found = self.read()
        if type(found) is MethodType and type(value) is MethodType:  # each read binds a new one
            return found == value
        return found is value

    def may_hold(self, value: object) -> bool:
        """Like ``holds``, but also true for a property that builds a new object at each read."""
        return self.holds(value) or not self.holds(self.read())

    def is_same_as(self, other: Slot) -> bool:
        return self.owner is other.owner and self.is_item == other.is_item and self.key == other.key


class Step(NamedTuple):
    key: Any
    is_item: bool = False

    def __str__(self) -> str:
        return f"[{self.key!r}]" if self.is_item else f".{self.key}"


@light_dataclass
class Route:
    """The way from a module to an object. It pickles, and means the same in every process."""

    module: str
    file: str | None  # which tells apart modules of one name, such as conftests
    steps: tuple[Step, ...] = ()

    @classmethod
    def to_module(cls, module: ModuleType, name: str | None = None) -> Route:
        return cls(name or module.__name__, vars(module).get("__file__"))

    def __str__(self) -> str:
        return self.module + "".join(map(str, self.steps))

    def then(self, key: object, is_item: bool = False) -> Route:
        return Route(self.module, self.file, (*self.steps, Step(key, is_item)))

    def follow(self) -> Any:
        """Return the object in this process. Raises whatever the import of its module or a step raises."""
        found: Any = pickling.module_at(self.file)
        if found is None and self.module == "conftest":
            raise OtherConftest
        if found is None:
            found = unpatched.import_module(self.module)
        for step in self.steps:
            found = found[step.key] if step.is_item else getattr(found, step.key)
        return found

    def slot(self) -> Slot:
        """Return the slot that the last step reads."""
        return Slot(Route(self.module, self.file, self.steps[:-1]).follow(), *self.steps[-1])


class OtherConftest(LookupError):
    """The route starts at the conftest of another folder, which this rank's test does not use."""


def find_route(target: object, project: ProjectCode, plugins: Iterable[Any]) -> Route | None:
    """Return a route to ``target``, or None if no loaded module or conftest is found to hold it."""
    if issubclass(type(target), ModuleType):
        return _route_to_module(target)
    if issubclass(type(target), type | FunctionType) and (route := _route_by_name(target)):
        return route

    # Breadth first. A module comes after those that it imports, so the one that defines an object is first.
    named = [*sys.modules.copy().items(), *((None, plugin) for plugin in plugins)]
    level: list[tuple[Route, object]] = [
        (Route.to_module(x, name), x)
        for name, x in named
        if issubclass(type(x), ModuleType) and name != "__main__"
    ]
    seen = {id(module) for _, module in level}
    for depth in range(_SEARCH_DEPTH):
        for route, holder in level:
            for step, part in _parts(holder):
                if part is target:
                    return route.then(*step)
        if depth == 0:  # the libraries are too large to search deeply, so the project's own code goes first
            level.sort(key=lambda entry: not project.owns_file(entry[0].file or ""))
        level = _next_level(level, seen)
    return None


def _next_level(level: list[tuple[Route, object]], seen: set[int]) -> list[tuple[Route, object]]:
    found: list[tuple[Route, object]] = []
    for route, holder in level:
        for step, part in _parts(holder):
            is_leaf = type(part) in (str, bytes, int, float, bool, FunctionType, type(None))
            if not is_leaf and id(part) not in seen and len(seen) < _MAX_SEARCHED:
                seen.add(id(part))
                found.append((route.then(*step), part))
    return found


def _parts(holder: Any) -> Iterator[tuple[tuple[object, bool], object]]:
    """Yield the steps from ``holder``, and what each leads to. It runs none of the holder's code."""
    kind = type(holder)
    if issubclass(kind, dict):
        items = list(dict.items(holder))
        yield from (((key, True), part) for key, part in items if is_plain(key, builtin=True))
    elif kind in (list, tuple):
        yield from (((index, True), part) for index, part in enumerate(holder))
    attributes = vars(holder) if issubclass(kind, type | ModuleType) else stored_attributes(holder)
    for name, part in list(attributes.items()):
        if type(name) is str and not name.startswith("__"):
            yield (name, False), part


def _route_to_module(module: Any) -> Route | None:
    if vars(module).get("__name__") == "conftest":  # sys.modules has only the last one that was loaded
        return Route.to_module(module)
    names = (name for name, found in sys.modules.copy().items() if found is module)
    name = next(names, None)
    return None if name is None else Route.to_module(module, name)


def _route_by_name(target: Any) -> Route | None:
    found: Any = sys.modules.get(target.__module__)
    if not issubclass(type(found), ModuleType):
        return None
    route = Route.to_module(found, target.__module__)
    for name in target.__qualname__.split("."):
        found, route = getattr(found, name, None), route.then(name)
    return route if found is target else None
