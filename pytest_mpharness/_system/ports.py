"""Free TCP ports, each reserved against every other controller on the machine."""

from __future__ import annotations

import _socket as socket  # tests and plugins patch `socket`, and leave its C module alone
import contextlib
import errno

from .. import _system as system
from .._util.unpatched import os
from . import private_fds

# Below those that systems hand out by themselves, so that no outgoing connection takes one meanwhile.
_RANGE = range(20000, 29500)


class Ports:
    def __init__(self) -> None:
        self._claims: list[socket.socket] = []
        self._master = 0

    def reserve(self) -> int:
        """Raises OSError."""
        first = int.from_bytes(os.urandom(4), "big")  # tests seed `random`
        for offset in range(len(_RANGE)):
            port = _RANGE[(first + offset) % len(_RANGE)]
            try:
                self._claims.append(private_fds.private(lambda: _claim(port)))  # noqa: B023
            except OSError as error:
                if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                    raise
            else:
                return port
        raise OSError(errno.EADDRINUSE, f"no port from {_RANGE[0]} to {_RANGE[-1]} is free")

    def master(self) -> int:
        """For torchrun's variables: the same until it is released."""
        self._master = self._master or self.reserve()
        return self._master

    def release(self, *, keep: int = 0) -> None:
        """All but the first ``keep``."""
        private_fds.close(*self._claims[keep:])
        del self._claims[keep:]
        self._master = self._master if keep else 0


def _claim(port: int) -> socket.socket:
    """A socket that only one process can hold, and that leaves no file. The TCP port itself stays free."""
    family = socket.AF_INET
    address: str | tuple[str, int] = "127.0.0.1", port
    if system.HAS_ABSTRACT_SOCKETS:
        family, address = vars(socket)["AF_UNIX"], f"\0pytest-mpharness port {port}"
    claim = socket.socket(family, socket.SOCK_DGRAM)
    try:
        claim.bind(address)
        with contextlib.closing(socket.socket()) as probe:
            probe.bind(("", port))  # free on every address. It never listens
    except BaseException:
        claim.close()
        raise
    return claim
