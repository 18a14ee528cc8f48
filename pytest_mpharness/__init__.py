"""Test code that runs in many processes as you would any other.

PYTEST_DONT_REWRITE: a rank imports this package before pytest does, and pytest would warn of that.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._api.context import Context, get_context, launch, spawn, start_processes
    from ._api.executor import Executor
    from ._api.process_group import ProcessGroup
    from ._api.rank_pool import RankPool
    from ._api.roles import Role
    from ._controller.timers import TimeLimitExceeded
    from ._model.errors import (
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
    from ._model.expectations import Exits, Killed, Raises, Stopped
    from ._model.failure_summary import Details
    from ._model.options import ENV_VAR_PARALLEL_START
    from ._model.outcomes import Outcome
    from ._plugin.fixture_options import per_rank, shared
    from ._rank.debugger import NoTerminal
    from ._rank.parent_death import die_with_parent
    from ._rank.torch_distributed import TooFewGpus, torch_process_group
    from ._rank.world import UnsendableValue, World, current_world

# pytest would rewrite the asserts of our modules: a second's work in each run, where it cannot cache them.
for _finder in sys.meta_path:
    getattr(_finder, "_must_rewrite", set()).discard(__name__)

# Now, before a test can have patched what this module takes from the interpreter.
from ._util import unpatched as _unpatched  # noqa: E402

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
    "._model.failure_summary": "Details",
    "._rank.debugger": "NoTerminal",
    "._model.errors": "ExpectationFailed ProcessException ProcessExitedException ProcessRaisedException "
    "ProcessStartException ProcessTimeoutException CollectiveError PeerLost PeerRefused",
    "._model.expectations": "Exits Killed Raises Stopped",
    "._model.options": "ENV_VAR_PARALLEL_START",
    "._model.outcomes": "Outcome",
    "._controller.timers": "TimeLimitExceeded",
    "._plugin.fixture_options": "per_rank shared",
    "._api.context": "Context get_context launch spawn start_processes",
    "._api.executor": "Executor",
    "._api.process_group": "ProcessGroup",
    "._api.rank_pool": "RankPool",
    "._api.roles": "Role",
    "._rank.torch_distributed": "TooFewGpus torch_process_group",
    "._rank.parent_death": "die_with_parent",
    "._rank.world": "UnsendableValue World current_world",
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
