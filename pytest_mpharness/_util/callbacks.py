"""Calls a user's callback whose one argument is optional, and provides a callback that does nothing."""

from __future__ import annotations

import inspect
from collections.abc import Callable

__tracebackhide__ = True


def call_with_or_without(function: Callable[..., object], argument: object) -> object:
    """Call ``function``, and pass it ``argument`` only if it has a required parameter.

    A parameter with a default, as in ``lambda port=port: ...``, therefore keeps its default.
    """
    try:
        inspect.signature(function).bind()
    except TypeError:
        return function(argument)
    except ValueError:  # Some built-in functions have no signature.
        pass
    return function()


def noop(*args: object) -> None:
    """Do nothing."""
