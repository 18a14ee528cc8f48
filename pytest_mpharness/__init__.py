"""Test code that runs in many processes as you would any other.

PYTEST_DONT_REWRITE: a rank imports this package before pytest does, and pytest would warn of that.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._core.errors import (
        ExpectationFailed,
        ProcessException,
        ProcessExitedException,
        ProcessRaisedException,
        ProcessStartException,
        ProcessTimeoutException,
    )
    from ._core.expectations import Exits, Killed, Raises, Stopped
    from ._core.options import ENV_VAR_PARALLEL_START
    from ._core.outcomes import Outcome
    from ._pytest_side.sides import per_rank, shared
    from ._toolkit.dropin import get_context, spawn, start_processes
    from ._toolkit.process_group import ProcessGroup

__all__ = [
    "ENV_VAR_PARALLEL_START",
    "Exits",
    "ExpectationFailed",
    "Killed",
    "Outcome",
    "ProcessException",
    "ProcessExitedException",
    "ProcessGroup",
    "ProcessRaisedException",
    "ProcessStartException",
    "ProcessTimeoutException",
    "Raises",
    "Stopped",
    "get_context",
    "per_rank",
    "shared",
    "spawn",
    "start_processes",
]

# Searched in turn, the lightest first: every pytest run imports this package.
_HOMES = (
    "._pytest_side.sides",
    "._core.expectations",
    "._core.options",
    "._core.errors",
    "._core.outcomes",
    "._toolkit.process_group",
    "._toolkit.dropin",
)

if not TYPE_CHECKING:  # so that type checkers still refuse a misspelt name

    def __getattr__(name: str) -> Any:
        for home in _HOMES if name in __all__ else ():
            if (value := getattr(import_module(home, __name__), name, None)) is not None:
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
