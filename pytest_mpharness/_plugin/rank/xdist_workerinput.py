"""Makes a conftest's set-up behind the usual check for xdist workers run once, in the controller.

A ``spawn`` rank and a template start a pytest session of their own, and so call ``pytest_configure`` and
``pytest_sessionstart`` again. Conftests guard their one-time set-up with ``hasattr(config, "workerinput")``,
so those sessions have that attribute, with what ``pytest_configure_node`` hooks of the project put in it.

Installed plugins do not see it. They would take the rank for an xdist worker, and look for entries that only
xdist's own controller provides.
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
    entries: dict[str, object]
    attributes: dict[str, object]  # the plain data that the controller's set-up has put on the config

    @classmethod
    def of(cls, config: pytest.Config) -> WorkerInput:
        """In the controller."""
        entries = getattr(config, "workerinput", None) or _ask_the_project(config)
        attributes = {name: x for name, x in vars(config).items() if not name.startswith(("_", "worker"))}
        return cls(_portable(entries), _portable(attributes))

    def install(self, config: pytest.Config) -> None:
        """In a rank or a template, before its session is configured."""
        type(config).workerinput = _SeenByTheProject(config, self.entries)  # type: ignore[attr-defined]
        vars(config).update({name: x for name, x in self.attributes.items() if name not in vars(config)})


@light_dataclass
class _SeenByTheProject:
    """An attribute of one config that exists only when the project's own code reads it."""

    config: pytest.Config
    value: object

    def __get__(self, instance: object, owner: object = None) -> object:
        caller = sys._getframe(1)
        while str(caller.f_globals.get("__name__")).startswith("xdist.") and caller.f_back is not None:
            caller = caller.f_back  # xdist.is_xdist_worker() asks for its own caller
        if instance is self.config and project_code(self.config).owns_file(caller.f_code.co_filename):
            return self.value
        raise AttributeError("workerinput")


def _ask_the_project(config: pytest.Config) -> dict[str, object]:
    """Do what xdist does before it starts a worker."""
    entries: dict[str, object] = {"workerid": "master", "workercount": 1}  # as xdist names a lone session
    node = SimpleNamespace(config=config, workerinput=entries, gateway=SimpleNamespace(id="master"))
    for _, plugin in config.pluginmanager.list_name_plugin():
        hook = getattr(plugin, "pytest_configure_node", None)
        if inspect.isroutine(hook) and project_code(config).owns_file(inspect.getfile(hook)):
            hook(node)
    return entries


def _portable(values: dict[str, object]) -> dict[str, object]:
    """Return those that a rank can unpickle before it has imported any of the project."""
    return {name: x for name, x in values.items() if is_plain(x, builtin=True) or isinstance(x, PurePath)}
