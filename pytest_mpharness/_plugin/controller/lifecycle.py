"""The hooks around every test. A test that does not use the harness loads no more of it than this."""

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
    RANK,
    RANK_FIXTURES,
    RECORDER_NAME,
    TEST_SCOPE,
    reject,
)
from ..host import PytestHost
from ..integrations import registry

if TYPE_CHECKING:
    from .reuse import ReuseManager

__tracebackhide__ = True

_OUR_FIXTURES = frozenset((*CONTROLLER_FIXTURES, *RANK_FIXTURES))
_OPEN_GROUPS = "pytest_mpharness._controller.open_groups"  # loaded by the first test that needs it


class Lifecycle:
    def __init__(self, config: pytest.Config) -> None:
        # pytester runs sessions inside sessions, so each puts back what it found.
        self._outer_scopes = cleanup_scope.depth()
        self._outer_host = host.current
        self._outer_rewriter = host.rewriter
        host.set_rewriter(AssertRewriter(pytest_version.rewritten_modules(config)))
        self._host = PytestHost(config, _prepare_launch, registry.command_variables)
        host.set_host(self._host)
        self._reuse_manager: ReuseManager | None = None  # from the first test that reuses ranks
        self._next_items: dict[pytest.Item, pytest.Item | None] = {}
        self._has_parametrized = False
        self._prompts = contextlib.ExitStack()
        self._interruption = contextlib.ExitStack()

    @pytest.hookimpl(wrapper=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None]:
        result = yield  # the others first: their parameters may carry markers
        if _uses_us(metafunc.definition, metafunc.fixturenames) or pytest_version.has_marked_call(
            metafunc, "mp"
        ):
            # The test's set-up meets the same error, and reports it without costing the file's other tests.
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
        # Now, since a plain test may set up the fixtures whose effects a later test of ours needs.
        if any(
            isinstance(item, pytest.Function) and _uses_us(item, item.fixturenames) for item in session.items
        ):
            with contextlib.suppress(pytest_version.UnsupportedPytest), pytest_version.checked():
                planning().prepare_session(session)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        self._next_items = {item: nextitem}

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        self._host.item = item
        scope = item.stash[TEST_SCOPE] = cleanup_scope.CleanupScope()
        cleanup_scope.enter(scope)
        if RANK in item.config.stash or not (
            isinstance(item, pytest.Function) and _uses_us(item, item.fixturenames)
        ):
            result = yield
        else:
            # Planning may fail or skip, and must come after the skip marks have had their say.
            with pytest.MonkeyPatch.context() as patch:
                set_up = functools.partial(self._plan_and_set_up, item, patch)
                patch.setitem(vars(item), "setup", set_up)
                result = yield
        late_markers.check(item)
        return result

    def _plan_and_set_up(self, item: pytest.Function, patch: pytest.MonkeyPatch) -> None:
        patch.undo()
        with pytest_version.checked():
            planning().plan_and_set_up(item, self._next_items.get(item), self._get_reuse_manager)

    def _get_reuse_manager(self) -> ReuseManager:
        from .reuse import ReuseManager

        if self._reuse_manager is None:
            self._reuse_manager = ReuseManager()
        return self._reuse_manager

    def _own_reuse_manager(self, config: pytest.Config) -> ReuseManager | None:
        """A forked rank inherits its controller's, and must leave that alone."""
        return None if RANK in config.stash else self._reuse_manager

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        late_markers.check(item)  # the body may have added one

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
        try:
            reuse_manager = self._own_reuse_manager(item.config)
            if not (error_text := reuse_manager and reuse_manager.end_test(item, nextitem)):
                return (yield)
            try:
                yield
            except BaseException:
                item.add_report_section("teardown", "error of reused ranks", error_text)
                raise
            reject(error_text)
        finally:
            self._prompts.close()  # a debugger does not always say that it has been left
            try:
                if scope := item.stash.get(TEST_SCOPE, None):
                    del item.stash[TEST_SCOPE]
                    cleanup_scope.leave(scope)
                    _close(scope)
            finally:
                self._host.end_test()

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        if _OPEN_GROUPS in sys.modules:
            from ..._controller.interrupts import expecting_ctrl_c

            self._interruption.enter_context(expecting_ctrl_c())

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if reuse_manager := self._own_reuse_manager(session.config):
            reuse_manager.shut_down()  # left by Ctrl-C

    def pytest_enter_pdb(self) -> None:
        if open_groups := sys.modules.get(_OPEN_GROUPS):
            self._prompts.enter_context(open_groups.pausing_timeouts())

    def pytest_leave_pdb(self) -> None:
        self._prompts.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        """What a fixture of wider scope launches lives as long as that fixture, and not its first test."""
        if fixturedef.scope == "function":
            return (yield)
        scope = cleanup_scope.CleanupScope()
        request.addfinalizer(functools.partial(_close, scope))
        cleanup_scope.enter(scope)
        try:
            return (yield)
        finally:
            cleanup_scope.leave(scope)

    def pytest_unconfigure(self) -> None:
        host.set_host(self._outer_host)
        host.set_rewriter(self._outer_rewriter)
        with self._interruption:
            cleanup_scope.close_down_to(self._outer_scopes)  # Ctrl-C leaves scopes open
        if open_groups := sys.modules.get(_OPEN_GROUPS):
            open_groups.stop_helpers()


def _uses_us(item: pytest.Function, fixtures: list[str]) -> bool:
    return late_markers.count(item) > 0 or not _OUR_FIXTURES.isdisjoint(fixtures)


def _prepare_launch(item: pytest.Item, start_method: str) -> None:
    """Called when a test launches a function, before plugins are asked to prepare its ranks."""
    config = item.config
    registry.activate(config)
    is_recording = config.pluginmanager.has_plugin(RECORDER_NAME) and RANK not in config.stash
    if is_recording and start_method != "fork":
        planning().note_launch_without_patches(item)


def planning() -> Any:
    """Return the module through which a test of ours enters the rest of the harness."""
    with pytest_version.checked():
        return unpatched.import_part(f"{__package__}.planning")


def _close(scope: cleanup_scope.CleanupScope) -> None:
    """Groups of the package's functions. As in torch.multiprocessing, only ``join`` raises for them."""
    if scope.is_unused() and not scope.afterwards:
        return
    scope.close()
    for group in scope.groups:
        group.log_unobserved_error()
    scope.report_findings()
