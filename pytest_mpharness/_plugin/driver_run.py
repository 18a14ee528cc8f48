"""A test that uses the harness, on its way through its cases. As it stands, a driver test.

Lets a test's run have its say in the test's reports. A session with no such test is spared the hook.
"""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Callable, Generator, Iterator, Sequence

import pytest

from .._api.context import Context
from .._api.launcher import Launcher
from .._controller.cleanup_scope import CleanupScope
from .._controller.groups import Group
from .._controller.output import LiveOutput
from .._model.errors import ProcessException
from .._model.options import Options
from . import compat, notes, pytest_version
from .common import IMPORT_ENVIRON, TEST_SCOPE, InvalidTest
from .driver_timeout import BodyLimit, SetUpLimit

__tracebackhide__ = True

_LIVE = ("no", "tee-sys")
_SKIPS_AND_XFAILS = (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)


class DriverRun:
    """It stands in for the item's ``setup`` and ``runtest``, so pytest's own protocol goes on around it."""

    def __init__(
        self,
        item: pytest.Function,
        cases: Sequence[Options],
        *,
        must_launch: bool = False,
        is_bounded: bool = False,
    ) -> None:
        self.item = item
        self.options = cases[0]
        self.live_output: LiveOutput = (
            "labelled" if item.config.getoption("capture", "no") in _LIVE else "off"
        )
        self.may_raise = False  # an expectation may excuse its failure, and drop that report
        self._cases = cases
        self._must_launch = must_launch
        self._is_bounded = is_bounded
        self._limit: BodyLimit | None = None
        self._scope = CleanupScope()
        self._groups_shown = 0
        self._is_between_cases = False
        self._set_up, self._run_body = item.setup, item.runtest
        self._patch = pytest.MonkeyPatch()

    def wrap_item(self) -> None:
        self._patch.setitem(vars(self.item), "setup", self.set_up)
        self._patch.setitem(vars(self.item), "runtest", self._runtest)

    def restore_item(self) -> None:
        self._patch.undo()
        for group in self._scope.groups:
            group.shrink_output()

    def set_up(self) -> None:
        self._run_in_time(self._set_up, SetUpLimit)

    def run_case(self) -> None:
        from_fixtures = len(self._scope.groups)
        self._run_in_time(self._run_body, BodyLimit)
        if recorded := compat.unittest_errors(self.item):
            if len(recorded) == 1 and isinstance(recorded[0].value, _SKIPS_AND_XFAILS):
                raise recorded.pop().value
            return
        # A fixture may join its own groups in its teardown. Nobody will join the body's.
        if failure := next(_unseen_failures(self._scope.groups[from_fixtures:]), None):
            raise failure
        if self._must_launch and self._scope.is_unused() and self.item.stash[TEST_SCOPE].is_unused():
            message = (
                f"{self.item.name} is a driver test, so its body ran once, but it started no process. "
                "To run the body in every rank, mark it @pytest.mark.mp(driver=False)."
            )
            self.item.warn(pytest.PytestWarning(message))

    def context(self) -> Iterator[Context]:
        """The ``mp_context`` fixture."""
        scope = self._scope = CleanupScope()
        environ = self.item.config.stash.get(IMPORT_ENVIRON, None)
        yield Context(Launcher(self.launch_defaults(), scope, self.live_output, environ))
        scope.close()
        failure = next(_unseen_failures(scope.groups), None)
        scope.report_findings(may_raise=failure is None)
        if failure:
            raise failure

    def launch_defaults(self) -> Options:
        return self.options

    def groups(self) -> list[Group]:
        return self._scope.groups

    def has_failed_quietly(self) -> bool:
        """Whether the case has failed, though it raised nothing."""
        return bool(compat.unittest_errors(self.item))

    def around_report_hooks(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def before_report(self, call: pytest.CallInfo[None]) -> None:
        if call.when != "setup" or call.excinfo is not None:
            for group in self._scope.groups[self._groups_shown :]:
                self._groups_shown += 1
                suffix = f" of launch {self._groups_shown}" if len(self._scope.groups) > 1 else ""
                self.show_output(group, suffix)

    def amend_report(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        if self._limit is not None:
            self._limit.amend_report(self.item, call, report)
        if self._is_between_cases and call.when == "call":
            report.when = "setup"  # a fixture's error is an error in any case, and not only in the first
        if report.failed and len(self._cases) > 1:
            report.sections.insert(0, ("Failing case", self.case_name()))
        if report.failed:
            if notes := [note for group in self.groups() if (note := group.log_note())]:
                report.sections.append(("Logs", "\n".join(notes)))
            # The test's own failure, such as an empty queue, may only follow from a rank's.
            for failure in () if self.may_raise else _unseen_failures(self._scope.groups):
                text = f"{failure}\n\n{failure.__cause__ or ''}".rstrip()
                report.sections.insert(0, ("Failure of a group that was not joined", text))

    def make_sendable(self, report: pytest.TestReport) -> None:
        """A rank's text may hold an undecodable file name, on which xdist would end the session."""
        report.longrepr = compat.make_encodable(report.longrepr)
        report.sections = compat.make_encodable(report.sections)

    def show_output(self, group: Group, suffix: str = "") -> None:
        if self.live_output != "off":
            return
        for rank in group.ranks:
            for name, stream in (("stdout", rank.stdout), ("stderr", rank.stderr)):
                self.item.add_report_section(f"rank {rank.record.rank}{suffix}", name, stream.excerpt())

    def case_name(self) -> str:
        return f"start_method={self.options.start_method}, nprocs={self.options.nprocs}"

    def _run_in_time(self, code: Callable[[], object], kind: type[BodyLimit]) -> None:
        if not self._is_bounded or self.options.timeout is None:
            code()
            return
        limit = self._limit = kind(self.options, lambda: [self._scope, self.item.stash[TEST_SCOPE]])
        try:
            limit.run(code)
        except BaseException as error:
            if limit.interruption is None or isinstance(error, KeyboardInterrupt | pytest.exit.Exception):
                raise
        if limit.interruption is not None:  # whatever the code has made of it
            compat.unittest_errors(self.item).clear()
            raise limit.verdict()

    def _runtest(self) -> None:
        with pytest_version.checked():
            self._run_cases()

    def _run_cases(self) -> None:
        """The first failure ends the test. An xfail outranks a pass, and a skip needs every case."""
        by_case: list[BaseException | None] = []  # by case
        for options in self._cases:
            if by_case and not compat.end_case(self.item):
                break
            self.options = options
            by_case.append(self._run_next_case(is_first=not by_case))
            if by_case[-1] is None and self.has_failed_quietly():
                return
        given = [skip_or_xfail for skip_or_xfail in by_case if skip_or_xfail is not None]
        xfails = [
            skip_or_xfail for skip_or_xfail in given if isinstance(skip_or_xfail, pytest.xfail.Exception)
        ]
        if xfails or len(given) == len(by_case):
            raise (xfails or given)[-1]

    def _run_next_case(self, *, is_first: bool) -> BaseException | None:
        """Its skip or xfail, if any."""
        try:
            if not is_first:
                self._groups_shown, self._is_between_cases = 0, True
                compat.begin_case(self.item)
                self._is_between_cases = False
            self.run_case()
        except _SKIPS_AND_XFAILS as skip_or_xfail:
            self._is_between_cases = False
            return skip_or_xfail
        return None


RUN: pytest.StashKey[DriverRun] = pytest.StashKey()  # on an item, from its set-up to its teardown


def _unseen_failures(groups: Sequence[Group]) -> Iterator[ProcessException]:
    """Of the groups that were never joined, waited for or cancelled. It stops their other ranks."""
    for group in groups:
        group.supervisor.poll()
        if not group.observed and group.failures():
            group.run_to_end()
            if error := group.unobserved_error():
                yield error


_NAME = "mpharness-reports"


def amend_reports(config: pytest.Config) -> None:
    """From now on."""
    if not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(_Amender(), _NAME)
        notes.enable(config)


class _Amender:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if run := item.stash.get(RUN, None):
            run.before_report(call)
        with run.around_report_hooks() if run else contextlib.nullcontext():
            report = yield
        if call.excinfo is not None and isinstance(call.excinfo.value, InvalidTest):
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        if run is not None:
            try:
                with pytest_version.checked():
                    run.amend_report(call, report)
                    run.make_sendable(report)
            except pytest_version.UnsupportedPytest as error:  # which would end the session here
                report.outcome, report.longrepr = "failed", str(error)
            if call.when == "teardown":
                run.restore_item()
                del item.stash[RUN]
        return report
