"""Users' callbacks, whose one argument is optional."""

from __future__ import annotations

import inspect
from collections.abc import Callable

__tracebackhide__ = True


def call_with_or_without(function: Callable[..., object], argument: object) -> object:
    """With ``argument`` only if the function needs one, so that a default such as ``port=port`` stands."""
    try:
        inspect.signature(function).bind()
    except TypeError:
        return function(argument)
    except ValueError:  # a built-in with no signature
        pass
    return function()


def noop(*args: object) -> None:
    """Do nothing."""
