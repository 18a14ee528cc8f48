"""The plugins that time, measure or repeat a test from the controller, and so must do nothing in a rank."""

from __future__ import annotations

import sys

import pytest

# They time, measure or repeat the test from the controller.
_CONTROLLERS_OWN = ("_cov", "_cov_contexts", "TestmonCollect")


_CONTROLLERS_MODULES = ("pytest_timeout", "pytest_rerunfailures")


def controllers_own(config: pytest.Config) -> list[object]:
    """The plugins that must do nothing in a rank."""
    named = map(config.pluginmanager.get_plugin, _CONTROLLERS_OWN)
    return [plugin for plugin in (*named, *map(sys.modules.get, _CONTROLLERS_MODULES)) if plugin is not None]
