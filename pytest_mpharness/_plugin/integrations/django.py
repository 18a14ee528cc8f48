"""pytest-django, in the controller: it owns the test databases, and tells each rank where they are.

pytest-django protects a test through session fixtures, which run only in the controller. So each launch
sends the state that they have left, and ``django_ranks`` puts it in force.

- A test that commits shares the database with all its ranks. The controller prepares it before they start,
  and empties it after all have ended.
- Any other test is rolled back. Each rank opens a transaction of its own for that.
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

_IN_CONTROLLER = ("django_test_environment", "django_db_setup", "django_db_modify_db_settings")
_WHERE_NEEDED = ("django_db_blocker", "_django_setup_unittest", "_fail_for_invalid_template_variable")
_COMMITTING_FIXTURES = ("transactional_db", "live_server")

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

_REAL_NAMES: pytest.StashKey[dict[str, object]] = pytest.StashKey()  # of the databases, by alias


def pytest_mp_fixture_side(fixturedef: pytest.FixtureDef[object]) -> str | None:
    if fixturedef.argname.startswith(_IN_CONTROLLER):
        return "shared"
    return "both" if fixturedef.argname in _WHERE_NEEDED else None


def pytest_mp_fixture_value(value: Any) -> Callable[[pytest.FixtureRequest], object] | None:
    from pytest_django.live_server_helper import LiveServer

    if not issubclass(type(value), LiveServer):
        return None
    return functools.partial(_live_server_at, value.thread.host, value.thread.port)


def _live_server_at(host: str, port: int, request: pytest.FixtureRequest) -> object:
    """In a rank: the fixture's value, without the thread that serves."""
    from django.test.utils import modify_settings
    from pytest_django.live_server_helper import LiveServer

    server = LiveServer.__new__(LiveServer)
    allowed = modify_settings(ALLOWED_HOSTS={"append": host})
    vars(server).update(thread=SimpleNamespace(host=host, port=port), _live_server_modified_settings=allowed)
    return server


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest) -> None:
    if RANK in request.config.stash or not _is_configured():
        return
    if fixturedef.argname in ("django_db_setup", "live_server"):  # live_server reads the connections too
        _keep_sqlite_in_files(request.config)


def pytest_mp_prepare_rank(item: pytest.Item, is_rank_test: bool) -> Callable[[], object] | None:
    if not _is_configured():
        return None
    from django.db import connections

    django_ranks.remember_real_connect(_blocker(item.config))
    if is_rank_test:
        _release_sqlite()
    return DjangoState(
        settings=django_ranks.plain_settings(),
        databases={
            alias: django_ranks.plain_entries(connections[alias].settings_dict) for alias in connections
        },
        scratch_folder=_scratch_folder(item.config) if is_rank_test else "",
        commits=is_rank_test and _commits(item),
        rejections=None if is_rank_test else _rejections(item),
    ).put_in_force


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """A fork has the access of the test that was running in the controller, and must start with none."""
    if RANK in item.config.stash and _is_configured():
        django_ranks.block_inherited_access(_blocker(item.config))


def _blocker(config: pytest.Config) -> Any:
    from pytest_django.plugin import blocking_manager_key

    return config.stash[blocking_manager_key]


def carried_state() -> object:
    return repr(django_ranks.plain_settings()) if _is_configured() else None


def command_variables(item: pytest.Item, environ: Mapping[str, str]) -> dict[str, str]:
    """Give a command, such as ``manage.py``, a settings module with the test's databases and mail backend.

    A command that the test has given another settings module keeps that.
    """
    if not _is_configured():
        return {}
    from django.db import connections

    module = environ.get("DJANGO_SETTINGS_MODULE")
    if module is None or module != environment.current().get("DJANGO_SETTINGS_MODULE"):
        return {}
    databases = {alias: _literals(connections[alias].settings_dict) for alias in connections}
    for alias in _rejections(item):
        databases[alias] = {"ENGINE": "django.db.backends.dummy"}  # which raises at the first query
    settings = django_ranks.plain_settings()
    # Django 6.1 allows only one of these two settings.
    mail_setting = "MAILERS" if "MAILERS" in settings else "EMAIL_BACKEND"
    mail = {mail_setting: settings[mail_setting]}
    source = _SETTINGS_FOR_COMMANDS.format(module=module, databases=databases, mail=mail)
    name = f"mpharness_settings_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    folder = _scratch_folder(item.config)
    with unpatched.io.open(os.path.join(folder, f"{name}.py"), "w", encoding="utf-8") as file:
        file.write(source)
    return {
        "DJANGO_SETTINGS_MODULE": name,
        "PYTHONPATH": os.pathsep.join(filter(None, [environ.get("PYTHONPATH"), folder])),
    }


def _literals(values: Mapping[str, object]) -> dict[str, object]:
    """Return the entries that can be written as Python source."""
    as_text = {name: str(x) if isinstance(x, PurePath) else x for name, x in values.items()}
    return {name: value for name, value in as_text.items() if is_plain(value, builtin=True)}


def _is_configured() -> bool:
    conf = sys.modules.get("django.conf")
    return conf is not None and bool(conf.settings.configured)


def _scratch_folder(config: pytest.Config) -> str:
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
    by_marker = marker is not None and any(validate_django_db(marker)[:2])  # transaction, reset_sequences
    return by_marker or any(name in item.fixturenames for name in _COMMITTING_FIXTURES)


def _keep_sqlite_in_files(config: pytest.Config) -> None:
    """Have the test databases created in files, since no other process can see one in memory."""
    from django.db import connections

    if _REAL_NAMES in config.stash:
        return
    config.stash[_REAL_NAMES] = {alias: connections[alias].settings_dict["NAME"] for alias in connections}
    for number, alias in enumerate(connections):
        connection = connections[alias]
        test = connection.settings_dict["TEST"]
        if connection.vendor == "sqlite" and connection.creation.is_in_memory_db(test["NAME"] or ":memory:"):
            test["NAME"] = str(compat.base_temp(config) / f"django-test-{number}.sqlite3")
            django_ranks.close(connection)  # Django never closes a connection to an in-memory database


def before_function_fixtures(plan: FixturePlan) -> None:
    """Prepare the databases of a rank test, before a shared fixture can fill them."""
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
    uses_a_database = (
        bool(item.cls.databases) if is_test_case else item.get_closest_marker("django_db") is not None
    )
    if uses_a_database or "_django_db_helper" in item.fixturenames or _commits(item):
        get("django_db_setup")
    if _commits(item):
        if is_test_case:
            _prepare_case(item, get("django_db_blocker"))
        else:
            get("_django_db_helper")
    if "live_server" in item.fixturenames:
        get("_live_server_helper")  # which lets the server answer to its own host name


def _release_sqlite() -> None:
    """Close the controller's connections before a rank test starts."""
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
            connection.close()  # SQLite's record of its locks must not be inherited by a fork


def _prepare_case(item: pytest.Function, blocker: Any) -> None:
    """Load a TransactionTestCase's data now, and empty its databases at the teardown."""
    case: Any = item.instance
    type(case).databases = case._validate_databases()

    def empty() -> None:
        with blocker.unblock():
            case._fixture_teardown()

    item.addfinalizer(empty)
    with blocker.unblock():
        case._fixture_setup()


def _rejections(item: pytest.Item) -> dict[str, str]:
    """Return the databases that a launched function must not use, as a reason for each alias."""
    from django.db import connections

    real_names = item.config.stash.get(_REAL_NAMES, {})
    # What a fixture of wider scope launches serves many tests, whatever the first of them may do.
    outlasts_the_test = cleanup_scope.innermost() not in (None, item.stash.get(TEST_SCOPE, None))
    rejections = {}
    for alias in connections:
        connection = connections[alias]
        name = connection.settings_dict["NAME"]
        may_use = django_ranks.is_unblocked(connection) or (
            outlasts_the_test and real_names.get(alias, name) != name
        )
        if not may_use:
            rejections[alias] = "the test has no access to it"
        elif any(getattr(block, "_from_testcase", False) for block in connection.atomic_blocks):
            rejections[alias] = (
                "the test is in a transaction that is never committed, which no other process can join"
            )
    return rejections
