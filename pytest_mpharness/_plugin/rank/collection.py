"""The pytest session of a rank or a template: like the controller's, but silent, and with one file."""

from __future__ import annotations

import functools
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import pytest

from .. import compat
from ..integrations import controller_only, registry, rerunfailures
from .invocations import Invocation

ByName = dict[str, list[pytest.Item]]

_SUITES_LISTS = ("cache/lastfailed", "cache/nodeids")
_REPORTER_HOOKS = (
    "pytest_collectreport",
    "pytest_exception_interact",
    "pytest_runtest_logreport",
    "pytest_warning_recorded",
)


def collect(invocation: bytes, path: str) -> ByName:
    """The tests of a file, which is collected once in a process and in those that it forks."""
    return _collector(invocation).collect(path)


def start(invocation: bytes) -> pytest.Config:
    """Start the session, unless this process or its template has."""
    return _collector(invocation).config


def hooks_to_mute(config: pytest.Config) -> compat.Hooks:
    """Reporters act in the controller alone. The terminal stays loaded, since asserts need it."""
    hooks = [each for hook in _REPORTER_HOOKS for each in compat.hooks_of(config, hook=hook)]
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    for plugin in filter(None, (terminal, *controller_only.controllers_own(config))):
        hooks += compat.hooks_of(config, plugin)
    # The controller times the test. And faulthandler's timer, if a fork has copied it, hangs when reset.
    if timer := config.pluginmanager.get_plugin("faulthandler"):
        for hook in ("pytest_runtest_protocol", "pytest_enter_pdb"):
            hooks += compat.hooks_of(config, timer, hook)
    return hooks


def mute(config: pytest.Config, hooks: compat.Hooks) -> None:
    compat.unhook(hooks)
    config.option.setupshow = False  # it would write into the test's capfd


def _without_the_suites_lists(get: Callable[[pytest.Cache, str, object], object]) -> Callable[..., object]:
    """They serve options that are off in a rank, and would make its start slower as the suite grows."""
    return lambda cache, key, default: default if key in _SUITES_LISTS else get(cache, key, default)


class _Collector:
    def __init__(self, invocation: Invocation) -> None:
        self._folder = invocation.folder
        self._files: dict[str, ByName] = {}
        self._path = self._folder
        self._found: list[pytest.Item] = []
        self._errors: list[str] = []
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self._folder)
            # The controller has shown those of start-up. catch_warnings would undo pytest's filters.
            patch.setattr(warnings, "showwarning", lambda *args, **kwargs: None)
            compat.allow_imported_plugins(patch)
            config = self.config = compat.parse_config(list(invocation.args), invocation.load_plugins())
            rerunfailures.before_configure()
            patch.setattr(pytest.Cache, "get", _without_the_suites_lists(pytest.Cache.get))
            self._session = compat.configure(config)
            invocation.apply_options(config.option)  # again: a plugin may have drawn another random value
            mute(config, hooks_to_mute(config))
            config.hook.pytest_sessionstart(session=self._session)
            registry.activate(config)
        config.pluginmanager.register(self)

    def collect(self, name: str) -> ByName:
        if name not in self._files:
            path = Path(name)
            self._path, self._found, self._errors = path, [], []
            config = self._session.config
            config.args = [self._argument(path)]
            compat.rewrite_initial_paths(self._session)
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(self._folder)
                config.hook.pytest_collection(session=self._session)
            if self._errors and not self._found:
                raise ImportError(f"the rank cannot collect {path.name}:\n{self._errors[0]}")
            # Plugins deselect tests, and some replace them once the collection has ended.
            by_name = self._files[name] = {}
            for item in dict.fromkeys([*self._found, *self._session.items]):
                by_name.setdefault(item.name, []).append(item)
        return self._files[name]

    def _argument(self, path: Path) -> str:
        """The file or, where its path would read as a test id, the nearest folder whose path does not."""
        arguments = (os.path.relpath(each, self._folder) for each in (path, *path.parents))
        return next(argument for argument in arguments if "[" not in argument and "::" not in argument)

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool:
        return not self._path.is_relative_to(collection_path)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """``import conftest`` finds the last one loaded, which may be that of another folder."""
        if isinstance(collector, pytest.Module):
            sys.modules.update({module.__name__: module for module in compat.conftests(collector)})

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._found.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._errors.append(str(report.longrepr))


@functools.cache
def _collector(invocation: bytes) -> _Collector:
    return _Collector(pickle.loads(invocation))
