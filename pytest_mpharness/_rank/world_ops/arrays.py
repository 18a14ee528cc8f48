"""Tells NumPy arrays and tensors from other values, and imports neither library."""

from __future__ import annotations

import sys
from typing import Any


def library_of(value: object) -> Any:
    """The module ``torch`` or ``numpy``, or None."""
    for name, kind in (("torch", "Tensor"), ("numpy", "ndarray"), ("numpy", "generic")):
        module = sys.modules.get(name)
        if isinstance(value, getattr(module, kind, ())):
            return module
    return None


def beside(value: Any, other: Any) -> Any:
    """``value`` on the device of ``other``, if both are tensors. One arrives on its sender's."""
    library = library_of(value)
    are_tensors = library is not None and library is library_of(other) and library.__name__ == "torch"
    return value.to(other.device) if are_tensors else value
