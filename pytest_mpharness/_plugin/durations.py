"""``--mp-durations``: where the time of groups goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .._controller.groups import Group

# The seconds of start, run and stop, the start method, and the number of ranks. xdist sends only plain data.
Timing = tuple[float, float, float, str, int]

_FIELD = "mp_timings"  # of a report


def timing(group: Group) -> Timing:
    """The start lasts until every rank has loaded its target, and the run until every target has ended."""
    records = group.records
    ended = max(record.ended_at or 0 for record in records)
    loaded = max(record.loaded_at or record.ended_at or 0 for record in records)
    done = max(loaded, *(min(record.done_at, ended) for record in records))
    method = group.options.start_method
    if all(record.is_command for record in records):
        method = "command"
    elif group.is_reused:
        method += ", reused"
    return loaded - group.launched_at, done - loaded, ended - done, method, len(records)


class Durations:
    def __init__(self, count: int) -> None:
        self._count = count
        self._pending: list[Timing] = []
        self._rows: list[tuple[Timing, str]] = []

    def add(self, group: Group) -> None:
        self._pending.append(timing(group))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        vars(report)[_FIELD], self._pending = self._pending, []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._rows += [(each, report.nodeid) for each in getattr(report, _FIELD, ())]

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._rows:
            return
        write = terminalreporter.write_line
        terminalreporter.write_sep("=", f"slowest {self._count} groups" if self._count else "slowest groups")
        write(f"{'total':>9}{'start':>9}{'run':>9}{'stop':>9}")
        rows = sorted(self._rows, key=lambda row: -sum(row[0][:3]))
        for (*seconds, method, size), test in rows[: self._count or None]:
            write(f"{_columns(seconds)}  {test} ({method}, {size} rank{'s' if size > 1 else ''})")
        by_method: dict[str, list[Sequence[float]]] = defaultdict(list)
        for (*seconds, method, _), _ in rows:
            by_method[method].append(seconds)
        write("\nall groups, by start method:")
        for method, each in sorted(by_method.items()):
            totals = [sum(column) for column in zip(*each, strict=True)]
            write(f"{_columns(totals)}  {method}: {len(each)} group{'s' if len(each) > 1 else ''}")


def _columns(seconds: Sequence[float]) -> str:
    return "".join(f"{each:8.3f}s" for each in (sum(seconds), *seconds))
