"""Reads the attributes of a user's object without running any of its code.

The object may be a mock or a lazy proxy, on which ordinary attribute access has side effects.
"""

from __future__ import annotations

import threading
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any


def stored_attributes(value: Any) -> dict[str, Any]:
    """Return the instance's ``__dict__``, or an empty one if it has none or computes it."""
    kind = type(value)
    if issubclass(kind, threading.local):
        # Only this method can reach the attributes of the current thread.
        local: dict[str, Any] = threading.local.__getattribute__(value, "__dict__")
        return local
    getter = None
    for base in kind.__mro__:
        if "__dict__" in vars(base):
            getter = vars(base)["__dict__"]
            break
    # The interpreter's own descriptors run no Python code. Any other kind, such as a property, might.
    if not isinstance(getter, GetSetDescriptorType | MemberDescriptorType):
        return {}
    attributes = getter.__get__(value, kind)
    return attributes if isinstance(attributes, dict) else {}
