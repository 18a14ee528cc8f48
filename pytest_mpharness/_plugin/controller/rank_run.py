"""The controller's side of a rank test. The ranks run freely, and its phases wait on theirs."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import pytest

from ..._api.launcher import Attempts
from ..._controller.groups import SKIP_GRACE_PERIOD, Group
from ..._controller.launching import launch, same_job_for_all
from ..._controller.rank_starter import JobSpec
from ..._model.errors import ProcessException, ProcessStartException
from ..._model.expectations import Exits, Raises
from ..._model.options import Options
from ..._model.verdicts import Rule
from ..._util.unpatched import os
from .. import late_markers
from ..common import FAILED_IN_RANKS, IMPORT_ENVIRON, reject
from ..driver_run import DriverRun
from ..fixture_placement import FixturePlan, PlacementOptions
from ..forwarding import setup_show
from ..forwarding.fixtures import FixturePayload, FixtureProvider
from ..integrations import registry
from ..rank.item_locator import ItemChanges, ItemLocator
from ..rank.job import TestJob, prepare_to_fork
from ..rank.preload_steps import preload_for
from ..rank.runner import RunnerConfig
from . import report_hooks
from .report_merger import MergedResult
from .result_collector import ResultCollector
from .reuse import ReuseManager

__tracebackhide__ = True


class RankRun(DriverRun):
    def __init__(
        self,
        item: pytest.Function,
        cases: Sequence[Options],
        placement_options: PlacementOptions,
        reuse_manager: ReuseManager | None = None,
        nextitem: pytest.Item | None = None,
    ) -> None:
        """With a ``reuse_manager``, it shares its ranks with the tests around it."""
        super().__init__(item, cases)
        self._reuse_manager, self._nextitem = reuse_manager, nextitem
        self._placement_options = placement_options
        self._plan: FixturePlan | None = None
        self._collected_marks = len(item.own_markers)
        self._attempts = Attempts(0)
        self._launch: Callable[[], ResultCollector | None]
        self._groups: list[Group] = []  # one for each attempt
        self._collector: ResultCollector | None = None
        self._verdict: MergedResult | None = None
        self._delivered: list[tuple[BaseException | None, MergedResult]] = []  # what was raised for each

    def set_up(self) -> None:
        item = self.item
        self._collector = self._verdict = None
        plan = self._plan = FixturePlan(item, self._placement_options)
        with setup_show.places_shown(plan):
            if item.config.getoption("setupplan", False):
                super().set_up()  # which runs no fixture
                return
            provider = FixtureProvider(plan, self.options.start_method)
            provider.set_up(registry.before_function_fixtures)
        late_markers.check(item)
        self._attempts, self._groups = Attempts(self.options.retries), []
        self._launch = functools.partial(self._start_ranks, plan, provider)
        if collector := self._launch():
            item.addfinalizer(self._tear_down)
            self._await_set_up(collector)

    def _start_ranks(self, plan: FixturePlan, provider: FixtureProvider) -> ResultCollector | None:
        item, attempt = self.item, len(self._attempts.earlier) + 1
        labels = [self.case_name()] * (len(self._cases) > 1) + [f"attempt {attempt}"] * (attempt > 1)
        collector = ResultCollector(plan, f" ({', '.join(labels)})" if labels else "")
        rules = [Rule(expectation, body_only=True) for expectation in self.options.expectations("")]
        job = self._job(plan, provider, rules, collector)
        listeners = {**provider.listeners, **collector.listeners}
        environ = item.config.stash.get(IMPORT_ENVIRON, None)
        preload = preload_for(item) if self.options.start_method == "forkserver" else None
        job_spec = JobSpec(
            job, job.payload.pickled, preload, _warm(item), listeners, collector.coverage_merger, environ
        )
        try:
            group = self._launch_group(job_spec, rules, is_persistent=job.runner_config.keep is not None)
        except ProcessStartException as error:
            self._verdict = MergedResult("call", "failed", f"{type(error).__name__}: {error}", error=error)
            return None
        except ValueError as error:
            reject(str(error))
        collector.group, self._collector = group, collector
        self._groups.append(group)
        return collector

    def _launch_group(self, job_spec: JobSpec, rules: Sequence[Rule], *, is_persistent: bool) -> Group:
        # There is no scope, because `_tear_down` closes the group. The report's first line says who was stopped.
        options, live_output = self.options, self.live_output
        if self._reuse_manager is None:
            return launch(
                same_job_for_all(job_spec, options, rules), options, live_output, None, logs_stops=False
            )
        return self._reuse_manager.ranks.launch(
            job_spec, options, rules, live_output, None, is_persistent=is_persistent, logs_stops=False
        )

    def run_case(self) -> None:
        if self._collector is not None:
            self._settle()
            self._merge_rank_data(self._collector)
            self._collector.report_body(may_fail=self._verdict is None)
            try:
                self._collector.group.report_findings(may_raise=self._verdict is None)
            except ProcessException as error:
                self._verdict = self._collector.merger().leak(error)
        self._deliver(self._verdict)

    def _merge_rank_data(self, collector: ResultCollector) -> None:
        try:
            collector.merge_rank_data()
        except (Exception, pytest.fail.Exception) as error:
            if self._verdict is None or self._verdict.outcome != "failed":
                self._verdict = None
                raise
            self.item.add_report_section("call", "error of pytest_mp_merge_rank_data", repr(error))

    def around_report_hooks(self) -> contextlib.AbstractContextManager[None]:
        fixtures = self._plan.in_controller if self._plan else []
        return report_hooks.without_rank_fixtures(self.item, [f.name for f in fixtures if f.depth == 0])

    def launch_defaults(self) -> Options:
        """For shared fixtures. The marker's expectations and CPUs are for the test's ranks."""
        return replace(self.options, expect=None, cpus=None)

    def groups(self) -> list[Group]:
        return [*super().groups(), *self._groups]

    def has_failed_quietly(self) -> bool:
        return self._verdict is not None and self._verdict.outcome == "failed"

    def before_report(self, call: pytest.CallInfo[None]) -> None:
        super().before_report(call)
        collector, error = self._collector, call.excinfo.value if call.excinfo else None
        # pytest-timeout fails the test from a signal handler, wherever the controller is.
        if collector is not None and not collector.is_closed and isinstance(error, pytest.fail.Exception):
            collector.group.supervisor.stop(collector.group.ranks, "timeout")
            collector.group.close("cancel")
            self._close(collector)
            self._delivered.append((error, collector.merger().interruption(str(error))))
        if error is not None and (result := self._result_for(error)):
            # pytest would take milliseconds to render the controller's frames, which nobody will see.
            self._patch.setitem(vars(self.item), "repr_failure", lambda *_, **__: result.longrepr)

    def _result_for(self, raised: BaseException | None) -> MergedResult | None:
        return next((result for error, result in reversed(self._delivered) if error is raised), None)

    def amend_report(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        super().amend_report(call, report)
        if self._collector is not None:
            self._collector.amend_report(report)
        if report.failed and call.when != "teardown":
            report.sections[:0] = self._attempts.earlier
        raised = call.excinfo.value if call.excinfo else None
        result = self._result_for(raised)
        if result is None or (raised is None and call.when != "call"):
            return
        self.item.stash[FAILED_IN_RANKS] = report
        report.longrepr = result.longrepr
        if result.error is None:
            report.outcome = result.outcome
            vars(report).pop("wasxfail", None)
            if result.wasxfail is not None:
                report.wasxfail = result.wasxfail

    def _job(
        self, plan: FixturePlan, provider: FixtureProvider, rules: Sequence[Rule], collector: ResultCollector
    ) -> TestJob:
        item, reuse_manager = self.item, self._reuse_manager
        payload = self._payload(plan, provider)
        test: pytest.Function | int | ItemLocator = item
        if self.options.start_method != "fork":
            test = ItemLocator.of(item)
        elif reuse_manager and reuse_manager.ranks.has_idle_ranks():
            test = id(item)
        else:
            prepare_to_fork(item.config)
        runner_config = RunnerConfig(
            self.options.nested(),
            self._placement_options,
            seed=int.from_bytes(os.urandom(8), "big"),
            may_raise=frozenset(i for i, r in enumerate(rules) if isinstance(r.expectation, Raises | Exits)),
            shows_setup=item.config.getoption("setupshow", False),
            sends_records=collector.logs.has_outlets,
            keep=reuse_manager.begin_test(plan, self.options, self.live_output, self._nextitem)
            if reuse_manager
            else None,
        )
        item_changes = (
            None if test is item else ItemChanges.of(item, item.own_markers[self._collected_marks :])
        )
        return TestJob(test, item_changes, payload, runner_config)

    def _payload(self, plan: FixturePlan, provider: FixtureProvider) -> FixturePayload:
        reuse_manager, payload = self._reuse_manager, None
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
        group = collector.group
        with _cancelling(group):
            group.supervisor.run_until(lambda: collector.all_set_up() or group.is_decided())
        has_no_body = self.item.config.getoption("setuponly", False)
        if has_no_body or not collector.all_set_up():
            collector = self._settle()
        collector.report_set_up()
        if self._verdict is not None and (has_no_body or self._verdict.when == "setup"):
            self._deliver(self._verdict)

    def _settle(self) -> ResultCollector:
        """Returns that of the last attempt."""
        collector = self._collector
        assert collector is not None
        while not collector.is_closed:
            self._settle_attempt(collector)
            if (verdict := self._verdict) and self._attempts.has_more() and collector.has_only_timed_out():
                collector.group.report_findings(may_raise=False)
                self._attempts.try_again(str(verdict.error or verdict.longrepr))
                collector = self._launch() or collector
        return collector

    def _settle_attempt(self, collector: ResultCollector) -> None:
        with _cancelling(collector.group):
            collector.group.run_to_end(grace_period=self._grace_period())
        collector.group.close()
        self._close(collector)
        verdict = self._verdict = collector.verdict()
        if self._reuse_manager is not None:
            is_clean = verdict is None or (verdict.outcome != "failed" and verdict.wasxfail is None)
            self._reuse_manager.last_test_was_clean = is_clean and not collector.merger().teardown_error(
                has_failed=False
            )

    def _grace_period(self) -> float:
        """Under ``xfail(raises=...)`` one rank's expected failure must not cut off another's real one."""
        is_picky = any(mark.kwargs.get("raises") for mark in self.item.iter_markers("xfail"))
        return max(self.options.grace_period, SKIP_GRACE_PERIOD if is_picky else 0)

    def _close(self, collector: ResultCollector) -> None:
        if not collector.is_closed:
            self.show_output(collector.group, collector.suffix)
            collector.close()

    def _tear_down(self) -> None:
        collector = self._collector
        assert collector is not None
        was_cut_short = not collector.is_closed
        collector.group.close("cancel")
        self._close(collector)
        collector.report_teardown()
        collector.group.report_findings(may_raise=False)
        collector.group.shrink_output()
        if not was_cut_short:
            self._deliver(collector.merger().teardown_error(has_failed=self._verdict is not None))

    def _deliver(self, result: MergedResult | None) -> None:
        """End the phase as the ranks did, for plugins to see. ``amend_report`` puts in the words."""
        if result is not None:
            error = result.exception()
            self._delivered.append((error, result))
            if error is not None:
                raise error


@contextlib.contextmanager
def _cancelling(group: Group) -> Iterator[None]:
    """After Ctrl-C pytest tears nothing down until it has printed its summary."""
    try:
        yield
    except pytest.fail.Exception:
        raise  # its report follows at once, and wants the ranks' stacks
    except BaseException:
        group.close("cancel")
        raise


def _warm(item: pytest.Function) -> list[str]:
    """What a template imports for the ranks."""
    wants_torch = "mp_torch" in item.fixturenames and importlib.util.find_spec("torch") is not None
    return [TestJob.__module__, *["torch.distributed"] * wants_torch]
