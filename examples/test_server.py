"""Runs a real HTTP server and three clients in one group, and checks that the server stops cleanly."""

import http.client
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest

from pytest_mpharness import Role


def fetch(rank, port):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", f"/{rank}")
        return connection.getresponse().read().decode()


@pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM ends a program there at once")
def test_the_server_stops_gracefully(mp_context):
    port = mp_context.free_port()
    group = mp_context.launch(
        Role(
            "server", [sys.executable, "http_server.py", port], cwd=Path(__file__).parent, ready="listening"
        ),
        Role("client", fetch, nprocs=3, args=(port,)),
    )
    for replica in range(3):
        group["client", replica].join()

    group["server"].send_signal(signal.SIGTERM)
    assert group.join()  # This would raise if the server had not exited with code 0.
    # The server is rank 0, and its result is the list of paths that it served. The clients are ranks 1 to 3.
    assert group.results == [["/1", "/2", "/3"], "hello /1", "hello /2", "hello /3"]
