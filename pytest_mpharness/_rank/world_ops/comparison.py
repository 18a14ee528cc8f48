"""Compares the values of ranks for ``assert_same``.

Unlike ``==`` it takes arrays, and NaN equals NaN. Apart from that, what ``==`` tells apart differs here too.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import operator
import reprlib
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal

from ... import _host as host
from ..._util.text import name_ranks
from .arrays import beside, library_of

__tracebackhide__ = True

Step = tuple[Literal["item", "attribute"], Any]  # and the key or the name

_MAX_SHOWN = 3
_COMPARED_BY_PARTS = (list, tuple, deque, dict, OrderedDict, Counter, Mapping, SimpleNamespace)

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def describe_differences(values: Sequence[object]) -> str | None:
    camps: list[list[int]] = []
    for rank, value in enumerate(values):
        if camp := next((camp for camp in camps if _difference(values[camp[0]], value) is None), None):
            camp.append(rank)
        else:
            camps.append([rank])
    if len(camps) == 1:
        return None
    most, *others = sorted(camps, key=len, reverse=True)
    odd = [rank for camp in others for rank in camp]
    lines = [f"{name_ranks(odd)} {'differ' if len(odd) > 1 else 'differs'} from {name_ranks(most)}"]
    for camp in others[:_MAX_SHOWN]:
        lines.append(f"{name_ranks(camp)} against {name_ranks(most)}:")
        lines += [f"  {line}" for line in _explain(values[camp[0]], values[most[0]])]
    return "\n".join(lines)


def _explain(left: object, right: object) -> list[str]:
    difference = _difference(left, right)
    assert difference is not None
    path, own, other = difference
    where = f"value{path}: " if path else ""
    if _is_array(own) or _is_array(other):
        return [where + _describe_arrays(own, other)]
    if _holds_arrays(own) or _holds_arrays(other):  # on which pytest's comparison would fail
        return [f"{where}{_outline(own)} != {_outline(other)}"]
    if not (_holds_arrays(left) or _holds_arrays(right)):
        where, own, other = "", left, right
    first, *rest = (host.rewriter and host.rewriter.explain(own, other)) or [
        f"{_short.repr(own)} != {_short.repr(other)}"
    ]
    return [where + first, *rest]


def _difference(left: Any, right: Any, path: str = "") -> tuple[str, Any, Any] | None:
    """The first place at which they differ, and what each has there."""
    here = path, left, right
    if _is_array(left) or _is_array(right):
        is_same = _kind(left) == _kind(right) and not _unequal(left, right).any()
        return None if is_same else here
    own, other = _parts(left), _parts(right)
    is_alike = type(left) is type(right) or (isinstance(left, Mapping) and isinstance(right, Mapping))
    if not (is_alike and _compares_by_parts(left) and _compares_by_parts(right)):
        if _is_of_pandas(left) and hasattr(left, "equals"):  # a table, whose == compares each cell
            return None if type(left) is type(right) and left.equals(right) else here
        try:
            return None if _are_both_nan(left, right) or left == right else here
        except (TypeError, ValueError, RuntimeError):  # it holds arrays, so == has no answer
            if own is None or other is None:
                own, other = _attributes(left), _attributes(right)
    if not is_alike or own is None or other is None or own.keys() != other.keys():
        return here
    if isinstance(left, OrderedDict) and isinstance(right, OrderedDict) and list(left) != list(right):
        return here
    differences = (_difference(own[step], other[step], path + _step_text(step)) for step in own)
    return next(filter(None, differences), None)


def _compares_by_parts(value: object) -> bool:
    """Return whether its ``==`` is known to do no more than compare what ``_parts`` gives."""
    equals = type(value).__eq__
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping | Sequence):
        # One that the decorator has written has no source file.
        return hasattr(equals, "__code__") and equals.__code__.co_filename == "<string>"
    return any(equals is kind.__eq__ for kind in _COMPARED_BY_PARTS)


def _are_both_nan(left: Any, right: Any) -> bool:
    """Any other object that is unequal to itself may differ in more than a NaN."""
    if left is right and _is_of_pandas(left):  # NA and NaT
        return True
    are_numbers = isinstance(left, numbers.Number) and isinstance(right, numbers.Number)
    if not (are_numbers or (type(left) is type(right) and library_of(left))):
        return False
    if not all(isinstance(value, numbers.Complex) for value in (left, right)):
        return bool(left != left and right != right)
    pairs = (left.real, right.real), (left.imag, right.imag)
    return all(own == other or (own != own and other != other) for own, other in pairs)


def _is_of_pandas(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "pandas"


def _parts(value: Any) -> dict[Step, Any] | None:
    """Of a container, by the step that leads to each."""
    if isinstance(value, Mapping):
        return {("item", key): part for key, part in value.items()}
    if isinstance(value, list | tuple | deque):
        return {("item", index): part for index, part in enumerate(value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return {("attribute", field.name): getattr(value, field.name) for field in fields if field.compare}
    return _attributes(value) if isinstance(value, SimpleNamespace) else None


def _step_text(step: Step) -> str:
    kind, key = step
    return f"[{key!r}]" if kind == "item" else f".{key}"


def _attributes(value: object) -> dict[Step, Any] | None:
    if not hasattr(value, "__dict__"):
        return None
    return {("attribute", name): part for name, part in vars(value).items()}


def _is_array(value: Any) -> bool:
    return library_of(value) is not None and hasattr(value, "__len__") and not isinstance(value, str | bytes)


def _holds_arrays(value: object) -> bool:
    return _is_array(value) or any(map(_holds_arrays, (_parts(value) or {}).values()))


def _outline(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"the keys {list(value)}"
    return f"a {type(value).__name__} of {len(value)}" if isinstance(value, Sequence) else _short.repr(value)


def _kind(value: Any) -> str:
    if _is_array(value):
        return f"shape {tuple(value.shape)} of {value.dtype}"
    return _short.repr(value)


def _unequal(left: Any, right: Any) -> Any:
    left, right = _dense(left), _dense(beside(right, left))
    if fields := getattr(left.dtype, "names", None):
        left, right = library_of(left).asanyarray(left), library_of(left).asanyarray(right)
        by_field = (_unequal(left[name], right[name]) for name in fields)
        # A field may have a shape of its own.
        flat = (each.any(axis=tuple(range(left.ndim, each.ndim))) for each in by_field)
        return functools.reduce(operator.or_, flat)
    if str(left.dtype) == "object":
        flags = [_difference(*pair) is not None for pair in zip(left.flat, right.flat, strict=True)]
        return library_of(left).array(flags, bool).reshape(left.shape)
    if "complex" in str(left.dtype):
        unequal = _unequal(left.real, right.real) | _unequal(left.imag, right.imag)
    else:
        unequal = (left != right) & ((left == left) | (right == right))
    if (masks := sys.modules.get("numpy.ma")) and isinstance(unequal, masks.MaskedArray):
        return unequal.filled(False) | (masks.getmaskarray(left) != masks.getmaskarray(right))
    return unequal


def _dense(array: Any) -> Any:
    return array.to_dense() if hasattr(array, "to_dense") else array


def _describe_arrays(left: Any, right: Any) -> str:
    if _kind(left) != _kind(right):
        return f"{_kind(left)} != {_kind(right)}"
    places = library_of(left).argwhere(_unequal(left, right))
    first = tuple(places[0].tolist())
    own, other = (item.item() if hasattr(item, "item") else item for item in (left[first], right[first]))
    count = f"{len(places)} of {math.prod(left.shape)} elements {'differ' if len(places) > 1 else 'differs'}"
    return f"{count}, the first at {list(first)}: {own!r} != {other!r}"
