"""Keeps ``--pdb`` from opening in the controller for a failure that was debugged in a rank."""

from __future__ import annotations

from typing import Any

import pytest

from .. import compat
from ..common import FAILED_IN_RANKS

__tracebackhide__ = True


class PostMortemFilter:
    """A pytest plugin that takes over the post-mortem hook of pytest's ``--pdb`` plugin.

    It opens the debugger for every failure except one that happened in a rank. Such a failure has already
    been debugged in the rank, and has no frames in the controller.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_plugin_registered(self, plugin: object, plugin_name: str) -> None:
        if plugin_name == "pdbinvoke":
            compat.unhook(compat.hooks_of(self._config, plugin, "pytest_exception_interact"))

    def pytest_exception_interact(
        self, node: pytest.Item | pytest.Collector, call: pytest.CallInfo[Any], report: pytest.TestReport
    ) -> None:
        if node.stash.get(FAILED_IN_RANKS, None) is not report:
            compat.post_mortem(node, call, report)
