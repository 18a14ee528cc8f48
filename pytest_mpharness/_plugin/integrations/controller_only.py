"""The plugins that time, measure or repeat a test from the controller, and so must do nothing in a rank."""

from __future__ import annotations

import sys

import pytest

# They time, measure or repeat the test from the controller.
_PLUGIN_NAMES = ("_cov", "_cov_contexts", "TestmonCollect")


_MODULE_NAMES = ("pytest_timeout", "pytest_rerunfailures")


def plugins_to_mute(config: pytest.Config) -> list[object]:
    """The plugins that must do nothing in a rank."""
    named = map(config.pluginmanager.get_plugin, _PLUGIN_NAMES)
    return [plugin for plugin in (*named, *map(sys.modules.get, _MODULE_NAMES)) if plugin is not None]
