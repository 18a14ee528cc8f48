"""Runs pyfakefs's wide fixtures in each rank, because a fake file system exists only in one process."""

from __future__ import annotations

import pytest


def pytest_mp_fixture_side(fixturedef: pytest.FixtureDef[object]) -> str | None:
    if fixturedef.func.__module__ == "pyfakefs.pytest_plugin" and fixturedef.scope != "function":
        return "per_rank"
    return None
