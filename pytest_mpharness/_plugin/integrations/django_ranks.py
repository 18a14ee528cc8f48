"""The rank's side of pytest-django support: it copies the controller's set-up, with new connections.

The controller builds a ``DjangoState`` for each launch, and the rank applies it before it runs the user's
code. The controller also uses the helpers here that read settings and connections.

A rank of a rank test runs pytest-django's function-scoped fixtures as any test does, but only the controller
fills and empties the databases. A launched function has no fixtures, so it may use a database only if the
test that launched it may.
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
    """The controller's Django configuration at the time of a launch."""

    settings: Mapping[str, object]  # These are the settings that are plain data, except DATABASES.
    databases: Mapping[str, Mapping[str, object]]  # This maps each alias to its connection's settings.
    scratch_folder: str  # The ranks of a rank test put their copies of SQLite databases here.
    commits: bool  # This is true if the controller has prepared the databases for a rank test that commits.
    # This maps each alias that a launched function must not use to the reason. It is None for a rank test.
    rejections: Mapping[str, str] | None

    def apply(self) -> None:
        """Configure Django in this rank to match the controller.

        A rank may call this more than once: for each job if it is reused, and each time it asks the
        controller for a fixture.
        """
        from django.conf import settings

        is_first_call = _process.pid != system.getpid()
        previous_state = _process.state
        _process.state = self
        _process.pid = system.getpid()
        if not (settings.configured or os.environ.get("DJANGO_SETTINGS_MODULE")):
            # There is no settings module, so a conftest must have called configure() in the controller.
            settings.configure(**self.settings, DATABASES=self.databases)
        elif not settings.configured and os.environ.get("DJANGO_CONFIGURATION"):
            # Enable django-configurations in the same way as pytest-django does.
            importlib.import_module("configurations.importer").install()
        if is_first_call:
            _forget_inherited_connections()
        keep_transactions = not is_first_call and self.rejections is None
        _update_connections(self.databases, keep_transactions=keep_transactions)
        if self.rejections is not None:
            _guard_connections()
        elif is_first_call:
            _patch_test_cases()
        previous_settings: Mapping[str, object] = {}
        if previous_state is not None and not is_first_call:
            previous_settings = previous_state.settings
        _set_up_test_environment(self.settings, previous_settings)


class _ProcessState:
    """The record of what this module has done in the current process.

    A forked child inherits the record, so two fields hold the pid of the process that did the work.
    """

    def __init__(self) -> None:
        self.pid: int | None = None  # This process was the last to apply a DjangoState.
        self.state: DjangoState | None = None
        self.has_patched_test_cases = False
        self.blocked_pid: int | None = None  # The rank with this pid has dropped its inherited access.
        self.ensure_connection: Any = None  # This is Django's original method, which pytest-django replaces.
        # This list keeps inherited connections and pools alive. Closing them would close the controller's.
        self.inherited: list[object] = []


_process = _ProcessState()


def force_close(connection: Any) -> None:
    """Close the connection, even if its database is in memory. SQLite's own ``close`` ignores that case."""
    from django.db.backends.base.base import BaseDatabaseWrapper

    BaseDatabaseWrapper.close(connection)


def is_unblocked(connection: Any) -> bool:
    """Return whether pytest-django and the running test allow the connection to be used."""
    is_blocked = type(connection).ensure_connection.__name__ == "_blocking_wrapper"
    # Django replaces this method on the instance if the test does not list the database.
    is_forbidden = "connect" in vars(connection)
    return not (is_blocked or is_forbidden)


def remember_real_connect(blocker: Any) -> None:
    """In the controller, save Django's original ``ensure_connection`` method.

    A launched function that is forked from the controller may inherit pytest-django's replacement, and needs
    the original in order to connect.
    """
    if _process.ensure_connection is None:
        _process.ensure_connection = blocker._real_ensure_connection


def block_inherited_access(blocker: Any) -> None:
    """Undo the blocker's inherited state and block database access. This happens once in each process."""
    if _process.blocked_pid != system.getpid():
        _process.blocked_pid = system.getpid()
        while blocker.is_active:
            blocker.restore()
        blocker.block()


def _forget_inherited_connections() -> None:
    """Reset the connections and pools that were inherited through a fork, without closing them.

    Otherwise the rank and the controller would use the same socket and the same transaction.
    """
    from django.db import connections

    for connection in connections.all(initialized_only=True):
        # The fork has already given this process its own copy of an in-memory database.
        is_in_memory = connection.vendor == "sqlite" and connection.is_in_memory_db()
        if not is_in_memory:
            inherited = dict(vars(connection))
            _process.inherited.append(inherited)
            vars(connection).clear()
            connection.__init__(inherited["settings_dict"], inherited["alias"])
        pools = getattr(connection, "_connection_pools", None)
        if pools:
            _process.inherited.append(dict(pools))
            pools.clear()


def _update_connections(databases: Mapping[str, Mapping[str, object]], *, keep_transactions: bool) -> None:
    """Give each connection the controller's settings, and close it first if they differ from its own.

    With ``keep_transactions``, a connection that is in a transaction stays as it is. The transaction of a
    TestCase may span several tests, and may be on the rank's own copy of an SQLite database.
    """
    from django.conf import settings
    from django.db import connections

    for alias, wanted in databases.items():
        entry = connections.settings.setdefault(alias, dict(wanted))
        is_left_alone = False
        for connection in connections.all(initialized_only=True):
            if connection.alias != alias:
                continue
            if keep_transactions and connection.in_atomic_block:
                is_left_alone = True
                break
            if any(connection.settings_dict.get(name) != value for name, value in wanted.items()):
                force_close(connection)
                connection.settings_dict.update(wanted)
        if not is_left_alone:
            entry.update(wanted)
            settings.DATABASES.setdefault(alias, {}).update(wanted)


def _guard_connections() -> None:
    """Make a connection raise a helpful error if the launched function must not or cannot use it.

    This takes the place of pytest-django's blocker, since a launched function has no fixtures.
    """
    from django.db.backends.base.base import BaseDatabaseWrapper

    if _process.ensure_connection is None:
        _process.ensure_connection = BaseDatabaseWrapper.ensure_connection
    connect = _process.ensure_connection

    def ensure_connection(connection: Any) -> None:
        assert _process.state is not None
        rejections = _process.state.rejections or {}
        rejection = rejections.get(connection.alias)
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


def _patch_test_cases() -> None:
    """Patch Django's test case classes for a rank of a rank test.

    ``TransactionTestCase`` is made to leave the loading and emptying of databases to the controller.
    Otherwise the first rank to end would empty a database that its peers still use. ``TestCase`` is made to
    switch to the rank's own copies of SQLite databases before it opens its transactions.
    """
    from django.test import TestCase, TransactionTestCase

    if _process.has_patched_test_cases:
        return
    _process.has_patched_test_cases = True
    enter_atomics = TestCase._enter_atomics.__func__

    def require_prepared_databases(cls: type) -> None:
        if _process.state is None or not _process.state.commits:
            import pytest  # This import is local because a launched function does not need pytest.

            pytest.fail(
                "a rank has asked to commit to the database, and the controller has not prepared for that.\n"
                + _MARK_THE_TEST,
                pytrace=False,
            )

    def enter_own_atomics(cls: Any) -> object:
        _use_own_sqlite_copies(cls._databases_names())
        return enter_atomics(cls)

    TransactionTestCase._fixture_setup = classmethod(require_prepared_databases)
    TransactionTestCase._fixture_teardown = lambda case: None
    TestCase._enter_atomics = classmethod(enter_own_atomics)


def _use_own_sqlite_copies(aliases: list[str]) -> None:
    """Copy each SQLite database to a file for this rank alone, and point its connection at the copy.

    SQLite allows one writer at a time, so ranks that each keep a transaction open for a whole test would
    block each other.
    """
    from django.db import connections

    assert _process.state is not None
    copied = set()
    for alias in aliases:
        connection = connections[alias]
        if connection.vendor != "sqlite" or connection.in_atomic_block or connection.is_in_memory_db():
            continue
        source = str(_process.state.databases[alias]["NAME"])
        copy_name = f"{rank_connection().rank}-{os.path.basename(source)}"
        copy_path = os.path.join(_process.state.scratch_folder, copy_name)
        force_close(connection)
        if source not in copied:  # A test mirror uses the same file as the database that it mirrors.
            copied.add(source)
            with (
                contextlib.closing(sqlite3.connect(source, uri=True)) as shared,
                contextlib.closing(sqlite3.connect(copy_path)) as target,
            ):
                shared.backup(target)
        connection.settings_dict["NAME"] = copy_path


def _set_up_test_environment(wanted: Mapping[str, object], previous: Mapping[str, object]) -> None:
    """Set up Django's test environment, which replaces the mail backend, and apply the controller's settings.

    ``wanted`` holds the controller's current settings, including the changes that its fixtures have made.
    ``previous`` holds the settings that the controller last sent to this rank, if any.
    """
    import django
    from django.apps import apps
    from django.conf import settings
    from django.core.signals import setting_changed
    from django.test.utils import setup_test_environment

    if not apps.ready:
        django.setup()
    with contextlib.suppress(RuntimeError):  # Django raises this if the environment is already set up.
        setup_test_environment()
    # Compare with the values that the controller sent last time. A setting that a reused rank's own fixtures
    # have changed then keeps its value, unless the controller has also changed it since.
    before = {**plain_settings(), **previous}
    for name, value in wanted.items():
        if name not in before or before[name] != value:
            setattr(settings, name, value)
            setting_changed.send(sender=type(settings._wrapped), setting=name, value=value, enter=True)
    for name in previous.keys() - wanted.keys():
        delattr(settings, name)


def plain_settings() -> dict[str, object]:
    """Return a copy of the current settings that are plain data, except ``DATABASES``.

    This reads the attributes of the settings objects directly, because reading a deprecated setting by name
    would cause a warning.
    """
    from django.conf import settings

    # Each active override wraps the settings that it overrides, so the last holder is the original.
    holders = [settings._wrapped]
    while "default_settings" in vars(holders[-1]):
        holders.append(holders[-1].default_settings)
    values: dict[str, object] = {}
    for holder in reversed(holders):
        values |= {name: value for name, value in vars(holder).items() if name.isupper()}
    return plain_entries({name: value for name, value in values.items() if name != "DATABASES"})


def plain_entries(values: dict[str, object]) -> dict[str, object]:
    """Return deep copies of the entries whose values are plain data."""
    return {name: copy.deepcopy(value) for name, value in values.items() if is_plain(value)}
