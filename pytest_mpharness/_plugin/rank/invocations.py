"""How the controller's pytest was started, so that a rank or a template can start one like it."""

from __future__ import annotations

import pickle
from collections.abc import Generator
from pathlib import Path
from types import ModuleType

import pytest

from ..._protocol.pickling import Parcel, Unsendable
from ..._util.records import record
from ..._util.unpatched import os
from .. import compat
from ..common import IS_RANK_SESSION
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


@record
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
        return pickle.dumps(Parcel.pack({f"the plugin {name}": plugin}, "spawn"))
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
