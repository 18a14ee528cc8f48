"""Finds what a fixture has changed without a patch, by comparing modules before and after its set-up."""

from __future__ import annotations

import operator
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ...._util.code_origins import ProjectCode
from ...stored_attributes import stored_attributes
from .slots import MISSING, Slot

_DEEPEST = 4
_MAX_ENTRIES = 20_000  # of all containers together, which bounds the time that a snapshot takes


class Assignment(NamedTuple):
    slot: Slot
    original: object
    is_in_project: bool


class Mutation(NamedTuple):
    """A change inside an object that one of the project's globals holds."""

    root: Slot  # that global
    holder: object
    keys: list[object]


class Snapshot:
    """The globals of all modules, and the contents of what the project's globals hold."""

    def __init__(self, project: ProjectCode, modules: Iterable[object]) -> None:
        self._project = project
        self._globals: dict[int, tuple[ModuleType, dict[str, object], bool]] = {}
        self._contents: dict[int, tuple[Slot, object, dict[object, object]]] = {}
        self._room = _MAX_ENTRIES
        self.add(modules)

    def add(self, modules: Iterable[Any]) -> None:
        waiting: deque[tuple[Slot, object, int]] = deque()
        for module in modules:
            if issubclass(type(module), ModuleType) and id(module) not in self._globals:
                names = _globals_of(module)
                file = names.get("__file__")
                is_in_project = isinstance(file, str) and self._project.owns_file(file)
                self._globals[id(module)] = module, names, is_in_project
                if is_in_project:
                    waiting += [
                        (Slot(module, name), x, 1) for name, x in names.items() if _is_a_variable(name)
                    ]
        while waiting and self._room > 0:  # breadth first, so that the shallow parts of all modules fit
            root, holder, depth = waiting.popleft()
            if (
                id(holder) not in self._contents
                and (contents := self._contents_of(holder, self._room)) is not None
            ):
                self._contents[id(holder)] = root, holder, contents
                self._room -= len(contents) + 1
                if depth < _DEEPEST:
                    waiting += [(root, part, depth + 1) for part in contents.values()]

    def catch_up(self, assignments: Iterable[Assignment], mutations: Iterable[Mutation]) -> None:
        """Leave out the changes that another fixture has made, which this one has asked for."""
        for slot, *_ in assignments:
            if id(slot.owner) in self._globals:
                self._globals[id(slot.owner)][1][slot.key] = slot.read()
        for root, holder, _ in mutations:
            if id(holder) in self._contents:
                self._contents[id(holder)] = root, holder, self._contents_of(holder, sys.maxsize) or {}

    def assignments(self) -> Iterator[Assignment]:
        for module, before, is_in_project in self._globals.values():
            now = _globals_of(module)
            for name in _changed_keys(before, now):
                is_import = name not in before and issubclass(type(now[name]), ModuleType)
                if name in now and not is_import and _is_a_variable(name):
                    yield Assignment(Slot(module, name), before.get(name, MISSING), is_in_project)

    def mutations(self) -> Iterator[Mutation]:
        for root, holder, before in self._contents.values():
            if keys := _changed_keys(before, self._contents_of(holder, sys.maxsize) or {}):
                yield Mutation(root, holder, keys)

    def _contents_of(self, holder: Any, most: int) -> dict[object, object] | None:
        """Return a copy of a container's items, or of the attributes of the project's class or object."""
        kind = type(holder)
        if issubclass(kind, dict):
            return dict(dict.items(holder)) if dict.__len__(holder) <= most else None
        if kind in (list, set):
            if len(holder) > most:
                return None
            return dict(enumerate(holder)) if kind is list else {id(part): part for part in list(holder)}
        is_a_class = issubclass(kind, type)
        home = sys.modules.get(str(vars(holder if is_a_class else kind).get("__module__")))
        if kind is FunctionType or type(home) is not ModuleType or not self._project.owns_module(home):
            return None
        attributes = vars(holder) if is_a_class else stored_attributes(holder)
        return {name: part for name, part in list(attributes.items()) if _is_a_variable(name)}


def _is_a_variable(name: object) -> bool:
    return type(name) is str and not name.startswith("__")


def _globals_of(module: ModuleType) -> dict[str, object]:
    """Read them through the base class, so that a lazily loaded module stays unloaded."""
    names: dict[str, object] = ModuleType.__getattribute__(module, "__dict__")
    return names.copy()


def _changed_keys(before: dict[Any, object], now: dict[Any, object]) -> list[Any]:
    if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
        return []
    return [key for key in {**before, **now} if now.get(key, MISSING) is not before.get(key, MISSING)]
