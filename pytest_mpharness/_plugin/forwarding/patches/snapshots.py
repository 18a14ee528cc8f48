"""Finds what a fixture has changed without using a patching tool.

Plain assignments cannot be intercepted. The controller therefore takes a ``Snapshot`` before a wide fixture's
set-up, and compares it with the state afterwards. The snapshot covers the globals of all modules. In the
project's own modules it also covers the containers and objects that those globals hold.

All copies are shallow, and values are compared by identity, so that none of the project's code is run.
"""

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

_MAX_DEPTH = 4  # A snapshot covers this many levels of objects below a global.
_MAX_ENTRIES = 20_000  # This limit on all containers together bounds the time that a snapshot takes.


class Assignment(NamedTuple):
    """A module's global that has been added, or that has been bound to another object."""

    slot: Slot
    original: object
    is_in_project: bool  # whether the module is one of the project's own


class Mutation(NamedTuple):
    """A change inside an object that one of the project's globals holds, directly or indirectly."""

    root: Slot  # the global through which the object was found
    holder: object  # the object that has changed
    keys: list[object]  # its changed keys, as `Snapshot._contents_of` gives them


class Snapshot:
    """A copy of the globals of all modules, and of the contents of the objects in the project's globals."""

    def __init__(self, project: ProjectCode, modules: Iterable[object]) -> None:
        self._project = project
        # By a module's id, this holds the module, a copy of its globals, and whether it is the project's.
        self._globals: dict[int, tuple[ModuleType, dict[str, object], bool]] = {}
        # By an object's id, this holds the global that leads to it, the object, and a copy of its contents.
        self._contents: dict[int, tuple[Slot, object, dict[object, object]]] = {}
        self._entries_left = _MAX_ENTRIES
        self.add(modules)

    def add(self, modules: Iterable[Any]) -> None:
        """Copy the state of these modules. Skip other objects, and modules that were added before."""
        pending: deque[tuple[Slot, object, int]] = deque()  # a global, an object below it, and its depth
        for module in modules:
            if not issubclass(type(module), ModuleType) or id(module) in self._globals:
                continue
            namespace = _globals_of(module)
            file = namespace.get("__file__")
            is_in_project = isinstance(file, str) and self._project.owns_file(file)
            self._globals[id(module)] = (module, namespace, is_in_project)
            if is_in_project:
                for name, value in namespace.items():
                    if _is_variable_name(name):
                        pending.append((Slot(module, name), value, 1))
        # Go breadth first, so that the shallow objects of all modules are copied before the limit is reached.
        while pending and self._entries_left > 0:
            root, holder, depth = pending.popleft()
            if id(holder) in self._contents:
                continue
            contents = self._contents_of(holder, self._entries_left)
            if contents is None:
                continue
            self._contents[id(holder)] = (root, holder, contents)
            self._entries_left -= len(contents) + 1
            if depth < _MAX_DEPTH:
                pending += [(root, part, depth + 1) for part in contents.values()]

    def ignore_changes(self, assignments: Iterable[Assignment], mutations: Iterable[Mutation]) -> None:
        """Update the snapshot so that it does not report these changes.

        They belong to another fixture, which this snapshot's fixture has asked for during its own set-up.
        """
        for assignment in assignments:
            slot = assignment.slot
            if id(slot.owner) in self._globals:
                _, namespace, _ = self._globals[id(slot.owner)]
                namespace[slot.key] = slot.read()
        for root, holder, _ in mutations:
            if id(holder) in self._contents:
                self._contents[id(holder)] = (root, holder, self._current_contents(holder))

    def assignments(self) -> Iterator[Assignment]:
        """Yield the globals that have been assigned since the snapshot, apart from new imports of modules."""
        for module, before, is_in_project in self._globals.values():
            now = _globals_of(module)
            for name in _changed_keys(before, now):
                is_import = name not in before and issubclass(type(now[name]), ModuleType)
                if name in now and not is_import and _is_variable_name(name):
                    yield Assignment(Slot(module, name), before.get(name, MISSING), is_in_project)

    def mutations(self) -> Iterator[Mutation]:
        """Yield the objects whose contents have changed since the snapshot."""
        for root, holder, before in self._contents.values():
            keys = _changed_keys(before, self._current_contents(holder))
            if keys:
                yield Mutation(root, holder, keys)

    def _current_contents(self, holder: object) -> dict[object, object]:
        """Return the contents of an object that is in the snapshot, however large it has grown."""
        return self._contents_of(holder, sys.maxsize) or {}

    def _contents_of(self, holder: Any, max_length: int) -> dict[object, object] | None:
        """Return a copy of a container's items, or of the attributes of the project's class or instance.

        A list's items are keyed by their index, and a set's by their id. The result is None for any other
        object, and for a container that is longer than ``max_length``.
        """
        kind = type(holder)
        if issubclass(kind, dict):
            # Call the methods of `dict` itself, since a subclass may override them.
            if dict.__len__(holder) > max_length:
                return None
            return dict(dict.items(holder))
        if kind in (list, set):
            if len(holder) > max_length:
                return None
            if kind is list:
                return dict(enumerate(holder))
            return {id(part): part for part in list(holder)}
        is_class = issubclass(kind, type)
        cls = holder if is_class else kind
        module = sys.modules.get(str(vars(cls).get("__module__")))
        if kind is FunctionType or type(module) is not ModuleType or not self._project.owns_module(module):
            return None
        attributes = vars(holder) if is_class else stored_attributes(holder)
        return {name: part for name, part in list(attributes.items()) if _is_variable_name(name)}


def _is_variable_name(name: object) -> bool:
    """Return whether a key in a namespace is a string, and not a special name such as ``__file__``."""
    return type(name) is str and not name.startswith("__")


def _globals_of(module: ModuleType) -> dict[str, object]:
    """Return a copy of a module's globals."""
    # Read them through the base class, so that a lazily loaded module stays unloaded.
    namespace: dict[str, object] = ModuleType.__getattribute__(module, "__dict__")
    return namespace.copy()


def _changed_keys(before: dict[Any, object], now: dict[Any, object]) -> list[Any]:
    """Return the keys that have been added or removed, or whose value is a different object."""
    # This is a fast path for the usual case, in which nothing has changed.
    if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
        return []
    return [key for key in {**before, **now} if now.get(key, MISSING) is not before.get(key, MISSING)]
