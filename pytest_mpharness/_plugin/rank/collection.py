"""Starts a pytest session in a ``spawn`` rank or a fork server, and collects one test file in it.

These processes do not inherit the controller's session, so they need their own. The controller describes how
its pytest was started in an ``Invocation``. The other process starts pytest with the same arguments, options
and plugins, but turns off everything that reports results, writes files or distributes tests.

The session and the collected files are cached. A rank that is forked from a fork server inherits both, and
does not repeat the work.

A ``fork`` rank inherits the controller's session, and uses only ``hooks_to_mute`` and ``mute`` from here.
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

from ..._protocol.pickling import PackError, PickledValues
from ..._util.records import light_dataclass
from ..._util.unpatched import os
from .. import compat
from ..common import IS_RANK_SESSION
from ..integrations import controller_only, registry, rerunfailures
from ..plain_data import is_plain
from ..settings import SETTINGS, Settings, settings_of
from .xdist_workerinput import WorkerInput

# These values override the controller's options. With the original values, the second session would write
# reports, filter or distribute tests, or overwrite the controller's files.
_OPTION_OVERRIDES: dict[str, object] = {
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

# A plugin that has one of these hooks, or a fixture, affects how a test runs. The ranks therefore need it.
_HOOKS_THAT_AFFECT_TESTS = (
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
    """Everything that another process needs to start a pytest session like the controller's."""

    args: tuple[str, ...]
    folder: Path  # pytest was started in this working directory.
    # These plugins were passed to pytest.main. Each is a module name or a pickled PickledValues.
    plugins: tuple[str | bytes, ...]
    # These are the pickled option values after plugins have adjusted them, such as by choosing a random seed.
    options: bytes
    worker_input: WorkerInput
    # A rank uses the controller's settings instead of its own defaults, to parametrize tests the same way.
    settings: Settings

    def load_plugins(self) -> list[object]:
        """Return the plugins to pass to the new session, including the one that applies this invocation."""
        plugins = [_unpack_plugin(packed) for packed in self.plugins]
        return [*plugins, _InvocationPlugin(self)]

    def apply_options(self, namespace: object) -> None:
        """Set the controller's option values on ``namespace``, with the overrides on top."""
        _set_options(namespace, {**pickle.loads(self.options), **_OPTION_OVERRIDES})


def pickled_invocation(item: pytest.Item) -> bytes:
    """In the controller, return the session's ``Invocation`` as a pickle.

    The result is computed once. The bytes must stay the same throughout the session, because they are part of
    the key by which a launch finds its fork server.
    """
    config = item.config
    if _INVOCATION not in config.stash:
        config.stash[_INVOCATION] = describe_invocation(config, item.warn)
    return config.stash[_INVOCATION]


def describe_invocation(config: pytest.Config, warn: Callable[[Warning], object]) -> bytes:
    """Return a pickled ``Invocation`` with the current options. ``warn`` is called for each lost plugin."""
    params = config.invocation_params
    packed_plugins = [_pack_plugin(plugin, warn) for plugin in params.plugins or ()]
    options = {name: value for name, value in vars(config.option).items() if is_plain(value, builtin=True)}
    invocation = Invocation(
        args=tuple(str(arg) for arg in params.args),
        folder=params.dir,
        plugins=tuple(packed for packed in packed_plugins if packed),
        options=pickle.dumps(options),
        worker_input=WorkerInput.of(config),
        settings=settings_of(config),
    )
    return pickle.dumps(invocation)


class _InvocationPlugin:
    """A plugin that applies an ``Invocation`` to the new session while pytest parses its command line."""

    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        """Override the options before the plugins that act this early, such as capture, can read them."""
        _set_options(early_config.known_args_namespace, _OPTION_OVERRIDES)
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
        config = yield
        self._invocation.apply_options(config.option)
        config.stash[SETTINGS] = self._invocation.settings
        config.stash[IS_RANK_SESSION] = True
        self._invocation.worker_input.install(config)
        return config


def _set_options(namespace: object, values: dict[str, object]) -> None:
    """Set options on ``namespace``, but skip the overrides for options that this session does not have."""
    options = vars(namespace)
    for name, value in values.items():
        if name in options or name not in _OPTION_OVERRIDES:
            options[name] = value


def _pack_plugin(plugin: object, warn: Callable[[Warning], object]) -> str | bytes | None:
    """Return a plugin that was passed to ``pytest.main`` in a form that can be sent to ranks.

    Return None if the plugin stays in the controller. That is the case if it does not affect how tests run,
    like the reporter of an IDE, or if it cannot be pickled. The second case causes a warning.
    """
    if isinstance(plugin, str):
        return plugin
    affects_tests = compat.has_fixtures(plugin) or any(
        hasattr(plugin, hook) for hook in _HOOKS_THAT_AFFECT_TESTS
    )
    if not affects_tests:
        return None
    name = plugin.__name__ if isinstance(plugin, ModuleType | type) else type(plugin).__name__
    try:
        return pickle.dumps(PickledValues.pack({f"the plugin {name}": plugin}, "spawn"))
    except PackError as error:
        text = (
            f"{error.label}, which was given to pytest.main(), cannot be sent to ranks: {error.explanation}. "
            "Only fork ranks have its fixtures and hooks. Move it to a module, and pass that module's name."
        )
        warn(pytest.PytestWarning(text))
        return None


def _unpack_plugin(packed: str | bytes) -> object:
    if isinstance(packed, str):
        return packed
    pickled_values = pickle.loads(packed)
    [plugin] = pickled_values.unpack().values()
    return plugin


# Several items can have the same name, for example if they are in different classes.
ItemsByName = dict[str, list[pytest.Item]]

# Under these keys, pytest's cache holds lists of node ids that grow with the size of the suite.
_NODEID_CACHE_KEYS = ("cache/lastfailed", "cache/nodeids")
# Plugins report results through these hooks.
_REPORTER_HOOKS = (
    "pytest_collectreport",
    "pytest_exception_interact",
    "pytest_runtest_logreport",
    "pytest_warning_recorded",
)


def collect(invocation: bytes, path: str) -> ItemsByName:
    """Return the tests of a file. Collect it only if neither this process nor its fork server has done so."""
    return _collector(invocation).collect(path)


def start(invocation: bytes) -> pytest.Config:
    """Return the session's config. Start the session if neither this process nor its fork server has."""
    return _collector(invocation).config


def hooks_to_mute(config: pytest.Config) -> compat.Hooks:
    """Return the hook implementations that must not run in a rank, because they are the controller's job.

    Only the controller reports results. The terminal reporter is muted but stays registered, because pytest
    needs it to explain a failed assert.
    """
    hooks: compat.Hooks = []
    for hook in _REPORTER_HOOKS:
        hooks += compat.hooks_of(config, hook=hook)
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    for plugin in [terminal, *controller_only.plugins_to_mute(config)]:
        if plugin:
            hooks += compat.hooks_of(config, plugin)
    # These two hooks set and cancel faulthandler's timer. A rank does not need the timer, since the
    # controller times the test. Resetting a timer that was inherited through a fork would also hang.
    faulthandler_plugin = config.pluginmanager.get_plugin("faulthandler")
    if faulthandler_plugin is not None:
        for hook in ("pytest_runtest_protocol", "pytest_enter_pdb"):
            hooks += compat.hooks_of(config, faulthandler_plugin, hook)
    return hooks


def mute(config: pytest.Config, hooks: compat.Hooks) -> None:
    """Stop pytest from calling ``hooks``, and turn off ``--setup-show`` in this process."""
    compat.unhook(hooks)
    config.option.setupshow = False  # Its output would end up in the test's capfd.


def _without_nodeid_lists(get: Callable[[pytest.Cache, str, object], object]) -> Callable[..., object]:
    """Wrap ``Cache.get`` so that it does not read pytest's cached lists of node ids.

    Only options that are turned off in a rank, such as ``--lf``, need those lists. Reading them would make
    each rank start more slowly as the suite grows.
    """

    def filtered_get(cache: pytest.Cache, key: str, default: object) -> object:
        if key in _NODEID_CACHE_KEYS:
            return default
        return get(cache, key, default)

    return filtered_get


class _Collector:
    """Starts a pytest session, and collects files in it on request.

    The object is also a plugin of that session. Its hooks restrict the collection to the requested file, and
    record the items and errors.
    """

    def __init__(self, invocation: Invocation) -> None:
        self._folder = invocation.folder
        self._files: dict[str, ItemsByName] = {}  # This caches the result for each path.
        # The next three attributes describe the collection that is in progress.
        self._path = self._folder
        self._found: list[pytest.Item] = []
        self._errors: list[str] = []
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self._folder)
            # Hide the start-up warnings, which the controller has already shown. Avoid catch_warnings(),
            # because on exit it would remove the filters that pytest installs.
            patch.setattr(warnings, "showwarning", lambda *args, **kwargs: None)
            compat.allow_imported_plugins(patch)
            config = compat.parse_config(list(invocation.args), invocation.load_plugins())
            self.config = config
            rerunfailures.before_configure()
            patch.setattr(pytest.Cache, "get", _without_nodeid_lists(pytest.Cache.get))
            self._session = compat.configure(config)
            # Apply the options again, since a plugin may have chosen a new random value in pytest_configure.
            invocation.apply_options(config.option)
            mute(config, hooks_to_mute(config))
            config.hook.pytest_sessionstart(session=self._session)
            registry.activate(config)
        config.pluginmanager.register(self)

    def collect(self, name: str) -> ItemsByName:
        """Return the tests of the file at the path ``name``.

        Raise ImportError if the collection failed or was skipped, and found no test.
        """
        if name not in self._files:
            path = Path(name)
            self._path = path
            self._found = []
            self._errors = []
            config = self._session.config
            config.args = [self._command_line_argument(path)]
            compat.rewrite_initial_paths(self._session)
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(self._folder)
                config.hook.pytest_collection(session=self._session)
            if self._errors and not self._found:
                raise ImportError(f"the rank cannot collect {path.name}:\n{self._errors[0]}")
            # Both lists are needed. The session's list lacks the tests that plugins have deselected, and ours
            # lacks those that plugins have substituted after the collection.
            by_name: ItemsByName = {}
            self._files[name] = by_name
            for item in dict.fromkeys([*self._found, *self._session.items]):
                by_name.setdefault(item.name, []).append(item)
        return self._files[name]

    def _command_line_argument(self, path: Path) -> str:
        """Return the argument that makes pytest collect ``path``.

        This is normally the file's relative path. pytest would parse a path that contains ``[`` or ``::`` as
        a test id, so in that case it is the nearest parent folder whose path contains neither.
        """
        arguments = (os.path.relpath(candidate, self._folder) for candidate in (path, *path.parents))
        return next(argument for argument in arguments if "[" not in argument and "::" not in argument)

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool:
        """Ignore everything except the requested file and the folders that contain it."""
        return not self._path.is_relative_to(collection_path)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """Put a module's own conftests in ``sys.modules`` before pytest imports the module.

        Otherwise ``import conftest`` would find the conftest that was loaded last, which may belong to
        another folder.
        """
        if isinstance(collector, pytest.Module):
            sys.modules.update({module.__name__: module for module in compat.conftests(collector)})

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._found.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._errors.append(str(report.longrepr))


@functools.cache
def _collector(invocation: bytes) -> _Collector:
    """Return this process's collector for a pickled ``Invocation``, and start its session on first use."""
    return _Collector(pickle.loads(invocation))
