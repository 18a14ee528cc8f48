"""Registers the integrations of the plugins that are active, and calls them where no hook does."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..._util import unpatched

if TYPE_CHECKING:
    import pytest

    from ..fixture_placement import FixturePlan

# By the module that the other plugin registers.
_FILES = {
    "allure_pytest.plugin": "allure",
    "inline_snapshot.pytest_plugin": "inline_snapshot",
    "pyfakefs.pytest_plugin": "pyfakefs",
    "pytest_benchmark.plugin": "benchmark",
    "pytest_django.plugin": "django",
    "pytest_httpserver.pytest_plugin": "httpserver",
    "pytest_postgresql.plugin": "postgresql",
    "syrupy": "syrupy",
    "testmon.pytest_testmon": "testmon",
}


def activate(config: pytest.Config) -> None:
    """Register the files of the plugins that are active. Later calls do nothing."""
    plugins = config.pluginmanager
    for module, file in _FILES.items():
        name = f"mpharness-{file}"
        if (
            module in sys.modules
            and not plugins.has_plugin(name)
            and plugins.is_registered(sys.modules[module])
        ):
            plugins.register(unpatched.import_part(f"{__package__}.{file}"), name)


def before_function_fixtures(plan: FixturePlan) -> None:
    """In the controller, between a rank test's fixtures of wider scope and its shared function fixtures."""
    if django := _django(plan.item.config):
        django.before_function_fixtures(plan)


def command_variables(item: pytest.Item, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add for a launched command, which ``pytest_mp_prepare_rank`` cannot reach."""
    activate(item.config)
    django = _django(item.config)
    return {} if django is None else dict(django.command_variables(item, environ))


def carried_state(config: pytest.Config) -> object:
    """Return the state that integrations send to ranks. A fixture that changes it needs no note."""
    django = _django(config)
    return None if django is None else django.carried_state()


def _django(config: pytest.Config) -> Any:
    """Return the integration for pytest-django, or None if it is not active."""
    return config.pluginmanager.get_plugin("mpharness-django")
