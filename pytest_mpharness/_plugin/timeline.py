"""Implements ``--mp-timeline``, which writes one HTML page about the failed groups of a run.

The controller turns a failed group into plain data as soon as its ranks have ended, and attaches that to a
report of the test. This is how the data gets from an xdist worker to pytest's main process, which writes the
page at the end. ``timeline.html`` has the page's style and script, and draws the data.
"""

from __future__ import annotations

import json
import re
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from .._model.failure_summary import FailureSummary
from .._model.timeline import Event, spans, timed_lines
from .._model.verdicts import describe
from .._util.text import encodable, name_with_role
from .common import RANK, is_main_process

if TYPE_CHECKING:
    from .._controller.groups import Group
    from .._controller.output import Stream
    from .._controller.rank_handle import RankHandle

_REPORT_ATTRIBUTE = "mp_timeline"
_MAX_GROUPS = 100
_MAX_OUTPUT_BYTES = 32 << 20  # The page has at most this much output of one group.
_MAX_LINE_LENGTH = 2000
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Timeline:
    """The pytest plugin that collects the failed groups, and writes the page."""

    def __init__(self, config: pytest.Config) -> None:
        given = config.getoption("mp_timeline")
        self._config = config
        self._path = config.invocation_params.dir / Path(given).expanduser()
        # pytest takes the word after the flag for its value, even if that is the path of a test.
        if not given or self._path.is_dir() or self._path.suffix == ".py":
            raise pytest.UsageError(
                f"--mp-timeline={given}: give the path of the page to write, such as timeline.html."
            )
        self._pending: list[Group] = []  # These groups may still fail, or be part of a test that fails.
        self._of_current_test: set[Group] = set()
        self._has_test_failed = False
        self._groups: list[dict[str, Any]] = []  # This is the data of the page.
        self._failed_tests: set[str] = set()
        self._left_out = 0
        self._message: str | None = None

    def add(self, group: Group) -> None:
        """Follow a group that has just been launched."""
        self._pending.append(group)
        self._of_current_test.add(group)

    def forget_groups_of_current_test(self) -> None:
        """Drop the groups that have ended so far. A search calls this after each run."""
        ended = {group for group in self._of_current_test if group.supervisor.all_ended()}
        self._pending = [group for group in self._pending if group not in ended]
        self._of_current_test -= ended

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Attach the data of each group that has ended, if that group or its test has failed."""
        report = yield
        if RANK in item.config.stash:
            return report
        self._has_test_failed = self._has_test_failed or report.failed
        finished = []
        for group in list(self._pending):
            if group.launching or not group.supervisor.all_ended():
                continue
            is_of_failed_test = self._has_test_failed and group in self._of_current_test
            if group.ranks and (is_of_failed_test or group.state() == "failed"):
                finished.append(_describe_group(group, item.nodeid))
            elif report.when != "teardown":
                continue
            self._pending.remove(group)
        if finished:
            vars(report)[_REPORT_ATTRIBUTE] = json.dumps(finished)
        if report.when == "teardown":
            self._of_current_test.clear()
            self._has_test_failed = False
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not is_main_process(self._config):
            return
        # Remove the data, or other plugins would keep it and write it to their own files.
        self._groups += json.loads(vars(report).pop(_REPORT_ATTRIBUTE, "[]"))
        if report.failed:
            self._failed_tests.add(report.nodeid)
        if report.when == "teardown" and len(self._groups) > _MAX_GROUPS:
            self._sort_groups()
            self._left_out += len(self._groups) - _MAX_GROUPS
            del self._groups[_MAX_GROUPS:]

    def pytest_sessionfinish(self) -> None:
        if not is_main_process(self._config):
            return
        self._sort_groups()
        # No "<" is left in the data, so a rank's output cannot end the element that holds it.
        data = json.dumps({"groups": self._groups, "leftOut": self._left_out}, separators=(",", ":"))
        template = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(template.replace("@DATA@", data.replace("<", "\\u003c")), encoding="utf-8")
        except OSError as error:
            self._message = f"--mp-timeline: the page could not be written: {error}"
        else:
            count = "1 failed group" if len(self._groups) == 1 else f"{len(self._groups)} failed groups"
            self._message = f"timeline of {count}: {self._path}"

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._message is not None:
            terminalreporter.write_sep("-", self._message)

    def _sort_groups(self) -> None:
        """Move the groups of failed tests to the front. A test that has passed expected its group to fail."""
        for group in self._groups:
            group["testFailed"] = group["test"] in self._failed_tests
        self._groups.sort(key=lambda group: not group["testFailed"])


def _describe_group(group: Group, test: str) -> dict[str, Any]:
    """Return the page's data for a group whose ranks have all ended. Times are in seconds from its start."""
    failures = group.failures()
    headline = "No rank failed, but the test did"
    first_failure = None
    if failures:
        summary = FailureSummary(group.records, failures, group.timeout)
        headline = summary.headline()
        first_failure = {
            "rank": failures[0].record.rank,
            "at": _since_start(group, failures[0].failed_at),
            "line": encodable(summary.line(summary.similar_failures[0])),
            "evidence": encodable(summary.evidence(summary.similar_failures[0])),
        }
    failed = {failure.record.rank for failure in failures}
    return {
        "test": encodable(test),
        "startMethod": group.options.start_method,
        "headline": encodable(headline),
        "firstFailure": first_failure,
        "ranks": [_describe_rank(group, rank, rank.record.rank in failed) for rank in group.ranks],
    }


def _describe_rank(group: Group, rank: RankHandle, has_failed: bool) -> dict[str, Any]:
    record = rank.record
    end = record.ended_at or record.started_at
    state_if_not_failed = "stopped" if record.kind == "stopped" else "passed"

    def relative(periods: list[tuple[float, float, str]]) -> list[tuple[float, float, str]]:
        return [
            (_since_start(group, began), _since_start(group, ended), label) for began, ended, label in periods
        ]

    def lines(stream: Stream) -> list[tuple[float, str]]:
        found = _lines_of(stream, _MAX_OUTPUT_BYTES // (2 * len(group.ranks)), end)
        return [
            (_since_start(group, at), _TERMINAL_CODE.sub("", line)[:_MAX_LINE_LENGTH]) for at, line in found
        ]

    return {
        "name": encodable(name_with_role([record.rank], record.role)),
        "stages": relative(spans([Event(record.started_at, "load"), *record.stage_events], end)),
        "collectives": relative(spans(record.collective_events, record.stopped_at or end)),
        "steps": [(_since_start(group, at), encodable(text or "")) for at, text in record.step_events],
        "stoppedAt": None if record.stopped_at is None else _since_start(group, record.stopped_at),
        "endedAt": _since_start(group, end),
        "ending": encodable(describe(record)),
        "state": "failed" if has_failed else state_if_not_failed,
        "stdout": lines(rank.stdout),
        "stderr": lines(rank.stderr),
    }


def _lines_of(stream: Stream, limit: int, end: float) -> list[tuple[float, str]]:
    """Return a stream's lines with their times. Of more than ``limit`` bytes, the middle is left out."""
    size = stream.size()
    times = stream.sizes_over_time
    if size <= limit:
        return timed_lines(stream.read(0, size), 0, times, end)
    half = limit // 2
    head = timed_lines(stream.read(0, half), 0, times, end)
    tail = timed_lines(stream.read(size - half, half), size - half, times, end)
    return [*head, (head[-1][0], f"[... {size - 2 * half:,} bytes cut from the middle ...]"), *tail]


def _since_start(group: Group, moment: float) -> float:
    """Return the seconds since the first rank started. Before that, a fork server may have been loading."""
    return round(max(0, moment - group.ranks[0].record.started_at), 6)
