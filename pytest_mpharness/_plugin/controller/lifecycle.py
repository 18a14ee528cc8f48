"""The pytest hooks that run around every test, whether or not it uses the harness.

Each test, and each fixture of wider scope, gets a cleanup scope that owns whatever it launches with the
package-level functions. For a test that has the ``mp`` marker or one of our fixtures, the hooks also call
``planning``, which decides how the test runs.

Every pytest session loads this module, including the sessions of ranks. The rest of the harness is imported
only when a test needs it, so that other tests stay fast.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from ... import _host as host
from ..._controller import cleanup_scope
from ..._util import unpatched
from .. import late_markers, pytest_version
from ..assert_rewriting import AssertRewriter
from ..common import (
    CONTROLLER_FIXTURES,
    IMPORT_ENVIRON,
    IS_RANK_SESSION,
    RANK,
    RANK_FIXTURES,
    RECORDER_NAME,
    TEST_SCOPE,
    is_main_process,
    reject,
    torch_base_class,
)
from ..host import PytestHost
from ..integrations import registry

if TYPE_CHECKING:
    from .early_start import EarlyStart
    from .reuse import ReuseManager

__tracebackhide__ = True

_OUR_FIXTURES = frozenset((*CONTROLLER_FIXTURES, *RANK_FIXTURES))
# The hooks look this module up in `sys.modules`. If no test has imported it, no group has been launched.
_OPEN_GROUPS = "pytest_mpharness._controller.open_groups"


class Lifecycle:
    """The pytest plugin that connects the harness to one session."""

    def __init__(self, config: pytest.Config, *, isolates: bool, runs_torch_classes: bool) -> None:
        """The two switches are ``--mp-isolate`` and ``--mp-torch-classes``, which apply to unmarked tests."""
        self._isolates = isolates
        self._runs_torch_classes = runs_torch_classes
        # pytester runs one session inside another, so `pytest_unconfigure` restores these three values.
        self._outer_scope_depth = cleanup_scope.depth()
        self._outer_host = host.current
        self._outer_rewriter = host.rewriter
        host.set_rewriter(AssertRewriter(pytest_version.rewritten_modules(config)))
        self._host = PytestHost(config, _prepare_launch, registry.command_variables)
        host.set_host(self._host)
        self._reuse_manager: ReuseManager | None = None  # The first test that reuses ranks creates it.
        # This maps the current item to the next one, which pytest does not pass to the set-up hook.
        self._next_items: dict[pytest.Item, pytest.Item | None] = {}
        self._has_parametrized = False
        self._early_start: EarlyStart | None = None
        self._debugger_pause = contextlib.ExitStack()  # This pauses timeouts while a debugger is open.
        self._ctrl_c_handler = contextlib.ExitStack()  # This holds the handler for a second Ctrl-C.

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """Start a fork server before the first file with a rank test is imported.

        An xdist worker does not do this, because it may be given none of the file's tests.
        """
        if self._early_start or not isinstance(collector, pytest.Module):
            return
        source = b""
        with contextlib.suppress(OSError):  # pytest reports a file that cannot be read.
            source = collector.path.read_bytes()
        if b"mark.mp" in source and is_main_process(collector.config):
            with contextlib.suppress(pytest_version.UnsupportedPytest), pytest_version.checked():
                early_start = unpatched.import_part(f"{__package__}.early_start")
                self._early_start = early_start.consider(collector, source)

    @pytest.hookimpl(wrapper=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None]:
        # Let the other hooks run first, because the parameters that they add may carry `mp` markers.
        result = yield
        function_uses_harness = _uses_harness(metafunc.definition, metafunc.fixturenames)
        if function_uses_harness or pytest_version.has_marked_call(metafunc, "mp"):
            # An error here would fail the collection of the whole file. The test's set-up gets the same error
            # and reports it, while the file's other tests still run.
            with contextlib.suppress(pytest_version.UnsupportedPytest), pytest_version.checked():
                from ..parametrize import parametrize
                from ..settings import settings_of

                parametrize(metafunc, settings_of(metafunc.config))
                self._has_parametrized = True
        return result

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._has_parametrized:
            from ..parametrize import order_for_reuse

            order_for_reuse(items)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        session.config.stash[IMPORT_ENVIRON] = dict(os.environ)
        has_tests = self._isolates or any(map(self._must_plan, session.items))
        if self._early_start is not None:
            self._early_start.end_collection(has_tests=has_tests)
        # Prepare before any test runs. An ordinary test may set up a wide fixture whose patches a later rank
        # test needs, and those patches must be recorded.
        if has_tests:
            with contextlib.suppress(pytest_version.UnsupportedPytest), pytest_version.checked():
                if IS_RANK_SESSION not in session.config.stash:
                    planning()  # Load the harness before a test can patch anything.
                unpatched.import_part(f"{__package__}.session").prepare_session(session)

    def _must_plan(self, item: pytest.Item) -> bool:
        """Return whether the harness decides how this item runs."""
        return isinstance(item, pytest.Function) and (self._isolates or self._needs_harness(item))

    def _needs_harness(self, item: pytest.Function) -> bool:
        """Return whether the harness would run this test even without ``--mp-isolate``."""
        is_torch_test = self._runs_torch_classes and torch_base_class(item) is not None
        return is_torch_test or _uses_harness(item, item.fixturenames)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        self._next_items = {item: nextitem}

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        self._host.item = item
        scope = item.stash[TEST_SCOPE] = cleanup_scope.CleanupScope()
        cleanup_scope.enter(scope)
        is_in_rank = RANK in item.config.stash
        if not is_in_rank and isinstance(item, pytest.Function) and self._must_plan(item):
            # Planning may fail or skip the test, so it must come after pytest has evaluated the skip markers.
            # Do it inside `item.setup`, which pytest calls after that.
            with pytest.MonkeyPatch.context() as patch:
                set_up = functools.partial(self._plan_and_set_up, item, patch)
                patch.setitem(vars(item), "setup", set_up)
                result = yield
        else:
            result = yield
        late_markers.check(item)
        scope.mark_start_of_body()
        return result

    def _plan_and_set_up(self, item: pytest.Function, patch: pytest.MonkeyPatch) -> None:
        """Put back the item's real ``setup`` method, and then plan the test and set it up."""
        patch.undo()
        with pytest_version.checked():
            is_isolated = not self._needs_harness(item)
            planning().plan_and_set_up(
                item, self._next_items.get(item), self._get_reuse_manager, is_isolated=is_isolated
            )

    def _get_reuse_manager(self) -> ReuseManager:
        from .reuse import ReuseManager

        if self._reuse_manager is None:
            self._reuse_manager = ReuseManager()
        return self._reuse_manager

    def _own_reuse_manager(self, config: pytest.Config) -> ReuseManager | None:
        """Return the reuse manager, if any. A forked rank gets None, since its copy is the controller's."""
        return None if RANK in config.stash else self._reuse_manager

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        late_markers.check(item)  # The body may have added a marker.
        scope = item.stash.get(TEST_SCOPE, None)
        if scope is not None:
            scope.report_children_of_body()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
        """End the test in reused ranks, let pytest tear it down, and then close the test's cleanup scope."""
        try:
            reuse_manager = self._own_reuse_manager(item.config)
            error_text = None
            if reuse_manager is not None:
                error_text = reuse_manager.end_test(item, nextitem)
            if not error_text:
                return (yield)
            try:
                yield
            except BaseException:
                item.add_report_section("teardown", "error of reused ranks", error_text)
                raise
            reject(error_text)
        finally:
            self._debugger_pause.close()  # A debugger does not always call `pytest_leave_pdb`.
            try:
                scope = item.stash.get(TEST_SCOPE, None)
                if scope is not None:
                    del item.stash[TEST_SCOPE]
                    cleanup_scope.leave(scope)
                    scope.close_and_report()
            finally:
                self._host.end_test()

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        """After a first Ctrl-C, make a second one kill the ranks at once."""
        if _OPEN_GROUPS in sys.modules:
            from ..._controller.interrupts import expecting_ctrl_c

            self._ctrl_c_handler.enter_context(expecting_ctrl_c())

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        reuse_manager = self._own_reuse_manager(session.config)
        if reuse_manager is not None:
            reuse_manager.shut_down()  # Ctrl-C can leave reused ranks alive until this point.
        if self._early_start is not None:
            self._early_start.end_session()

    def pytest_enter_pdb(self) -> None:
        open_groups = sys.modules.get(_OPEN_GROUPS)
        if open_groups is not None:
            self._debugger_pause.enter_context(open_groups.pausing_timeouts())

    def pytest_leave_pdb(self) -> None:
        self._debugger_pause.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        """Give a fixture of wider scope its own cleanup scope.

        What the fixture launches then lives as long as the fixture, and does not end with its first test.
        """
        if fixturedef.scope == "function":
            return (yield)
        scope = cleanup_scope.CleanupScope()
        request.addfinalizer(scope.close_and_report)
        cleanup_scope.enter(scope)
        try:
            return (yield)
        finally:
            cleanup_scope.leave(scope)
            if scope.groups:
                with pytest_version.checked():
                    from .. import fixture_servers

                fixture_servers.follow(request.config, fixturedef, scope)

    def pytest_unconfigure(self) -> None:
        host.set_host(self._outer_host)
        host.set_rewriter(self._outer_rewriter)
        with self._ctrl_c_handler:
            cleanup_scope.close_down_to(self._outer_scope_depth)  # Ctrl-C can leave scopes open.
        open_groups = sys.modules.get(_OPEN_GROUPS)
        if open_groups is not None:
            open_groups.stop_helpers()


def _uses_harness(item: pytest.Function, fixtures: list[str]) -> bool:
    """Return whether the test has an ``mp`` marker or uses one of the harness's fixtures."""
    return late_markers.count(item) > 0 or not _OUR_FIXTURES.isdisjoint(fixtures)


def _prepare_launch(item: pytest.Item, start_method: str) -> None:
    """Activate the integrations, and add notes about patches that a launched function will not get.

    The host calls this when a test launches a function, before it calls ``pytest_mp_prepare_rank``.
    """
    config = item.config
    registry.activate(config)
    if start_method == "fork":
        return
    if RANK in config.stash:
        from ..forwarding.patches import findings

        findings.report_launch_in_rank()
    elif config.pluginmanager.has_plugin(RECORDER_NAME):
        planning().note_launch_without_patches(item)


def planning() -> Any:
    """Import and return the ``planning`` module, which loads most of the harness.

    ``import_part`` makes the import work whatever a test has patched.
    """
    with pytest_version.checked():
        return unpatched.import_part(f"{__package__}.planning")
