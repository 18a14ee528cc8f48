"""Runs a pytest item inside a rank, and sends the results to the controller.

Each rank of a rank test acts as a pytest worker. It runs the item's set-up, call and teardown through
pytest's usual hooks, so fixtures and other plugins work as in any test. The report of each phase is not
logged in the rank. It goes to the controller, which merges the reports of all ranks into one.

The runner also tells the controller which stage the rank is in and how the test has ended. The controller
needs that to check expectations and to decide when to stop the rank's peers.

A reused rank runs one item after another with the same runner, and keeps its wide fixtures set up in between.
"""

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
from ..._rank import debugger, interpreter, mpi, torch_distributed
from ..._rank.connection import ControllerConnection
from ..._util.records import light_dataclass
from .. import compat, late_markers, notes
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
    """Describes what a reused rank keeps set up for the next test."""

    depth: int  # The rank keeps the module, and this many of the test's enclosing classes.
    changing: tuple[str, ...]  # These fixtures are torn down anyway, because their parameter will change.

    @staticmethod
    def node(keep: KeepSetUp | None, item: pytest.Item) -> pytest.Collector | None:
        """Return the innermost module or class of ``item`` that stays set up, or None if nothing does."""
        nodes = [node for node in item.listchain() if isinstance(node, pytest.Module | pytest.Class)]
        return None if keep is None else nodes[keep.depth]


@light_dataclass
class RunnerConfig:
    """The controller's instructions for how a rank runs its test."""

    nested_options: Options  # These are the defaults for the groups that the rank launches.
    placement_options: PlacementOptions
    seed: int  # All ranks seed Hypothesis with this.
    may_raise: frozenset[int]  # These ranks are expected to raise or to exit.
    shows_setup: bool  # This is true under --setup-show.
    sends_records: bool  # This is true if the controller needs log records for its live log or log file.
    keep: KeepSetUp | None  # None means that the rank tears everything down after this test.
    is_isolated: bool  # This is true for an unmarked test under --mp-isolate.
    may_debug: bool  # This is false in the runs of a search that are not reported, where --pdb does nothing.


class _InterruptibleRun(DriverRun):
    """Runs the item's fixtures and body so that a soft stop can interrupt them.

    A stop does not interrupt the plugins' hooks around them, because the teardown depends on those hooks
    having run to their end.
    """

    def __init__(
        self,
        item: pytest.Function,
        options: Options,
        connection: ControllerConnection,
        last_finalizer: Callable[[], object],
    ) -> None:
        super().__init__(item, [options])
        self.live_output = "labelled"  # The output of nested groups becomes part of this rank's output.
        self._connection = connection
        self._last_finalizer = last_finalizer

    def set_up(self) -> None:
        self.item.addfinalizer(self._last_finalizer)  # The first finalizer to be added runs last.
        late_markers.accept_current_markers(self.item)
        with self._connection.interruptible():
            self.item.ihook.pytest_mp_rank_start(rank=self._connection.rank, nprocs=self.options.nprocs)
            super().set_up()

    def run_case(self) -> None:
        with self._connection.interruptible():
            super().run_case()


class ItemRunner:
    """The pytest plugin that runs tests in a rank, in place of pytest's own test protocol.

    The process that forks the rank may create the object in advance, so it has no state until the rank calls
    ``attach``.
    """

    def attach(
        self, runner_config: RunnerConfig, item: pytest.Function, connection: ControllerConnection
    ) -> None:
        """Initialize the runner in a rank, and start to forward logs and errors. Call this once."""
        self._runner_config = runner_config
        self._item = item
        self._trip_log = TripLog(connection, project_code(item.config))
        self.changes = AppliedChanges(connection, self._trip_log)
        self._proxies = FixtureProxies(connection, self.changes)
        self._connection = connection
        self._body_error: BaseException | None = None  # A TestCase's test method has raised this.
        self._last_sent_early: BaseException | None = None
        self._patch: pytest.MonkeyPatch  # run() sets this, and undoes its patches after each test.
        self._log_handler: logging.Handler = logging.NullHandler()
        handlers = compat.log_handlers(item.config)
        if handlers is not None:
            self._log_handler = SendingHandler(
                handlers.report, connection, with_fields=runner_config.sends_records
            )
            # setLevel() visits every logger, so call it only if the level has to be lowered.
            if handlers.root_level < logging.root.level:
                logging.root.setLevel(handlers.root_level)
        item.config.stash[RANK] = connection.rank
        if runner_config.is_isolated:
            interpreter.act_as_main_process()
        connection.around_exit = self._reporting_errors_at_exit
        threading.excepthook = functools.partial(self._on_thread_exception, threading.excepthook)

    @functools.cached_property
    def inherited_items(self) -> dict[int, pytest.Function]:
        """Return the items that a ``fork`` rank has inherited, by ``id()``. A fork preserves those ids."""
        return {id(item): item for item in self._item.session.items if isinstance(item, pytest.Function)}

    def run(
        self, runner_config: RunnerConfig, item: pytest.Function, values: Mapping[Fixture, object]
    ) -> None:
        """Run one test. ``values`` holds the values that the controller has sent for its fixtures."""
        self._runner_config = runner_config
        self._item = item
        # Make pytest cache the location before a fixture can mock the file system, as its own protocol does.
        _ = item.location
        with (
            self._proxies.installed(FixturePlan.of(item, runner_config.placement_options), values),
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(item, "user_properties", SentProperties(item.user_properties, self._connection))
            self._patch = patch
            run = _InterruptibleRun(
                item, runner_config.nested_options, self._connection, self._tear_down_outdated_fixtures
            )
            item.stash[RUN] = run
            run.may_raise = self._connection.rank in runner_config.may_raise
            run.wrap_item()
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)

    def _tear_down_outdated_fixtures(self) -> None:
        """In a reused rank, tear down the wide fixtures that the next test must set up again."""
        keep = self._runner_config.keep
        if keep is None:
            return
        outdated = list(keep.changing)
        if torch_distributed.is_missing():  # The test may have destroyed the default process group.
            outdated.append("mp_torch")
        self._proxies.finish(outdated)

    def tear_down(self, keep: KeepSetUp | None) -> None:
        """Tear down what the last test has left set up, except for the part that ``keep`` describes."""
        self._run_late_teardown(lambda: compat.tear_down_to(self._item, KeepSetUp.node(keep, self._item)))

    @contextlib.contextmanager
    def _reporting_errors_at_exit(self) -> Iterator[None]:
        """Wrap the rank's exit, so that errors and warnings during it are reported for the last test.

        Threads, finalizers and exit handlers can still fail after that test's teardown.
        """
        with compat.warning_filters_of(self._item), forwarding_warnings(self._item.config, self._connection):
            yield
            gc.collect()
            self._run_late_teardown(lambda: compat.warn_of_unhandled_exceptions(self._item.config))

    def _run_late_teardown(self, function: Callable[[], None]) -> None:
        """Call ``function`` after the last test has ended, and report any error as one of its teardown."""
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
        """Run the three phases, and tell the controller as the rank enters each stage."""
        connection = self._connection
        hypothesis.seed_hypothesis(item, self._runner_config.seed, self._patch)
        connection.enter("setup")
        self._run_phase("setup")
        # The rank already has a result if its set-up has failed, skipped or been interrupted.
        if connection.result is None and not item.config.getoption("setuponly", False):
            if isinstance(item.instance, unittest.TestCase):
                # The call phase includes setUp, so the body stage must start later, at the test method.
                compat.wrap_test_method(item, self._around_test_method)
            else:
                connection.enter("body")
            self._run_phase("call")
        connection.enter("teardown")
        compat.wrap_finalizers(item, self._run_finalizer)
        # pytest keeps nextitem and its parents set up, and accepts a module or class in place of an item.
        self._run_phase("teardown", nextitem=KeepSetUp.node(self._runner_config.keep, item))

    def _run_finalizer(self, finalizer: Callable[[], object]) -> None:
        """Call a finalizer, and send its error to the controller at once if it fails.

        The tripwires look for this method's name on the stack, so rename it in both places or not at all.
        """
        try:
            finalizer()
        except BaseException as error:
            self._send_early_error(error)
            raise

    def _on_thread_exception(self, hook: Callable[[Any], object], args: threading.ExceptHookArgs) -> None:
        """Send a thread's unhandled exception to the controller, and call the previous ``excepthook``."""
        if isinstance(args.exc_value, Exception):
            self._send_early_error(args.exc_value)
        hook(args)

    def _send_early_error(self, error: BaseException) -> None:
        """Send an error to the controller without waiting for the report of the current phase.

        pytest reports an error only at the end of its phase, and the rank may hang or crash before then.
        Skips, xfails, errors during a stop and a repeat of the last error are not sent.
        """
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
        """Wrap the set-up of each fixture that really runs in this rank, as opposed to a proxy."""
        connection = self._connection
        proxies = self._proxies
        fixture = proxies.own.get(fixturedef)
        if fixture is None:
            return (yield)
        proxies.before_set_up(fixturedef)
        if self._runner_config.shows_setup:
            connection.send(FixtureAction.of("SETUP", fixturedef, request, connection.stage))
            request.addfinalizer(
                lambda: connection.send(FixtureAction.of("TEARDOWN", fixturedef, request, connection.stage))
            )
        with contextlib.ExitStack() as stack:
            if connection.start_message.is_persistent and fixturedef.scope != "function":
                # A reused rank resets its environment and working directory before each test. Exempt the
                # changes that this wide fixture makes, until it is torn down.
                stop_keeping = stack.enter_context(connection.saved_state.keeping())
                request.addfinalizer(stop_keeping)
            value = yield
        if proxies.plan.is_per_rank_by_default(fixture):
            # The controller uses the paths to warn of a fixture that gives each rank a different file.
            paths = paths_in(value)
            if paths:
                connection.send(PathsGiven(fixture, paths))
        return value

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Send a subtest's report to the controller. In a rank, only subtests call this hook."""
        if self._connection.interrupted:
            # A subtest suppresses its exception unless this flag is set, and the test would keep running.
            self._item.session.shouldfail = "stopped"
        else:
            self._connection.send(Subtest.of(self._item.config, report))

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: pytest.TestReport) -> None:
        """Under ``--pdb``, borrow the controller's terminal and debug the failure."""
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
    def _around_test_method(self) -> Iterator[None]:
        """Limit the body stage of a TestCase to its test method.

        An expectation applies only to the body. For that purpose, ``setUp`` and ``tearDown`` count as
        fixtures.
        """
        self._connection.enter("body")
        try:
            yield
        except BaseException as error:
            self._body_error = error
            self._send_early_error(error)
            if error is self._last_sent_early and isinstance(error, Exception):
                self._connection.will_probably_fail(error)
            raise
        finally:
            self._connection.enter("teardown")

    def _run_phase(self, when: Literal["setup", "call", "teardown"], **arguments: object) -> None:
        """Run one phase of the test and send its report. If that decides the rank's result, send that too.

        ``arguments`` are passed on to the phase's ``pytest_runtest_*`` hook.
        """
        connection = self._connection
        item = self._item
        hook = getattr(item.ihook, f"pytest_runtest_{when}")

        def run() -> None:
            try:
                hook(item=item, **arguments)
            finally:
                if when == "teardown":
                    self._trip_log.end_test()
                    self._note_mpi_without_launcher()
                    rank_data.send(item, connection)

        with compat.logging_to(self._log_handler):
            call = pytest.CallInfo.from_call(run, when)
        ended_at = system.now()
        if connection.interrupted and when != "teardown":
            # A stop has interrupted the phase, so it gets no report. A TestCase records its errors instead of
            # raising them. Clear that list, or pytest would put them in the teardown's report.
            recorded = compat.unittest_errors(item)
            errors = [raised.value for raised in (call.excinfo, *recorded) if raised is not None]
            recorded.clear()
            connection.unwound(*errors)
            return
        report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, pytest.exit.Exception):
            connection.send(SessionExit(error.msg, error.returncode))
        elif compat.is_interactive_exception(call, report):
            is_expected_to_raise = when == "call" and connection.rank in self._runner_config.may_raise
            if not is_expected_to_raise and self._runner_config.may_debug:
                # Debug before reporting the failure, since the controller then stops the peers.
                self._debug(call, report)
        if not connection.interrupted:
            for flag in ("shouldstop", "shouldfail"):
                reason = getattr(item.session, flag)
                if reason:
                    connection.send(SessionStop(flag, reason), more=True)
        # If all is well, the next message follows at once and the report can be sent along with it. That does
        # not hold for a TestCase, whose setUp runs before the next message and may crash.
        more = (
            report.passed and connection.result is None and not isinstance(item.instance, unittest.TestCase)
        )
        connection.send(PhaseReport.of(report, raised=error is not None, error=error), more=more)
        # An xfail marker turns a failure's report into a skip, but the rank has still failed. A call of
        # pytest.xfail() counts as a skip.
        failed_under_xfail = hasattr(report, "wasxfail") and not isinstance(error, pytest.xfail.Exception)
        if when == "teardown":
            # A teardown error is reported in addition to the verdict, and does not fail the rank. The peers
            # therefore get time to finish their own tests before they are stopped.
            connection.returned(stops_peers=report.failed)
        elif error is not None and not report.passed:
            if report.failed or failed_under_xfail:
                # A TestCase has already entered the teardown stage when its method's error is reported.
                connection.failed(error, at=ended_at, stage="body" if error is self._body_error else None)
            else:
                connection.skipped()

    def _note_mpi_without_launcher(self) -> None:
        start_message = self._connection.start_message
        if start_message.remote is None and start_message.size > 1 and mpi.is_loaded():
            text = (
                f"The ranks of {self._item.nodeid.partition('::')[0]} have loaded mpi4py.MPI, but have no "
                "launcher. So each is an MPI world of its own, whose collectives test nothing. "
                'Use @pytest.mark.mp(launcher="mpiexec") or --mp-launcher=mpiexec.'
            )
            self._connection.send(notes.Note(text))

    def _debug(self, call: pytest.CallInfo[Any], report: pytest.TestReport) -> None:
        """Debug a failure under ``--pdb``. If the user quits the debugger, ask to end the whole session."""
        try:
            self.pytest_exception_interact(call, report)
        except pytest.exit.Exception as error:
            self._connection.send(SessionExit(error.msg, error.returncode))
