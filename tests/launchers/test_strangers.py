"""Tests that a connection which has not proved the secret gets nowhere, and fails no test."""

import contextlib
import os
import pickle
import socket
import struct
import threading
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client

import psutil
import pytest
from support import SHELL_LAUNCHER, WAIT_TIMEOUT

from pytest_mpharness._protocol.network import MAX_PACKET_SIZE, NetworkConnection, NetworkError


class Trap:
    """Creates a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def is_dropped(sock):
    """Return whether the other end closes the connection before the socket's timeout."""
    try:
        with contextlib.suppress(ConnectionResetError):
            while sock.recv(1024):
                pass
    except TimeoutError:
        return False
    return True


def pester(address, trap, stack):
    """Connect in each way that a stranger might. The silent connections stay open until ``stack`` closes."""
    payload = pickle.dumps(Trap(trap))
    for data in (
        b"GET / HTTP/1.0\r\n\r\n",
        struct.pack("!i", len(payload)) + payload,
        struct.pack("!i", 1 << 30),
    ):
        with socket.create_connection(address, WAIT_TIMEOUT) as sock:
            sock.sendall(data)
            assert is_dropped(sock)
    with pytest.raises(AuthenticationError):
        Client(address, authkey=b"a guess")
    for _ in range(300):
        stack.enter_context(socket.create_connection(address, WAIT_TIMEOUT))


@pytest.mark.mp(start_method="fork")
def test_strangers_before_and_during_a_launch_change_nothing(mp_context, tmp_path):
    def pester_and_open_the_gate():
        _, _, _, host, port = (tmp_path / "command").read_text().splitlines()
        addresses.append((host, int(port)))
        try:
            pester(addresses[0], str(tmp_path / "trap"), stack)
        finally:
            (tmp_path / "gate").write_text("\n")

    def wait(rank):
        (tmp_path / f"go-{rank}").read_text()

    for name in ("command", "gate", "go-0", "go-1"):
        os.mkfifo(tmp_path / name)
    script = f'cd {tmp_path}; printf "%s\\n" "$@" | tail -n 5 > command; read open < gate; exec "$@"'
    addresses = []
    with contextlib.ExitStack() as stack:
        stranger = threading.Thread(target=pester_and_open_the_gate)
        stranger.start()
        group = mp_context.start_processes(
            wait, launcher=["sh", "-c", script, "sh", *SHELL_LAUNCHER], join=False
        )
        stranger.join()
        pester(addresses[0], str(tmp_path / "trap"), stack)

        helpers = psutil.Process(group[0].pid).parents()[:4]
        secret = helpers[0].environ()["MP_LAUNCH_SECRET"]
        assert len(secret) == 64
        assert not [helper for helper in helpers if secret in " ".join(helper.cmdline())]
        for rank in range(2):
            (tmp_path / f"go-{rank}").write_text("")
        assert group.join()
    assert addresses[0][0] == "127.0.0.1"
    assert not (tmp_path / "trap").exists()


def test_a_packet_over_the_limit_is_refused_before_it_is_read():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sock,
    ):
        connection = NetworkConnection(server.accept()[0])
        sock.sendall(struct.pack("!i", MAX_PACKET_SIZE + 1))
        with pytest.raises(NetworkError, match="has announced a packet of more than 4 MiB"):
            connection.receive()
