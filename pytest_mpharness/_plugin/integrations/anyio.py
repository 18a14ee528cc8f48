"""anyio: a forked rank must not use the event loop of its controller."""

from __future__ import annotations

import sys

_kept: list[object] = []


def forget_controller() -> None:
    """In a forked rank: anyio would run the test on the loop of a fixture that lives in the controller."""
    if anyio := sys.modules.get("anyio.pytest_plugin"):
        _kept.append(dict(vars(anyio)))
        vars(anyio).update(_current_runner=None, _runner_stack=None, _runner_leases=0)
    if trio := sys.modules.get("trio._core._run"):
        _kept.append(dict(vars(trio.GLOBAL_RUN_CONTEXT)))
        vars(trio.GLOBAL_RUN_CONTEXT).clear()
