"""Runs a test that uses the harness, and amends its reports.

``DriverRun`` replaces the item's ``setup`` and ``runtest`` methods, and leaves the rest of pytest's protocol
alone. Fixtures are therefore torn down as usual, and other plugins see an ordinary test. The class itself
runs a driver test in the controller. One subclass runs the controller's part of a rank test, and another runs
the test inside each rank.

A *case* is one combination of a start method and a number of ranks. An item normally has one case. An item
that pytest cannot parametrise, such as a ``TestCase`` method, runs several cases in turn. A case that has the
option ``explore`` is itself run many times, by ``search_loop``.

The hook that amends reports is registered on first use, so a session without such tests does not pay for it.
"""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING

import pytest

from .._controller.cleanup_scope import CleanupScope
from .._model.child_verdicts import problem_texts
from .._model.errors import ProcessException
from .._model.lost_connections import fold_output
from .._model.options import Options
from .._util import unpatched
from . import compat, notes, pytest_version
from .common import IMPORT_ENVIRON, RANK, TEST_SCOPE, InvalidTest, reject

# Every new rank imports this module. Most launch nothing, so the code that launches is imported on demand.
if TYPE_CHECKING:
    from .._api.context import Context
    from .._controller.groups import Group
    from .._controller.launching import GroupScheduler
    from .._controller.output import LiveOutput
    from .driver_timeout import BodyLimit
    from .search_loop import SearchLoop

__tracebackhide__ = True

# With these values of --capture, the output of ranks is shown as it is written.
_LIVE_CAPTURE_MODES = ("no", "tee-sys")
_SKIPS_AND_XFAILS = (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)


class DriverRun:
    """The state of one test that uses the harness, from its set-up to its teardown."""

    starts_body_in_set_up = False  # Whether the body may begin before pytest's set-up phase has ended.

    def __init__(
        self,
        item: pytest.Function,
        cases: Sequence[Options],
        *,
        must_launch: bool = False,
        has_time_limit: bool = False,
    ) -> None:
        """Create the run. It takes effect when ``wrap_item`` is called.

        Args:
            item: The test.
            cases: The options of each case.
            must_launch: Whether to warn if the test starts no process.
            has_time_limit: Whether the ``timeout`` option also limits the test's own set-up and body.
        """
        self.item = item
        self.options = cases[0]  # The options of the current case.
        self.live_output: LiveOutput = (
            "labelled" if item.config.getoption("capture", "no") in _LIVE_CAPTURE_MODES else "off"
        )
        # This is true in a rank that is expected to raise or exit. The controller may then discard the rank's
        # failed report, so no other failure may be reported only there.
        self.may_raise = False
        self._cases = cases
        self._must_launch = must_launch
        self._has_time_limit = has_time_limit
        self._limit: BodyLimit | None = None
        self._scope = CleanupScope()  # This scope owns what `mp_context` launches in the current case.
        self._groups_shown = 0  # How many of the scope's groups have had their output shown.
        self._is_between_cases = False  # This is true while the fixtures of a later case are set up.
        self._is_in_body = False
        self._search: SearchLoop | None = None  # The first explored launch of a case creates it.
        self._initial_property_count = len(item.user_properties)
        self._original_setup = item.setup
        self._original_runtest = item.runtest
        self._patch = pytest.MonkeyPatch()

    def wrap_item(self) -> None:
        """Replace the item's ``setup`` and ``runtest`` methods with those of this run."""
        self._patch.setitem(vars(self.item), "setup", self.set_up)
        self._patch.setitem(vars(self.item), "runtest", self._runtest)

    def restore_item(self) -> None:
        """Undo ``wrap_item``, and free the disk space that the output of the test's groups takes."""
        self._patch.undo()
        for group in self._scope.groups:
            group.shrink_output()

    def set_up(self) -> None:
        self._run_with_time_limit(self._original_setup, is_set_up=True)

    def run_case(self) -> None:
        """Run the body for the current case, and raise the failure of any group that it did not join."""
        fixture_group_count = len(self._scope.groups)
        self._scope.mark_start_of_body()
        self._is_in_body = True
        try:
            self._run_with_time_limit(self._original_runtest, is_set_up=False)
        finally:
            self._is_in_body = False
        recorded = compat.unittest_errors(self.item)
        if recorded:
            # A TestCase records its skip or xfail. Raise it instead, so that the next case can still run.
            if len(recorded) == 1 and isinstance(recorded[0].value, _SKIPS_AND_XFAILS):
                raise recorded.pop().value
            return
        # Check only the groups that the body has launched. A fixture may still join its own in its teardown.
        body_groups = self._scope.groups[fixture_group_count:]
        failure = next(_unobserved_failures(body_groups), None)
        if failure:
            raise failure
        self._scope.report_children_of_body()
        if self.options.explore and self._search is None:
            reject(
                f"{self.item.name} is marked explore={self.options.explore!r}, but nothing was explored. In "
                "a driver test, that option applies to the body's call of mp_context.start_processes "
                "without join=False."
            )
        if self._must_launch and self._scope.is_unused() and self.item.stash[TEST_SCOPE].is_unused():
            message = (
                f"{self.item.name} is a driver test, so its body ran once, but it started no process. "
                "To run the body in every rank, mark it @pytest.mark.mp(driver=False)."
            )
            self.item.warn(pytest.PytestWarning(message))

    def context(self) -> Iterator[Context]:
        """Yield the value of the ``mp_context`` fixture, and afterwards clean up what it has launched."""
        from .._api.context import Context
        from .._api.launcher import Launcher

        scope = self._scope = CleanupScope()
        environ = self.item.config.stash.get(IMPORT_ENVIRON, None)
        yield Context(
            Launcher(self.launch_defaults(), scope, self.live_output, environ, self._scheduler_in_body)
        )
        scope.close()
        failure = next(_unobserved_failures(scope.groups), None)
        scope.report_findings(may_raise=failure is None)
        if failure:
            raise failure

    def _scheduler_in_body(self, options: Options) -> GroupScheduler | None:
        """Return the scheduler for a launch from the test's body, or None in a fixture or a rank."""
        if not self._is_in_body or RANK in self.item.config.stash:
            return None
        return self._search_loop(options).scheduler_for(options)

    def _search_loop(self, options: Options) -> SearchLoop:
        """Return the search of the current case, and begin it if this is its first run."""
        if self._search is None:
            self._search = unpatched.import_part(f"{__package__}.search_loop").SearchLoop(self, options)
        assert self._search is not None
        return self._search

    def set_up_again(self) -> None:
        """Set up the function fixtures for another case, or for another run of a search."""
        self._groups_shown = 0
        compat.begin_case(self.item)

    def tear_down_run(self) -> None:
        """Tear down one run of a search, including what it has launched without ``mp_context``."""
        try:
            compat.tear_down_function_fixtures(self.item)
        finally:
            compat.drop_finished_finalizers(self.item)
            self.item.stash[TEST_SCOPE].close_and_report()

    def forget_results(self, keep: BaseException | None) -> None:
        """Drop what earlier runs have stored for their reports. A driver test stores nothing."""

    def launch_defaults(self) -> Options:
        """Return the default options for launches through ``mp_context``."""
        return self.options

    def groups(self) -> list[Group]:
        return self._scope.groups

    def has_failed_without_raising(self) -> bool:
        """Return whether the current case has failed although ``run_case`` raised nothing."""
        return bool(compat.unittest_errors(self.item))

    def around_report_hooks(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager to hold while the other ``pytest_runtest_makereport`` hooks run."""
        return contextlib.nullcontext()

    def before_report(self, call: pytest.CallInfo[None]) -> None:
        """Add the output of new groups to the item, just before pytest makes the report of a phase.

        Each group's output is added only once, so after a successful set-up it is left for a later report.
        """
        if call.when != "setup" or call.excinfo is not None:
            self.show_new_output()

    def show_new_output(self) -> None:
        """Add the output of the groups that ``mp_context`` has launched since the last call to the item."""
        for group in self._scope.groups[self._groups_shown :]:
            self._groups_shown += 1
            suffix = f" of launch {self._groups_shown}" if len(self._scope.groups) > 1 else ""
            self.show_output(group, suffix)

    def amend_report(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        """Add what the harness knows about a failure to the report that pytest has made."""
        if self._limit is not None:
            self._limit.amend_report(self.item, call, report)
        has_failed_in_later_run = self._search is not None and self._search.has_failed_in_set_up
        if (self._is_between_cases or has_failed_in_later_run) and call.when == "call":
            # The fixtures of later cases and runs are set up during pytest's call phase. Report their
            # exceptions as set-up errors, as for the first case.
            report.when = "setup"
        if report.failed and len(self._cases) > 1:
            report.sections.insert(0, ("Failing case", self.case_name()))
        if report.failed:
            log_notes = []
            for group in self.groups():
                log_note = group.log_note()
                if log_note:
                    log_notes.append(log_note)
            if log_notes:
                report.sections.append(("Logs", "\n".join(log_notes)))
        if report.failed and not self.may_raise:
            # The test's own failure, such as an empty queue, may be only a consequence of a rank's failure.
            for failure in _unobserved_failures(self._scope.groups):
                text = f"{failure}\n\n{failure.__cause__ or ''}".rstrip()
                report.sections.insert(0, ("Failure of a group that was not joined", text))
            for children in self._scope.children:
                for text in problem_texts(children.take_problems()):
                    report.sections.insert(0, ("Failure of a child", text))

    def add_table_of_steps(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        """If a search has found the report's failure, show the steps that have led to it."""
        if (
            self._search is not None
            and self._search.section is not None
            and call.when == "call"
            and report.failed
        ):
            compat.add_section_to_failure(report, *self._search.section)

    def make_sendable(self, report: pytest.TestReport) -> None:
        """Remove from the report the characters that xdist cannot send.

        A rank's text may contain an undecodable file name, which would make xdist end the session.
        """
        report.longrepr = compat.make_encodable(report.longrepr)
        report.sections = compat.make_encodable(report.sections)

    def show_output(self, group: Group, suffix: str = "") -> None:
        """Add each rank's stdout and stderr to the item's report sections, unless they were shown live."""
        if group.live_output != "off":
            return
        causes = [failure.record for failure in group.failures() if not failure.has_lost_a_connection]
        for rank in group.ranks:
            stderr = rank.stderr.excerpt()
            if causes and rank.record is not causes[0]:
                stderr = fold_output(stderr)
            for name, text in (("stdout", rank.stdout.excerpt()), ("stderr", stderr)):
                self.item.add_report_section(f"rank {rank.record.rank}{suffix}", name, text)

    def case_name(self) -> str:
        return f"start_method={self.options.start_method}, nprocs={self.options.nprocs}"

    def _run_with_time_limit(self, code: Callable[[], object], *, is_set_up: bool) -> None:
        """Call ``code``, and raise ProcessException if the timeout or a child's failure interrupts it."""
        if not self._has_time_limit:
            code()
            return
        from .driver_timeout import BodyLimit, SetUpLimit

        limit_class = SetUpLimit if is_set_up else BodyLimit
        limit = limit_class(self.options, lambda: [self._scope, self.item.stash[TEST_SCOPE]])
        self._limit = limit
        try:
            limit.run(code)
        except BaseException as error:
            if limit.interruption is None or isinstance(error, KeyboardInterrupt | pytest.exit.Exception):
                raise
        # Report the timeout even if the code has caught the interruption, or has raised something else.
        if limit.interruption is not None:
            compat.unittest_errors(self.item).clear()
            raise limit.verdict()

    def _runtest(self) -> None:
        with pytest_version.checked():
            self._run_cases()

    def _run_cases(self) -> None:
        """Run the cases in turn, and combine their results into one.

        The first failure ends the test. Otherwise the test is an xfail if any case was one, and it is skipped
        only if every case was skipped.
        """
        # Each case adds its skip or xfail, or None if it has passed.
        results: list[BaseException | None] = []
        for options in self._cases:
            is_first = not results
            if not is_first and not compat.end_case(self.item):
                break
            self.options = options
            result = self._run_next_case(is_first=is_first)
            results.append(result)
            if result is None and self.has_failed_without_raising():
                return
        skips_and_xfails = [result for result in results if result is not None]
        xfails = [result for result in skips_and_xfails if isinstance(result, pytest.xfail.Exception)]
        if xfails:
            raise xfails[-1]
        if len(skips_and_xfails) == len(results):
            raise skips_and_xfails[-1]

    def _run_next_case(self, *, is_first: bool) -> BaseException | None:
        """Run one case, and return its skip or xfail exception, if any.

        pytest has set up the fixtures of the first case. Those of a later case are set up here.
        """
        try:
            if not is_first:
                self._is_between_cases = True
                self.set_up_again()
                self._is_between_cases = False
            self._run_case_or_search()
        except _SKIPS_AND_XFAILS as skip_or_xfail:
            self._is_between_cases = False
            return skip_or_xfail
        return None

    def _run_case_or_search(self) -> None:
        """Run the current case. If that begins a search, let the search make its other runs."""
        self._search = None
        error = None
        try:
            self.run_case()
        except BaseException as raised:
            if self._search is None:
                raise
            error = raised
        if self._search is not None:
            self._search.finish(error or compat.take_unittest_error(self.item), self._initial_property_count)


# This key of `item.stash` is present from the item's set-up to its teardown.
RUN: pytest.StashKey[DriverRun] = pytest.StashKey()


def _unobserved_failures(groups: Sequence[Group]) -> Iterator[ProcessException]:
    """Yield the error of each failed group that was never joined, waited for or cancelled.

    The remaining ranks of such a group are stopped first, and the group then counts as observed.
    """
    for group in groups:
        group.supervisor.poll()
        if not group.observed and group.failures():
            group.run_to_end()
            error = group.unobserved_error()
            if error:
                yield error


_PLUGIN_NAME = "mpharness-reports"


def amend_reports(config: pytest.Config) -> None:
    """Register the hook that amends reports, for the rest of the session. Later calls do nothing."""
    if not config.pluginmanager.has_plugin(_PLUGIN_NAME):
        config.pluginmanager.register(_ReportAmender(), _PLUGIN_NAME)
        notes.enable(config)


class _ReportAmender:
    """A pytest plugin that lets a test's run amend its reports, and that always fails an invalid test."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        run = item.stash.get(RUN, None)
        if run is None:
            report = yield
        else:
            run.before_report(call)
            with run.around_report_hooks():
                report = yield
        if call.excinfo is not None and isinstance(call.excinfo.value, InvalidTest):
            # Undo the effect of any xfail marker.
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        if run is not None:
            try:
                with pytest_version.checked():
                    run.amend_report(call, report)
                    run.add_table_of_steps(call, report)
                    run.make_sendable(report)
            except pytest_version.UnsupportedPytest as error:
                # An exception that left this hook would end the whole session.
                report.outcome = "failed"
                report.longrepr = str(error)
            if call.when == "teardown":
                run.restore_item()
                del item.stash[RUN]
        return report
