"""Recognises plain data: values that mean the same in every process, so that a copy can replace them.

Numbers, text, paths and containers of those are plain. A lock, a mock or a sentinel object is not. The module
recognises NumPy and PyTorch types by name, so that it never imports those libraries.
"""

from __future__ import annotations

import dataclasses
import enum

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, set, frozenset)
# Instances of the classes that these modules define count as plain data.
_VALUE_MODULES = {"datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid"}
# Each entry is the module and the name of an array class.
_ARRAYS = {("numpy", "ndarray"), ("numpy", "generic"), ("torch", "Tensor")}


def is_plain(value: object, *, builtin: bool = False) -> bool:
    """Return whether the value is plain data. A value that contains itself is not.

    With ``builtin``, accept only built-in scalars and containers, which can be rebuilt without any import.
    """
    try:
        return _is_plain(value, builtin)
    except RecursionError:
        return False


def holds_shared_tensor(value: object) -> bool:
    """Return whether plain data contains a tensor in shared memory, which a copy cannot replace."""
    if type(value) is dict:
        return any(map(holds_shared_tensor, value.values()))
    if isinstance(value, _CONTAINERS):
        return any(map(holds_shared_tensor, value))
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return any(holds_shared_tensor(getattr(value, field.name, None)) for field in fields)
    is_dense_tensor = str(getattr(value, "layout", "")) == "torch.strided"
    return is_dense_tensor and value.is_shared()  # type: ignore[attr-defined]


def _is_plain(value: object, builtin: bool) -> bool:
    kind = type(value)
    if kind in _SCALARS:
        return True
    if type(value) is dict:
        return all(_is_plain(part, builtin) for pair in value.items() for part in pair)
    if kind in _CONTAINERS or (not builtin and issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return all(_is_plain(part, builtin) for part in value)  # type: ignore[attr-defined]
    if builtin:
        return False
    if dataclasses.is_dataclass(kind):
        # A dataclass that compares by identity, or that has no fields, is treated as a sentinel.
        if kind.__eq__ is object.__eq__:  # type: ignore[comparison-overlap, unused-ignore]
            return False
        fields = dataclasses.fields(kind)
        return bool(fields) and all(_is_plain(getattr(value, field.name, None), builtin) for field in fields)
    if any((base.__module__, base.__name__) in _ARRAYS for base in kind.__mro__):
        # An array of Python objects may hold anything, and a CUDA tensor is tied to its device.
        return str(getattr(value, "dtype", "")) != "object" and not getattr(value, "is_cuda", False)
    return (
        kind in (bytearray, range)
        or issubclass(kind, enum.Enum)
        or kind.__module__.partition(".")[0] in _VALUE_MODULES
    )
