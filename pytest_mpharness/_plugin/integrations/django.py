"""The controller's side of pytest-django support: it owns the test databases and tells ranks about them.

pytest-django keeps tests away from the real databases and mail server through session fixtures, and those run
only in the controller. Each launch therefore sends the resulting settings as a ``DjangoState``, which
``django_ranks`` applies in the rank.

A rank test uses the databases in one of two ways:

- A test that commits shares the databases with all its ranks. The controller prepares them before the ranks
  start, and empties them after all ranks have ended.
- Any other test is rolled back. Each rank opens its own transaction for that.
"""

from __future__ import annotations

import functools
import hashlib
import sys
from collections.abc import Callable, Mapping
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import pytest

from ..._controller import cleanup_scope
from ..._system import environment
from ..._util import unpatched
from ..._util.unpatched import os
from .. import compat
from ..common import RANK, TEST_SCOPE, reject
from ..fixture_placement import Fixture, FixturePlan
from ..plain_data import is_plain
from . import django_ranks
from .django_ranks import DjangoState

__tracebackhide__ = True

# A fixture whose name starts with one of these runs once, in the controller.
_SHARED_FIXTURE_PREFIXES = ("django_test_environment", "django_db_setup", "django_db_modify_db_settings")
# These fixtures run in every process that needs them.
_FIXTURES_IN_EVERY_PROCESS = (
    "django_db_blocker",
    "_django_setup_unittest",
    "_fail_for_invalid_template_variable",
)
# A test that uses one of these fixtures runs outside a transaction.
_COMMITTING_FIXTURES = ("transactional_db", "live_server")

# This is the source of the settings module that ``command_variables`` writes for a command.
_SETTINGS_FOR_COMMANDS = """\
import os as _os

if _os.environ.get("DJANGO_CONFIGURATION"):
    raise RuntimeError(
        "django-configurations would give this command the real database. "
        "Launch a function that calls call_command() instead."
    )

from {module} import *

for _alias, _entries in {databases!r}.items():
    globals().setdefault("DATABASES", {{}}).setdefault(_alias, {{}}).update(_entries)
globals().update({mail!r})
"""

# This maps each alias to the name that its database had before the test databases were created.
_REAL_DATABASE_NAMES: pytest.StashKey[dict[str, object]] = pytest.StashKey()


def pytest_mp_fixture_side(fixturedef: pytest.FixtureDef[object]) -> str | None:
    if fixturedef.argname.startswith(_SHARED_FIXTURE_PREFIXES):
        return "shared"
    return "both" if fixturedef.argname in _FIXTURES_IN_EVERY_PROCESS else None


def pytest_mp_fixture_value(value: Any) -> Callable[[pytest.FixtureRequest], object] | None:
    """Give the ranks the address of ``live_server``, whose thread runs in the controller."""
    from pytest_django.live_server_helper import LiveServer

    if not issubclass(type(value), LiveServer):
        return None
    return functools.partial(_live_server_proxy, value.thread.host, value.thread.port)


def _live_server_proxy(host: str, port: int, request: pytest.FixtureRequest) -> object:
    """In a rank, build a ``LiveServer`` that has the real server's address but no server thread."""
    from django.test.utils import modify_settings
    from pytest_django.live_server_helper import LiveServer

    server = LiveServer.__new__(LiveServer)
    allowed_hosts = modify_settings(ALLOWED_HOSTS={"append": host})
    vars(server).update(
        thread=SimpleNamespace(host=host, port=port), _live_server_modified_settings=allowed_hosts
    )
    return server


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest) -> None:
    """In the controller, switch SQLite's test databases to files before a fixture first uses them."""
    if RANK in request.config.stash or not _is_configured():
        return
    # live_server also inspects the connections, and it may be set up before django_db_setup.
    if fixturedef.argname in ("django_db_setup", "live_server"):
        _keep_sqlite_in_files(request.config)


def pytest_mp_prepare_rank(item: pytest.Item, is_rank_test: bool) -> Callable[[], object] | None:
    """Return a function that gives a rank the controller's current settings and databases."""
    if not _is_configured():
        return None
    from django.db import connections

    django_ranks.remember_real_connect(_blocker(item.config))
    if is_rank_test:
        _close_sqlite_connections()
    state = DjangoState(
        settings=django_ranks.plain_settings(),
        databases={
            alias: django_ranks.plain_entries(connections[alias].settings_dict) for alias in connections
        },
        scratch_folder=_scratch_folder(item.config) if is_rank_test else "",
        commits=is_rank_test and _commits(item),
        rejections=None if is_rank_test else _rejections(item),
    )
    return state.apply


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """In a rank, start with database access blocked.

    A forked rank inherits whatever access the test had in the controller.
    """
    if RANK in item.config.stash and _is_configured():
        django_ranks.block_inherited_access(_blocker(item.config))


def _blocker(config: pytest.Config) -> Any:
    """Return the object with which pytest-django blocks and unblocks database access."""
    from pytest_django.plugin import blocking_manager_key

    return config.stash[blocking_manager_key]


def carried_state() -> object:
    """Return a snapshot of the settings that ranks receive, or None if Django is not configured."""
    return repr(django_ranks.plain_settings()) if _is_configured() else None


def command_variables(item: pytest.Item, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables that point a command, such as ``manage.py``, at the test's settings.

    This writes a settings module that imports the project's settings, and then substitutes the test's
    databases and mail backend. If the test has given the command a different settings module, the command
    keeps that one.
    """
    if not _is_configured():
        return {}
    from django.db import connections

    module = environ.get("DJANGO_SETTINGS_MODULE")
    if module is None or module != environment.current().get("DJANGO_SETTINGS_MODULE"):
        return {}
    databases = {alias: _literals(connections[alias].settings_dict) for alias in connections}
    for alias in _rejections(item):
        # The dummy engine raises an error at the first query.
        databases[alias] = {"ENGINE": "django.db.backends.dummy"}
    settings = django_ranks.plain_settings()
    # Django 6.1 allows only one of these two settings.
    mail_setting = "MAILERS" if "MAILERS" in settings else "EMAIL_BACKEND"
    mail = {mail_setting: settings[mail_setting]}
    source = _SETTINGS_FOR_COMMANDS.format(module=module, databases=databases, mail=mail)
    digest = hashlib.sha256(source.encode()).hexdigest()
    name = f"mpharness_settings_{digest[:12]}"
    folder = _scratch_folder(item.config)
    with unpatched.io.open(os.path.join(folder, f"{name}.py"), "w", encoding="utf-8") as file:
        file.write(source)
    existing_path = environ.get("PYTHONPATH")
    python_path = existing_path + os.pathsep + folder if existing_path else folder
    return {"DJANGO_SETTINGS_MODULE": name, "PYTHONPATH": python_path}


def _literals(values: Mapping[str, object]) -> dict[str, object]:
    """Return the entries that can be written as Python literals, with paths converted to strings."""
    as_text = {name: str(value) if isinstance(value, PurePath) else value for name, value in values.items()}
    return {name: value for name, value in as_text.items() if is_plain(value, builtin=True)}


def _is_configured() -> bool:
    """Return whether Django's settings are loaded, without importing Django."""
    conf = sys.modules.get("django.conf")
    return conf is not None and bool(conf.settings.configured)


def _scratch_folder(config: pytest.Config) -> str:
    """Return the folder for the ranks' SQLite copies and the commands' settings, and create it if needed."""
    folder = compat.base_temp(config) / "django-ranks"
    folder.mkdir(exist_ok=True)
    return str(folder)


def _commits(item: Any) -> bool:
    """Return whether the test runs outside a transaction, by pytest-django's own rules."""
    from django.test import TestCase, TransactionTestCase
    from pytest_django.fixtures import validate_django_db

    if item.cls is not None and issubclass(item.cls, TransactionTestCase):
        return not issubclass(item.cls, TestCase)
    marker = item.get_closest_marker("django_db")
    if marker is not None:
        transaction, reset_sequences = validate_django_db(marker)[:2]
        if transaction or reset_sequences:
            return True
    return any(name in item.fixturenames for name in _COMMITTING_FIXTURES)


def _keep_sqlite_in_files(config: pytest.Config) -> None:
    """Make Django create SQLite's test databases in files, since no other process can see one in memory.

    This also records the names of the real databases. Only the first call has an effect.
    """
    from django.db import connections

    if _REAL_DATABASE_NAMES in config.stash:
        return
    config.stash[_REAL_DATABASE_NAMES] = {
        alias: connections[alias].settings_dict["NAME"] for alias in connections
    }
    for number, alias in enumerate(connections):
        connection = connections[alias]
        test_settings = connection.settings_dict["TEST"]
        if connection.vendor != "sqlite":
            continue
        if connection.creation.is_in_memory_db(test_settings["NAME"] or ":memory:"):
            test_settings["NAME"] = str(compat.base_temp(config) / f"django-test-{number}.sqlite3")
            # Django itself never closes a connection to an in-memory database.
            django_ranks.force_close(connection)


def before_function_fixtures(plan: FixturePlan) -> None:
    """Prepare the databases for a rank test, before a shared fixture can write to them.

    Reject the test if each rank would create the databases, or if a shared fixture would write rows that the
    ranks cannot see.
    """
    if not _is_configured():
        return
    from django.test import SimpleTestCase

    item = plan.item
    if plan.definitions("django_db_setup") and not plan.is_in_controller(Fixture("django_db_setup")):
        reject(
            "django_db_setup would run in each rank, and the ranks would race to create one database.\n"
            "Take it out of per_rank, and do not let it use mp_rank or a per-rank fixture."
        )
    if Fixture("_django_db_helper") in plan.closure(plan.in_controller) and not _commits(item):
        reject(
            "a shared fixture uses the database in a transaction that is never committed, so the ranks "
            "would not see its rows.\nMark the test with @pytest.mark.django_db(transaction=True)."
        )
    get_fixture = compat.fixture_getter(item)

    def get(name: str) -> Any:
        return get_fixture(name, 0)

    is_test_case = item.cls is not None and issubclass(item.cls, SimpleTestCase)
    if is_test_case:
        uses_a_database = bool(item.cls.databases)
    else:
        uses_a_database = item.get_closest_marker("django_db") is not None
    if uses_a_database or "_django_db_helper" in item.fixturenames or _commits(item):
        get("django_db_setup")
    if _commits(item):
        if is_test_case:
            _prepare_transaction_test_case(item, get("django_db_blocker"))
        else:
            get("_django_db_helper")
    if "live_server" in item.fixturenames:
        get("_live_server_helper")  # This fixture adds the server's host name to ALLOWED_HOSTS.


def _close_sqlite_connections() -> None:
    """Close the controller's SQLite connections for a rank test, except those that are in a transaction.

    Reject the test if one of the databases is open in memory, where no rank can see it.
    """
    from django.db import connections

    for connection in connections.all():
        if connection.vendor != "sqlite":
            continue
        if connection.is_in_memory_db() and connection.connection is not None:
            reject(
                f"the test database {connection.alias!r} is in the controller's memory.\n"
                "No rank can see it there. Have django_db_setup create it in a file."
            )
        if not connection.in_atomic_block:
            # SQLite tracks its file locks in memory, and a forked rank must not inherit that state.
            connection.close()


def _prepare_transaction_test_case(item: pytest.Function, blocker: Any) -> None:
    """Load a TransactionTestCase's data now, and empty its databases at the teardown."""
    case: Any = item.instance
    type(case).databases = case._validate_databases()

    def empty_databases() -> None:
        with blocker.unblock():
            case._fixture_teardown()

    item.addfinalizer(empty_databases)
    with blocker.unblock():
        case._fixture_setup()


def _rejections(item: pytest.Item) -> dict[str, str]:
    """Return the aliases of the databases that a launched function or command must not use, with reasons."""
    from django.db import connections

    real_names = item.config.stash.get(_REAL_DATABASE_NAMES, {})
    # A process that a wide fixture launches serves many tests, so the first test's access does not limit it.
    # Such a process may use any database that has been switched to its test database.
    outlasts_the_test = cleanup_scope.innermost() not in (None, item.stash.get(TEST_SCOPE, None))
    rejections = {}
    for alias in connections:
        connection = connections[alias]
        name = connection.settings_dict["NAME"]
        is_test_database = real_names.get(alias, name) != name
        may_use = django_ranks.is_unblocked(connection) or (outlasts_the_test and is_test_database)
        if not may_use:
            rejections[alias] = "the test has no access to it"
        elif any(getattr(block, "_from_testcase", False) for block in connection.atomic_blocks):
            rejections[alias] = (
                "the test is in a transaction that is never committed, which no other process can join"
            )
    return rejections
