"""Recognises NumPy arrays and PyTorch tensors without importing either library.

A value can only belong to a library that is already loaded, so it is enough to look in ``sys.modules``.
"""

from __future__ import annotations

import sys
from typing import Any


def library_of(value: object) -> Any:
    """Return the module ``torch`` for a tensor, ``numpy`` for a NumPy array or scalar, and otherwise None."""
    for module_name, class_name in (("torch", "Tensor"), ("numpy", "ndarray"), ("numpy", "generic")):
        module = sys.modules.get(module_name)
        array_class = getattr(module, class_name, None)
        if array_class is not None and isinstance(value, array_class):
            return module
    return None


def to_device_of(value: Any, other: Any) -> Any:
    """Return ``value`` on the device of ``other`` if both are tensors, and otherwise unchanged.

    A tensor from another rank arrives on the device that it had in that rank.
    """
    library = library_of(value)
    are_tensors = library is not None and library is library_of(other) and library.__name__ == "torch"
    return value.to(other.device) if are_tensors else value
