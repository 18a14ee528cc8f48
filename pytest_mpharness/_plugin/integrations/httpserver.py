"""Makes pytest-httpserver work in rank tests.

By default each rank starts its own server. If the user shares the server, it runs in the controller, and each
rank gets an object that only knows the server's address.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import pytest

from ..._rank import connection
from ..common import RANK, reject

__tracebackhide__ = True

_ADVICE = (
    "To have one server for all ranks, set it up in a fixture that has @pytest_mpharness.shared, takes "
    "httpserver and returns httpserver.url_for(...), and check its log in that fixture's teardown."
)


def pytest_mp_fixture_side(fixturedef: pytest.FixtureDef[object]) -> str | None:
    """Run the plugin's session fixtures in every process that needs them, so each rank has a server."""
    if fixturedef.argname.startswith("make_httpserver") or fixturedef.argname == "httpserver_ssl_context":
        return "both"
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest) -> None:
    """Reject a fixed port if several ranks would each start a server on it."""
    is_rank_with_peers = (
        RANK in request.config.stash
        and connection.current is not None
        and connection.current.start_message.size > 1
    )
    if (
        is_rank_with_peers
        and fixturedef.argname == "make_httpserver"
        and "httpserver_listen_address" in fixturedef.argnames
    ):
        port = request.getfixturevalue("httpserver_listen_address")[1]
        if port:
            reject(f"each rank starts a server of its own, and they cannot all have port {port}.\n{_ADVICE}")


def pytest_mp_fixture_value(value: Any) -> Callable[[pytest.FixtureRequest], object] | None:
    """Give the ranks the address of a server that runs in the controller, instead of a copy of it."""
    from pytest_httpserver import HTTPServer

    if not issubclass(type(value), HTTPServer):
        return None
    return functools.partial(_SharedServerAddress, value.host, value.port, value.url_for("/"))


class _SharedServerAddress:
    """The object that a rank gets in place of a shared server. It has ``host``, ``port`` and ``url_for``.

    Any other public attribute rejects the test. A copy of the server would accept request handlers that the
    real server never receives.
    """

    def __init__(self, host: str, port: int, root_url: str, request: pytest.FixtureRequest) -> None:
        self.host = host
        self.port = port
        self._root_url = root_url

    def url_for(self, suffix: str) -> str:
        return self._root_url + suffix.removeprefix("/")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        reject(
            "this httpserver is shared, so it runs in the controller. A rank has its url_for, host and port, "
            f"but no {name}.\nDo not share it, and each rank gets a server of its own. {_ADVICE}"
        )
