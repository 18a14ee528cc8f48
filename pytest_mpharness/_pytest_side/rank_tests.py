"""The controller's side of a rank test. The ranks run freely, and its phases wait on theirs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import pytest

from .._core.errors import ProcessStartException
from .._core.groups import Group
from .._core.launching import Work, launch
from .._core.options import Options
from .._core.templates import Preload
from .._core.travel import Parcel, Unsendable
from .._core.verdicts import Rule
from . import internals
from .keys import IMPORT_ENVIRON
from .merging import Merger, Result
from .phases import Phase, SessionExit
from .placement import Placement, describe_fixture, place
from .refusals import refuse
from .runs import Run
from .sessions import Address
from .worker import TestJob

__tracebackhide__ = True


class RankRun(Run):
    def __init__(self, item: pytest.Function, cases: Sequence[Options]) -> None:
        super().__init__(item, cases)
        self._group: Group | None = None
        self._merger: Merger | None = None
        self._verdict: Result | None = None
        self._raised: tuple[BaseException, Result] | None = None

    def set_up(self) -> None:
        self._group = self._merger = self._verdict = None
        if self.item.config.getoption("setupplan", False):
            self._set_up_own_fixtures()
            return
        work = self._prepare()
        rules = [Rule(expectation, body_only=True) for expectation in self.options.expectations("")]
        try:
            group = self._group = launch(work, self.options, rules, self.echo)
        except ProcessStartException as error:
            self._verdict = Result("call", "failed", f"{type(error).__name__}: {error}", error=error)
            return
        except ValueError as error:
            refuse(str(error))
        group.logs_stops = False  # the report's first line says it
        self.item.addfinalizer(self._tear_down)
        with _cancelling(group):
            group.supervisor.run_until(lambda: group.is_decided() or group.all_started())
        if group.is_decided():
            self._settle(group)
            if self._verdict is not None and self._verdict.when == "setup":
                self._deliver(self._verdict)

    def run_case(self) -> None:
        if self._group is not None:
            self._settle(self._group)
        self._deliver(self._verdict)

    def amend_report(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        super().amend_report(call, report)
        if self._raised is None or call.excinfo is None or call.excinfo.value is not self._raised[0]:
            return
        result = self._raised[1]
        report.longrepr = result.longrepr
        if result.error is None:
            report.outcome = result.outcome
            vars(report).pop("wasxfail", None)
            if result.wasxfail is not None:
                report.wasxfail = result.wasxfail

    def _set_up_own_fixtures(self) -> Placement:
        placement = place(self.item)
        for name in placement.in_controller:
            self.item.funcargs[name] = internals.fixture_value(self.item, name)
        internals.set_up_without_fixtures(self.item)
        return placement

    def _prepare(self) -> Work:
        item, method = self.item, self.options.start_method
        placement = self._set_up_own_fixtures()
        values = {name: item.funcargs[name] for name in placement.sent}
        try:
            parcel = Parcel.pack(values, method)
        except Unsendable as error:
            subject = describe_fixture(item, error.label) if error.label in values else error.label
            refuse(
                f"{subject} cannot be sent to {method} ranks: {error.explanation}.\n"
                "Give it function scope to build one in each rank, or have it return plain data."
            )

        uses_base_temp = "tmp_path_factory" in item.fixturenames or item.config.getoption("basetemp", None)
        base_temp = internals.base_temp(item.config) if uses_base_temp else None
        address = Address.of(item)
        test = item if method == "fork" else address
        run_body = not item.config.getoption("setuponly", False)
        job = TestJob(test, self.options.nested(), placement, parcel, base_temp, run_body)
        environ = item.config.stash.get(IMPORT_ENVIRON, None)
        preload = Preload(address.invocation, {str(item.path): None}, address.collect, environ)
        return Work(job, parcel, preload, warm=[TestJob.__module__])

    def _settle(self, group: Group) -> None:
        if self._merger is not None:
            return
        with _cancelling(group):
            group.settle()
        phases = {
            rank.history.rank: [note for note in rank.notes if isinstance(note, Phase)]
            for rank in group.ranks
        }
        location = str(self.item.path), (self.item.location[1] or 0) + 1
        self._merger = Merger(group.histories, phases, self.options.timeout, location)
        self._verdict = self._merger.verdict(group.failures())
        suffix = f" ({self.case_name()})" if len(self._cases) > 1 else ""
        self.show_output(group, suffix)
        for rank, its_phases in phases.items():
            logs = "\n".join(filter(None, (phase.logs for phase in its_phases)))
            self.item.add_report_section(f"rank {rank}{suffix}", "log", logs)
        for note in (note for rank in group.ranks for note in rank.notes):
            if isinstance(note, SessionExit):
                pytest.exit(note.reason, note.returncode)

    def _tear_down(self) -> None:
        group = self._group
        assert group is not None
        try:
            if self.item.config.getoption("setuponly", False):
                self._settle(group)
        finally:
            group.close("cancel")
        if self._merger is not None:
            self._deliver(self._merger.teardown_error())

    def _deliver(self, result: Result | None) -> None:
        """Raise, so that pytest and plugins see the phase end badly. ``amend_report`` puts in the words."""
        if result is None:
            return
        error: BaseException
        if result.error is not None:
            error = result.error
        elif result.outcome == "skipped" and result.wasxfail is None:
            error = pytest.skip.Exception(str(result.longrepr))
        else:
            error = pytest.fail.Exception(str(result.longrepr), pytrace=False)
        self._raised = error, result
        raise error


@contextlib.contextmanager
def _cancelling(group: Group) -> Iterator[None]:
    """After Ctrl-C pytest tears nothing down until it has printed its summary."""
    try:
        yield
    except BaseException:
        group.close("cancel")
        raise
