"""Keeps what one run of a search leaves in pytest out of the report, unless that run is the reported one.

pytest sees all runs as one call. Their output, logs, properties, warnings and subtests would pile up, bury
the failure, and make the controller's memory grow with each run.

Runs in the controller.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import pytest

from . import compat


class Leftovers(NamedTuple):
    """What one run has added to the test's report."""

    sections: list[tuple[str, str, str]]
    properties: list[tuple[str, object]]
    subtests: list[pytest.TestReport]


class LeftoverCollector:
    """Takes each run's leftovers away from one item. It is a pytest plugin inside ``holding_subtests``."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._subtests: list[pytest.TestReport] = []

    @contextlib.contextmanager
    def holding_subtests(self) -> Iterator[None]:
        """Keep the reports of subtests from reaching other plugins inside the block."""
        config = self._item.config
        hooks = compat.hooks_of(config, hook="pytest_runtest_logreport")
        compat.unhook(hooks)
        config.pluginmanager.register(self)
        try:
            yield
        finally:
            config.pluginmanager.unregister(self)
            compat.rehook(hooks)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._subtests.append(report)

    def has_failed_subtest(self) -> bool:
        return any(report.failed for report in self._subtests)

    def take(self, kept_properties: int) -> Leftovers:
        """Remove and return the current run's leftovers. The first ``kept_properties`` properties stay."""
        properties = self._item.user_properties[kept_properties:]
        del self._item.user_properties[kept_properties:]
        subtests, self._subtests = self._subtests, []
        compat.drop_repeated_warnings()
        return Leftovers(compat.take_report_sections(self._item), properties, subtests)

    def restore(self, leftovers: Leftovers) -> None:
        """Put one run's leftovers into the report. Call this after ``holding_subtests`` has ended."""
        item = self._item
        for section in leftovers.sections:
            item.add_report_section(*section)
        item.user_properties += leftovers.properties
        for report in leftovers.subtests:
            with compat.uncaptured(item.config):
                item.ihook.pytest_runtest_logreport(report=report)
