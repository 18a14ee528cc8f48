"""pytest-postgresql: the controller creates and drops a test's database, and each rank connects to it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import pytest

from ..common import reject

__tracebackhide__ = True


def pytest_mp_fixture_side(fixturedef: pytest.FixtureDef[object]) -> str | None:
    return "shared" if _is_a_client(fixturedef) else None


def pytest_mp_fixture_value(
    fixturedef: pytest.FixtureDef[object], value: Any
) -> Callable[[pytest.FixtureRequest], object] | None:
    import psycopg

    if not _is_a_client(fixturedef):
        return None
    if not isinstance(value, psycopg.Connection):
        reject(
            f"fixture {fixturedef.argname!r} gives an async connection, which no rank can use.\n"
            "Take the fixture postgresql, and connect in the test with "
            "psycopg.AsyncConnection.connect(postgresql.info.dsn, password=postgresql.info.password)."
        )
    return functools.partial(_connect, value.info.dsn, value.info.password, value.isolation_level)


def _is_a_client(fixturedef: pytest.FixtureDef[object]) -> bool:
    return fixturedef.func.__module__ == "pytest_postgresql.factories.client"


def _connect(dsn: str, password: str, isolation_level: Any, request: pytest.FixtureRequest) -> object:
    import psycopg

    connection = psycopg.connect(dsn, password=password or None)
    request.addfinalizer(connection.close)
    connection.isolation_level = isolation_level
    return connection
