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
from ..._rank.connection import ControllerConnection
from ..._util.records import light_dataclass
from .. import compat, late_markers
from ..common import RANK, project_code
from ..driver_run import RUN, DriverRun
from ..fixture_placement import Fixture, FixturePlan, PlacementOptions
from ..forwarding import rank_data
from ..forwarding.fixtures import FixtureProxies
from ..forwarding.logs import SendingHandler
from ..forwarding.patches.applying import AppliedChanges
from ..forwarding.patches.tripwires import TripLog
from ..forwarding.path_check import PathsGiven, paths_in
from ..forwarding.phases import EarlyError, PhaseReport, SessionExit, SessionStop
from ..forwarding.properties import SentProperties
from ..forwarding.setup_show import FixtureAction
from ..forwarding.subtests import Subtest
from ..forwarding.warnings import forwarding_warnings
from ..integrations import hypothesis

if TYPE_CHECKING:
    from pdb import Pdb

__tracebackhide__ = True


@light_dataclass
class KeepSetUp:
    """What a reused rank keeps set up for the next test: its module, and so many classes."""

    depth: int
    changing: tuple[str, ...]  # but for these fixtures, whose parameter will be another

    @staticmethod
    def node(keep: KeepSetUp | None, item: pytest.Item) -> pytest.Collector | None:
        nodes = [node for node in item.listchain() if isinstance(node, pytest.Module | pytest.Class)]
        return None if keep is None else nodes[keep.depth]


@light_dataclass
class RunnerConfig:
    """How a rank is to run its test."""

    nested_options: Options
    placement_options: PlacementOptions
    seed: int
    may_raise: frozenset[int]  # the ranks that are expected to
    shows_setup: bool
    sends_records: bool  # for the controller's live log or log file
    keep: KeepSetUp | None


class _InterruptibleRun(DriverRun):
    """A stop unwinds fixtures and the body, but no plugin's hooks: the teardown needs those whole."""

    def __init__(
        self,
        item: pytest.Function,
        options: Options,
        connection: ControllerConnection,
        last_finalizer: Callable[[], object],
    ) -> None:
        super().__init__(item, [options])
        self.live_output = "labelled"  # nested groups write to this rank's output
        self._connection = connection
        self._last_finalizer = last_finalizer

    def set_up(self) -> None:
        self.item.addfinalizer(self._last_finalizer)
        late_markers.accept_present(self.item)
        with self._connection.interruptible():
            self.item.ihook.pytest_mp_rank_start(rank=self._connection.rank, nprocs=self.options.nprocs)
            super().set_up()

    def run_case(self) -> None:
        with self._connection.interruptible():
            super().run_case()


class ItemRunner:
    def attach(
        self, runner_config: RunnerConfig, item: pytest.Function, connection: ControllerConnection
    ) -> None:
        self._runner_config = runner_config
        self._item = item
        self._trips = TripLog(connection, project_code(item.config))
        self.changes = AppliedChanges(connection, self._trips)
        self._proxies = FixtureProxies(connection, self.changes)
        self._connection = connection
        self._body_error: BaseException | None = None
        self._last_sent_early: BaseException | None = None
        self._patch: pytest.MonkeyPatch  # undone after each test
        self._log_handler: logging.Handler = logging.NullHandler()
        if handlers := compat.log_handlers(item.config):
            self._log_handler = SendingHandler(
                handlers.report, connection, with_fields=runner_config.sends_records
            )
            if handlers.root_level < logging.root.level:  # setLevel visits every logger
                logging.root.setLevel(handlers.root_level)
        item.config.stash[RANK] = connection.rank
        connection.around_exit = self._reporting_errors_at_exit
        threading.excepthook = functools.partial(self._thread_failed, threading.excepthook)

    @functools.cached_property
    def inherited_items(self) -> dict[int, pytest.Function]:
        return {id(item): item for item in self._item.session.items if isinstance(item, pytest.Function)}

    def run(
        self, runner_config: RunnerConfig, item: pytest.Function, values: Mapping[Fixture, object]
    ) -> None:
        self._runner_config, self._item, proxies = runner_config, item, self._proxies
        _ = item.location  # cached, as in pytest's own protocol, before a fixture can mock the file system
        with (
            proxies.installed(FixturePlan(item, runner_config.placement_options), values),
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(item, "user_properties", SentProperties(item.user_properties, self._connection))
            self._patch = patch
            run = item.stash[RUN] = _InterruptibleRun(
                item, runner_config.nested_options, self._connection, self._end_outdated
            )
            run.may_raise = self._connection.rank in runner_config.may_raise
            run.wrap_item()
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)

    def _end_outdated(self) -> None:
        """The fixtures of wider scope that the next test must set up again."""
        if keep := self._runner_config.keep:
            self._proxies.finish([*keep.changing, *["mp_torch"] * torch_distributed.is_missing()])

    def tear_down(self, keep: KeepSetUp | None) -> None:
        self._run_late_teardown(lambda: compat.tear_down_to(self._item, KeepSetUp.node(keep, self._item)))

    @contextlib.contextmanager
    def _reporting_errors_at_exit(self) -> Iterator[None]:
        """What fails in a thread, a finalizer or an exit handler after the last test counts against that."""
        with compat.warning_filters_of(self._item), forwarding_warnings(self._item.config, self._connection):
            yield
            gc.collect()
            self._run_late_teardown(lambda: compat.warn_of_unhandled_exceptions(self._item.config))

    def _run_late_teardown(self, function: Callable[[], None]) -> None:
        call = pytest.CallInfo.from_call(function, "teardown")
        if call.excinfo is not None:
            report = pytest.TestReport.from_item_and_call(self._item, call)
            self._connection.send(PhaseReport.of(report, raised=True, error=call.excinfo.value))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Function) -> bool:
        with forwarding_warnings(item.config, self._connection):
            self._run_phases(item)
        return True

    def _run_phases(self, item: pytest.Function) -> None:
        connection = self._connection
        hypothesis.seed_hypothesis(item, self._runner_config.seed, self._patch)
        connection.enter("setup")
        self._run_phase("setup")
        if connection.result is None and not item.config.getoption("setuponly", False):
            if isinstance(item.instance, unittest.TestCase):
                compat.wrap_test_method(item, self._test_method)
            else:
                connection.enter("body")
            self._run_phase("call")
        connection.enter("teardown")
        compat.wrap_finalizers(item, lambda finalizer: functools.partial(self._finalize, finalizer))
        self._run_phase("teardown", nextitem=KeepSetUp.node(self._runner_config.keep, item))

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
        is_skip_or_xfail = isinstance(
            error, pytest.skip.Exception | pytest.xfail.Exception | unittest.SkipTest
        )
        if not (is_skip_or_xfail or self._connection.is_being_stopped or error is self._last_sent_early):
            self._last_sent_early = error
            self._connection.send(EarlyError(RemoteError.capture(error)))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        connection, proxies = self._connection, self._proxies
        if (fixture := proxies.own.get(fixturedef)) is None:
            return (yield)
        proxies.before_set_up(fixturedef)
        if self._runner_config.shows_setup:
            connection.send(FixtureAction.of("SETUP", fixturedef, request, connection.stage))
            request.addfinalizer(
                lambda: connection.send(FixtureAction.of("TEARDOWN", fixturedef, request, connection.stage))
            )
        with contextlib.ExitStack() as stack:
            if connection.start_message.is_persistent and fixturedef.scope != "function":
                request.addfinalizer(stack.enter_context(connection.saved_state.keeping()))
            value = yield
        if proxies.plan.is_per_rank_by_default(fixture) and (paths := paths_in(value)):
            connection.send(PathsGiven(fixture, paths))
        return value

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Only subtests come this way."""
        if self._connection.interrupted:
            self._item.session.shouldfail = "stopped"  # else the subtest swallows the stop
        else:
            self._connection.send(Subtest.of(self._item.config, report))

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: pytest.TestReport) -> None:
        if not self._item.config.getoption("usepdb", False) or self._connection.interrupted:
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
        self._connection.enter("body")
        try:
            yield
        except BaseException as error:
            self._body_error = error
            self._send_early(error)
            raise
        finally:
            self._connection.enter("teardown")

    def _run_phase(self, when: Literal["setup", "call", "teardown"], **arguments: object) -> None:
        connection, item = self._connection, self._item
        hook = getattr(item.ihook, f"pytest_runtest_{when}")

        def run() -> None:
            try:
                hook(item=item, **arguments)
            finally:
                if when == "teardown":
                    self._trips.end_test()
                    rank_data.send(item, connection)

        with compat.logging_to(self._log_handler):
            call = pytest.CallInfo.from_call(run, when)
        ended_at = system.now()
        if connection.interrupted and when != "teardown":
            recorded = compat.unittest_errors(item)
            errors = [raised.value for raised in (call.excinfo, *recorded) if raised is not None]
            recorded.clear()
            connection.unwound(*errors)
            return
        report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, pytest.exit.Exception):
            connection.send(SessionExit(error.msg, error.returncode))
        elif compat.is_worth_debugging(call, report) and not (
            when == "call" and connection.rank in self._runner_config.may_raise
        ):
            self._debug(call, report)  # before the report, on which the peers are stopped
        for flag in () if connection.interrupted else ("shouldstop", "shouldfail"):
            if reason := getattr(item.session, flag):
                connection.send(SessionStop(flag, reason), more=True)
        # A TestCase's setUp comes before its next message, and may crash.
        more = (
            report.passed and connection.result is None and not isinstance(item.instance, unittest.TestCase)
        )
        connection.send(PhaseReport.of(report, raised=error is not None, error=error), more=more)
        is_expected = hasattr(report, "wasxfail") and not isinstance(error, pytest.xfail.Exception)
        if when == "teardown":
            # An error here stands beside the verdict, so the peers get time to reach theirs.
            connection.returned(frees_peers=report.failed)
        elif error is None or report.passed:
            pass
        elif report.failed or is_expected:
            connection.failed(error, at=ended_at, stage="body" if error is self._body_error else None)
        else:
            connection.skipped()

    def _debug(self, call: pytest.CallInfo[Any], report: pytest.TestReport) -> None:
        try:
            self.pytest_exception_interact(call, report)
        except pytest.exit.Exception as error:
            self._connection.send(SessionExit(error.msg, error.returncode))
