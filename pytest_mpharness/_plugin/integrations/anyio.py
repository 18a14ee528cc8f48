"""Keeps a forked rank from using the event loop that anyio or trio has open in the controller."""

from __future__ import annotations

import sys

# This list keeps the inherited state alive, so that the rank does not finalize the controller's loop.
_inherited_state: list[object] = []


def forget_controller() -> None:
    """In a forked rank, clear the record of the running event loop that anyio and trio have inherited.

    Otherwise anyio would run the test on the loop of a fixture that belongs to the controller.
    """
    anyio = sys.modules.get("anyio.pytest_plugin")
    if anyio is not None:
        _inherited_state.append(dict(vars(anyio)))
        vars(anyio).update(_current_runner=None, _runner_stack=None, _runner_leases=0)
    trio = sys.modules.get("trio._core._run")
    if trio is not None:
        _inherited_state.append(dict(vars(trio.GLOBAL_RUN_CONTEXT)))
        vars(trio.GLOBAL_RUN_CONTEXT).clear()
