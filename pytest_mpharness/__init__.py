"""A pytest plugin that runs a test, or a function, in several supervised processes.

This module holds the public names. Every pytest run imports it, so each name is imported only when it is
first used.

PYTEST_DONT_REWRITE: a rank imports this package before pytest starts. Without this marker, pytest would warn
that it is too late to rewrite the package's asserts.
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
        Details,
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
    from ._model.options import ENV_VAR_PARALLEL_START
    from ._model.outcomes import Outcome
    from ._plugin.fixture_options import per_rank, shared
    from ._rank.debugger import NoTerminal
    from ._rank.parent_death import die_with_parent
    from ._rank.points import point
    from ._rank.torch_distributed import TooFewGpus, torch_process_group
    from ._rank.world import UnsendableValue, World, current_world

# Take this package off the list of those whose asserts pytest rewrites. Where pytest cannot cache the
# rewritten modules, rewriting them takes about a second in every run.
for _finder in sys.meta_path:
    getattr(_finder, "_must_rewrite", set()).discard(__name__)

# Import `unpatched` at once, before any test can patch the functions that it takes from the interpreter.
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
    "point",
    "shared",
    "spawn",
    "start_processes",
    "torch_process_group",
]

# The module from which `__getattr__` imports each public name.
_NAMES_BY_MODULE = {
    "._rank.debugger": ["NoTerminal"],
    "._model.errors": [
        "ExpectationFailed",
        "ProcessException",
        "ProcessExitedException",
        "ProcessRaisedException",
        "ProcessStartException",
        "ProcessTimeoutException",
        "CollectiveError",
        "Details",
        "PeerLost",
        "PeerRefused",
    ],
    "._model.expectations": ["Exits", "Killed", "Raises", "Stopped"],
    "._model.options": ["ENV_VAR_PARALLEL_START"],
    "._model.outcomes": ["Outcome"],
    "._controller.timers": ["TimeLimitExceeded"],
    "._plugin.fixture_options": ["per_rank", "shared"],
    "._api.context": ["Context", "get_context", "launch", "spawn", "start_processes"],
    "._api.executor": ["Executor"],
    "._api.process_group": ["ProcessGroup"],
    "._api.rank_pool": ["RankPool"],
    "._api.roles": ["Role"],
    "._rank.torch_distributed": ["TooFewGpus", "torch_process_group"],
    "._rank.parent_death": ["die_with_parent"],
    "._rank.points": ["point"],
    "._rank.world": ["UnsendableValue", "World", "current_world"],
}

# Hide `__getattr__` from type checkers. If they saw it, they would accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import a public name on its first use, and cache it in this module."""
        for module_name, names in _NAMES_BY_MODULE.items():
            if name in names:
                module = _unpatched.import_part(__name__ + module_name)
                value = getattr(module, name)
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    """List the public names, including those that have not been imported yet."""
    dunder_names = [name for name in globals() if name.startswith("__")]
    return sorted({*__all__, *dunder_names})
