"""The hooks that the harness offers to other plugins and to ``conftest.py`` files.

A plugin that must also work without pytest-mpharness should mark its implementations with
``@pytest.hookimpl(optionalhook=True)``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import pytest

if TYPE_CHECKING:
    from ._api.process_group import ProcessGroup


@pytest.hookspec
def pytest_mp_rank_start(rank: int, nprocs: int) -> None:
    """Run code in each rank of a rank test, before the test's fixtures are set up.

    An exception in this hook is an error in the test's set-up.

    Args:
        rank: The number of this rank, counted from 0.
        nprocs: The number of ranks in the test.
    """


@pytest.hookspec
def pytest_mp_group_finished(item: pytest.Item, group: ProcessGroup) -> None:
    """Run code in the controller after all ranks of a group have ended.

    The harness calls this hook once for each group. An exception in it is an error in the test's teardown.

    Args:
        item: The test that launched the group.
        group: The group whose ranks have ended.
    """


@pytest.hookspec(firstresult=True)
def pytest_mp_fixture_side(
    fixturedef: pytest.FixtureDef[Any],
) -> Literal["shared", "per_rank", "both"] | None:
    """Choose where a fixture of a rank test runs.

    The harness calls this hook in the controller and in each rank, and it must give the same answer in all of
    them. The first answer that is not None is used. The user's own choice takes priority over it.

    Args:
        fixturedef: The fixture to place.

    Returns:
        ``"shared"`` to run the fixture once in the controller, ``"per_rank"`` to run it in each rank, or None
        to leave the choice to others. ``"both"`` runs it in every process that needs it, and does not change
        where any other fixture runs.
    """


@pytest.hookspec(firstresult=True)
def pytest_mp_fixture_value(
    fixturedef: pytest.FixtureDef[Any], value: Any
) -> Callable[[pytest.FixtureRequest], object] | None:
    """Replace the value of a controller's fixture with a value that each rank builds for itself.

    Use this hook for values that are tied to one process, such as a connection. The harness calls it in the
    controller, and uses the first answer that is not None.

    Args:
        fixturedef: The fixture whose value a rank needs.
        value: The fixture's value in the controller.

    Returns:
        None to send the value as it is, or a function, which is pickled. Each rank calls the function with
        the fixture's ``request``, and uses the result as the fixture's value.
    """


@pytest.hookspec
def pytest_mp_prepare_rank(item: pytest.Item, is_rank_test: bool) -> Callable[[], object] | None:
    """Provide a function that each rank calls before it runs the user's code.

    The harness calls this hook in the controller at each launch.

    Args:
        item: The test that is running.
        is_rank_test: Whether the processes that are being launched are the ranks of a rank test.

    Returns:
        None, or a function without arguments, which is pickled. A rank of a rank test calls it before the
        test's fixtures, and again each time it has asked the controller for a fixture. Any other process
        calls it before it loads its target.
    """


@pytest.hookspec
def pytest_mp_collect_rank_data(item: pytest.Item, rank: int) -> Mapping[str, object] | None:
    """Collect values in a rank, for ``pytest_mp_merge_rank_data`` to receive in the controller.

    The harness calls this hook in each rank of a rank test, after the rank's teardown.

    Args:
        item: The rank test.
        rank: The number of this rank.

    Returns:
        A mapping from names to values that can be pickled, or None.
    """


@pytest.hookspec
def pytest_mp_merge_rank_data(item: pytest.Item, data: Mapping[str, Mapping[int, Any]], nprocs: int) -> None:
    """Receive the values that ``pytest_mp_collect_rank_data`` returned in the ranks.

    The harness calls this hook in the controller, after the ranks of a rank test have ended and before it
    reports the test body. An exception in the hook fails the test.

    Args:
        item: The rank test.
        data: The collected values, as ``data[name][rank]``. A rank that has crashed is missing.
        nprocs: The number of ranks in the test.
    """
