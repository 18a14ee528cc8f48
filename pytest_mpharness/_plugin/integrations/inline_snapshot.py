"""inline-snapshot: ranks can compare snapshots but not write them, so the user is told what to do instead."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import pytest

from .. import notes
from ..common import RANK, reject

_NAME = "inline-snapshot"
_RECIPE = (
    "inline-snapshot cannot write a snapshot that is compared in a rank.\n"
    "Return the value from a launched function, and compare it in a driver test: "
    "assert mp_context.start_processes(work).results == snapshot()"
)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if RANK in item.config.stash:
        _state().snapshots.clear()  # those of earlier tests


def pytest_mp_collect_rank_data() -> dict[str, object] | None:
    state = _state()
    is_wrong = bool(state.missing_values or state.incorrect_values)
    return {_NAME: is_wrong} if is_wrong or state.snapshots else None


def pytest_mp_merge_rank_data(item: pytest.Item, data: Mapping[str, Mapping[int, Any]]) -> None:
    flags = _state().flags
    if any(data.get(_NAME, {}).values()) and flags & {"create", "fix", "review"}:
        reject(_RECIPE)
    if _NAME in data and flags & {"trim", "update"}:
        notes.add(item.config, f"{item.nodeid}: {_RECIPE}")


def _state() -> Any:
    return sys.modules["inline_snapshot.pytest_plugin"].state()
