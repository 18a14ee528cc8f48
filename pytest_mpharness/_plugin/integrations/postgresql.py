"""Makes pytest-postgresql's client fixtures work in rank tests.

A client fixture creates the test's database and drops it afterwards, so it runs once, in the controller. A
connection cannot be sent to another process, so each rank opens its own connection to that database.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import pytest

from ..common import reject

__tracebackhide__ = True


def pytest_mp_fixture_side(fixturedef: pytest.FixtureDef[object]) -> str | None:
    return "shared" if _is_client_fixture(fixturedef) else None


def pytest_mp_fixture_value(
    fixturedef: pytest.FixtureDef[object], value: Any
) -> Callable[[pytest.FixtureRequest], object] | None:
    """Return a function that connects a rank to the database of a client fixture. Reject an async one."""
    import psycopg

    if not _is_client_fixture(fixturedef):
        return None
    if not isinstance(value, psycopg.Connection):
        reject(
            f"fixture {fixturedef.argname!r} gives an async connection, which no rank can use.\n"
            "Take the fixture postgresql, and connect in the test with "
            "psycopg.AsyncConnection.connect(postgresql.info.dsn, password=postgresql.info.password)."
        )
    return functools.partial(_connect, value.info.dsn, value.info.password, value.isolation_level)


def _is_client_fixture(fixturedef: pytest.FixtureDef[object]) -> bool:
    return fixturedef.func.__module__ == "pytest_postgresql.factories.client"


def _connect(dsn: str, password: str, isolation_level: Any, request: pytest.FixtureRequest) -> object:
    """In a rank, open a connection that is closed when the fixture is torn down."""
    import psycopg

    connection = psycopg.connect(dsn, password=password or None)
    request.addfinalizer(connection.close)
    connection.isolation_level = isolation_level
    return connection
