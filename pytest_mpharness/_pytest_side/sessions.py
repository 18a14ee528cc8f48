"""The pytest session of a rank or a template: like the controller's, but silent, and with one file."""

from __future__ import annotations

import os
import warnings
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

import pytest

from . import internals

# Options that would make a second run of the same command report, filter, distribute or overwrite.
_MUTED: dict[str, object] = {
    "basetemp": None,
    "cacheclear": False,
    "capture": "no",
    "cov_source": [],
    "debug": None,
    "dist": "no",
    "failedfirst": False,
    "htmlpath": None,
    "lf": False,
    "log_file": os.devnull,
    "newfirst": False,
    "pastebin": None,
    "pyargs": False,
    "report_log": None,
    "stepwise": False,
    "stepwise_reset": False,
    "stepwise_skip": False,
    "trace": False,
    "tx": [],
    "usepdb": False,
    "xmlpath": None,
}
_REPORTER_HOOKS = ("pytest_runtest_logreport", "pytest_collectreport", "pytest_warning_recorded")


@dataclass(frozen=True)
class Invocation:
    """How the controller's pytest was started."""

    args: tuple[str, ...]
    plugins: tuple[str, ...]
    folder: Path

    @classmethod
    def of(cls, config: pytest.Config) -> Invocation:
        params = config.invocation_params
        named = tuple(plugin for plugin in params.plugins or () if isinstance(plugin, str))
        return cls(tuple(map(str, params.args)), named, params.dir)


@dataclass(frozen=True)
class Address:
    """Finds a test again. Not by its node id, which plugins such as xdist rewrite."""

    invocation: Invocation
    path: Path
    names: tuple[str, ...]

    @classmethod
    def of(cls, item: pytest.Item) -> Address:
        return cls(Invocation.of(item.config), item.path, _names(item))

    def collect(self) -> dict[tuple[str, ...], pytest.Item]:
        """The tests of its file, which is collected once in a process and in those that it forks."""
        global _collector
        if _collector is None:
            _collector = _Collector(self.invocation)
        return _collector.collect(self.path)

    def find(self) -> pytest.Function:
        item = self.collect().get(self.names)
        if not isinstance(item, pytest.Function):
            raise LookupError(
                f"the rank collected no test {'::'.join(self.names)} in {self.path.name}. "
                "Give the test the same id in every process: sort a set, or pass ids=."
            )
        return item


def mute(config: pytest.Config) -> None:
    """Reporters act in the controller alone. The terminal stays loaded, since asserts need it."""
    for hook in _REPORTER_HOOKS:
        internals.unhook(config, hook=hook)
    config.option.setupshow = False  # it would write into the test's capfd
    plugins = config.pluginmanager
    if terminal := plugins.get_plugin("terminalreporter"):
        internals.unhook(config, terminal)
    # The controller times the test. And faulthandler's timer, if a fork has copied it, hangs when reset.
    for name in ("faulthandler", "timeout"):
        if timer := plugins.get_plugin(name):
            internals.unhook(config, timer, "pytest_runtest_protocol")


class _Muter:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        self._mute(early_config.known_args_namespace)
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
        config = yield
        self._mute(config.option)
        return config

    @staticmethod
    def _mute(namespace: object) -> None:
        vars(namespace).update({name: _MUTED[name] for name in _MUTED.keys() & vars(namespace).keys()})


class _Collector:
    def __init__(self, invocation: Invocation) -> None:
        self._folder = invocation.folder
        self._files: dict[Path, dict[tuple[str, ...], pytest.Item]] = {}
        self._folders: dict[Path, object] = {}
        self._found: list[pytest.Item] = []
        self._errors: list[str] = []
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self._folder)
            # The controller has shown those of start-up. catch_warnings would undo pytest's filters.
            patch.setattr(warnings, "showwarning", lambda *args, **kwargs: None)
            plugins = [*invocation.plugins, _Muter()]
            self._session = internals.start_session(list(invocation.args), plugins, mute)
        config = self._session.config
        config.pluginmanager.register(self)
        # Another file may follow, and pytest would drop the conftests that no file has needed so far.
        internals.unhook(config, config.pluginmanager.get_plugin("funcmanage"), "pytest_collection_finish")

    def collect(self, path: Path) -> dict[tuple[str, ...], pytest.Item]:
        if path not in self._files:
            self._found, self._errors = [], []
            config = self._session.config
            config.args = [str(path)]
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(self._folder)
                config.hook.pytest_collection(session=self._session)
            if self._errors and not self._found:
                raise ImportError(f"the rank cannot collect {path.name}:\n{self._errors[0]}")
            self._files[path] = {_names(item): item for item in self._found}
        return self._files[path]

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_directory(self, path: Path) -> Generator[None, object, object]:
        """pytest ties a conftest's fixtures to the first node of its folder, so there is no second."""
        return self._folders.setdefault(path, (yield))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._found.append(item)  # before any plugin can deselect it

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._errors.append(str(report.longrepr))


_collector: _Collector | None = None


def _names(item: pytest.Item) -> tuple[str, ...]:
    nodes = item.listchain()
    return tuple(node.name for node in nodes if isinstance(node, pytest.Class | pytest.Item))
