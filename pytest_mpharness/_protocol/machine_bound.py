"""Recognises the values that work only within one machine, and so cannot be sent to a launcher's ranks.

Many of them can be pickled, since they travel as the name of a semaphore or of shared memory. On another host
that name would mean nothing. A tensor in shared memory would arrive as a copy.

Runs in the controller.
"""

from __future__ import annotations

import pickle
import sys
from typing import Any

# This takes the place of a start method when values are packed for the ranks of a launcher.
REMOTE = "remote"

# The objects of these modules' classes hold a semaphore, a pipe or shared memory.
_MODULES = {
    f"multiprocessing.{name}"
    for name in ("connection", "heap", "queues", "shared_memory", "sharedctypes", "synchronize")
}


class CannotCrossMachines(pickle.PicklingError):
    """Raised for a value that works only within one machine."""

    ADVICE = (
        "A launcher may put its ranks on any machines. Let them meet through mp_world or a server, "
        "or give the test launcher=None."
    )

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} works only within one machine")


def check(value: Any) -> None:
    """Raise CannotCrossMachines if the value itself is bound to this machine. Its parts are not examined."""
    kind = type(value)
    modules = {base.__module__ for base in kind.__mro__}
    if not modules.isdisjoint(_MODULES):
        raise CannotCrossMachines(f"a {kind.__module__.partition('.')[0]}.{kind.__name__}")
    managers = sys.modules.get("multiprocessing.managers")
    if managers and issubclass(kind, managers.BaseProxy) and isinstance(value._token.address, str):
        raise CannotCrossMachines(f"a manager's {kind.__name__}")
    torch = sys.modules.get("torch")
    if kind is getattr(torch, "UntypedStorage", None) and value.device.type == "cpu" and value.is_shared():
        raise CannotCrossMachines("a tensor in shared memory")
