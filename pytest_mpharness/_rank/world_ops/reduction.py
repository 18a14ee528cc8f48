"""The operations with which ``all_reduce`` combines the values of all ranks."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

from ..._util.text import suggest
from .arrays import library_of, to_device_of

__tracebackhide__ = True

Op = str | Callable[..., Any]

_OPS = ("sum", "mean", "min", "max")


def reducer(op: Op) -> Callable[[list[Any], Any], Any]:
    """Return the function that applies ``op``. Raise ValueError or TypeError if ``op`` is invalid.

    The function takes the list of all ranks' values, and this rank's own value. It uses the latter only to
    move tensors to this rank's device.
    """
    combine: Callable[[list[Any]], Any]
    if isinstance(op, str):
        if op not in _OPS:
            raise ValueError(f"all_reduce(op={op!r}): there is no such operation. {suggest(op, _OPS)}")
        combine = functools.partial(_reduce_elementwise, op)
    elif not callable(op):
        raise TypeError(f"all_reduce(op={op!r}): give one of {', '.join(_OPS)}, or a function.")
    elif _takes_a_list(op):
        combine = op
    else:
        combine = functools.partial(functools.reduce, op)

    def reduce_on_own_device(values: list[Any], own_value: Any) -> Any:
        return combine([to_device_of(value, own_value) for value in values])

    return reduce_on_own_device


def _takes_a_list(function: Callable[..., Any]) -> bool:
    """Return whether the function requires exactly one positional argument, and has no ``*args``."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    required_count = 0
    for parameter in parameters:
        if parameter.kind == parameter.VAR_POSITIONAL:
            return False
        is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        if is_positional and parameter.default is parameter.empty:
            required_count += 1
    return required_count == 1


def _reduce_elementwise(op: str, values: list[Any]) -> Any:
    """Combine the values element by element, with the operation that ``op`` names.

    Plain ``+`` is not enough. It would concatenate lists, and array broadcasting would hide different shapes.
    """
    layouts = [_describe_layout(value) for value in values]
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise ValueError(f"all_reduce: rank 0 has {layouts[0]}, but rank {rank} has {layout}.")
    first = values[0]
    if isinstance(first, Mapping):
        return {key: _reduce_elementwise(op, [value[key] for value in values]) for key in first}
    if isinstance(first, list | tuple):
        combined = [_reduce_elementwise(op, list(column)) for column in zip(*values, strict=True)]
        return combined if isinstance(first, list) else tuple(combined)
    arrays = [value for value in values if library_of(value)]
    if arrays:
        on_one_device = [to_device_of(value, arrays[0]) for value in values]
        return _reduce_arrays(op, library_of(arrays[0]), on_one_device)
    if op in ("min", "max"):
        extreme = min(values) if op == "min" else max(values)
        # Any NaN makes the result NaN. With `min` and `max` alone, that would depend on its position.
        for value in values:
            if value != value:
                return value
        return extreme
    total = functools.reduce(operator.add, values)
    return total if op == "sum" else total / len(values)


def _reduce_arrays(op: str, library: Any, values: list[Any]) -> Any:
    """Combine values of which at least one is an array of ``library``, which is ``torch`` or ``numpy``."""
    is_torch = library.__name__ == "torch"
    arrays = [value if library_of(value) else library.asarray(value) for value in values]
    if op in ("min", "max"):
        elementwise = library.minimum if op == "min" else library.maximum
        return functools.reduce(elementwise, arrays)

    def cast(array: Any, dtype: object) -> Any:
        return array.to(dtype) if is_torch else array.astype(dtype)

    # Widen types of less than four bytes before adding. They would overflow, and for booleans + means "or".
    dtype = arrays[0].dtype
    is_float = "float" in str(dtype)
    is_small = dtype.itemsize < 4
    if is_small:
        arrays = [cast(array, library.float32 if is_float else library.int64) for array in arrays]
    total = functools.reduce(operator.add, arrays)
    result = total if op == "sum" else total / len(arrays)
    return cast(result, dtype) if is_small and is_float else result


def _describe_layout(value: Any) -> str:
    """Describe the keys, length or shape of a value. Values can be combined only if these texts are equal."""
    if isinstance(value, Mapping):
        return f"the keys {sorted(value, key=repr)}"
    if isinstance(value, list | tuple):
        return f"a sequence of {len(value)}"
    return f"the shape {tuple(value.shape) if library_of(value) else ()}"
