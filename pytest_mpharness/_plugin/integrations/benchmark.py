"""pytest-benchmark: the figures of rank 0 go into the controller's table, files and comparisons."""

from __future__ import annotations

import copy
import io
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import pytest

_NAME = "pytest-benchmark"


def pytest_mp_collect_rank_data(item: pytest.Item, rank: int) -> dict[str, object] | None:
    measured = _session(item).benchmarks
    own = [copy.copy(each) for each in measured if each.fullname == item.nodeid]
    measured.clear()
    for each in own:
        # Drop what is tied to this process. The controller has the parameters.
        each.fixture, each.params = SimpleNamespace(has_error=each.has_error), None
        if each.cprofile_stats is not None:
            each.cprofile_stats.stream = io.StringIO()
    return {_NAME: own} if own and rank == 0 else None


def pytest_mp_merge_rank_data(item: pytest.Item, data: Mapping[str, Mapping[int, Any]]) -> None:
    for each in data.get(_NAME, {}).get(0, ()):
        each.params = item.callspec.params if hasattr(item, "callspec") else None
        _session(item).benchmarks.append(each)


def _session(item: pytest.Item) -> Any:
    return vars(item.config)["_benchmarksession"]
