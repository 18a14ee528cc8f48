"""How the controller's pytest was started, so that a rank or a template can start one like it.

The pytest session of a rank or a template: like the controller's, but silent, and with one file.
"""

from __future__ import annotations

import functools
import pickle
import sys
import warnings
from collections.abc import Callable, Generator
from pathlib import Path
from types import ModuleType

import pytest

from ..._protocol.pickling import PickledValues, Unsendable
from ..._util.records import light_dataclass
from ..._util.unpatched import os
from .. import compat
from ..common import IS_RANK_SESSION
from ..integrations import controller_only, registry, rerunfailures
from ..plain_data import is_plain
from ..settings import SETTINGS, Settings, settings_of
from .xdist_workerinput import WorkerInput

# Options that would make a second run of the same command report, filter, distribute or overwrite.
_MUTED: dict[str, object] = {
    "basetemp": None,
    "cacheclear": False,
    "capture": "no",
    "clean_alluredir": False,
    "cov_source": [],
    "debug": None,
    "dist": "no",
    "failedfirst": False,
    "htmlpath": None,
    "lf": False,
    "log_file": os.devnull,
    "newfirst": False,
    "no-testmon": True,
    "pastebin": None,
    "pyargs": False,
    "report_log": None,
    "stepwise": False,
    "stepwise_reset": False,
    "stepwise_skip": False,
    "tx": [],
    "xmlpath": None,
}

# A plugin that has one of these, or a fixture, changes what a test does in a rank.
_HOOKS_OF_TESTS = (
    "pytest_addoption",
    "pytest_fixture_setup",
    "pytest_generate_tests",
    "pytest_mp_rank_start",
    "pytest_pyfunc_call",
    "pytest_runtest_call",
    "pytest_runtest_setup",
    "pytest_runtest_teardown",
)

_INVOCATION: pytest.StashKey[bytes] = pytest.StashKey()


@light_dataclass
class Invocation:
    args: tuple[str, ...]
    folder: Path
    plugins: tuple[str | bytes, ...]  # those given to pytest.main: a name, or a pickled Parcel
    options: bytes  # as plugins have left them, such as a random seed
    worker_input: WorkerInput
    settings: Settings  # so that a rank makes the same tests of a function, whatever its own defaults

    def load_plugins(self) -> list[object]:
        return [*map(_unpack_plugin, self.plugins), _Overrider(self)]

    def apply_options(self, namespace: object) -> None:
        _override(namespace, {**pickle.loads(self.options), **_MUTED})


def pickled_invocation(item: pytest.Item) -> bytes:
    """The same throughout a session, since templates are told apart by it."""
    config = item.config
    if _INVOCATION not in config.stash:
        params = config.invocation_params
        plugins = tuple(filter(None, (_pack_plugin(plugin, item) for plugin in params.plugins or ())))
        options = {name: x for name, x in vars(config.option).items() if is_plain(x, builtin=True)}
        args = tuple(map(str, params.args))
        invocation = Invocation(
            args, params.dir, plugins, pickle.dumps(options), WorkerInput.of(config), settings_of(config)
        )
        config.stash[_INVOCATION] = pickle.dumps(invocation)
    return config.stash[_INVOCATION]


class _Overrider:
    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        _override(early_config.known_args_namespace, _MUTED)
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
        config = yield
        self._invocation.apply_options(config.option)
        config.stash[SETTINGS] = self._invocation.settings
        config.stash[IS_RANK_SESSION] = True
        self._invocation.worker_input.install(config)
        return config


def _override(namespace: object, values: dict[str, object]) -> None:
    own = vars(namespace)
    own.update({name: value for name, value in values.items() if name in own or name not in _MUTED})


def _pack_plugin(plugin: object, item: pytest.Item) -> str | bytes | None:
    """None for one that stays in the controller, as the reporters of IDEs do."""
    if isinstance(plugin, str):
        return plugin
    if not (compat.has_fixtures(plugin) or any(hasattr(plugin, hook) for hook in _HOOKS_OF_TESTS)):
        return None
    name = plugin.__name__ if isinstance(plugin, ModuleType | type) else type(plugin).__name__
    try:
        return pickle.dumps(PickledValues.pack({f"the plugin {name}": plugin}, "spawn"))
    except Unsendable as error:
        text = (
            f"{error.label}, which was given to pytest.main(), cannot be sent to ranks: {error.explanation}. "
            "Only fork ranks have its fixtures and hooks. Move it to a module, and pass that module's name."
        )
        item.warn(pytest.PytestWarning(text))
        return None


def _unpack_plugin(packed: str | bytes) -> object:
    if isinstance(packed, str):
        return packed
    [plugin] = pickle.loads(packed).unpack().values()
    return plugin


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
    for plugin in filter(None, (terminal, *controller_only.plugins_to_mute(config))):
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
