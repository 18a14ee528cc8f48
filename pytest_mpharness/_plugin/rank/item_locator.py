"""Finds the controller's test in a rank's own collection, whose parameters may have come out otherwise."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pytest

from ..._util.records import light_dataclass
from .. import compat
from ..parametrize import OWN_PARAMETERS
from ..plain_data import is_plain
from . import collection
from .collection import pickled_invocation


class Source(NamedTuple):
    """A file of tests, and the pytest to collect it with."""

    invocation: bytes  # pickled: a template's ranks have no need to read it
    path: str

    def collect(self) -> collection.ByName:
        return collection.collect(self.invocation, self.path)


@light_dataclass
class ItemChanges:
    """What the controller has put on an item since its collection."""

    attributes: Mapping[str, object]  # by plugins, such as the number of a rerun
    marks: tuple[bytes, ...]  # by fixtures

    @classmethod
    def of(cls, item: pytest.Function, added_marks: Iterable[pytest.Mark]) -> ItemChanges:
        attributes = {
            name: x for name, x in vars(item).items() if name[0] != "_" and is_plain(x, builtin=True)
        }
        marks = filter(None, (_dumps((mark.name, mark.args, mark.kwargs)) for mark in added_marks))
        return cls(attributes, tuple(marks))

    def put_on(self, item: pytest.Function) -> None:
        vars(item).update({name: value for name, value in self.attributes.items() if name not in vars(item)})
        for name, args, kwargs in map(pickle.loads, self.marks):
            item.add_marker(getattr(pytest.mark, name).with_args(*args, **kwargs))


@light_dataclass
class ItemLocator:
    source: Source
    function: tuple[str, ...]  # with its classes
    name: str
    nodeid: str  # no way to find it, since plugins rewrite it
    marks: tuple[str, ...]  # of its parameters
    indices: Mapping[str, int]  # the place of each parameter in its list
    plain: Mapping[str, bytes]  # the parameters that are plain data, pickled

    @classmethod
    def of(cls, item: pytest.Function) -> ItemLocator:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        plain = {name: data for name, value in params.items() if (data := _pickled(value))}
        source = Source(pickled_invocation(item), str(item.path))
        return cls(source, _function(item), item.name, item.nodeid, _marks(item), _indices(item), plain)

    def find(self) -> pytest.Function:
        by_name = self.source.collect()
        for item in by_name.get(self.name, ()):
            if item.nodeid == self.nodeid and isinstance(item, pytest.Function) and self._is_exactly(item):
                return item
        item = self._match(by_name)
        compat.rename(item, self.name, self.nodeid)
        for name, data in self.plain.items():
            if not _is_same(item.callspec.params[name], data):  # else it keeps its identity
                item.callspec.params[name] = pickle.loads(data)
        return item

    def _is_exactly(self, item: pytest.Function) -> bool:
        has_its_shape = _marks(item) == self.marks and _indices(item) == self.indices
        return has_its_shape and self._agrees(item, self.plain)

    def _match(self, by_name: collection.ByName) -> pytest.Function:
        for item in self._siblings(by_name.get(self.name, ())):
            if self._agrees(item, self.plain):
                return item
        siblings = self._siblings(item for items in by_name.values() for item in items)
        # The values first: a row that has only moved keeps its other parameters, but not always its id.
        agreeing = [item for item in siblings if self._agrees(item, self.plain)]
        if len(agreeing) == 1 < len(siblings):
            return agreeing[0]
        rows = agreeing or siblings
        by_id = (item for item in rows if item.name == self.name)
        by_place = (item for item in rows if _indices(item) == self.indices)
        replaceable = rows if self.plain.keys() == self.indices.keys() else ()
        for item in (*by_id, *by_place, *replaceable):
            return item
        test = "::".join((*self.function[:-1], self.name))
        raise LookupError(
            f"the rank collected no test {test} in {os.path.basename(self.source.path)}. "
            "Define it in every process, with the same rows of parameters: sort a set, or pass ids=."
        )

    def _siblings(self, items: Iterable[pytest.Item]) -> list[pytest.Function]:
        """Those of the same function, marks, start method and number of ranks."""
        shape = self.function, self.marks, self.indices.keys()
        return [
            item
            for item in items
            if isinstance(item, pytest.Function)
            and (_function(item), _marks(item), _indices(item).keys()) == shape
            and self._agrees(item, self.plain.keys() & OWN_PARAMETERS)
        ]

    def _agrees(self, item: pytest.Function, names: Iterable[str]) -> bool:
        return all(_is_same(item.callspec.params[name], self.plain[name]) for name in names)


def _function(item: pytest.Function) -> tuple[str, ...]:
    return *(node.name for node in item.listchain() if isinstance(node, pytest.Class)), item.originalname


def _marks(item: pytest.Function) -> tuple[str, ...]:
    return tuple(mark.name for mark in item.callspec.marks) if hasattr(item, "callspec") else ()


def _indices(item: pytest.Function) -> Mapping[str, int]:
    return item.callspec.indices if hasattr(item, "callspec") else {}


def _is_same(value: object, data: bytes) -> bool:
    if type(value) in (set, frozenset):  # their order goes by a seed that each process draws
        return is_plain(value) and type(other := pickle.loads(data)) is type(value) and other == value
    return _pickled(value) == data


def _pickled(value: object) -> bytes | None:
    return _dumps(value) if is_plain(value) else None


def _dumps(value: object) -> bytes | None:
    with contextlib.suppress(Exception):
        return pickle.dumps(value)
    return None
