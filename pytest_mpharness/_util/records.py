"""Provides ``light_dataclass``, a dataclass decorator for the harness's own values that is quick to apply.

Every spawned rank defines all of these classes again, so the time to define one adds to each rank's start. A
frozen dataclass takes four times as long to define. A light dataclass is therefore frozen only for the type
checker. It has no generated ``__repr__`` or ``__eq__``, so its instances compare by identity.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

T = TypeVar("T")

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    @dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
    def light_dataclass(cls: type[T]) -> type[T]: ...

else:

    def light_dataclass(cls: type[T]) -> type[T]:
        # If a class has no docstring, dataclass() builds one from its signature, which is slow.
        cls.__doc__ = cls.__doc__ or cls.__name__
        return dataclass(cls, eq=False, repr=False, match_args=False)
