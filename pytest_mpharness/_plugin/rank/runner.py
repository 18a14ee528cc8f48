"""A rank of a rank test: a pytest worker that runs one item or, if it is reused, one after another."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import sys
import threading
import unittest
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import pytest

from ... import _system as system
from ..._model.options import Options
from ..._protocol.remote_errors import RemoteError
from ..._rank import debugger, torch_distributed
from ..._rank.connection import Link
from ..._util.records import record
from .. import compat, late_markers
from ..common import RANK, project_code
from ..driver_run import RUN, Run
from ..fixture_placement import Choices, Fixture, Placement
from ..forwarding import rank_data
from ..forwarding.fixtures import StandIns
from ..forwarding.logs import SendingHandler
from ..forwarding.patches.applying import AppliedChanges
from ..forwarding.patches.tripwires import TripLog
from ..forwarding.path_check import PathsGiven, paths_in
from ..forwarding.phases import EarlyError, Phase, SessionExit, SessionStop
from ..forwarding.properties import SentProperties
from ..forwarding.setup_show import FixtureAction
from ..forwarding.subtests import Subtest
from ..forwarding.warnings import forwarding_warnings
from ..integrations import hypothesis

if TYPE_CHECKING:
    from pdb import Pdb

__tracebackhide__ = True


@record
class Stay:
    """What a reused rank keeps set up for the next test: its module, and so many classes."""

    depth: int
    changing: tuple[str, ...]  # but for these fixtures, whose parameter will be another

    @staticmethod
    def node(stay: Stay | None, item: pytest.Item) -> pytest.Collector | None:
        nodes = [node for node in item.listchain() if isinstance(node, pytest.Module | pytest.Class)]
        return None if stay is None else nodes[stay.depth]


@record
class Brief:
    """How a rank is to run its test."""

    nested_options: Options
    choices: Choices
    seed: int
    may_raise: frozenset[int]  # the ranks that are expected to
    shows_setup: bool
    sends_records: bool  # for the controller's live log or log file
    stay: Stay | None


class _InterruptibleRun(Run):
    """A stop unwinds fixtures and the body, but no plugin's hooks: the teardown needs those whole."""

    def __init__(
        self, item: pytest.Function, options: Options, link: Link, last_finalizer: Callable[[], object]
    ) -> None:
        super().__init__(item, [options])
        self.echo = "labelled"  # nested groups write to this rank's output
        self._link = link
        self._last_finalizer = last_finalizer

    def set_up(self) -> None:
        self.item.addfinalizer(self._last_finalizer)
        late_markers.accept_present(self.item)
        with self._link.interruptible():
            self.item.ihook.pytest_mp_rank_start(rank=self._link.rank, nprocs=self.options.nprocs)
            super().set_up()

    def run_case(self) -> None:
        with self._link.interruptible():
            super().run_case()


class Worker:
    def begin(self, brief: Brief, item: pytest.Function, link: Link) -> None:
        self._brief = brief
        self._item = item
        self._trips = TripLog(link, project_code(item.config))
        self.changes = AppliedChanges(link, self._trips)
        self._stand_ins = StandIns(link, self.changes)
        self._link = link
        self._body_error: BaseException | None = None
        self._last_sent_early: BaseException | None = None
        self._patch: pytest.MonkeyPatch  # undone after each test
        self._log_handler: logging.Handler = logging.NullHandler()
        if handlers := compat.log_handlers(item.config):
            self._log_handler = SendingHandler(handlers.report, link, with_fields=brief.sends_records)
            if handlers.root_level < logging.root.level:  # setLevel visits every logger
                logging.root.setLevel(handlers.root_level)
        item.config.stash[RANK] = link.rank
        link.around_exit = self._reporting_errors_at_exit
        threading.excepthook = functools.partial(self._thread_failed, threading.excepthook)

    @functools.cached_property
    def inherited_items(self) -> dict[int, pytest.Function]:
        return {id(item): item for item in self._item.session.items if isinstance(item, pytest.Function)}

    def run(self, brief: Brief, item: pytest.Function, values: Mapping[Fixture, object]) -> None:
        self._brief, self._item, stand_ins = brief, item, self._stand_ins
        _ = item.location  # cached, as in pytest's own protocol, before a fixture can mock the file system
        with (
            stand_ins.installed(Placement(item, brief.choices), values),
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(item, "user_properties", SentProperties(item.user_properties, self._link))
            self._patch = patch
            run = item.stash[RUN] = _InterruptibleRun(
                item, brief.nested_options, self._link, self._end_outdated
            )
            run.may_raise = self._link.rank in brief.may_raise
            run.take_over()
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)

    def _end_outdated(self) -> None:
        """The fixtures of wider scope that the next test must set up again."""
        if stay := self._brief.stay:
            self._stand_ins.finish([*stay.changing, *["mp_torch"] * torch_distributed.is_missing()])

    def tear_down(self, stay: Stay | None) -> None:
        self._run_late_teardown(lambda: compat.tear_down_to(self._item, Stay.node(stay, self._item)))

    @contextlib.contextmanager
    def _reporting_errors_at_exit(self) -> Iterator[None]:
        """What fails in a thread, a finalizer or an exit handler after the last test counts against that."""
        with compat.warning_filters_of(self._item), forwarding_warnings(self._item.config, self._link):
            yield
            gc.collect()
            self._run_late_teardown(lambda: compat.warn_of_unhandled_exceptions(self._item.config))

    def _run_late_teardown(self, function: Callable[[], None]) -> None:
        call = pytest.CallInfo.from_call(function, "teardown")
        if call.excinfo is not None:
            report = pytest.TestReport.from_item_and_call(self._item, call)
            self._link.send(Phase.of(report, raised=True, error=call.excinfo.value))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Function) -> bool:
        with forwarding_warnings(item.config, self._link):
            self._run_phases(item)
        return True

    def _run_phases(self, item: pytest.Function) -> None:
        link = self._link
        hypothesis.seed_hypothesis(item, self._brief.seed, self._patch)
        link.enter("setup")
        self._run_phase("setup")
        if link.report is None and not item.config.getoption("setuponly", False):
            if isinstance(item.instance, unittest.TestCase):
                compat.wrap_test_method(item, self._test_method)
            else:
                link.enter("body")
            self._run_phase("call")
        link.enter("teardown")
        compat.wrap_finalizers(item, lambda finalizer: functools.partial(self._finalize, finalizer))
        self._run_phase("teardown", nextitem=Stay.node(self._brief.stay, item))

    def _finalize(self, finalizer: Callable[[], object]) -> None:
        try:
            finalizer()
        except BaseException as error:
            self._send_early(error)
            raise

    def _thread_failed(self, hook: Callable[[Any], object], args: threading.ExceptHookArgs) -> None:
        if isinstance(args.exc_value, Exception):
            self._send_early(args.exc_value)
        hook(args)

    def _send_early(self, error: BaseException) -> None:
        """pytest reports an error only at the end of its phase, and the rank may hang before that."""
        is_an_excuse = isinstance(error, pytest.skip.Exception | pytest.xfail.Exception | unittest.SkipTest)
        if not (is_an_excuse or self._link.is_being_stopped or error is self._last_sent_early):
            self._last_sent_early = error
            self._link.send(EarlyError(RemoteError.capture(error)))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        link, stand_ins = self._link, self._stand_ins
        if (fixture := stand_ins.own.get(fixturedef)) is None:
            return (yield)
        stand_ins.before_set_up(fixturedef)
        if self._brief.shows_setup:
            link.send(FixtureAction.of("SETUP", fixturedef, request, link.stage))
            request.addfinalizer(
                lambda: link.send(FixtureAction.of("TEARDOWN", fixturedef, request, link.stage))
            )
        with contextlib.ExitStack() as stack:
            if link.begin.lasts and fixturedef.scope != "function":
                request.addfinalizer(stack.enter_context(link.baseline.keeping()))
            value = yield
        if stand_ins.placement.is_per_rank_by_default(fixture) and (paths := paths_in(value)):
            link.send(PathsGiven(fixture, paths))
        return value

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Only subtests come this way."""
        if self._link.interrupted:
            self._item.session.shouldfail = "stopped"  # else the subtest swallows the stop
        else:
            self._link.send(Subtest.of(self._item.config, report))

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: pytest.TestReport) -> None:
        if not self._item.config.getoption("usepdb", False) or self._link.interrupted:
            return
        try:
            with debugger.borrowed_terminal():
                compat.post_mortem(self._item, call, report)
        except debugger.NoTerminal as error:
            print(f"--pdb: {error}", file=sys.stderr)

    def pytest_enter_pdb(self, pdb: Pdb) -> None:
        debugger.attach(pdb)

    @contextlib.contextmanager
    def _test_method(self) -> Iterator[None]:
        """To an expectation, a TestCase's setUp and tearDown are fixtures."""
        self._link.enter("body")
        try:
            yield
        except BaseException as error:
            self._body_error = error
            self._send_early(error)
            raise
        finally:
            self._link.enter("teardown")

    def _run_phase(self, when: Literal["setup", "call", "teardown"], **arguments: object) -> None:
        link, item = self._link, self._item
        hook = getattr(item.ihook, f"pytest_runtest_{when}")

        def run() -> None:
            try:
                hook(item=item, **arguments)
            finally:
                if when == "teardown":
                    self._trips.end_test()
                    rank_data.send(item, link)

        with compat.logging_to(self._log_handler):
            call = pytest.CallInfo.from_call(run, when)
        ended_at = system.now()
        if link.interrupted and when != "teardown":
            recorded = compat.unittest_errors(item)
            errors = [raised.value for raised in (call.excinfo, *recorded) if raised is not None]
            recorded.clear()
            link.gave_way(*errors)
            return
        report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, pytest.exit.Exception):
            link.send(SessionExit(error.msg, error.returncode))
        elif compat.is_worth_debugging(call, report) and not (
            when == "call" and link.rank in self._brief.may_raise
        ):
            self._debug(call, report)  # before the report, on which the peers are stopped
        for flag in () if link.interrupted else ("shouldstop", "shouldfail"):
            if reason := getattr(item.session, flag):
                link.send(SessionStop(flag, reason), more=True)
        # A TestCase's setUp comes before its next message, and may crash.
        more = report.passed and link.report is None and not isinstance(item.instance, unittest.TestCase)
        link.send(Phase.of(report, raised=error is not None, error=error), more=more)
        is_expected = hasattr(report, "wasxfail") and not isinstance(error, pytest.xfail.Exception)
        if when == "teardown":
            # An error here stands beside the verdict, so the peers get time to reach theirs.
            link.returned(frees_peers=report.failed)
        elif error is None or report.passed:
            pass
        elif report.failed or is_expected:
            link.failed(error, at=ended_at, stage="body" if error is self._body_error else None)
        else:
            link.withdrew()

    def _debug(self, call: pytest.CallInfo[Any], report: pytest.TestReport) -> None:
        try:
            self.pytest_exception_interact(call, report)
        except pytest.exit.Exception as error:
            self._link.send(SessionExit(error.msg, error.returncode))
