"""Starts a fork server during collection, so that its imports run at the same time as the controller's.

Just before pytest imports the first file that has a ``forkserver`` rank test, this module predicts from the
file's source which root fork server that test will ask for, and starts it. A launch uses that fork server
only if it would have started an identical one. A wrong prediction therefore only wastes CPU time.

pytest's cache records whether the prediction was right, so that the next run of the same tests does not
repeat a wrong one. A session that selects among its tests may run none of ours, so it starts the fork server
early only after such a run has used it.

The module imports ``open_groups``, through which ``lifecycle`` stops the fork server when the session ends.

Runs in the controller.
"""

from __future__ import annotations

import contextlib
import sys

import pytest

from ..._controller import open_groups, preloading  # noqa: F401
from ..._controller.leading_imports import leading_libraries
from ..._controller.rank_environment import RankEnvironment, Rendezvous
from ..._model.options import Options
from ..._system import environment, ide_debugger
from ..._util.callbacks import noop
from ..common import project_code
from ..markers import read_markers
from ..parametrize import cases_of
from ..rank import collection, preload_loads, preload_steps
from ..settings import settings_of
from . import source_markers

_CACHE_KEY = "mpharness/early_start"
# With one of these options, pytest collects tests without running them.
_LISTING_OPTIONS = ("collectonly", "setupplan", "showfixtures", "show_fixtures_per_test")
_SELECTING_OPTIONS = ("keyword", "markexpr", "deselect", "lf", "stepwise", "mp_replay")


def consider(module: pytest.Module, source: bytes) -> EarlyStart | None:
    """Predict the fork server of the file's first ``forkserver`` rank test. Return None if it has none."""
    if ide_debugger.is_attached() or any(module.config.getoption(name, False) for name in _LISTING_OPTIONS):
        return None
    # The collection of the file, or the set-up of the test, reports each of these errors.
    with contextlib.suppress(SyntaxError, TypeError, ValueError):
        for test in source_markers.rank_tests(source):
            options = _fork_server_case(module, test)
            if options is not None:
                return EarlyStart(module, options, test.arguments)
    return None


def _fork_server_case(module: pytest.Module, test: source_markers.MarkedTest) -> Options | None:
    """Return the options with which the test would use a preloading fork server, or None if it would not."""
    markers = read_markers(module, test.marks)
    if markers.driver:
        return None
    with contextlib.suppress(pytest.skip.Exception):
        for case in cases_of(module, markers, settings_of(module.config)):
            if case.start_method == "forkserver" and case.preload and case.launcher is None:
                return case
    return None


class EarlyStart:
    """A session's prediction of its first fork server, and that fork server if it has been started."""

    def __init__(self, module: pytest.Module, options: Options, fixtures: list[str]) -> None:
        self._config = config = module.config
        self._options = options
        self._cache: pytest.Cache | None = getattr(config, "cache", None)
        self._filters = [config.getoption(name, None) for name in _SELECTING_OPTIONS]
        self._selection = repr([config.args, self._filters])
        sys_path = preload_loads.path_after_import(config, module.path.parent)
        self._root = self._root_for(sys_path)
        if self._is_likely_to_be_used():
            libraries = preload_steps.harness_libraries(fixtures)
            libraries += leading_libraries(str(module.path), sys_path, project_code(config))
            rendezvous = Rendezvous(0, "") if options.torchrun_env else None  # Only the names matter here.
            rank_variables = list(self._root.rank_env.rank_variables(0, options.nprocs, rendezvous))
            # A launch reports it if no process can be started.
            with contextlib.suppress(OSError):
                self._root.start_early(libraries, rank_variables)

    def _root_for(self, sys_path: list[str]) -> preloading.Root:
        """Return the root fork server that the test would ask for now, if ``sys.path`` had these entries."""
        rank_env = RankEnvironment.as_asked(self._options, environment.current(), sys_path)
        rank_env = rank_env.with_threads(self._options, None)
        invocation = collection.describe_invocation(self._config, warn=noop)
        return preloading.Root(rank_env, preloading.Preload(preload_steps.session_step(invocation)))

    def _is_likely_to_be_used(self) -> bool:
        last_run = self._cache.get(_CACHE_KEY, None) if self._cache else None
        if isinstance(last_run, dict) and last_run.get("selection") == self._selection:
            return bool(last_run.get("was_used"))
        names_a_test = any("::" in argument for argument in self._config.args)
        return not (names_a_test or any(self._filters))

    def end_collection(self, *, has_tests: bool) -> None:
        """Shut the fork server down if no test uses the harness, or if the collection has outdated it."""
        if not has_tests or self._root_for(sys.path).key != self._root.key:
            self._root.cancel_early_start()

    def end_session(self) -> None:
        if self._cache is not None:
            self._cache.set(_CACHE_KEY, {"selection": self._selection, "was_used": self._root.was_used()})
