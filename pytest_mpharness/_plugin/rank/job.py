"""The jobs that the controller sends to the ranks of a rank test.

A ``TestJob`` finds the test's item in the rank, unpacks the fixture values, and passes both to the rank's
``ItemRunner``. A ``TearDownJob`` makes a reused rank tear down what it has kept set up.

The jobs run in the rank. ``prepare_to_fork`` runs in the process that forks ranks, which is the controller or
a fork server.
"""

from __future__ import annotations

import pytest

from ..._protocol import pickling
from ..._rank import remote_host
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
    """The job of running one pytest item in a rank."""

    # A new fork rank inherits the item itself. A reused fork rank gets the id() of an item that it inherited
    # when it was forked. Under the other start methods, the rank gets a locator.
    test: pytest.Function | int | ItemLocator
    item_changes: ItemChanges | None  # This is None for a new fork rank, whose item is already up to date.
    payload: FixturePayload
    runner_config: RunnerConfig

    def run(self, connection: ControllerConnection) -> None:
        with pytest_version.checked():
            self._run(connection)

    def _run(self, connection: ControllerConnection) -> None:
        with connection.interruptible():
            item = self._load_item(connection)
            if self.item_changes is not None:
                self.item_changes.apply_to(item)
            pickling.register_modules(compat.conftests(item))
        if connection not in _runners:
            rank_hooks = _RankHooks.of(item.config)
            _runners[connection] = rank_hooks.activate(self.runner_config, item, connection)
        runner = _runners[connection]
        with connection.interruptible():
            remote_host.check_paths_in(self.payload.pickled, connection.start_message)
            values = self.payload.unpack(runner.changes, item)
        runner.run(self.runner_config, item, values)

    def _load_item(self, connection: ControllerConnection) -> pytest.Function:
        """Return the rank's item for the test."""
        if isinstance(self.test, ItemLocator):
            return self.test.find()
        if isinstance(self.test, int):
            return _runners[connection].inherited_items[self.test]
        # This is a new fork rank, so its session is a copy of the controller's in the middle of the test's
        # set-up. Undo the controller's patches of the item, and drop the rest of the controller's state.
        self.test.stash[RUN].restore_item()
        compat.forget_controller(self.test)
        compat.detach_live_log_handlers(self.test.config)
        anyio.forget_controller()
        collection.mute(self.test.config, _RankHooks.of(self.test.config).muted)
        return self.test


@light_dataclass
class TearDownJob:
    """The job of tearing down what a reused rank has kept set up for a next test that it will not run."""

    keep: KeepSetUp | None  # None means that everything is torn down.

    def run(self, connection: ControllerConnection) -> None:
        connection.enter("teardown")
        if connection in _runners:  # A rank that has never loaded a test has nothing to tear down.
            _runners[connection].tear_down(self.keep)
        connection.returned()


class _RankHooks:
    """The hook implementations that a rank must add to its session, and those that it must mute.

    The process that forks the ranks works these out once, so that each rank does not have to.
    """

    def __init__(self, config: pytest.Config) -> None:
        amend_reports(config)
        self._runner = ItemRunner()
        # Registering the runner makes pluggy find its hooks. They are disabled until activate() is called.
        config.pluginmanager.register(self._runner)
        self._hooks = compat.hooks_of(config, self._runner)
        compat.unhook(self._hooks)
        self.muted = collection.hooks_to_mute(config)
        self.plugins = config.pluginmanager.get_plugins()  # prepare_to_fork uses this to detect changes.

    @classmethod
    def of(cls, config: pytest.Config) -> _RankHooks:
        """Return the session's instance, and create it on first use."""
        if _RANK_HOOKS not in config.stash:
            config.stash[_RANK_HOOKS] = cls(config)
        return config.stash[_RANK_HOOKS]

    def activate(
        self, runner_config: RunnerConfig, item: pytest.Function, connection: ControllerConnection
    ) -> ItemRunner:
        """In a rank, attach the runner to the connection, enable its hooks, and return it."""
        self._runner.attach(runner_config, item, connection)
        compat.rehook(self._hooks)
        return self._runner


_RANK_HOOKS: pytest.StashKey[_RankHooks] = pytest.StashKey()


def prepare_to_fork(config: pytest.Config) -> None:
    """Work out the ranks' hooks before a fork. Do it again if the set of plugins has changed."""
    if _RankHooks.of(config).plugins != config.pluginmanager.get_plugins():
        config.stash[_RANK_HOOKS] = _RankHooks(config)


# This holds the rank's runner. The key is the connection, because a rank that is forked from another rank
# inherits that rank's entry and must not use it.
_runners: dict[ControllerConnection, ItemRunner] = {}
