"""Compares the values of ranks for ``assert_same``. Unlike ``==`` it takes arrays, and NaN equals NaN."""

from __future__ import annotations

import dataclasses
import math
import reprlib
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from .._core import host
from .._core.wording import name_ranks
from .arrays import beside, library_of

__tracebackhide__ = True

_MOST_SHOWN = 3

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def tell_differences(values: Sequence[object]) -> str | None:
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
    for camp in others[:_MOST_SHOWN]:
        lines.append(f"{name_ranks(camp)} against {name_ranks(most)}:")
        lines += [f"  {line}" for line in _explain(values[camp[0]], values[most[0]])]
    return "\n".join(lines)


def _explain(left: object, right: object) -> list[str]:
    difference = _difference(left, right)
    assert difference is not None
    path, own, other = difference
    where = f"value{path}: " if path else ""
    if _is_array(own) or _is_array(other):
        return [where + _tell_of_arrays(own, other)]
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
    if _is_array(left) or _is_array(right):
        is_same = _kind(left) == _kind(right) and not _unequal(left, right).any()
        return None if is_same else (path, left, right)
    own, other = _parts(left), _parts(right)
    is_alike = type(left) is type(right) or (isinstance(left, Mapping) and isinstance(right, Mapping))
    if own is None or other is None or not is_alike:
        try:
            return None if left == right or (left != left and right != right) else (path, left, right)
        except (ValueError, RuntimeError):  # it holds arrays
            own, other = _attributes(left), _attributes(right)
    if not (is_alike and own is not None and other is not None and own.keys() == other.keys()):
        return path, left, right
    return next(filter(None, (_difference(own[step], other[step], path + step) for step in own)), None)


def _parts(value: Any) -> dict[str, Any] | None:
    """Of a container, by the text that leads to each."""
    if isinstance(value, Mapping):
        return {f"[{key!r}]": part for key, part in value.items()}
    if isinstance(value, list | tuple | deque):
        return {f"[{index}]": part for index, part in enumerate(value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f".{x.name}": getattr(value, x.name) for x in dataclasses.fields(value) if x.compare}
    return None


def _attributes(value: object) -> dict[str, Any] | None:
    return {f".{name}": part for name, part in vars(value).items()} if hasattr(value, "__dict__") else None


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
    unequal = (left != right) & ((left == left) | (right == right))
    if (masks := sys.modules.get("numpy.ma")) and isinstance(unequal, masks.MaskedArray):
        return unequal.filled(False) | (masks.getmaskarray(left) != masks.getmaskarray(right))
    return unequal


def _dense(array: Any) -> Any:
    return array.to_dense() if hasattr(array, "to_dense") else array


def _tell_of_arrays(left: Any, right: Any) -> str:
    if _kind(left) != _kind(right):
        return f"{_kind(left)} != {_kind(right)}"
    places = library_of(left).argwhere(_unequal(left, right))
    first = tuple(places[0].tolist())
    own, other = (item.item() if hasattr(item, "item") else item for item in (left[first], right[first]))
    count = f"{len(places)} of {math.prod(left.shape)} elements {'differ' if len(places) > 1 else 'differs'}"
    return f"{count}, the first at {list(first)}: {own!r} != {other!r}"
