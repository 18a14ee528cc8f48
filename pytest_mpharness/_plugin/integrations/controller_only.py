"""Lists the plugins that must do nothing in a rank.

These plugins time, measure or repeat a test. The controller already does that for the test as a whole.
"""

from __future__ import annotations

import sys

import pytest

# pytest-cov and pytest-testmon register plugin objects under these names.
_PLUGIN_NAMES = ("_cov", "_cov_contexts", "TestmonCollect")

# These modules are plugins themselves.
_MODULE_NAMES = ("pytest_timeout", "pytest_rerunfailures")


def plugins_to_mute(config: pytest.Config) -> list[object]:
    """Return the loaded plugins whose hooks must not be called in a rank."""
    plugins = [config.pluginmanager.get_plugin(name) for name in _PLUGIN_NAMES]
    plugins += [sys.modules.get(name) for name in _MODULE_NAMES]
    return [plugin for plugin in plugins if plugin is not None]
