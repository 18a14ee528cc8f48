"""Finds the controller's test among the items that a rank has collected for itself.

A pytest item cannot be pickled, so a ``spawn`` or ``forkserver`` rank gets an ``ItemLocator`` and looks the
test up in its own collection of the file. The node id is not enough for that. Plugins rewrite ids, and
parameters can come out differently in another process, for example if they are random or come from a set.

The locator therefore also holds the position of each parameter, and the values of those that are plain data.
The rank picks the closest item, and gives it the controller's name, node id and plain parameter values.

The controller calls the ``of`` constructors. The lookup runs in the rank.
"""

from __future__ import annotations

import contextlib
import itertools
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
    """A test file, and the pytest invocation with which to collect it."""

    # This stays pickled. A fork server's ranks inherit the session, and only use the bytes as a cache key.
    invocation: bytes
    path: str

    def collect(self) -> collection.ItemsByName:
        return collection.collect(self.invocation, self.path)


@light_dataclass
class ItemChanges:
    """The attributes and marks that the controller's item has gained since it was collected."""

    attributes: Mapping[str, object]  # Plugins set these, for example to count reruns.
    marks: tuple[bytes, ...]  # Fixtures added these. Each is a pickle of the mark's name and arguments.

    @classmethod
    def of(cls, item: pytest.Function, added_marks: Iterable[pytest.Mark]) -> ItemChanges:
        """Record the item's public plain-data attributes, and the added marks that can be pickled."""
        attributes = {
            name: value
            for name, value in vars(item).items()
            if not name.startswith("_") and is_plain(value, builtin=True)
        }
        marks = []
        for mark in added_marks:
            pickled_mark = _try_pickle((mark.name, mark.args, mark.kwargs))
            if pickled_mark is not None:
                marks.append(pickled_mark)
        return cls(attributes, tuple(marks))

    def apply_to(self, item: pytest.Function) -> None:
        """Add the marks to the rank's item, and the attributes that it does not already have."""
        for name, value in self.attributes.items():
            vars(item).setdefault(name, value)
        for pickled_mark in self.marks:
            name, args, kwargs = pickle.loads(pickled_mark)
            item.add_marker(getattr(pytest.mark, name).with_args(*args, **kwargs))


@light_dataclass
class ItemLocator:
    """A picklable description of one test, by which another process can find the same test."""

    source: Source
    function: tuple[str, ...]  # These are the names of the enclosing classes, and then of the function.
    name: str
    nodeid: str  # Plugins rewrite node ids, so the lookup cannot rely on this.
    marks: tuple[str, ...]  # These are the names of the marks on the test's parameters.
    indices: Mapping[str, int]  # This maps each parameter's name to the position of its value in its list.
    plain_params: Mapping[str, bytes]  # This holds the pickled value of each parameter that is plain data.

    @classmethod
    def of(cls, item: pytest.Function) -> ItemLocator:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        plain_params = {}
        for name, value in params.items():
            pickled = _pickle_if_plain(value)
            if pickled is not None:
                plain_params[name] = pickled
        source = Source(pickled_invocation(item), str(item.path))
        return cls(
            source=source,
            function=_function_path(item),
            name=item.name,
            nodeid=item.nodeid,
            marks=_parameter_marks(item),
            indices=_parameter_indices(item),
            plain_params=plain_params,
        )

    def find(self) -> pytest.Function:
        """Return this process's item for the test, and collect its file first if necessary.

        If no item matches exactly, change the closest one to have the controller's name, node id and plain
        parameter values. Raise LookupError if no item is close enough.
        """
        by_name = self.source.collect()
        for item in by_name.get(self.name, ()):
            if (
                item.nodeid == self.nodeid
                and isinstance(item, pytest.Function)
                and self._is_exact_match(item)
            ):
                return item
        item = self._closest_match(by_name)
        compat.rename(item, self.name, self.nodeid)
        for name, data in self.plain_params.items():
            # A value that is already equal is not replaced, so that it keeps its identity.
            if not _is_same(item.callspec.params[name], data):
                item.callspec.params[name] = pickle.loads(data)
        return item

    def _is_exact_match(self, item: pytest.Function) -> bool:
        """Return whether the item has the same parameter marks, positions and plain values as the test."""
        has_same_shape = _parameter_marks(item) == self.marks and _parameter_indices(item) == self.indices
        return has_same_shape and self._has_same_values(item, self.plain_params)

    def _closest_match(self, by_name: collection.ItemsByName) -> pytest.Function:
        """Return the item that corresponds best to the test, or raise LookupError."""
        for item in self._siblings(by_name.get(self.name, ())):
            if self._has_same_values(item, self.plain_params):
                return item
        siblings = self._siblings(itertools.chain.from_iterable(by_name.values()))
        # Compare values before names. A row of parameters that has only moved within its list keeps its
        # values, including those that are not plain data, but its id may change.
        with_same_values = [item for item in siblings if self._has_same_values(item, self.plain_params)]
        if len(with_same_values) == 1 and len(siblings) > 1:
            return with_same_values[0]
        candidates = with_same_values or siblings
        for item in candidates:
            if item.name == self.name:
                return item
        for item in candidates:
            if _parameter_indices(item) == self.indices:
                return item
        # If every parameter is plain data, any candidate will do, because find() replaces all its values.
        if candidates and self.plain_params.keys() == self.indices.keys():
            return candidates[0]
        test = "::".join((*self.function[:-1], self.name))
        raise LookupError(
            f"the rank collected no test {test} in {os.path.basename(self.source.path)}. "
            "Define it in every process, with the same rows of parameters: sort a set, or pass ids=."
        )

    def _siblings(self, items: Iterable[pytest.Item]) -> list[pytest.Function]:
        """Return the items that differ from the test at most in the user's parameter values.

        They have the same function, parameter marks, parameter names, start method and number of ranks.
        """
        wanted_shape = (self.function, self.marks, self.indices.keys())
        harness_params = self.plain_params.keys() & OWN_PARAMETERS
        siblings = []
        for item in items:
            if not isinstance(item, pytest.Function):
                continue
            shape = (_function_path(item), _parameter_marks(item), _parameter_indices(item).keys())
            if shape == wanted_shape and self._has_same_values(item, harness_params):
                siblings.append(item)
        return siblings

    def _has_same_values(self, item: pytest.Function, names: Iterable[str]) -> bool:
        """Return whether the item has the controller's value for each of the named plain parameters."""
        return all(_is_same(item.callspec.params[name], self.plain_params[name]) for name in names)


def _function_path(item: pytest.Function) -> tuple[str, ...]:
    """Return the names of the item's enclosing classes, followed by the name of its function."""
    class_names = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return (*class_names, item.originalname)


def _parameter_marks(item: pytest.Function) -> tuple[str, ...]:
    return tuple(mark.name for mark in item.callspec.marks) if hasattr(item, "callspec") else ()


def _parameter_indices(item: pytest.Function) -> Mapping[str, int]:
    return item.callspec.indices if hasattr(item, "callspec") else {}


def _is_same(value: object, data: bytes) -> bool:
    """Return whether ``value`` is plain data that equals the value pickled in ``data``."""
    if type(value) in (set, frozenset):
        # Equal sets can have different pickles, because their order depends on the process's hash seed.
        if not is_plain(value):
            return False
        other = pickle.loads(data)
        return type(other) is type(value) and other == value
    return _pickle_if_plain(value) == data


def _pickle_if_plain(value: object) -> bytes | None:
    return _try_pickle(value) if is_plain(value) else None


def _try_pickle(value: object) -> bytes | None:
    """Return the value's pickle, or None if it cannot be pickled."""
    with contextlib.suppress(Exception):
        return pickle.dumps(value)
    return None
