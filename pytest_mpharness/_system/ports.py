"""Finds free TCP ports, and reserves each one against every other controller on the machine.

A port that was free when the controller checked it could be chosen by another controller, such as another
xdist worker, before a rank binds it. The controller cannot keep the TCP port itself bound, because the rank
needs it. So it holds one of the ``socket_locks``, which is named after the port.
"""

from __future__ import annotations

import _socket as socket  # Tests and plugins patch `socket`, but not the C module behind it.
import contextlib
import errno

from .._util.unpatched import os
from . import private_fds, socket_locks

# These ports are below those that systems assign by themselves, so no outgoing connection takes one while it
# is reserved.
_RANGE = range(20000, 29500)


class Ports:
    """A set of reserved ports, which stay reserved until ``release`` is called."""

    def __init__(self) -> None:
        self._claims: list[socket.socket] = []  # Each socket is the lock on one port.
        self._master = 0  # This is 0 while no master port is reserved.

    def count(self) -> int:
        return len(self._claims)

    def reserve(self) -> int:
        """Reserve a free port and return its number. Raise OSError if that is not possible."""
        first = int.from_bytes(os.urandom(4), "big")  # `random` is not used, because tests seed it.
        for offset in range(len(_RANGE)):
            port = _RANGE[(first + offset) % len(_RANGE)]
            try:
                self._claims.append(private_fds.private(lambda: _claim(port)))  # noqa: B023
            except OSError as error:
                if error.errno not in socket_locks.TAKEN:
                    raise
            else:
                return port
        raise OSError(errno.EADDRINUSE, f"no port from {_RANGE[0]} to {_RANGE[-1]} is free")

    def master(self) -> int:
        """Return the port for torchrun's ``MASTER_PORT``. It stays the same until all ports are released."""
        if not self._master:
            self._master = self.reserve()
        return self._master

    def release(self, *, keep: int = 0) -> None:
        """Release all ports except the first ``keep`` that were reserved."""
        private_fds.close(*self._claims[keep:])
        del self._claims[keep:]
        if not keep:
            self._master = 0


def _claim(port: int) -> socket.socket:
    """Return the socket that locks a port. Raise OSError if the port is locked already or is in use."""
    claim = socket_locks.lock(f"port {port}", port)
    try:
        # Check that the TCP port is free on every address. The probe never listens.
        with contextlib.closing(socket.socket()) as probe:
            probe.bind(("", port))
    except BaseException:
        claim.close()
        raise
    return claim
