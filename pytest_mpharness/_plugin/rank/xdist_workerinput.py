"""Makes the usual check for an xdist worker also hold in ranks, so that a conftest's set-up runs once.

A ``spawn`` rank and a fork server start their own pytest session, and so call ``pytest_configure`` and
``pytest_sessionstart`` again. Conftests guard their one-time set-up with ``hasattr(config, "workerinput")``.
These sessions therefore get that attribute, with whatever the project's ``pytest_configure_node`` hooks put
in it.

Installed plugins do not see the attribute. They would take the rank for an xdist worker, and look for entries
that only xdist's own controller provides.
"""

from __future__ import annotations

import inspect
import sys
from pathlib import PurePath
from types import SimpleNamespace

import pytest

from ..._util.records import light_dataclass
from ..common import project_code
from ..plain_data import is_plain


@light_dataclass
class WorkerInput:
    """The data that a rank's or fork server's config gets from the controller's config."""

    entries: dict[str, object]  # These are the contents of config.workerinput.
    attributes: dict[str, object]  # The controller's set-up code has stored this plain data on the config.

    @classmethod
    def of(cls, config: pytest.Config) -> WorkerInput:
        """In the controller, gather the data. If the controller is an xdist worker, pass on its own input."""
        entries = getattr(config, "workerinput", None)
        if not entries:
            entries = _call_configure_node_hooks(config)
        attributes = {
            name: value for name, value in vars(config).items() if not name.startswith(("_", "worker"))
        }
        return cls(_sendable_entries(entries), _sendable_entries(attributes))

    def install(self, config: pytest.Config) -> None:
        """Put the data on the config of a rank or a fork server, before ``pytest_configure`` runs."""
        type(config).workerinput = _ProjectOnlyAttribute(config, self.entries)  # type: ignore[attr-defined]
        for name, value in self.attributes.items():
            vars(config).setdefault(name, value)


@light_dataclass
class _ProjectOnlyAttribute:
    """A descriptor for an attribute that exists on one config, and only when the project's code reads it."""

    config: pytest.Config
    value: object

    def __get__(self, instance: object, owner: object = None) -> object:
        caller = sys._getframe(1)
        # Helpers such as xdist.is_xdist_worker() read the attribute for their caller, so skip xdist's frames.
        while str(caller.f_globals.get("__name__")).startswith("xdist.") and caller.f_back is not None:
            caller = caller.f_back
        if instance is self.config and project_code(self.config).owns_file(caller.f_code.co_filename):
            return self.value
        raise AttributeError("workerinput")


def _call_configure_node_hooks(config: pytest.Config) -> dict[str, object]:
    """Return the ``workerinput`` that the project's ``pytest_configure_node`` hooks produce.

    xdist calls these hooks before it starts a worker. Here they get a minimal substitute for xdist's node.
    """
    # "master" is the worker id that xdist reports for a session without workers.
    entries: dict[str, object] = {"workerid": "master", "workercount": 1}
    node = SimpleNamespace(config=config, workerinput=entries, gateway=SimpleNamespace(id="master"))
    for _, plugin in config.pluginmanager.list_name_plugin():
        hook = getattr(plugin, "pytest_configure_node", None)
        if inspect.isroutine(hook) and project_code(config).owns_file(inspect.getfile(hook)):
            hook(node)
    return entries


def _sendable_entries(values: dict[str, object]) -> dict[str, object]:
    """Return the entries that a rank can unpickle before it has imported any of the project's code."""
    return {
        name: value
        for name, value in values.items()
        if is_plain(value, builtin=True) or isinstance(value, PurePath)
    }
