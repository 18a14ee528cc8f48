"""Registers the integration for each supported plugin that is active.

Most of an integration's work happens in hooks. The other functions here call the Django integration at points
where the harness has no hook, and do nothing if pytest-django is not active.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..._util import unpatched

if TYPE_CHECKING:
    import pytest

    from ..fixture_placement import FixturePlan

# This maps the module that another plugin registers with pytest to its integration in this package.
_INTEGRATIONS = {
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
    """Import and register the integration of each active plugin, unless it is already registered."""
    plugins = config.pluginmanager
    for module, integration in _INTEGRATIONS.items():
        name = f"mpharness-{integration}"
        if (
            module in sys.modules
            and not plugins.has_plugin(name)
            and plugins.is_registered(sys.modules[module])
        ):
            plugins.register(unpatched.import_part(f"{__package__}.{integration}"), name)


def before_function_fixtures(plan: FixturePlan) -> None:
    """Let the integrations prepare for a rank test.

    The controller calls this after it has set up the test's wide fixtures, and before it sets up the shared
    function-scoped ones.
    """
    django = _django(plan.item.config)
    if django is not None:
        django.before_function_fixtures(plan)


def command_variables(item: pytest.Item, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables to add for a command that a test launches.

    A command runs an external program, so ``pytest_mp_prepare_rank`` cannot prepare it.
    """
    activate(item.config)
    django = _django(item.config)
    return {} if django is None else dict(django.command_variables(item, environ))


def carried_state(config: pytest.Config) -> object:
    """Return a snapshot of the state that the integrations send to ranks.

    The fixture recorder compares the snapshots from before and after a wide fixture's set-up. If they differ,
    the fixture's effect reaches the ranks, so the user needs no note about it.
    """
    django = _django(config)
    return None if django is None else django.carried_state()


def _django(config: pytest.Config) -> Any:
    """Return the integration for pytest-django, or None if it is not active."""
    return config.pluginmanager.get_plugin("mpharness-django")
