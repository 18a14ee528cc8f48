"""The hooks through which other plugins, and conftest.py files, take part."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import pytest

if TYPE_CHECKING:
    from ._api.process_group import ProcessGroup


@pytest.hookspec
def pytest_mp_rank_start(rank: int, nprocs: int) -> None:
    """Called in each rank of a rank test, before its fixtures. What it raises is an error in set-up."""


@pytest.hookspec
def pytest_mp_group_finished(item: pytest.Item, group: ProcessGroup) -> None:
    """Called in the controller, once for each group, when all of its ranks have ended.

    What it raises is an error in the test's teardown.
    """


@pytest.hookspec(firstresult=True)
def pytest_mp_fixture_side(
    fixturedef: pytest.FixtureDef[Any],
) -> Literal["shared", "per_rank", "both"] | None:
    """Return where a fixture of a rank test runs unless the user says otherwise, or None to leave it.

    ``"both"`` runs it on each side that needs it, and moves no other fixture. The hook is called in the
    controller and in each rank, and must give the same answer in all.
    """


@pytest.hookspec(firstresult=True)
def pytest_mp_fixture_value(
    fixturedef: pytest.FixtureDef[Any], value: Any
) -> Callable[[pytest.FixtureRequest], object] | None:
    """Return a function that builds a rank's own form of a controller fixture's value, or None to send it.

    It serves values that are tied to a process, such as a connection. The function is pickled, and each rank
    calls it with the fixture's ``request``.
    """


@pytest.hookspec
def pytest_mp_prepare_rank(item: pytest.Item, is_rank_test: bool) -> Callable[[], object] | None:
    """Called in the controller at each launch. Return a function for each rank to call, or None.

    The function is pickled. A rank of a rank test calls it before the test's fixtures, and again after it
    has asked the controller for a fixture. Any other process calls it before it loads its target.
    """


@pytest.hookspec
def pytest_mp_collect_rank_data(item: pytest.Item, rank: int) -> Mapping[str, object] | None:
    """Called in each rank of a rank test, after its teardown. Return values for the controller, by name."""


@pytest.hookspec
def pytest_mp_merge_rank_data(item: pytest.Item, data: Mapping[str, Mapping[int, Any]], nprocs: int) -> None:
    """Called in the controller when the ranks of a rank test have ended, before the report of its body.

    ``data`` has what they collected, by name and then by rank. A rank that has crashed is missing from it.
    What the hook raises fails the test.
    """
