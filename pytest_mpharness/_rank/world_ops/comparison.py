"""Compares the values of all ranks for ``assert_same``, and describes how they differ.

The comparison differs from ``==`` in two ways: it accepts arrays, and it treats NaN as equal to NaN. Any
other values that are unequal under ``==`` are different here too.

To find arrays and NaNs inside a container, the comparison looks at the container's parts one by one. It does
that only if the container's own ``==`` is known to do the same, or if that ``==`` raises an exception.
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
from .arrays import library_of, to_device_of

__tracebackhide__ = True

# A step leads from a container to one of its parts. The second element is the key or the attribute's name.
Step = tuple[Literal["item", "attribute"], Any]

_MAX_SHOWN = 3  # The message explains at most this many differing values.
# The == of these types does nothing but compare their parts.
_COMPARED_BY_PARTS = (list, tuple, deque, dict, OrderedDict, Counter, Mapping, SimpleNamespace)

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def describe_differences(values: Sequence[object]) -> str | None:
    """Return a message that says which ranks differ from the most common value, or None if all are equal."""
    groups = _group_equal_ranks(values)
    if len(groups) == 1:
        return None
    largest, *others = sorted(groups, key=len, reverse=True)
    differing = [rank for ranks in others for rank in ranks]
    verb = "differ" if len(differing) > 1 else "differs"
    lines = [f"{name_ranks(differing)} {verb} from {name_ranks(largest)}"]
    for ranks in others[:_MAX_SHOWN]:
        lines.append(f"{name_ranks(ranks)} against {name_ranks(largest)}:")
        lines += [f"  {line}" for line in _explain(values[ranks[0]], values[largest[0]])]
    return "\n".join(lines)


def _group_equal_ranks(values: Sequence[object]) -> list[list[int]]:
    """Divide the rank numbers into lists, such that the ranks in each list have equal values."""
    groups: list[list[int]] = []
    for rank, value in enumerate(values):
        equal_groups = (ranks for ranks in groups if _first_difference(values[ranks[0]], value) is None)
        group = next(equal_groups, None)
        if group is None:
            groups.append([rank])
        else:
            group.append(rank)
    return groups


def _explain(left: object, right: object) -> list[str]:
    """Return the lines that show how two unequal values differ."""
    difference = _first_difference(left, right)
    assert difference is not None
    path, own, other = difference
    where = f"value{path}: " if path else ""
    if _is_array(own) or _is_array(other):
        return [where + _describe_arrays(own, other)]
    if _holds_arrays(own) or _holds_arrays(other):
        # pytest's explanation would fail on the arrays.
        return [f"{where}{_outline(own)} != {_outline(other)}"]
    if not (_holds_arrays(left) or _holds_arrays(right)):
        # There are no arrays anywhere, so explain the whole values and not only the first differing part.
        where = ""
        own, other = left, right
    lines = host.rewriter.explain(own, other) if host.rewriter else []
    if not lines:
        lines = [f"{_short.repr(own)} != {_short.repr(other)}"]
    return [where + lines[0], *lines[1:]]


def _first_difference(left: Any, right: Any, path: str = "") -> tuple[str, Any, Any] | None:
    """Find the first place at which two values differ, or return None if they are equal.

    The result holds the path to that place, such as ``[0].weight``, and the part that each value has there.
    ``path`` is the path that has led to ``left`` and ``right``.
    """
    difference_here = (path, left, right)
    if _is_array(left) or _is_array(right):
        is_same = (
            _shape_and_dtype(left) == _shape_and_dtype(right) and not _unequal_elements(left, right).any()
        )
        return None if is_same else difference_here

    left_parts, right_parts = _parts(left), _parts(right)
    types_match = type(left) is type(right) or (isinstance(left, Mapping) and isinstance(right, Mapping))
    if not (types_match and _compares_by_parts(left) and _compares_by_parts(right)):
        # The == of a pandas table returns a table of booleans, so use its `equals` method.
        if _is_from_pandas(left) and hasattr(left, "equals"):
            is_same = type(left) is type(right) and left.equals(right)
            return None if is_same else difference_here
        try:
            if _are_both_nan(left, right) or left == right:
                return None
            return difference_here
        except (TypeError, ValueError, RuntimeError):
            # == has no single answer for objects that hold arrays. Compare their parts or attributes instead.
            if left_parts is None or right_parts is None:
                left_parts, right_parts = _attributes(left), _attributes(right)

    if not types_match or left_parts is None or right_parts is None:
        return difference_here
    if left_parts.keys() != right_parts.keys():
        return difference_here
    if isinstance(left, OrderedDict) and isinstance(right, OrderedDict) and list(left) != list(right):
        return difference_here
    for step in left_parts:
        difference = _first_difference(left_parts[step], right_parts[step], path + _step_text(step))
        if difference is not None:
            return difference
    return None


def _compares_by_parts(value: object) -> bool:
    """Return whether the value's ``==`` is known to do nothing but compare what ``_parts`` returns."""
    equals = type(value).__eq__
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping | Sequence):
        # An __eq__ that the dataclass decorator has generated has no source file, unlike one from the user.
        return hasattr(equals, "__code__") and equals.__code__.co_filename == "<string>"
    return any(equals is kind.__eq__ for kind in _COMPARED_BY_PARTS)


def _are_both_nan(left: Any, right: Any) -> bool:
    """Return whether the two values count as equal because they are NaN.

    Only numbers, NumPy scalars and the missing values of pandas qualify. Any other object that is unequal to
    itself may differ from the second object in more than a NaN.
    """
    if left is right and _is_from_pandas(left):  # This covers the singletons NA and NaT.
        return True
    are_numbers = isinstance(left, numbers.Number) and isinstance(right, numbers.Number)
    are_numpy_scalars = type(left) is type(right) and library_of(left) is not None
    if not (are_numbers or are_numpy_scalars):
        return False
    if not all(isinstance(value, numbers.Complex) for value in (left, right)):
        return bool(left != left and right != right)
    # A complex number can be NaN in one component only, and then the other components must still be equal.
    pairs = [(left.real, right.real), (left.imag, right.imag)]
    return all(own == other or (own != own and other != other) for own, other in pairs)


def _is_from_pandas(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "pandas"


def _parts(value: Any) -> dict[Step, Any] | None:
    """Return the parts of a container, keyed by the step that leads to each. Return None for other values."""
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
    """Return whether the value is a tensor or a NumPy array, and not a NumPy number or string."""
    return library_of(value) is not None and hasattr(value, "__len__") and not isinstance(value, str | bytes)


def _holds_arrays(value: object) -> bool:
    """Return whether the value is an array, or a container with an array at any depth."""
    if _is_array(value):
        return True
    parts = _parts(value) or {}
    return any(_holds_arrays(part) for part in parts.values())


def _outline(value: Any) -> str:
    """Describe a container briefly, without printing the arrays in it."""
    if isinstance(value, Mapping):
        return f"the keys {list(value)}"
    return f"a {type(value).__name__} of {len(value)}" if isinstance(value, Sequence) else _short.repr(value)


def _shape_and_dtype(value: Any) -> str:
    """Describe the shape and dtype of an array. Any other value gets a short repr."""
    if _is_array(value):
        return f"shape {tuple(value.shape)} of {value.dtype}"
    return _short.repr(value)


def _unequal_elements(left: Any, right: Any) -> Any:
    """Return an array of booleans that is true where two arrays of the same shape and dtype differ."""
    left, right = _dense(left), _dense(to_device_of(right, left))
    field_names = getattr(left.dtype, "names", None)
    if field_names:
        # In a structured array, an element differs if any of its fields does.
        numpy = library_of(left)
        left, right = numpy.asanyarray(left), numpy.asanyarray(right)
        unequal_by_field = []
        for name in field_names:
            unequal = _unequal_elements(left[name], right[name])
            # A field may itself be an array, which adds axes. Collapse those.
            extra_axes = tuple(range(left.ndim, unequal.ndim))
            unequal_by_field.append(unequal.any(axis=extra_axes))
        return functools.reduce(operator.or_, unequal_by_field)
    if str(left.dtype) == "object":
        pairs = zip(left.flat, right.flat, strict=True)
        flags = [_first_difference(own, other) is not None for own, other in pairs]
        return library_of(left).array(flags, bool).reshape(left.shape)
    if "complex" in str(left.dtype):
        unequal = _unequal_elements(left.real, right.real) | _unequal_elements(left.imag, right.imag)
    else:
        # Only NaN is unequal to itself, so the second term leaves out the places where both are NaN.
        unequal = (left != right) & ((left == left) | (right == right))
    numpy_ma = sys.modules.get("numpy.ma")
    if numpy_ma and isinstance(unequal, numpy_ma.MaskedArray):
        # Ignore the data under a mask, but require that both arrays mask the same elements.
        return unequal.filled(False) | (numpy_ma.getmaskarray(left) != numpy_ma.getmaskarray(right))
    return unequal


def _dense(array: Any) -> Any:
    return array.to_dense() if hasattr(array, "to_dense") else array


def _describe_arrays(left: Any, right: Any) -> str:
    """Describe how two unequal values differ, when at least one of them is an array."""
    if _shape_and_dtype(left) != _shape_and_dtype(right):
        return f"{_shape_and_dtype(left)} != {_shape_and_dtype(right)}"
    places = library_of(left).argwhere(_unequal_elements(left, right))
    first = tuple(places[0].tolist())
    own, other = _to_python(left[first]), _to_python(right[first])
    verb = "differ" if len(places) > 1 else "differs"
    count = f"{len(places)} of {math.prod(left.shape)} elements {verb}"
    return f"{count}, the first at {list(first)}: {own!r} != {other!r}"


def _to_python(element: Any) -> Any:
    """Convert an element of an array to a plain Python value, which has a simpler repr."""
    return element.item() if hasattr(element, "item") else element
