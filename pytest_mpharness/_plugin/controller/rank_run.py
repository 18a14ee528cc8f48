"""Runs the controller's part of a rank test.

Each rank runs the test's set-up, body and teardown at its own pace. The controller maps them onto pytest's
three phases:

- Set-up builds the controller's fixtures, launches the ranks, and waits until they have set up.
- The call waits until the ranks have ended, which includes their teardown, and reports their verdict.
- Teardown reports the errors of the ranks' teardown. pytest then tears down the controller's fixtures.

A result reaches pytest in two steps. ``_deliver`` raises the exception that an ordinary test would have
raised, so that other plugins react as usual. ``amend_report`` then replaces the report's text with the merged
text of the ranks.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import pytest

from ..._api.launcher import Attempts
from ..._controller.groups import SKIP_GRACE_PERIOD, Group
from ..._controller.launching import GroupScheduler, launch, same_job_for_all
from ..._controller.rank_starter import JobSpec
from ..._model.errors import ProcessException, ProcessStartException
from ..._model.expectations import Exits, Raises
from ..._model.options import Options
from ..._model.verdicts import Rule
from ..._util.unpatched import os
from .. import compat, late_markers
from ..common import FAILED_IN_RANKS, IMPORT_ENVIRON, reject
from ..driver_run import DriverRun
from ..fixture_placement import FixturePlan, PlacementOptions
from ..forwarding import setup_show
from ..forwarding.fixtures import FixturePayload, FixtureProvider
from ..integrations import registry
from ..rank.item_locator import ItemChanges, ItemLocator
from ..rank.job import TestJob, prepare_to_fork
from ..rank.preload_steps import harness_libraries, preload_for
from ..rank.runner import RunnerConfig
from ..settings import settings_of
from . import report_hooks
from .report_merger import MergedResult
from .result_collector import ResultCollector
from .reuse import ReuseManager

__tracebackhide__ = True


class RankRun(DriverRun):
    """The controller's state for one rank test, from its set-up to its teardown."""

    starts_body_in_set_up = True

    def __init__(
        self,
        item: pytest.Function,
        cases: Sequence[Options],
        placement_options: PlacementOptions,
        reuse_manager: ReuseManager | None = None,
        nextitem: pytest.Item | None = None,
        *,
        is_isolated: bool = False,
    ) -> None:
        """Create the run. With a ``reuse_manager``, the test can share ranks with the tests around it.

        ``is_isolated`` is true for an unmarked test that runs in a rank because of ``--mp-isolate``.
        """
        super().__init__(item, cases)
        self._is_isolated = is_isolated
        if is_isolated and self.live_output == "labelled":
            self.live_output = "plain"
        self._reuse_manager = reuse_manager
        self._nextitem = nextitem
        self._placement_options = placement_options
        self._plan: FixturePlan | None = None
        # Markers beyond this count were added during set-up, and must be sent to the ranks.
        self._initial_marker_count = len(item.own_markers)
        self._attempts = Attempts(0)
        self._launch: Callable[[], ResultCollector | None]  # This starts the ranks of one attempt.
        self._groups: list[Group] = []  # Each attempt has one group.
        self._collector: ResultCollector | None = None  # This belongs to the latest attempt.
        self._verdict: MergedResult | None = None  # This stays None if the test simply passes.
        # Each pair holds the exception that was raised for a result, if any, and that result.
        self._delivered: list[tuple[BaseException | None, MergedResult]] = []

    def set_up(self) -> None:
        """Set up the controller's fixtures, launch the ranks, and wait until they have set up their own."""
        item = self.item
        self._collector = self._verdict = None
        plan = self._plan = FixturePlan.of(item, self._placement_options)
        with setup_show.places_shown(plan):
            if item.config.getoption("setupplan", False):
                super().set_up()  # Under --setup-plan, pytest only lists the fixtures.
                return
            provider = FixtureProvider(plan, self.options.packing_method())
            provider.set_up(registry.before_function_fixtures)
        late_markers.check(item)
        self._attempts = Attempts(self.options.retries)
        self._groups = []
        self._launch = functools.partial(self._start_ranks, plan, provider)
        # The ranks' own fixtures are part of a search, which can repeat only what is in pytest's call phase.
        if not self._is_explored():
            self._launch_and_set_up()

    def _is_explored(self) -> bool:
        return self.options.explore is not None and not self.item.config.getoption("setuponly", False)

    def _launch_and_set_up(self) -> None:
        collector = self._launch()
        if collector is not None:
            self.item.addfinalizer(self._tear_down)
            self._await_set_up(collector)

    def _start_ranks(self, plan: FixturePlan, provider: FixtureProvider) -> ResultCollector | None:
        """Launch the ranks of one attempt, and return their collector.

        If they cannot be started, store that failure as the verdict and return None.
        """
        item = self.item
        attempt = len(self._attempts.earlier) + 1
        labels = []
        if len(self._cases) > 1:
            labels.append(self.case_name())
        if attempt > 1:
            labels.append(f"attempt {attempt}")
        suffix = f" ({', '.join(labels)})" if labels else ""
        collector = ResultCollector(plan, suffix, is_isolated=self._is_isolated)
        rules = [Rule(expectation, body_only=True) for expectation in self.options.expectations("")]
        scheduler = (
            self._search_loop(self.options).scheduler_for(self.options) if self._is_explored() else None
        )
        job = self._job(plan, provider, rules, collector)
        listeners = {**provider.listeners, **collector.listeners}
        environ = item.config.stash.get(IMPORT_ENVIRON, None)
        preload = preload_for(item) if self.options.start_method == "forkserver" else None
        job_spec = JobSpec(
            job,
            job.payload.pickled,
            preload,
            harness_libraries(item.fixturenames),
            listeners,
            collector.coverage_merger,
            environ,
            source_files=_source_files(item) if self.options.launcher else (),
        )
        try:
            group = self._launch_group(
                job_spec, rules, scheduler, is_persistent=job.runner_config.keep is not None
            )
        except ProcessStartException as error:
            self._verdict = MergedResult("call", "failed", f"{type(error).__name__}: {error}", error=error)
            return None
        except ValueError as error:
            reject(str(error))
        collector.group = group
        self._collector = collector
        self._groups.append(group)
        return collector

    def _launch_group(
        self,
        job_spec: JobSpec,
        rules: Sequence[Rule],
        scheduler: GroupScheduler | None,
        *,
        is_persistent: bool,
    ) -> Group:
        # The group needs no cleanup scope, because `_tear_down` closes it. Stops are not logged, because the
        # first line of the report says which ranks were stopped.
        options, live_output = self.options, self.live_output
        if self._reuse_manager is None:
            plan = same_job_for_all(job_spec, options, rules)
            return launch(plan, options, live_output, None, logs_stops=False, scheduler=scheduler)
        return self._reuse_manager.ranks.launch(
            job_spec, options, rules, live_output, None, is_persistent=is_persistent, logs_stops=False
        )

    def run_case(self) -> None:
        """Wait until the ranks have ended, and end pytest's call phase with their verdict."""
        if self._is_explored():
            self._launch_and_set_up()
        if self._collector is not None:
            self._finish_attempts()
            self._merge_rank_data(self._collector)
            self._collector.report_body(may_fail=self._verdict is None)
            try:
                self._collector.group.report_findings(may_raise=self._verdict is None)
            except ProcessException as error:
                self._verdict = self._collector.merger().finding(error)
        self._deliver(self._verdict)

    def _merge_rank_data(self, collector: ResultCollector) -> None:
        """Call ``pytest_mp_merge_rank_data``. Its error fails the test, unless a rank has already failed."""
        try:
            collector.merge_rank_data()
        except (Exception, pytest.fail.Exception) as error:
            if self._verdict is None or self._verdict.outcome != "failed":
                self._verdict = None
                raise
            self.item.add_report_section("call", "error of pytest_mp_merge_rank_data", repr(error))

    def around_report_hooks(self) -> contextlib.AbstractContextManager[None]:
        fixtures = self._plan.in_controller if self._plan else []
        names = [fixture.name for fixture in fixtures if fixture.depth == 0]
        return report_hooks.without_rank_fixtures(self.item, names)

    def launch_defaults(self) -> Options:
        """Return the default options for launches that shared fixtures make through ``mp_context``.

        The marker's ``expect``, ``cpus``, ``explore`` and ``launcher`` are left out, since they describe its
        own ranks.
        """
        return replace(self.options, expect=None, cpus=None, explore=None, launcher=None)

    def forget_results(self, keep: BaseException | None) -> None:
        self._delivered = [
            (error, result) for error, result in self._delivered if keep is not None and error is keep
        ]

    def groups(self) -> list[Group]:
        return [*super().groups(), *self._groups]

    def has_failed_without_raising(self) -> bool:
        return self._verdict is not None and self._verdict.outcome == "failed"

    def before_report(self, call: pytest.CallInfo[None]) -> None:
        super().before_report(call)
        collector = self._collector
        error = call.excinfo.value if call.excinfo else None
        # pytest-timeout fails the test from a signal handler, at any point in the controller's code. The
        # ranks are then still running, so stop them as for our own timeout, which collects their stacks.
        if collector is not None and not collector.is_closed and isinstance(error, pytest.fail.Exception):
            collector.group.supervisor.stop(collector.group.ranks, "timeout")
            collector.group.close("cancel")
            self._close_collector(collector)
            self._delivered.append((error, collector.merger().interruption(str(error))))
        if error is None:
            return
        result = self._result_for(error)
        if result is not None:
            # pytest would spend milliseconds rendering the controller's traceback, which `amend_report`
            # discards.
            self._patch.setitem(vars(self.item), "repr_failure", lambda *_, **__: result.longrepr)

    def _result_for(self, raised: BaseException | None) -> MergedResult | None:
        """Return the latest result that was delivered with this exception, or with none if it is None."""
        for error, result in reversed(self._delivered):
            if error is raised:
                return result
        return None

    def amend_report(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        """Put the ranks' merged result, and the reports of earlier attempts, into the controller's report."""
        super().amend_report(call, report)
        if self._collector is not None:
            # The ranks of a search measure simulated time, and only that of one run.
            self._collector.amend_report(report, corrects_duration=self._search is None)
        if report.failed and call.when != "teardown":
            report.sections[:0] = self._attempts.earlier
        raised = call.excinfo.value if call.excinfo else None
        result = self._result_for(raised)
        if result is None or (raised is None and call.when != "call"):
            return
        self.item.stash[FAILED_IN_RANKS] = report
        report.longrepr = result.longrepr
        if self._search is not None and result.when == "setup" and result.outcome == "failed":
            report.when = "setup"
        if result.error is None:
            # pytest has already applied the xfail markers in the ranks, so their outcome is final.
            report.outcome = result.outcome
            vars(report).pop("wasxfail", None)
            if result.wasxfail is not None:
                report.wasxfail = result.wasxfail

    def _job(
        self, plan: FixturePlan, provider: FixtureProvider, rules: Sequence[Rule], collector: ResultCollector
    ) -> TestJob:
        """Build the job that each rank runs."""
        item, reuse_manager = self.item, self._reuse_manager
        payload = self._payload(plan, provider)
        # A new fork rank inherits the item itself. A reused fork rank has inherited all items, and finds this
        # one by its id. Any other rank must collect the test.
        test: pytest.Function | int | ItemLocator = item
        if self.options.start_method != "fork":
            test = ItemLocator.of(item)
        elif reuse_manager and reuse_manager.ranks.has_idle_ranks():
            test = id(item)
        else:
            prepare_to_fork(item.config)
        nested_options = self.options.nested()
        if self._is_isolated:
            # The one rank and its start method are the harness's choice, and not the test's.
            defaults = settings_of(item.config).defaults
            nested_options = replace(
                nested_options, nprocs=defaults.nprocs, start_method=defaults.start_method
            )
        seed = int.from_bytes(os.urandom(8), "big")
        may_raise = [rank for rank, rule in enumerate(rules) if isinstance(rule.expectation, Raises | Exits)]
        keep = None
        if reuse_manager is not None:
            keep = reuse_manager.begin_test(plan, self.options, self.live_output, self._nextitem)
        runner_config = RunnerConfig(
            nested_options,
            self._placement_options,
            seed=seed,
            may_raise=frozenset(may_raise),
            shows_setup=item.config.getoption("setupshow", False),
            sends_records=collector.logs.has_live_handlers,
            keep=keep,
            is_isolated=self._is_isolated,
            may_debug=self._search is None or self._search.may_debug,
        )
        item_changes = None
        if test is not item:
            added_markers = item.own_markers[self._initial_marker_count :]
            item_changes = ItemChanges.of(item, added_markers)
        return TestJob(test, item_changes, payload, runner_config)

    def _payload(self, plan: FixturePlan, provider: FixtureProvider) -> FixturePayload:
        """Pack the fixture values and patches that the ranks need.

        Reused ranks get only what they do not have yet. If that cannot be pickled under ``fork``, they are
        shut down, so that new ranks can inherit it.
        """
        reuse_manager = self._reuse_manager
        payload = None
        if reuse_manager is not None:
            reuse_manager.prepare(self.item)
            if reuse_manager.ranks.has_idle_ranks():
                payload = provider.pack(reuse_manager.missing(plan), reuse_manager.held_changes)
                if payload is None:
                    reuse_manager.shut_down()
        if payload is None and self.options.start_method != "fork":
            payload = provider.pack(plan.sent)
        if payload is None:
            payload = provider.inherited_payload()
        if reuse_manager is not None:
            reuse_manager.held_changes = payload.changes.in_force
        return payload

    def _await_set_up(self, collector: ResultCollector) -> None:
        """Wait until all ranks have set up their fixtures, and raise any error or skip of that phase."""
        group = collector.group
        with _cancel_on_error(group):
            group.supervisor.run_until(lambda: collector.all_set_up() or group.is_decided())
        has_no_body = self.item.config.getoption("setuponly", False)
        if has_no_body or not collector.all_set_up():
            collector = self._finish_attempts()
        collector.report_set_up()
        if self._verdict is not None and (has_no_body or self._verdict.when == "setup"):
            self._deliver(self._verdict)

    def _finish_attempts(self) -> ResultCollector:
        """Run the ranks to their end, retry after a timeout if allowed, and return the last collector."""
        collector = self._collector
        assert collector is not None
        while not collector.is_closed:
            self._finish_attempt(collector)
            verdict = self._verdict
            if verdict is not None and self._attempts.has_more() and collector.has_only_timed_out():
                collector.group.report_findings(may_raise=False)
                self._attempts.try_again(str(verdict.error or verdict.longrepr))
                next_collector = self._launch()
                if next_collector is not None:
                    collector = next_collector
        return collector

    def _finish_attempt(self, collector: ResultCollector) -> None:
        """Run the ranks of one attempt to their end, close their group, and store the verdict."""
        with _cancel_on_error(collector.group):
            collector.group.run_to_end(grace_period=self._grace_period())
        collector.group.close()
        self._close_collector(collector)
        verdict = self._verdict = collector.verdict()
        if self._reuse_manager is not None:
            is_clean = verdict is None or (verdict.outcome != "failed" and verdict.wasxfail is None)
            if is_clean:
                is_clean = collector.merger().teardown_error(has_failed=False) is None
            self._reuse_manager.last_test_was_clean = is_clean

    def _grace_period(self) -> float:
        """Return how long the other ranks may keep running after one rank has failed.

        Under ``xfail(raises=...)`` there is a minimum. Without it, one rank's expected failure could stop
        another rank just before that rank fails in an unexpected way.
        """
        has_xfail_raises = any(mark.kwargs.get("raises") for mark in self.item.iter_markers("xfail"))
        return max(self.options.grace_period, SKIP_GRACE_PERIOD if has_xfail_raises else 0)

    def _close_collector(self, collector: ResultCollector) -> None:
        if not collector.is_closed:
            self.show_output(collector.group, collector.suffix)
            collector.close()

    def _tear_down(self) -> None:
        """Stop any ranks that are still running, and raise the error of the ranks' teardown, if any."""
        collector = self._collector
        assert collector is not None
        was_cut_short = not collector.is_closed
        collector.group.close("cancel")
        self._close_collector(collector)
        collector.report_teardown()
        collector.group.report_findings(may_raise=False)
        collector.group.shrink_output()
        if not was_cut_short:
            self._deliver(collector.merger().teardown_error(has_failed=self._verdict is not None))

    def _deliver(self, result: MergedResult | None) -> None:
        """End the current phase as the ranks ended it, by raising the exception that other plugins expect.

        ``amend_report`` later puts the result's text into the report.
        """
        if result is not None:
            error = result.exception()
            self._delivered.append((error, result))
            if error is not None:
                raise error


@contextlib.contextmanager
def _cancel_on_error(group: Group) -> Iterator[None]:
    """Cancel the group at once if the block raises an exception.

    This cannot be left to the test's teardown. After Ctrl-C, pytest tears nothing down until it has printed
    its summary.
    """
    try:
        yield
    except pytest.fail.Exception:
        # pytest makes the report next, and `before_report` needs running ranks to get their stacks.
        raise
    except BaseException:
        group.close("cancel")
        raise


def _source_files(item: pytest.Function) -> list[str]:
    return [str(item.path), *(str(conftest.__file__) for conftest in compat.conftests(item))]
