"""Implements ``--mp-durations``, which lists how long groups took to start, run and stop.

The controller measures each group when it finishes, and attaches the timings to the next test report. That is
how they get from an xdist worker to the process that prints the summary.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .._controller.groups import Group

# A timing holds the seconds that a group took to start, to run and to stop, then its start method, its
# number of ranks, and the seconds for which it had waited for its launcher. It is a plain tuple, because
# xdist can send only built-in types.
Timing = tuple[float, float, float, str, int, float]

_REPORT_ATTRIBUTE = "mp_timings"


def timing(group: Group) -> Timing:
    """Return the timing of a group that has ended.

    The start lasts until every rank has loaded its target, and the run until every target has ended. The stop
    is the remaining time, until every rank has ended.
    """
    records = group.records
    ended = max(record.ended_at or 0 for record in records)
    loaded = max(record.loaded_at or record.ended_at or 0 for record in records)
    done = max(loaded, *(min(record.done_at, ended) for record in records))
    launcher = group.options.launcher
    method = os.path.basename(launcher[0]) if launcher else group.options.start_method
    if all(record.is_command for record in records):
        method = "command"
    elif group.is_reused:
        method += ", reused"
    return loaded - group.launched_at, done - loaded, ended - done, method, len(records), group.queue_seconds


class Durations:
    """A pytest plugin that collects the timings of groups, and prints them in the terminal summary."""

    def __init__(self, count: int) -> None:
        self._count = count  # How many groups to list, or 0 for all of them.
        self._pending: list[Timing] = []  # These timings are not yet attached to a report.
        self._rows: list[tuple[Timing, str]] = []  # Each row has a timing and the node id of its test.

    def add(self, group: Group) -> None:
        self._pending.append(timing(group))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        vars(report)[_REPORT_ATTRIBUTE] = self._pending
        self._pending = []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._rows += [(each, report.nodeid) for each in getattr(report, _REPORT_ATTRIBUTE, ())]

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._rows:
            return
        write = terminalreporter.write_line
        terminalreporter.write_sep("=", f"slowest {self._count} groups" if self._count else "slowest groups")
        write(f"{'total':>9}{'start':>9}{'run':>9}{'stop':>9}")
        rows = sorted(self._rows, key=lambda row: -sum(row[0][:3]))
        slowest = rows[: self._count] if self._count else rows
        for group_timing, nodeid in slowest:
            *seconds, method, size, queued = group_timing
            wait = f", after {queued:.3f}s for the launcher and its queue" if queued else ""
            write(f"{_columns(seconds)}  {nodeid} ({method}, {size} rank{'s' if size > 1 else ''}{wait})")
        by_method: dict[str, list[Sequence[float]]] = defaultdict(list)
        for group_timing, _ in rows:
            *seconds, method, _, _ = group_timing
            by_method[method].append(seconds)
        write("\nall groups, by start method:")
        for method, groups in sorted(by_method.items()):
            totals = [sum(column) for column in zip(*groups, strict=True)]
            write(f"{_columns(totals)}  {method}: {len(groups)} group{'s' if len(groups) > 1 else ''}")


def _columns(seconds: Sequence[float]) -> str:
    """Format the times as table columns, with their total first."""
    return "".join(f"{each:8.3f}s" for each in (sum(seconds), *seconds))
