"""What the ranks of a rank test are sent, and how each finds its test and its worker."""

from __future__ import annotations

import pytest

from ..._protocol import pickling
from ..._rank.connection import ControllerConnection
from ..._util.records import light_dataclass
from .. import compat, pytest_version
from ..driver_run import RUN, amend_reports
from ..forwarding.fixtures import FixturePayload
from ..integrations import anyio
from . import collection
from .item_locator import ItemChanges, ItemLocator
from .runner import ItemRunner, KeepSetUp, RunnerConfig

__tracebackhide__ = True


@light_dataclass
class TestJob:
    test: pytest.Function | int | ItemLocator  # under fork the item itself or, in a reused rank, its id
    item_changes: ItemChanges | None
    payload: FixturePayload
    runner_config: RunnerConfig

    def run(self, connection: ControllerConnection) -> None:
        with pytest_version.checked():
            self._run(connection)

    def _run(self, connection: ControllerConnection) -> None:
        with connection.interruptible():
            item = self._load(connection)
            if self.item_changes is not None:
                self.item_changes.put_on(item)
            pickling.register_modules(compat.conftests(item))
        if connection not in _runners:
            _runners[connection] = _RankHooks.of(item.config).activate(self.runner_config, item, connection)
        with connection.interruptible():
            values = self.payload.unpack(_runners[connection].changes, item)
        _runners[connection].run(self.runner_config, item, values)

    def _load(self, connection: ControllerConnection) -> pytest.Function:
        if isinstance(self.test, ItemLocator):
            return self.test.find()
        if isinstance(self.test, int):
            return _runners[connection].inherited_items[self.test]
        self.test.stash[RUN].restore_item()
        compat.forget_controller(self.test)
        compat.detach_log_outlets(self.test.config)
        anyio.forget_controller()
        collection.mute(self.test.config, _RankHooks.of(self.test.config).muted)
        return self.test


@light_dataclass
class TearDownJob:
    """For a reused rank whose next test has not come."""

    keep: KeepSetUp | None

    def run(self, connection: ControllerConnection) -> None:
        connection.enter("teardown")
        if connection in _runners:  # else it has never loaded a test
            _runners[connection].tear_down(self.keep)
        connection.returned()


class _RankHooks:
    """How a rank's hooks differ from its parent's. The parent works that out once, for all that it forks."""

    def __init__(self, config: pytest.Config) -> None:
        amend_reports(config)
        self._runner = ItemRunner()
        config.pluginmanager.register(self._runner)
        self._hooks = compat.hooks_of(config, self._runner)
        compat.unhook(self._hooks)
        self.muted = collection.hooks_to_mute(config)
        self.plugins = config.pluginmanager.get_plugins()

    @classmethod
    def of(cls, config: pytest.Config) -> _RankHooks:
        if _RANK_HOOKS not in config.stash:
            config.stash[_RANK_HOOKS] = cls(config)
        return config.stash[_RANK_HOOKS]

    def activate(
        self, runner_config: RunnerConfig, item: pytest.Function, connection: ControllerConnection
    ) -> ItemRunner:
        self._runner.attach(runner_config, item, connection)
        compat.hook_up(self._hooks)
        return self._runner


_RANK_HOOKS: pytest.StashKey[_RankHooks] = pytest.StashKey()


def prepare_to_fork(config: pytest.Config) -> None:
    if _RankHooks.of(config).plugins != config.pluginmanager.get_plugins():
        config.stash[_RANK_HOOKS] = _RankHooks(config)


_runners: dict[
    ControllerConnection, ItemRunner
] = {}  # by link, since a nested rank inherits its controller's
