"""Sends rank 0's pytest-benchmark measurements to the controller.

The controller adds them to its own benchmark session, so they appear in its table, files and comparisons.
"""

from __future__ import annotations

import copy
import io
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import pytest

_NAME = "pytest-benchmark"


def pytest_mp_collect_rank_data(item: pytest.Item, rank: int) -> dict[str, object] | None:
    """Empty the rank's list of measurements. In rank 0, return those that belong to this test."""
    measured = _benchmark_session(item).benchmarks
    benchmarks = [copy.copy(benchmark) for benchmark in measured if benchmark.fullname == item.nodeid]
    measured.clear()
    for benchmark in benchmarks:
        # Replace the parts that may not pickle. The controller fills in the parameters from its own item.
        benchmark.fixture = SimpleNamespace(has_error=benchmark.has_error)
        benchmark.params = None
        if benchmark.cprofile_stats is not None:
            benchmark.cprofile_stats.stream = io.StringIO()
    if benchmarks and rank == 0:
        return {_NAME: benchmarks}
    return None


def pytest_mp_merge_rank_data(item: pytest.Item, data: Mapping[str, Mapping[int, Any]]) -> None:
    """In the controller, add rank 0's measurements to the benchmark session."""
    by_rank = data.get(_NAME, {})
    for benchmark in by_rank.get(0, ()):
        benchmark.params = item.callspec.params if hasattr(item, "callspec") else None
        _benchmark_session(item).benchmarks.append(benchmark)


def _benchmark_session(item: pytest.Item) -> Any:
    return vars(item.config)["_benchmarksession"]
