"""Cheap dataclasses for the harness's own values. Every spawned rank defines them all anew.

A frozen dataclass takes four times as long to define. Records are frozen to the type checker alone, and
compare by identity.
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
        cls.__doc__ = cls.__doc__ or cls.__name__  # else it would be given its signature, at a price
        return dataclass(cls, eq=False, repr=False, match_args=False)
