"""pytest-testmon: a test runs again when code that its ranks have run has changed.

testmon is off in ranks. The lines that they send join the controller's coverage, which is testmon's. A rank
that crashes or exits sends none, so testmon is told nothing of that test, and runs it every time.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ..._api.process_group import ProcessGroup

_UNMEASURED: pytest.StashKey[set[str]] = pytest.StashKey()  # the ids of tests


def pytest_mp_group_finished(item: pytest.Item, group: ProcessGroup) -> None:
    if any(outcome.kind not in ("returned", "raised") for outcome in group.outcomes):
        item.config.stash.setdefault(_UNMEASURED, set()).add(item.nodeid)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    # testmon puts the lines of a whole batch of tests on one report.
    if lines := getattr(report, "nodes_files_lines", None):
        for nodeid in item.config.stash.get(_UNMEASURED, set()):
            lines.pop(nodeid, None)
    return report
