"""What the ranks of a rank test are sent, and how each finds its test and its worker."""

from __future__ import annotations

import pytest

from ..._protocol import pickling
from ..._rank.connection import Link
from ..._util.records import record
from .. import compat, pytest_version
from ..driver_run import RUN, amend_reports
from ..forwarding.fixtures import Cargo
from ..integrations import anyio
from . import collection
from .item_locator import Additions, Address
from .runner import Brief, Stay, Worker

__tracebackhide__ = True


@record
class TestJob:
    test: pytest.Function | int | Address  # under fork the item itself or, in a reused rank, its id
    additions: Additions | None
    cargo: Cargo
    brief: Brief

    def run(self, link: Link) -> None:
        with pytest_version.checked():
            self._run(link)

    def _run(self, link: Link) -> None:
        with link.interruptible():
            item = self._load(link)
            if self.additions is not None:
                self.additions.put_on(item)
            pickling.modules_by_path.update(
                {str(module.__file__): module for module in compat.conftests(item)}
            )
        if link not in _workers:
            _workers[link] = _Wiring.of(item.config).engage(self.brief, item, link)
        with link.interruptible():
            values = self.cargo.unpack(_workers[link].changes, item)
        _workers[link].run(self.brief, item, values)

    def _load(self, link: Link) -> pytest.Function:
        if isinstance(self.test, Address):
            return self.test.find()
        if isinstance(self.test, int):
            return _workers[link].inherited_items[self.test]
        self.test.stash[RUN].hand_back()
        compat.forget_controller(self.test)
        compat.detach_log_outlets(self.test.config)
        anyio.forget_controller()
        collection.mute(self.test.config, _Wiring.of(self.test.config).muted)
        return self.test


@record
class TearDownJob:
    """For a reused rank whose next test has not come."""

    stay: Stay | None

    def run(self, link: Link) -> None:
        link.enter("teardown")
        if link in _workers:  # else it has never loaded a test
            _workers[link].tear_down(self.stay)
        link.returned()


class _Wiring:
    """How a rank's hooks differ from its parent's. The parent works that out once, for all that it forks."""

    def __init__(self, config: pytest.Config) -> None:
        amend_reports(config)
        self._worker = Worker()
        config.pluginmanager.register(self._worker)
        self._hooks = compat.hooks_of(config, self._worker)
        compat.unhook(self._hooks)
        self.muted = collection.hooks_to_mute(config)
        self.plugins = config.pluginmanager.get_plugins()

    @classmethod
    def of(cls, config: pytest.Config) -> _Wiring:
        if _WIRING not in config.stash:
            config.stash[_WIRING] = cls(config)
        return config.stash[_WIRING]

    def engage(self, brief: Brief, item: pytest.Function, link: Link) -> Worker:
        self._worker.begin(brief, item, link)
        compat.hook_up(self._hooks)
        return self._worker


_WIRING: pytest.StashKey[_Wiring] = pytest.StashKey()


def prepare_to_fork(config: pytest.Config) -> None:
    if _Wiring.of(config).plugins != config.pluginmanager.get_plugins():
        config.stash[_WIRING] = _Wiring(config)


_workers: dict[Link, Worker] = {}  # by link, since a nested rank inherits its controller's
