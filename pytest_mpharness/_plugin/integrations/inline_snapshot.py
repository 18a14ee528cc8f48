"""Tells the user when inline-snapshot would need to write a snapshot that was compared in a rank.

Ranks can compare snapshots, but cannot write them. Each rank reports whether its snapshots matched, and the
controller explains what to do instead if the run is meant to change snapshots.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import pytest

from .. import notes
from ..common import RANK, reject

_NAME = "inline-snapshot"
_ADVICE = (
    "inline-snapshot cannot write a snapshot that is compared in a rank.\n"
    "Return the value from a launched function, and compare it in a driver test: "
    "assert mp_context.start_processes(work).results == snapshot()"
)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if RANK in item.config.stash:
        _state().snapshots.clear()  # Forget the snapshots of earlier tests.


def pytest_mp_collect_rank_data() -> dict[str, object] | None:
    """Report whether any snapshot is missing or incorrect. Report nothing if the rank has used none."""
    state = _state()
    needs_writing = bool(state.missing_values or state.incorrect_values)
    if needs_writing or state.snapshots:
        return {_NAME: needs_writing}
    return None


def pytest_mp_merge_rank_data(item: pytest.Item, data: Mapping[str, Mapping[int, Any]]) -> None:
    """Reject the test if the run should create or fix one of the ranks' snapshots.

    Under ``trim`` or ``update``, a test that has used a snapshot in a rank only gets a note.
    """
    flags = _state().flags
    needs_writing = any(data.get(_NAME, {}).values())
    if needs_writing and flags & {"create", "fix", "review"}:
        reject(_ADVICE)
    if _NAME in data and flags & {"trim", "update"}:
        notes.add(item.config, f"{item.nodeid}: {_ADVICE}")


def _state() -> Any:
    """Return inline-snapshot's state for the session in this process."""
    return sys.modules["inline_snapshot.pytest_plugin"].state()
