"""Decides, at a test's set-up, how it runs: as a driver, or in ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable

import pytest

from ..._model.expectations import Stopped
from .. import compat, late_markers
from ..common import IS_RANK_SESSION, RECORDER_NAME, refuse
from ..driver_run import RUN, Run, amend_reports
from ..fixture_placement import Choices, Placement
from ..forwarding.patches import findings
from ..forwarding.patches.recorder import RECORDER, Recorder
from ..integrations import registry
from ..markers import Markers, is_rank_test, read_markers
from ..parametrize import cases_of
from ..settings import Settings, settings_of
from .post_mortem import PostMortemFilter
from .rank_run import RankRun
from .reuse import Keeper

__tracebackhide__ = True


def prepare_session(session: pytest.Session) -> None:
    """Register the plugins that only a session with a test of ours needs. Later calls do nothing."""
    config = session.config
    if RECORDER in config.stash:
        return
    config.stash[RECORDER] = Recorder(config, functools.partial(registry.carried_state, config))
    registry.activate(config)
    if IS_RANK_SESSION not in config.stash:
        config.pluginmanager.register(config.stash[RECORDER], RECORDER_NAME)
        if config.getoption("usepdb", False):
            config.pluginmanager.register(PostMortemFilter(config), "mpharness-post-mortem")


def plan_and_set_up(
    item: pytest.Function, nextitem: pytest.Item | None, get_keeper: Callable[[], Keeper]
) -> None:
    prepare_session(item.session)
    amend_reports(item.config)
    compat.prepare_for_teardown(item)
    try:
        run = item.stash[RUN] = _plan(item, nextitem, get_keeper)
    except (TypeError, ValueError) as error:
        refuse(str(error))
    late_markers.accept_present(item)
    run.take_over()
    item.setup()


def note_launch_without_patches(item: pytest.Item) -> None:
    """Called when a test launches a function by a start method that inherits no patch."""
    if isinstance(item, pytest.Function) and item.config.stash[RECORDER].has_changes():
        choices = _choices(read_markers(item), settings_of(item.config))
        findings.note_launch_without_patches(Placement(item, choices))


def run_of(item: pytest.Function) -> Run:
    """Also for a test that only asks for our fixtures through ``getfixturevalue``."""
    if RUN not in item.stash:
        amend_reports(item.config)
        item.stash[RUN] = Run(item, [settings_of(item.config).defaults])
    return item.stash[RUN]


def _plan(item: pytest.Function, nextitem: pytest.Item | None, get_keeper: Callable[[], Keeper]) -> Run:
    markers = read_markers(item)
    in_ranks = is_rank_test(item, markers)
    settings = settings_of(item.config)
    cases = cases_of(item, markers, settings)
    if not in_ranks:
        is_bounded = markers.present or "mp_context" in item.fixturenames
        return Run(item, cases, must_launch=markers.present, is_bounded=is_bounded)
    source = f"@pytest.mark.mp on {item.name}"
    for case in cases:
        if all(isinstance(expectation, Stopped) for expectation in case.expectations(source)):
            raise ValueError(
                f"{source}: expect=Stopped() for every rank would stop the body as soon as it starts. "
                "Name the servers, as in expect={0: Stopped()}, and let another rank run to its end."
            )
    keeper = get_keeper() if markers.reuse and len(cases) == 1 else None
    return RankRun(item, cases, _choices(markers, settings), keeper, nextitem)


def _choices(markers: Markers, settings: Settings) -> Choices:
    """A marker's list replaces the ini file's."""
    configured = {side: names for side, names in settings.fixtures.items() if side not in markers.fixtures}
    return Choices(markers.fixtures, configured)
