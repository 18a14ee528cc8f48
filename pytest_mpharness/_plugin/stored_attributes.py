"""Looks inside a user's object without running its code, which may be a mock's or a lazy proxy's."""

from __future__ import annotations

import threading
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any


def stored_attributes(value: Any) -> dict[str, Any]:
    """Return the instance's ``__dict__``, or an empty one if it has none or computes it."""
    kind = type(value)
    if issubclass(kind, threading.local):
        local: dict[str, Any] = threading.local.__getattribute__(value, "__dict__")
        return local
    getter = next((vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)), None)
    if not isinstance(getter, GetSetDescriptorType | MemberDescriptorType):
        return {}
    attributes = getter.__get__(value, kind)
    return attributes if isinstance(attributes, dict) else {}
