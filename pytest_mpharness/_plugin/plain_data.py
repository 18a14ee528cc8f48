"""Which values mean the same in any process, so that a copy will do for the original."""

from __future__ import annotations

import dataclasses
import enum

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, set, frozenset)
_VALUE_MODULES = {"datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid"}
_ARRAYS = {("numpy", "ndarray"), ("numpy", "generic"), ("torch", "Tensor")}


def is_plain(value: object, *, builtin: bool = False) -> bool:
    """With ``builtin``, only if it takes no import to rebuild."""
    try:
        return _is_plain(value, builtin)
    except RecursionError:
        return False


def holds_shared_tensor(value: object) -> bool:
    """Return whether plain data has a tensor in shared memory, for which a copy will not do."""
    if type(value) is dict:
        return any(map(holds_shared_tensor, value.values()))
    if isinstance(value, _CONTAINERS):
        return any(map(holds_shared_tensor, value))
    if dataclasses.is_dataclass(value):
        return any(holds_shared_tensor(getattr(value, x.name, None)) for x in dataclasses.fields(value))
    is_dense_tensor = str(getattr(value, "layout", "")) == "torch.strided"
    return is_dense_tensor and value.is_shared()  # type: ignore[attr-defined]


def _is_plain(value: object, builtin: bool) -> bool:
    kind = type(value)
    if kind in _ATOMS:
        return True
    if type(value) is dict:
        return all(_is_plain(part, builtin) for pair in value.items() for part in pair)
    if kind in _CONTAINERS or (not builtin and issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return all(_is_plain(part, builtin) for part in value)  # type: ignore[attr-defined]
    if builtin:
        return False
    if dataclasses.is_dataclass(kind):
        # One that compares by identity, or has no fields, is a sentinel.
        fields = dataclasses.fields(kind) if kind.__eq__ is not object.__eq__ else ()  # type: ignore[comparison-overlap, unused-ignore]
        return bool(fields) and all(_is_plain(getattr(value, field.name, None), builtin) for field in fields)
    if any((base.__module__, base.__name__) in _ARRAYS for base in kind.__mro__):
        return str(getattr(value, "dtype", "")) != "object" and not getattr(value, "is_cuda", False)
    return (
        kind in (bytearray, range)
        or issubclass(kind, enum.Enum)
        or kind.__module__.partition(".")[0] in _VALUE_MODULES
    )
