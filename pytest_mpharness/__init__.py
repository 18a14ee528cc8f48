"""Test code that runs in many processes as you would any other.

PYTEST_DONT_REWRITE: a rank imports this package before pytest does, and pytest would warn of that.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._core.accounts import Details
    from ._core.debugger import NoTerminal
    from ._core.errors import (
        CollectiveError,
        ExpectationFailed,
        PeerLost,
        PeerRefused,
        ProcessException,
        ProcessExitedException,
        ProcessRaisedException,
        ProcessStartException,
        ProcessTimeoutException,
    )
    from ._core.expectations import Exits, Killed, Raises, Stopped
    from ._core.options import ENV_VAR_PARALLEL_START
    from ._core.outcomes import Outcome
    from ._core.time_limits import TimeLimitExceeded
    from ._pytest_side.sides import per_rank, shared
    from ._toolkit.context import Context
    from ._toolkit.dropin import get_context, launch, spawn, start_processes
    from ._toolkit.executor import Executor
    from ._toolkit.process_group import ProcessGroup
    from ._toolkit.rank_pool import RankPool
    from ._toolkit.roles import Role
    from ._toolkit.torch_groups import TooFewGpus, torch_process_group
    from ._toolkit.tying import die_with_parent
    from ._toolkit.world import UnsendableValue, World, current_world

# pytest would rewrite the asserts of our modules: a second's work in each run, where it cannot cache them.
for _finder in sys.meta_path:
    getattr(_finder, "_must_rewrite", set()).discard(__name__)

# Now, before a test can have patched what this module takes from the interpreter.
from ._core import unpatched as _unpatched  # noqa: E402

__all__ = [
    "ENV_VAR_PARALLEL_START",
    "CollectiveError",
    "Context",
    "Details",
    "Executor",
    "Exits",
    "ExpectationFailed",
    "Killed",
    "NoTerminal",
    "Outcome",
    "PeerLost",
    "PeerRefused",
    "ProcessException",
    "ProcessExitedException",
    "ProcessGroup",
    "ProcessRaisedException",
    "ProcessStartException",
    "ProcessTimeoutException",
    "Raises",
    "RankPool",
    "Role",
    "Stopped",
    "TimeLimitExceeded",
    "TooFewGpus",
    "UnsendableValue",
    "World",
    "current_world",
    "die_with_parent",
    "get_context",
    "launch",
    "per_rank",
    "shared",
    "spawn",
    "start_processes",
    "torch_process_group",
]

# Loaded on first use: every pytest run imports this package.
_HOMES = {
    "._core.accounts": "Details",
    "._core.debugger": "NoTerminal",
    "._core.errors": "ExpectationFailed ProcessException ProcessExitedException ProcessRaisedException "
    "ProcessStartException ProcessTimeoutException CollectiveError PeerLost PeerRefused",
    "._core.expectations": "Exits Killed Raises Stopped",
    "._core.options": "ENV_VAR_PARALLEL_START",
    "._core.outcomes": "Outcome",
    "._core.time_limits": "TimeLimitExceeded",
    "._pytest_side.sides": "per_rank shared",
    "._toolkit.context": "Context",
    "._toolkit.dropin": "get_context launch spawn start_processes",
    "._toolkit.executor": "Executor",
    "._toolkit.process_group": "ProcessGroup",
    "._toolkit.rank_pool": "RankPool",
    "._toolkit.roles": "Role",
    "._toolkit.torch_groups": "TooFewGpus torch_process_group",
    "._toolkit.tying": "die_with_parent",
    "._toolkit.world": "UnsendableValue World current_world",
}

if not TYPE_CHECKING:  # so that type checkers still refuse a misspelt name

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(_unpatched.import_part(__name__ + home), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
