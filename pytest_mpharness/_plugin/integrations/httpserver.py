"""pytest-httpserver: each rank has a server of its own, and a shared one gives the ranks its address."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import pytest

from ..._rank import connection
from ..common import RANK, reject

__tracebackhide__ = True

_RECIPE = (
    "To have one server for all ranks, set it up in a fixture that has @pytest_mpharness.shared, takes "
    "httpserver and returns httpserver.url_for(...), and check its log in that fixture's teardown."
)


def pytest_mp_fixture_side(fixturedef: pytest.FixtureDef[object]) -> str | None:
    if fixturedef.argname.startswith("make_httpserver") or fixturedef.argname == "httpserver_ssl_context":
        return "both"
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest) -> None:
    is_one_of_many = (
        RANK in request.config.stash
        and connection.current is not None
        and connection.current.start_message.size > 1
    )
    if (
        is_one_of_many
        and fixturedef.argname == "make_httpserver"
        and "httpserver_listen_address" in fixturedef.argnames
    ):
        port = request.getfixturevalue("httpserver_listen_address")[1]
        if port:
            reject(f"each rank starts a server of its own, and they cannot all have port {port}.\n{_RECIPE}")


def pytest_mp_fixture_value(value: Any) -> Callable[[pytest.FixtureRequest], object] | None:
    from pytest_httpserver import HTTPServer

    if not issubclass(type(value), HTTPServer):
        return None
    return functools.partial(_ServerInController, value.host, value.port, value.url_for("/"))


class _ServerInController:
    """What a rank has for a shared server. A copy would take handlers that the real one never gets."""

    def __init__(self, host: str, port: int, root_url: str, request: pytest.FixtureRequest) -> None:
        self.host, self.port, self._root_url = host, port, root_url

    def url_for(self, suffix: str) -> str:
        return self._root_url + suffix.removeprefix("/")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        reject(
            "this httpserver is shared, so it runs in the controller. A rank has its url_for, host and port, "
            f"but no {name}.\nDo not share it, and each rank gets a server of its own. {_RECIPE}"
        )
