"""The authenticated TCP connection between the relay and an agent.

Both ends first prove that they know the launch's secret, through the challenges of
``multiprocessing.connection``. The secret itself never crosses the network, and until the other end has
proved it, no message of more than 256 bytes is read. Nothing is encrypted.

After that the connection carries packets, each of which is one byte for its kind and then its data. Each end
sends a heartbeat every second, and disconnects after ``SILENCE_LIMIT`` seconds without a packet.
Heartbeats also carry clock readings, because the monotonic clocks of two machines are unrelated.

Runs in the relay and in agents.
"""

from __future__ import annotations

import contextlib
import math
import socket
import struct
import threading
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from .. import _system as system

SILENCE_LIMIT = 8
MAX_PACKET_SIZE = 4 << 20  # A packet that announces more bytes than this is not read.

_HEARTBEAT = 0  # This is the kind of a heartbeat's packet.
_HEARTBEAT_INTERVAL = 1.0
# A heartbeat holds the sender's clock, and its `_delay`.
_CLOCKS = struct.Struct("!dd")


class NetworkError(Exception):
    """The connection has ended.

    The message says what the other end has done, such as "has closed its connection".
    """


class NetworkConnection:
    """One end of the connection. Any thread may send, and one thread receives."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # `Connection` reads the descriptor directly, so Python's own timeout for sockets would not apply.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", SILENCE_LIMIT, 0))
        self.own_address: str = sock.getsockname()[0]
        self.peer_address: str = sock.getpeername()[0]
        self.clock_offset = 0.0  # Adding this to a time of this end gives the same time at the other end.
        self._connection = Connection(sock.detach())
        self._send_lock = threading.Lock()
        self._has_ended = threading.Event()
        # This is our clock at the arrival of the latest heartbeat, minus the clock reading in it.
        self._delay = math.inf

    def authenticate(self, secret: bytes, *, is_relay: bool) -> None:
        """Exchange the proofs, and start to send heartbeats. Raise AuthenticationError or NetworkError."""
        # The relay asks first, so that a client cannot trick it into answering its own challenge.
        steps = [deliver_challenge, answer_challenge] if is_relay else [answer_challenge, deliver_challenge]
        try:
            for step in steps:
                step(self._connection, secret)
        except (EOFError, OSError) as error:
            raise NetworkError(_describe(error)) from None
        except (AssertionError, ValueError) as error:  # Some Pythons raise these for a malformed challenge.
            raise AuthenticationError(str(error)) from None
        self._send_heartbeat()
        self._receive_packet()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def send(self, kind: int, data: bytes = b"") -> None:
        """Send a packet. If the connection has ended, do nothing: the receiving thread reports that."""
        with self._send_lock, contextlib.suppress(OSError):
            self._connection.send_bytes(bytes([kind]) + data)

    def receive(self) -> tuple[int, bytes]:
        """Return the kind and the data of the next packet that is not a heartbeat. Raise NetworkError."""
        while True:
            kind, data = self._receive_packet()
            if kind != _HEARTBEAT:
                return kind, data

    def shut_down(self) -> None:
        """End the connection, and wake the threads that use it. Garbage collection closes the descriptor."""
        self._has_ended.set()
        with contextlib.suppress(OSError):
            sock = socket.socket(fileno=self._connection.fileno())
            try:
                sock.shutdown(socket.SHUT_RDWR)
            finally:
                sock.detach()

    def _receive_packet(self) -> tuple[int, bytes]:
        try:
            packet = self._connection.recv_bytes(MAX_PACKET_SIZE)
        except (EOFError, OSError) as error:
            self.shut_down()
            raise NetworkError(_describe(error)) from None
        if packet[0] == _HEARTBEAT:
            self._compare_clocks(*_CLOCKS.unpack(packet[1:]))
        return packet[0], packet[1:]

    def _compare_clocks(self, their_time: float, their_delay: float) -> None:
        """Adjust ``clock_offset`` just enough that no heartbeat seems to arrive before it was sent.

        The latest heartbeat that we have received gives a lower bound for the offset, and the latest that the
        other end has received gives an upper bound. So it stays exactly 0 if both ends have the same clock.
        """
        self._delay = system.now() - their_time
        self.clock_offset = min(max(self.clock_offset, -self._delay), their_delay)

    def _send_heartbeat(self) -> None:
        self.send(_HEARTBEAT, _CLOCKS.pack(system.now(), self._delay))

    def _send_heartbeats(self) -> None:
        self._send_heartbeat()
        while not self._has_ended.wait(_HEARTBEAT_INTERVAL):
            self._send_heartbeat()


def _describe(error: EOFError | OSError) -> str:
    """Return the message of the ``NetworkError`` for a read that has failed."""
    if isinstance(error, BlockingIOError):
        return f"has not answered for {SILENCE_LIMIT} s, so the host or the link to it is down"
    if str(error) == "bad message length":
        return f"has announced a packet of more than {MAX_PACKET_SIZE >> 20} MiB, which is refused"
    return "has closed its connection"
