"""pytest-django, in a rank: set Django up as the controller has it, with connections of the rank's own.

A rank of a rank test runs pytest-django's function fixtures as any test does, but leaves it to the
controller to fill and to empty the databases. A launched function has no fixtures, so it may use a database
only if the test that launched it may.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import os
import sqlite3
from collections.abc import Mapping
from typing import Any

from ... import _system as system
from ..._rank.connection import rank_connection
from ..._util.records import light_dataclass
from ..plain_data import is_plain

__tracebackhide__ = True

_MARK_THE_TEST = "Mark the test with @pytest.mark.django_db(transaction=True)."


@light_dataclass
class DjangoState:
    settings: Mapping[str, object]
    databases: Mapping[str, Mapping[str, object]]  # the settings of each connection, by alias
    scratch_folder: str  # for each rank's own copies of SQLite databases
    commits: bool  # the controller has prepared the databases for a rank test that commits
    rejections: Mapping[str, str] | None  # for a launched function: why it must not use a database, by alias

    def put_in_force(self) -> None:
        from django.conf import settings

        is_new = _process.pid != system.getpid()
        earlier, _process.state, _process.pid = _process.state, self, system.getpid()
        if not (settings.configured or os.environ.get("DJANGO_SETTINGS_MODULE")):
            settings.configure(**self.settings, DATABASES=self.databases)  # as a conftest has done
        elif not settings.configured and os.environ.get("DJANGO_CONFIGURATION"):
            importlib.import_module("configurations.importer").install()  # as pytest-django does
        if is_new:
            _forget_inherited_connections()
        _point_connections(self.databases, keep_copies=not is_new and self.rejections is None)
        if self.rejections is not None:
            _guard_connections()
        elif is_new:
            _leave_the_data_to_the_controller()
        _set_up_test_environment(self.settings, earlier.settings if earlier and not is_new else {})


class _Process:
    """What has been done in this process. A fork inherits it, and so ``pid`` says whose it is."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self.state: DjangoState | None = None
        self.has_patched_test_cases = False
        self.blocked_in: int | None = None  # the pid of the rank that has dropped its inherited access
        self.ensure_connection: Any = None  # Django's own, which pytest-django replaces
        self.inherited: list[object] = []  # closing these would close the controller's


_process = _Process()


def close(connection: Any) -> None:
    """Close it, even if its database is in memory."""
    from django.db.backends.base.base import BaseDatabaseWrapper

    BaseDatabaseWrapper.close(connection)


def is_unblocked(connection: Any) -> bool:
    """Return whether pytest-django and the running test allow the connection to be used."""
    is_blocked = type(connection).ensure_connection.__name__ == "_blocking_wrapper"
    is_forbidden = "connect" in vars(connection)  # replaced if the test does not list this database
    return not (is_blocked or is_forbidden)


def remember_real_connect(blocker: Any) -> None:
    """In the controller, for the launched functions that will be forked from it."""
    _process.ensure_connection = _process.ensure_connection or blocker._real_ensure_connection


def block_inherited_access(blocker: Any) -> None:
    if _process.blocked_in != system.getpid():
        _process.blocked_in = system.getpid()
        while blocker.is_active:
            blocker.restore()
        blocker.block()


def _forget_inherited_connections() -> None:
    """After a fork, two processes would talk over one socket, inside one transaction."""
    from django.db import connections

    for connection in connections.all(initialized_only=True):
        if not (connection.vendor == "sqlite" and connection.is_in_memory_db()):  # else it is a copy already
            inherited = dict(vars(connection))
            _process.inherited.append(inherited)
            vars(connection).clear()
            connection.__init__(inherited["settings_dict"], inherited["alias"])
        if pools := getattr(connection, "_connection_pools", None):
            _process.inherited.append(dict(pools))
            pools.clear()


def _point_connections(databases: Mapping[str, Mapping[str, object]], *, keep_copies: bool) -> None:
    """Give the connections the controller's settings. A TestCase's transaction may span several tests."""
    from django.conf import settings
    from django.db import connections

    for alias, wanted in databases.items():
        entry = connections.settings.setdefault(alias, dict(wanted))
        for connection in connections.all(initialized_only=True):
            if connection.alias == alias:
                if keep_copies and connection.in_atomic_block:
                    break
                if any(connection.settings_dict.get(name) != value for name, value in wanted.items()):
                    close(connection)
                    connection.settings_dict.update(wanted)
        else:
            entry.update(wanted)
            settings.DATABASES.setdefault(alias, {}).update(wanted)


def _guard_connections() -> None:
    """In a launched function, take the place of pytest-django's blocker."""
    from django.db.backends.base.base import BaseDatabaseWrapper

    connect = _process.ensure_connection = _process.ensure_connection or BaseDatabaseWrapper.ensure_connection

    def ensure_connection(connection: Any) -> None:
        assert _process.state is not None
        rejection = (_process.state.rejections or {}).get(connection.alias)
        if rejection is not None:
            raise RuntimeError(
                f"a launched function cannot use the database {connection.alias!r}: {rejection}.\n"
                + _MARK_THE_TEST
            )
        if connection.connection is None and connection.vendor == "sqlite" and connection.is_in_memory_db():
            raise RuntimeError(
                f"the test database {connection.alias!r} is in the controller's memory.\n"
                "Launch through mp_context, which keeps it in a file, or give it a TEST NAME in the settings."
            )
        connect(connection)

    BaseDatabaseWrapper.ensure_connection = ensure_connection


def _leave_the_data_to_the_controller() -> None:
    """In a rank of a rank test. The first rank to end must not empty the database under its peers."""
    from django.test import TestCase, TransactionTestCase

    if _process.has_patched_test_cases:
        return
    _process.has_patched_test_cases = True
    enter_atomics = TestCase._enter_atomics.__func__

    def check_set_up(cls: type) -> None:
        if _process.state is None or not _process.state.commits:
            import pytest  # not at the top, since a launched function has no need of it

            pytest.fail(
                "a rank has asked to commit to the database, and the controller has not prepared for that.\n"
                + _MARK_THE_TEST,
                pytrace=False,
            )

    def enter_own_atomics(cls: Any) -> object:
        _use_own_sqlite_copies(cls._databases_names())
        return enter_atomics(cls)

    TransactionTestCase._fixture_setup = classmethod(check_set_up)
    TransactionTestCase._fixture_teardown = lambda case: None
    TestCase._enter_atomics = classmethod(enter_own_atomics)


def _use_own_sqlite_copies(aliases: list[str]) -> None:
    """SQLite has one writer at a time, so ranks in transactions that last would wait for each other."""
    from django.db import connections

    assert _process.state is not None
    copied = set()
    for alias in aliases:
        connection = connections[alias]
        if connection.vendor != "sqlite" or connection.in_atomic_block or connection.is_in_memory_db():
            continue
        source = str(_process.state.databases[alias]["NAME"])
        own = os.path.join(
            _process.state.scratch_folder, f"{rank_connection().rank}-{os.path.basename(source)}"
        )
        close(connection)
        if source not in copied:  # a mirror has the same file
            copied.add(source)
            with (
                contextlib.closing(sqlite3.connect(source, uri=True)) as shared,
                contextlib.closing(sqlite3.connect(own)) as target,
            ):
                shared.backup(target)
        connection.settings_dict["NAME"] = own


def _set_up_test_environment(wanted: Mapping[str, object], earlier: Mapping[str, object]) -> None:
    """Replace the mail backend, and change the settings that the controller's fixtures have changed."""
    import django
    from django.apps import apps
    from django.conf import settings
    from django.core.signals import setting_changed
    from django.test.utils import setup_test_environment

    if not apps.ready:
        django.setup()
    with contextlib.suppress(RuntimeError):  # it is set up already
        setup_test_environment()
    # What a reused rank's own fixtures have set stays, unless the controller has changed it since.
    before = {**plain_settings(), **earlier}
    for name, value in wanted.items():
        if name not in before or before[name] != value:
            setattr(settings, name, value)
            setting_changed.send(sender=type(settings._wrapped), setting=name, value=value, enter=True)
    for name in earlier.keys() - wanted.keys():
        delattr(settings, name)


def plain_settings() -> dict[str, object]:
    """Return the settings as fixtures have left them. Reading them by name would warn of deprecated ones."""
    from django.conf import settings

    holders = [settings._wrapped]
    while "default_settings" in vars(holders[-1]):
        holders.append(holders[-1].default_settings)
    values: dict[str, object] = {}
    for holder in reversed(holders):
        values |= {name: value for name, value in vars(holder).items() if name.isupper()}
    return plain_entries({name: x for name, x in values.items() if name != "DATABASES"})


def plain_entries(values: dict[str, object]) -> dict[str, object]:
    return {name: copy.deepcopy(value) for name, value in values.items() if is_plain(value)}
