"""The operations of ``all_reduce``."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

from ..._util.text import suggest
from .arrays import beside, library_of

__tracebackhide__ = True

Op = str | Callable[..., Any]

_OPS = ("sum", "mean", "min", "max")


def reducer(op: Op) -> Callable[[list[Any], Any], Any]:
    """A function of the values by rank, and of this rank's own. Raises ValueError or TypeError."""
    if isinstance(op, str):
        if op not in _OPS:
            raise ValueError(f"all_reduce(op={op!r}): there is no such operation. {suggest(op, _OPS)}")
        return lambda values, own: _apply(op, [beside(value, own) for value in values])
    if not callable(op):
        raise TypeError(f"all_reduce(op={op!r}): give one of {', '.join(_OPS)}, or a function.")
    combine = op if _takes_a_list(op) else functools.partial(functools.reduce, op)
    return lambda values, own: combine([beside(value, own) for value in values])


def _takes_a_list(function: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    wanted = [p.kind for p in parameters if p.default is p.empty and p.kind <= p.VAR_POSITIONAL]
    return len(wanted) == 1 and inspect.Parameter.VAR_POSITIONAL not in wanted


def _apply(op: str, values: list[Any]) -> Any:
    """Element by element: + would join lists, and broadcasting would hide shapes that differ."""
    layouts = list(map(_layout, values))
    if odd := next((rank for rank, layout in enumerate(layouts) if layout != layouts[0]), None):
        raise ValueError(f"all_reduce: rank 0 has {layouts[0]}, but rank {odd} has {layouts[odd]}.")
    first = values[0]
    if isinstance(first, Mapping):
        return {key: _apply(op, [value[key] for value in values]) for key in first}
    if isinstance(first, list | tuple):
        combined = [_apply(op, list(column)) for column in zip(*values, strict=True)]
        return combined if isinstance(first, list) else tuple(combined)
    if array := next(([value] for value in values if library_of(value)), None):
        return _of_arrays(op, library_of(*array), [beside(value, *array) for value in values])
    if op in ("min", "max"):
        return next(
            (value for value in values if value != value), min(values) if op == "min" else max(values)
        )
    total = functools.reduce(operator.add, values)
    return total if op == "sum" else total / len(values)


def _of_arrays(op: str, library: Any, values: list[Any]) -> Any:
    is_torch = library.__name__ == "torch"
    arrays = [value if library_of(value) else library.asarray(value) for value in values]
    if op in ("min", "max"):
        return functools.reduce(getattr(library, f"{op}imum"), arrays)

    def cast(array: Any, dtype: object) -> Any:
        return array.to(dtype) if is_torch else array.astype(dtype)

    # Small types overflow, and for booleans + means "or".
    dtype = arrays[0].dtype
    is_float, is_small = "float" in str(dtype), dtype.itemsize < 4
    if is_small:
        arrays = [cast(array, library.float32 if is_float else library.int64) for array in arrays]
    total = functools.reduce(operator.add, arrays)
    result = total if op == "sum" else total / len(arrays)
    return cast(result, dtype) if is_small and is_float else result


def _layout(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"the keys {sorted(value, key=repr)}"
    if isinstance(value, list | tuple):
        return f"a sequence of {len(value)}"
    return f"the shape {tuple(value.shape) if library_of(value) else ()}"
