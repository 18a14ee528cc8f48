"""pyfakefs: a fake file system exists in one process, so each rank makes its own, whatever the scope."""

from __future__ import annotations

import pytest


def pytest_mp_fixture_side(fixturedef: pytest.FixtureDef[object]) -> str | None:
    return (
        "per_rank"
        if fixturedef.func.__module__ == "pyfakefs.pytest_plugin" and fixturedef.scope != "function"
        else None
    )
