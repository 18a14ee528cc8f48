"""The hooks through which other plugins, and conftest.py files, take part."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ._toolkit.process_group import ProcessGroup


@pytest.hookspec
def pytest_mp_rank_start(rank: int, nprocs: int) -> None:
    """Called in each rank of a rank test, before its fixtures. What it raises is an error in set-up."""


@pytest.hookspec
def pytest_mp_group_finished(item: pytest.Item, group: ProcessGroup) -> None:
    """Called in the controller, once for each group, when all of its ranks have ended.

    What it raises is an error in the test's teardown.
    """
