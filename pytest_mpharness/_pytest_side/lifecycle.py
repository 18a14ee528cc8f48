"""The hooks around every test. A test that does not use the harness loads no more of it than this."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from .._core import host, modules, scopes
from .._core.expectations import Stopped
from . import internals
from .asserts import AssertRewriter
from .cases import CONTROLLER_FIXTURES, cases_of, order_for_reuse
from .hosting import PytestHost
from .keys import IMPORT_ENVIRON, KEEPER, RANK, RUN, SETTINGS, TEST_SCOPE
from .markers import RANK_FIXTURES, is_rank_test, read_markers
from .refusals import Refused, refuse

if TYPE_CHECKING:
    from .reuse import Keeper
    from .runs import Run

__tracebackhide__ = True

_OUR_FIXTURES = frozenset((*CONTROLLER_FIXTURES, *RANK_FIXTURES))
_OPEN_GROUPS = "pytest_mpharness._core.open_groups"  # loaded by the first test that needs it


class Lifecycle:
    def __init__(self, config: pytest.Config) -> None:
        # pytester runs sessions inside sessions, so each puts back what it found.
        self._outer_scopes = len(scopes.stack)
        self._outer_rewriter = modules.rewriter
        self._outer_host = host.current
        modules.rewriter = AssertRewriter(internals.rewritten_modules(config))
        host.current = self._host = PytestHost(config)
        self._next_items: dict[pytest.Item, pytest.Item | None] = {}
        self._prompts = contextlib.ExitStack()
        self._interruption = contextlib.ExitStack()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        order_for_reuse(items)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        session.config.stash[IMPORT_ENVIRON] = dict(os.environ)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        self._next_items = {item: nextitem}

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        self._host.item = item
        scope = item.stash[TEST_SCOPE] = scopes.Scope()
        scopes.stack.append(scope)
        if not (isinstance(item, pytest.Function) and RANK not in item.config.stash and _uses_us(item)):
            return (yield)
        # Planning may fail or skip, and must come after the skip marks have had their say.
        with pytest.MonkeyPatch.context() as patch:
            set_up = functools.partial(_plan_and_set_up, item, self._next_items.get(item), patch)
            patch.setitem(vars(item), "setup", set_up)
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
        try:
            keeper = _keeper(item.config)
            if not (complaint := keeper and keeper.after(item, nextitem)):
                return (yield)
            try:
                yield
            except BaseException:
                item.add_report_section("teardown", "error of reused ranks", complaint)
                raise
            refuse(complaint)
        finally:
            self._prompts.close()  # a debugger does not always say that it has been left
            try:
                if scope := item.stash.get(TEST_SCOPE, None):
                    del item.stash[TEST_SCOPE]
                    scopes.stack.remove(scope)
                    _close(scope)
            finally:
                self._host.end_test()

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        if _OPEN_GROUPS in sys.modules:
            from .._core.interruptions import expecting_ctrl_c

            self._interruption.enter_context(expecting_ctrl_c())

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if keeper := _keeper(session.config):
            keeper.retire()  # left by Ctrl-C

    def pytest_enter_pdb(self) -> None:
        if open_groups := sys.modules.get(_OPEN_GROUPS):
            self._prompts.enter_context(open_groups.pausing_timeouts())

    def pytest_leave_pdb(self) -> None:
        self._prompts.close()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if run := item.stash.get(RUN, None):
            run.before_report(call)
        report = yield
        if call.excinfo is not None and isinstance(call.excinfo.value, Refused):
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        if run is not None:
            run.amend_report(call, report)
            if call.when == "teardown":
                run.hand_back()
                del item.stash[RUN]
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        """What a fixture of wider scope launches lives as long as that fixture, and not its first test."""
        if fixturedef.scope == "function":
            return (yield)
        scope = scopes.Scope()
        request.addfinalizer(functools.partial(_close, scope))
        scopes.stack.append(scope)
        try:
            return (yield)
        finally:
            scopes.stack.remove(scope)

    def pytest_unconfigure(self) -> None:
        modules.rewriter, host.current = self._outer_rewriter, self._outer_host
        with self._interruption:
            while len(scopes.stack) > self._outer_scopes:  # left by Ctrl-C
                scopes.stack.pop().close()
        if open_groups := sys.modules.get(_OPEN_GROUPS):
            open_groups.rest()


def run_of(item: pytest.Function) -> Run:
    """Also for a test that only asks for our fixtures through ``getfixturevalue``."""
    from .runs import Run

    if RUN not in item.stash:
        item.stash[RUN] = Run(item, [item.config.stash[SETTINGS].defaults])
    return item.stash[RUN]


def _uses_us(item: pytest.Function) -> bool:
    return item.get_closest_marker("mp") is not None or not _OUR_FIXTURES.isdisjoint(item.fixturenames)


def _keeper(config: pytest.Config) -> Keeper | None:
    return None if RANK in config.stash else config.stash.get(KEEPER, None)


def _plan_and_set_up(item: pytest.Function, nextitem: pytest.Item | None, patch: pytest.MonkeyPatch) -> None:
    patch.undo()
    try:
        run = item.stash[RUN] = _plan(item, nextitem)
    except (TypeError, ValueError) as error:
        refuse(str(error))
    run.take_over()
    item.setup()


def _plan(item: pytest.Function, nextitem: pytest.Item | None) -> Run:
    from .placement import Choices
    from .rank_tests import RankRun
    from .reuse import Keeper
    from .runs import Run

    markers = read_markers(item)
    in_ranks = is_rank_test(item, markers)
    settings = item.config.stash[SETTINGS]
    cases = cases_of(item, markers, settings)
    if not in_ranks:
        is_bounded = markers.present or "mp_context" in item.fixturenames
        return Run(item, cases, must_launch=markers.present, is_bounded=is_bounded)
    source = f"@pytest.mark.mp on {item.name}"
    for case in cases:
        if all(isinstance(expectation, Stopped) for expectation in case.expectations(source)):
            raise ValueError(
                f"{source}: expect=Stopped() for every rank would stop the body as soon as it starts. "
                "Name the servers, as in expect={0: Stopped()}, and let another rank run to its end."
            )
    # A marker's list replaces the ini file's.
    configured = {side: names for side, names in settings.fixtures.items() if side not in markers.fixtures}
    keeper = None
    if markers.reuse and len(cases) == 1:
        keeper = item.config.stash[KEEPER] = _keeper(item.config) or Keeper()
    return RankRun(item, cases, Choices(markers.fixtures, configured), keeper, nextitem)


def _close(scope: scopes.Scope) -> None:
    """Groups of the package's functions. As in torch.multiprocessing, only ``join`` raises for them."""
    scope.close()
    for group in scope.groups:
        group.log_unobserved_error()
    scope.tell_of_leaks()
