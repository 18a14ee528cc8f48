"""Runs a test again and again inside pytest's call phase, until its search is over.

A run is the whole test: its function fixtures are set up, its body runs, and the fixtures are torn down.
pytest has set up the first run itself. The search begins when that run makes its explored launch, because a
driver test's options are not known earlier.

pytest sees one call, which raises the exception of the failing run that the search has chosen to report.

Runs in the controller.
"""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import pytest

from .._explore.outside_events import Outsiders
from .._explore.scheduler import RunScheduler
from .._explore.search import RunResult, Search
from .._explore.shared_things import PathUse, SharedThings
from .._model.errors import ProcessTimeoutException
from .._model.options import Options
from .._system import linux_proc, linux_syscalls
from .._util.unpatched import os, shutil
from . import compat, notes, search_report
from .common import EARLY_THREADS, REPLAY_PLUGIN_NAME, TIMELINE_PLUGIN_NAME, InvalidTest, reject
from .search_leftovers import LeftoverCollector, Leftovers
from .search_progress import Progress

__tracebackhide__ = True

_SKIPS = (pytest.skip.Exception, unittest.SkipTest)


class RepeatableTest(Protocol):
    """The parts of a test's run that the loop repeats. ``DriverRun`` implements them."""

    item: pytest.Function

    def set_up_again(self) -> None: ...

    def run_case(self) -> None: ...

    def show_new_output(self) -> None:
        """Add the output of the run's ranks to the item's report sections."""

    def tear_down_run(self) -> None: ...

    def forget_results(self, keep: BaseException | None) -> None:
        """Drop what earlier runs have stored for their reports, except the run that has raised ``keep``."""


@dataclass
class _Run:
    """One run of the test, and what it has left for the report."""

    scheduler: RunScheduler | None = None
    things: SharedThings | None = None
    tmp_path: str | None = None
    disposable_tmp_path: str | None = None  # This is the folder of pytest's own fixture, not an override's.
    error: BaseException | None = None
    is_set_up_error: bool = False
    leftovers: Leftovers | None = None


class SearchLoop:
    """The search of one test, or of one case of a test.

    Attributes:
        section: The title and the text of the table of steps, once the search has found a failure.
        has_failed_in_set_up: Whether that failure was in the set-up of a run.
    """

    def __init__(self, test: RepeatableTest, options: Options) -> None:
        """Begin the search. Skip the test if this system cannot run it, and reject an unsuitable token."""
        self._test = test
        self._item = item = test.item
        replay = item.config.pluginmanager.get_plugin(REPLAY_PLUGIN_NAME)
        token = None if replay is None else replay.use_token()
        if not linux_syscalls.IS_SUPPORTED:
            raise _skip(options.explore, "it needs a 64-bit Python on Linux, on x86-64 or aarch64")
        if not linux_proc.is_complete():
            raise _skip(
                options.explore, "it needs a /proc that lists the children and the calls of each thread"
            )
        if token is not None and token.mode != options.explore:
            reject(
                f"--mp-replay: the token is for explore={token.mode!r}, but this test has "
                f"{options.explore!r}."
            )
        assert options.explore is not None
        seed = item.config.getoption("mp_explore_seed")
        self._search = Search(options.explore, options.nprocs, options.explore_runs, seed, token)
        self.section: tuple[str, str] | None = None
        self.has_failed_in_set_up = False
        self._run = _Run()
        self._outsiders = Outsiders(item.config.stash[EARLY_THREADS])
        self._path_use = PathUse()
        self._leftovers = LeftoverCollector(item)
        self._progress = Progress(item.config)
        self._open = contextlib.ExitStack()
        self._open.enter_context(self._leftovers.holding_subtests())
        self._open.callback(self._progress.clear)

    @property
    def may_debug(self) -> bool:
        """Whether ``--pdb`` should open for a failure of the current run."""
        return self._search.is_last_replay

    def scheduler_for(self, options: Options) -> RunScheduler:
        """Return the scheduler for the current run's explored launch."""
        if self._run.scheduler is not None:
            reject(
                f"{self._item.name} makes two launches with explore, and a search can follow only one. Pass "
                "explore=None to the launches that only prepare or check, or split the test."
            )
        plan = self._search.plan
        assert plan is not None
        definitions = compat.definition_finder(self._item)("tmp_path")
        self._run.tmp_path = _path_value(definitions[-1:])
        self._run.disposable_tmp_path = _path_value(filter(compat.is_pytests_own, definitions))
        other_paths = [os.path.join(options.cwd or "", path) for path in options.explore_paths]
        base_temp = compat.existing_base_temp(self._item.config)
        things = self._run.things = SharedThings(self._run.tmp_path, other_paths, options.log_dir, base_temp)
        self._run.scheduler = RunScheduler(
            plan, things, self._outsiders, is_for_report=self._search.is_last_replay
        )
        return self._run.scheduler

    def finish(self, first_error: BaseException | None, kept_properties: int) -> None:
        """Make the remaining runs, and raise the failure to report, if any.

        Args:
            first_error: What the body of the first run has raised.
            kept_properties: How many of the item's user properties date from before the test's set-up.
        """
        self._run.error = first_error
        with self._open:
            reported = self._make_runs(kept_properties)
        if reported.leftovers is not None:
            self._leftovers.restore(reported.leftovers)
        search = self._search
        if search.finding is None:
            self._check_and_summarize()
            return
        scheduler = reported.scheduler
        if scheduler is None or not (scheduler.steps or scheduler.waits):
            self.section = search_report.section_without_steps(search)
        else:
            self.section = search_report.failure_section(
                self._item, search, scheduler, reported.error, reported.tmp_path
            )
        if scheduler is not None and scheduler.group is not None:
            self._add_to_timeline(scheduler)
        self.has_failed_in_set_up = reported.is_set_up_error
        raise reported.error or pytest.fail.Exception("a subtest has failed", pytrace=False)

    def _make_runs(self, kept_properties: int) -> _Run:
        """Finish the current run and make the others. Return the failing run to report, or else the last."""
        search = self._search
        reported = None
        while True:
            run = self._run
            self._check_that_search_can_go_on(run)
            # A failing run that is the last one keeps its fixtures, for the debugger and for other plugins.
            keeps_fixtures = run.error is not None and (search.is_last_replay or self._has_timed_out(run))
            self._test.show_new_output()
            if not keeps_fixtures:
                self._tear_down(run)
            result = self._result_of(run)
            search.record(result)
            if run.things is not None:
                self._path_use.add(run.things)
            run.leftovers = self._leftovers.take(kept_properties)
            if search.finding is not None and search.finding.result is result:
                reported = run
            self._clear_timeline()
            if search.plan is None:
                return reported or run
            if keeps_fixtures:
                self._tear_down(run)  # It has timed out while an earlier failure was being shrunk.
            self._test.forget_results(keep=reported.error if reported else None)
            self._progress.show(search)
            self._start_next_run(previous_tmp_path=run.disposable_tmp_path)

    def _check_that_search_can_go_on(self, run: _Run) -> None:
        """Raise if the run has ended in a way that ends the test, without being a finding."""
        error = run.error
        if run.scheduler is not None and run.scheduler.refusal is not None:
            raise _skip(self._search.mode, run.scheduler.refusal)
        is_outside_timeout = isinstance(error, pytest.fail.Exception) and "pytest-timeout" in str(error)
        is_interruption = isinstance(error, KeyboardInterrupt | pytest.exit.Exception) or is_outside_timeout
        is_skip_or_xfail = isinstance(error, (*_SKIPS, pytest.xfail.Exception))
        if error is not None and (is_interruption or isinstance(error, InvalidTest)):
            raise error
        if is_skip_or_xfail and self._leftovers.has_failed_subtest():
            run.error = None  # The failed subtest is this run's result, and the skip must not hide it.
        elif error is not None and is_skip_or_xfail and self._search.finding is None:
            raise error
        if error is None and run.scheduler is None:
            reject(
                f"{self._item.name} made a launch with explore in its first run, but not in a later one. "
                "Each run must do the same, so keep the test's state in function fixtures such as tmp_path."
            )

    def _has_timed_out(self, run: _Run) -> bool:
        if run.scheduler is not None and run.scheduler.waits:
            return run.scheduler.has_timed_out
        return isinstance(run.error, ProcessTimeoutException)

    def _tear_down(self, run: _Run) -> None:
        """Tear down the run's fixtures. An error there becomes the run's error, unless it has one."""
        try:
            self._test.tear_down_run()
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException as error:
            if run.error is None:
                run.error = error
                self._check_that_search_can_go_on(run)

    def _result_of(self, run: _Run) -> RunResult:
        failure: Hashable | None = "subtest" if self._leftovers.has_failed_subtest() else None
        if run.error is not None:
            failure = type(run.error).__name__, type(getattr(run.error, "exception", None)).__name__
        steps = [] if run.scheduler is None else run.scheduler.steps
        return RunResult(steps, failure, is_slow_failure=failure is not None and self._has_timed_out(run))

    def _start_next_run(self, previous_tmp_path: str | None) -> None:
        """Set up the test again and run its body. Store any exception in the new run."""
        run = self._run = _Run(is_set_up_error=True)
        try:
            try:
                self._test.set_up_again()
            finally:
                # pytest would use the same name again if the folder were removed before the set-up.
                if previous_tmp_path is not None:
                    shutil.rmtree(previous_tmp_path, ignore_errors=True)
            run.is_set_up_error = False
            self._test.run_case()
        except BaseException as error:
            run.error = error
        run.error = run.error or compat.take_unittest_error(self._item)

    def _check_and_summarize(self) -> None:
        """Fail a search that has passed without testing anything, and otherwise say what it has covered."""
        item, search = self._item, self._search
        if search.has_diverged_from_token:
            reject(f"--mp-replay: the run has passed. {search_report.DIVERGED_FROM_TOKEN}")
        if search.token is not None:
            notes.add(item.config, search_report.pass_summary(item, search))
            return
        problem = search_report.why_nothing_was_tried(search)
        if problem is not None:
            reject(problem)
        if item.config.get_verbosity() > 0:
            notes.add(item.config, search_report.pass_summary(item, search))
        for gap in search_report.gaps(search, self._path_use):
            notes.add(item.config, f"{item.nodeid}: explore={search.mode!r} {gap}")
        if search.mode in ("orders", "pauses") and not search.has_sharing:
            item.warn(pytest.PytestWarning(search_report.nothing_shared_warning(search)))

    def _clear_timeline(self) -> None:
        timeline = self._item.config.pluginmanager.get_plugin(TIMELINE_PLUGIN_NAME)
        if timeline is not None:
            timeline.forget_groups_of_current_test()

    def _add_to_timeline(self, scheduler: RunScheduler) -> None:
        timeline = self._item.config.pluginmanager.get_plugin(TIMELINE_PLUGIN_NAME)
        if timeline is not None:
            scheduler.add_steps_to_records()
            timeline.add(scheduler.group)


def _skip(mode: str | None, reason: str) -> BaseException:
    return compat.skip_at_test_location(f"explore={mode!r} cannot run here: {reason}")


def _path_value(definitions: Iterable[pytest.FixtureDef[object]]) -> str | None:
    """Return the value of the first of these fixtures that has been set up and has given a path."""
    values = [value for definition in definitions for value in compat.cached_values(definition)]
    return next((str(value) for value in values if isinstance(value, Path | str)), None)
