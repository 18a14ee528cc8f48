"""Decides at a test's set-up whether it is a driver test or a rank test, and creates its run.

``lifecycle`` imports this module only in a session that has a test which uses the harness. It also loads
``context`` and ``driver_timeout``, which ``driver_run`` would otherwise import under a test's patches.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from dataclasses import replace

import pytest

from ..._api import context  # noqa: F401
from ..._api.launcher import reject_explore_with_retries
from ..._controller import outer_job
from ..._model.expectations import Stopped
from ..._model.options import AVAILABLE_START_METHODS
from ..._system import environment
from ..._util import unpatched
from .. import compat, driver_timeout, late_markers  # noqa: F401
from ..common import reject, torch_base_class
from ..driver_run import RUN, DriverRun, amend_reports
from ..fixture_placement import FixturePlan, PlacementOptions
from ..forwarding.patches import findings
from ..forwarding.patches.recorder import RECORDER
from ..markers import Markers, is_rank_test, read_markers
from ..parametrize import cases_of
from ..settings import Settings, settings_of
from .rank_run import RankRun
from .reuse import ReuseManager
from .session import prepare_session

__tracebackhide__ = True


def plan_and_set_up(
    item: pytest.Function,
    nextitem: pytest.Item | None,
    get_reuse_manager: Callable[[], ReuseManager],
    *,
    is_isolated: bool,
) -> None:
    """Create the test's run, install it on the item, and set the test up. Invalid options fail the test.

    ``is_isolated`` is true for a test that does not use the harness, and is planned for ``--mp-isolate``.
    """
    prepare_session(item.session)
    amend_reports(item.config)
    compat.prepare_for_teardown(item)
    try:
        run = _plan_isolated(item) if is_isolated else _plan(item, nextitem, get_reuse_manager)
    except (TypeError, ValueError) as error:
        reject(str(error))
    item.stash[RUN] = run
    late_markers.accept_current_markers(item)
    run.wrap_item()
    item.setup()


def note_launch_without_patches(item: pytest.Item) -> None:
    """Add a note for each wide fixture whose patches a launched function will not get.

    This is called when a test launches a function with a start method other than ``fork``.
    """
    if isinstance(item, pytest.Function) and item.config.stash[RECORDER].has_changes():
        placement_options = _placement_options(read_markers(item), settings_of(item.config))
        findings.note_launch_without_patches(FixturePlan(item, placement_options))


def run_of(item: pytest.Function) -> DriverRun:
    """Return the test's run.

    A test that gets our fixtures only through ``getfixturevalue`` was never planned, so it gets a run with
    the default options here.
    """
    if RUN not in item.stash:
        amend_reports(item.config)
        item.stash[RUN] = DriverRun(item, [settings_of(item.config).defaults])
    return item.stash[RUN]


def _plan(
    item: pytest.Function, nextitem: pytest.Item | None, get_reuse_manager: Callable[[], ReuseManager]
) -> DriverRun:
    """Return the test's run. Raise TypeError or ValueError for invalid options."""
    markers = read_markers(item)
    settings = settings_of(item.config)
    torch_base = torch_base_class(item)
    if torch_base is not None and (markers.present or settings.torch_classes):
        torch_classes = unpatched.import_part(f"{__package__}.torch_classes")
        run: DriverRun = torch_classes.plan(item, torch_base, markers, settings)
        return run
    in_ranks = is_rank_test(item, markers)
    cases = cases_of(item, markers, settings)
    if not in_ranks:
        has_time_limit = markers.present or "mp_context" in item.fixturenames
        return DriverRun(item, cases, must_launch=markers.present, has_time_limit=has_time_limit)
    source = f"@pytest.mark.mp on {item.name}"
    cases = [case.for_launcher(source) for case in cases]
    for case in cases:
        reject_explore_with_retries(case, source)
        if case.explore and markers.reuse:
            raise ValueError(
                f"{source}: explore={case.explore!r} cannot be combined with reuse, because each run needs "
                "fresh ranks. Remove reuse, or give this test reuse=False."
            )
        if all(isinstance(expectation, Stopped) for expectation in case.expectations(source)):
            raise ValueError(
                f"{source}: expect=Stopped() for every rank would stop the body as soon as it starts. "
                "Name the servers, as in expect={0: Stopped()}, and let another rank run to its end."
            )
    reuse_manager = get_reuse_manager() if markers.reuse and len(cases) == 1 else None
    return RankRun(item, cases, _placement_options(markers, settings), reuse_manager, nextitem)


def _plan_isolated(item: pytest.Function) -> RankRun:
    """Return the run of an unmarked test under ``--mp-isolate``, which gets one rank."""
    settings = settings_of(item.config)
    # The default start method is the first one that the user has listed, if this platform has any of them.
    use_fork = "fork" in AVAILABLE_START_METHODS and not settings.methods_are_a_filter
    method = "fork" if use_fork else settings.defaults.start_method
    # An isolated test stands in for pytest's own process, so it keeps that process's place in an outer job.
    env = outer_job.variables(environment.current())
    if method != "fork":
        env.pop(outer_job.DESCRIPTOR_VARIABLE, None)
    options = replace(settings.defaults, nprocs=1, start_method=method, env=env, gpus=None, launcher=None)
    if hasattr(item.config, "workerinput") and threading.active_count() == 1:
        # An xdist worker has a thread that only receives messages. Python would warn of it in every test.
        # pytest restores the filters after the test.
        warnings.filterwarnings("ignore", ".* is multi-threaded", DeprecationWarning, r"pytest_mpharness\.")
    return RankRun(item, [options], _placement_options(Markers(), settings), is_isolated=True)


def _placement_options(markers: Markers, settings: Settings) -> PlacementOptions:
    """Return the test's lists of fixtures. A marker's list replaces the ini file's list of the same kind."""
    configured = {
        placement: names
        for placement, names in settings.fixtures.items()
        if placement not in markers.fixtures
    }
    return PlacementOptions(markers.fixtures, configured)
