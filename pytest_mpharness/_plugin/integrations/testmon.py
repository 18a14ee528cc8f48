"""Makes pytest-testmon run a test again when code that the test's ranks executed has changed.

testmon is turned off in ranks. The lines that the ranks execute are merged into the controller's coverage
data, which is where testmon reads them. A rank that crashes, exits or is stopped may send no lines. This
module, which runs in the controller, hides such a test from testmon, so that testmon runs it every time.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ..._api.process_group import ProcessGroup

# This holds the node ids of the tests whose coverage is incomplete.
_UNMEASURED: pytest.StashKey[set[str]] = pytest.StashKey()


def pytest_mp_group_finished(item: pytest.Item, group: ProcessGroup) -> None:
    """Remember the test if any of its ranks ended other than by returning or raising."""
    if any(outcome.kind not in ("returned", "raised") for outcome in group.outcomes):
        item.config.stash.setdefault(_UNMEASURED, set()).add(item.nodeid)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Remove the tests with incomplete coverage from the data that testmon attaches to a report."""
    report = yield
    # testmon puts the lines of a whole batch of tests on one report.
    lines_by_test = getattr(report, "nodes_files_lines", None)
    if lines_by_test:
        for nodeid in item.config.stash.get(_UNMEASURED, set()):
            lines_by_test.pop(nodeid, None)
    return report
