"""A fixture that runs a real PostgreSQL server on the loopback interface.

The variable ``MPH_POSTGRESQL_BIN`` names the folder that holds the server's programs.
"""

import os
import shutil
import tempfile

import pytest
from support import WAIT_TIMEOUT

import pytest_mpharness as mph


class Server:
    """A running PostgreSQL server, as the fixture gives it to tests."""

    def __init__(self, port):
        self.port = port

    def connect(self, name):
        """Return a new connection, in autocommit mode, to the database with this name."""
        import psycopg

        return psycopg.connect(
            host="127.0.0.1", port=self.port, user="postgres", dbname=name, autocommit=True
        )


@pytest.fixture(scope="session")
def postgresql_server():
    """Create a database cluster in a temporary folder, and run a server on it for the whole session."""
    programs = os.environ["MPH_POSTGRESQL_BIN"]
    context = mph.get_context()
    port = context.free_port()
    with tempfile.TemporaryDirectory() as folder:
        as_user = []
        if os.geteuid() == 0:  # PostgreSQL does not run as root.
            shutil.chown(folder, "postgres")
            as_user = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
        initdb = [*as_user, f"{programs}/initdb", "--no-sync", "-A", "trust", "-U", "postgres", folder]
        context.launch(mph.Role("initdb", initdb, cwd=folder), timeout=WAIT_TIMEOUT).join()
        command = [
            *as_user,
            f"{programs}/postgres",
            "-F",  # This turns fsync off.
            "-D",
            folder,
            "-h",
            "127.0.0.1",
            "-p",
            port,
            "-k",  # An empty value turns the Unix socket off.
            "",
        ]
        role = mph.Role("postgres", command, cwd=folder, ready="ready to accept", expect=mph.Stopped())
        with context.launch(role, stop_signal="SIGINT", kill_after=WAIT_TIMEOUT):
            yield Server(port)
