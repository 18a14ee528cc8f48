"""Finds the part of a value that keeps it from being pickled."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from types import CodeType, FunctionType

_MAX_DEPTH = 5
_MAX_PARTS = 200


def find_culprit(
    values: Mapping[str, object], pack: Callable[[object], object], error: Exception
) -> tuple[str, str, Exception]:
    """The label of the value at fault, a phrase for the part of it (or ""), and that part's error."""
    label = ", ".join(values)
    steps: list[str] = []
    seen: set[int] = set()
    parts: Iterator[tuple[str, object]] = iter(values.items())
    for depth in range(_MAX_DEPTH):
        for name, part in parts:
            if id(part) in seen:
                continue
            try:
                pack(part)
            except Exception as its_error:
                if depth and type(its_error) is not type(error):
                    continue  # such as the raw lock inside one that has said why it cannot travel
                error = its_error
                seen.add(id(part))
                label, steps = (label, [*steps, name]) if depth else (name, steps)
                parts = iter(_readable_parts(part))
                break
        else:
            break
    return label, " of ".join(reversed(steps)), error


def _readable_parts(value: object) -> list[tuple[str, object]]:
    """Return the parts up to the first error. A mock that poses as a function may raise one."""
    found = []
    with contextlib.suppress(Exception):
        for part in islice(_parts(value), _MAX_PARTS):
            found.append(part)
    return found


def _parts(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                yield f"the captured variable {name!r}", cell.cell_contents
        for name in _names(value.__code__):
            if name in value.__globals__:
                yield f"the global {name!r}", value.__globals__[name]
        for name, parameter in inspect.signature(value).parameters.items():
            yield f"the default for {name!r}", parameter.default
    elif inspect.ismethod(value):
        yield "the object", value.__self__
    elif isinstance(value, functools.partial):
        yield "the function", value.func
        yield from ((f"argument {key!r}", x) for key, x in (*enumerate(value.args), *value.keywords.items()))
    elif isinstance(value, dict):
        yield from ((f"item {key!r}", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"item {index}", item) for index, item in enumerate(value))
    else:
        public = ((name, x) for name, x in getattr(value, "__dict__", {}).items() if name[:1] != "_")
        yield from ((f"attribute {name!r}", item) for name, item in public)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
