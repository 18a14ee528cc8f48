"""The controller's side of a rank test. The ranks run freely, and its phases wait on theirs."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import pytest

from ... import _host as host
from ..._api.launcher import Attempts
from ..._api.process_group import ProcessGroup
from ..._controller.groups import WITHDRAWAL_GRACE, Group
from ..._controller.launching import Work, launch
from ..._model.errors import ProcessException, ProcessStartException
from ..._model.expectations import Exits, Raises
from ..._model.options import Options
from ..._model.verdicts import Rule
from ..._util.unpatched import os
from .. import late_markers
from ..common import FAILED_IN_RANKS, IMPORT_ENVIRON, refuse
from ..driver_run import Run
from ..fixture_placement import Choices, Placement
from ..forwarding import setup_show
from ..forwarding.fixtures import Cargo, Supplier
from ..integrations import registry
from ..rank.item_locator import Additions, Address
from ..rank.job import TestJob, prepare_to_fork
from ..rank.preload_steps import preload_for
from ..rank.runner import Brief
from . import report_hooks
from .report_merger import Result
from .result_collector import Gathering
from .reuse import Keeper

__tracebackhide__ = True


class RankRun(Run):
    def __init__(
        self,
        item: pytest.Function,
        cases: Sequence[Options],
        choices: Choices,
        keeper: Keeper | None = None,
        nextitem: pytest.Item | None = None,
    ) -> None:
        """With a ``keeper``, it shares its ranks with the tests around it."""
        super().__init__(item, cases)
        self._keeper, self._nextitem = keeper, nextitem
        self._choices = choices
        self._placement: Placement | None = None
        self._collected_marks = len(item.own_markers)
        self._attempts = Attempts(0)
        self._launch: Callable[[], Gathering | None]
        self._groups: list[Group] = []  # one for each attempt
        self._gathering: Gathering | None = None
        self._verdict: Result | None = None
        self._delivered: list[tuple[BaseException | None, Result]] = []  # what was raised for each

    def set_up(self) -> None:
        item = self.item
        self._gathering = self._verdict = None
        placement = self._placement = Placement(item, self._choices)
        with setup_show.places_shown(placement):
            if item.config.getoption("setupplan", False):
                super().set_up()  # which runs no fixture
                return
            supplier = Supplier(placement, self.options.start_method)
            supplier.set_up(registry.before_function_fixtures)
        late_markers.check(item)
        self._attempts, self._groups = Attempts(self.options.retries), []
        self._launch = functools.partial(self._start_ranks, placement, supplier)
        if gathering := self._launch():
            item.addfinalizer(self._tear_down)
            self._await_set_up(gathering)

    def _start_ranks(self, placement: Placement, supplier: Supplier) -> Gathering | None:
        item, attempt = self.item, len(self._attempts.earlier) + 1
        labels = [self.case_name()] * (len(self._cases) > 1) + [f"attempt {attempt}"] * (attempt > 1)
        gathering = Gathering(placement, f" ({', '.join(labels)})" if labels else "")
        rules = [Rule(expectation, body_only=True) for expectation in self.options.expectations("")]
        job = self._job(placement, supplier, rules, gathering)
        listeners = {**supplier.listeners, **gathering.listeners}
        environ = item.config.stash.get(IMPORT_ENVIRON, None)
        preload = preload_for(item) if self.options.start_method == "forkserver" else None
        work = Work(job, job.cargo.parcel, preload, _warm(item), listeners, gathering.meter, environ)
        try:
            if self._keeper is None:
                group = launch(work, self.options, rules, self.echo)
            else:
                group = self._keeper.crew.launch(
                    work, self.options, rules, self.echo, lasts=bool(job.brief.stay)
                )
        except ProcessStartException as error:
            self._verdict = Result("call", "failed", f"{type(error).__name__}: {error}", error=error)
            return None
        except ValueError as error:
            refuse(str(error))
        group.logs_stops = False  # the report's first line says it
        group.when_finished = lambda: host.current.group_finished(ProcessGroup(group))
        gathering.group, self._gathering = group, gathering
        self._groups.append(group)
        return gathering

    def run_case(self) -> None:
        if self._gathering is not None:
            self._settle()
            self._merge_rank_data(self._gathering)
            self._gathering.report_body(may_fail=self._verdict is None)
            try:
                self._gathering.group.report_findings(may_raise=self._verdict is None)
            except ProcessException as error:
                self._verdict = self._gathering.merger().leak(error)
        self._deliver(self._verdict)

    def _merge_rank_data(self, gathering: Gathering) -> None:
        try:
            gathering.merge_rank_data()
        except (Exception, pytest.fail.Exception) as error:
            if self._verdict is None or self._verdict.outcome != "failed":
                self._verdict = None
                raise
            self.item.add_report_section("call", "error of pytest_mp_merge_rank_data", repr(error))

    def around_report_hooks(self) -> contextlib.AbstractContextManager[None]:
        fixtures = self._placement.in_controller if self._placement else []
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
        gathering, error = self._gathering, call.excinfo.value if call.excinfo else None
        # pytest-timeout fails the test from a signal handler, wherever the controller is.
        if gathering is not None and not gathering.is_closed and isinstance(error, pytest.fail.Exception):
            gathering.group.supervisor.stop(gathering.group.ranks, "timeout")
            gathering.group.close("cancel")
            self._close(gathering)
            self._delivered.append((error, gathering.merger().interruption(str(error))))
        if error is not None and (result := self._result_for(error)):
            # pytest would take milliseconds to render the controller's frames, which nobody will see.
            self._patch.setitem(vars(self.item), "repr_failure", lambda *_, **__: result.longrepr)

    def _result_for(self, raised: BaseException | None) -> Result | None:
        return next((result for error, result in reversed(self._delivered) if error is raised), None)

    def amend_report(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        super().amend_report(call, report)
        if self._gathering is not None:
            self._gathering.amend_report(report)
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
        self, placement: Placement, supplier: Supplier, rules: Sequence[Rule], gathering: Gathering
    ) -> TestJob:
        item, keeper = self.item, self._keeper
        cargo = self._cargo(placement, supplier)
        test: pytest.Function | int | Address = item
        if self.options.start_method != "fork":
            test = Address.of(item)
        elif keeper and keeper.crew.is_resting():
            test = id(item)
        else:
            prepare_to_fork(item.config)
        brief = Brief(
            self.options.nested(),
            self._choices,
            seed=int.from_bytes(os.urandom(8), "big"),
            may_raise=frozenset(i for i, r in enumerate(rules) if isinstance(r.expectation, Raises | Exits)),
            shows_setup=item.config.getoption("setupshow", False),
            sends_records=gathering.logs.has_outlets,
            stay=keeper.book(placement, self.options, self.echo, self._nextitem) if keeper else None,
        )
        additions = None if test is item else Additions.of(item, item.own_markers[self._collected_marks :])
        return TestJob(test, additions, cargo, brief)

    def _cargo(self, placement: Placement, supplier: Supplier) -> Cargo:
        keeper, cargo = self._keeper, None
        if keeper is not None:
            keeper.prepare(self.item)
            if keeper.crew.is_resting():
                cargo = supplier.pack(keeper.missing(placement), keeper.held_changes)
                if cargo is None:
                    keeper.retire()
        if cargo is None and self.options.start_method != "fork":
            cargo = supplier.pack(placement.sent)
        if cargo is None:
            cargo = supplier.inherited_cargo()
        if keeper is not None:
            keeper.held_changes = cargo.changes.in_force
        return cargo

    def _await_set_up(self, gathering: Gathering) -> None:
        group = gathering.group
        with _cancelling(group):
            group.supervisor.run_until(lambda: gathering.all_set_up() or group.is_decided())
        has_no_body = self.item.config.getoption("setuponly", False)
        if has_no_body or not gathering.all_set_up():
            gathering = self._settle()
        gathering.report_set_up()
        if self._verdict is not None and (has_no_body or self._verdict.when == "setup"):
            self._deliver(self._verdict)

    def _settle(self) -> Gathering:
        """Returns that of the last attempt."""
        gathering = self._gathering
        assert gathering is not None
        while not gathering.is_closed:
            self._settle_attempt(gathering)
            if (verdict := self._verdict) and self._attempts.has_more() and gathering.has_only_timed_out():
                gathering.group.report_findings(may_raise=False)
                self._attempts.try_again(str(verdict.error or verdict.longrepr))
                gathering = self._launch() or gathering
        return gathering

    def _settle_attempt(self, gathering: Gathering) -> None:
        with _cancelling(gathering.group):
            gathering.group.settle(grace_period=self._grace_period())
        gathering.group.close()
        self._close(gathering)
        verdict = self._verdict = gathering.verdict()
        if self._keeper is not None:
            is_clean = verdict is None or (verdict.outcome != "failed" and verdict.wasxfail is None)
            self._keeper.is_sound = is_clean and not gathering.merger().teardown_error(has_failed=False)

    def _grace_period(self) -> float:
        """Under ``xfail(raises=...)`` one rank's expected failure must not cut off another's real one."""
        is_picky = any(mark.kwargs.get("raises") for mark in self.item.iter_markers("xfail"))
        return max(self.options.grace_period, WITHDRAWAL_GRACE if is_picky else 0)

    def _close(self, gathering: Gathering) -> None:
        if not gathering.is_closed:
            self.show_output(gathering.group, gathering.suffix)
            gathering.close()

    def _tear_down(self) -> None:
        gathering = self._gathering
        assert gathering is not None
        was_cut_short = not gathering.is_closed
        gathering.group.close("cancel")
        self._close(gathering)
        gathering.report_teardown()
        gathering.group.report_findings(may_raise=False)
        gathering.group.shrink_output()
        if not was_cut_short:
            self._deliver(gathering.merger().teardown_error(has_failed=self._verdict is not None))

    def _deliver(self, result: Result | None) -> None:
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
