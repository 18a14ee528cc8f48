"""Named locks that every process on the machine respects.

A lock is a bound socket. It leaves no file behind, needs no folder that all users can write to, and the
kernel releases it when its holder dies. On Linux it is an abstract Unix socket, whose name any process can
list. Other systems have no such names, so a UDP port stands in for the name.
"""

from __future__ import annotations

import _socket as socket  # Tests and plugins patch `socket`, but not the C module behind it.
import contextlib
import errno
from io import FileIO

from .. import _system as system

# `lock` raises an OSError with one of these numbers if another process holds the lock.
TAKEN = (errno.EADDRINUSE, errno.EACCES)

_PREFIX = "pytest-mpharness "


def lock(name: str, udp_port: int) -> socket.socket:
    """Take a lock without waiting, and return the socket whose closing releases it. Raises OSError."""
    family = socket.AF_INET
    address: str | tuple[str, int] = "127.0.0.1", udp_port
    if system.HAS_ABSTRACT_SOCKETS:
        family = vars(socket)["AF_UNIX"]  # mypy would reject `socket.AF_UNIX` for Windows.
        address = f"\0{_PREFIX}{name}"
    holder = socket.socket(family, socket.SOCK_DGRAM)
    try:
        holder.bind(address)
    except BaseException:
        holder.close()
        raise
    return holder


def held_names() -> list[str]:
    """Return the names of the locks that any process holds. The list is empty except on Linux."""
    table = ""
    with contextlib.suppress(FileNotFoundError, PermissionError), FileIO("/proc/net/unix") as file:
        table = file.readall().decode(errors="replace")
    return [line.partition(f"@{_PREFIX}")[2] for line in table.splitlines() if f"@{_PREFIX}" in line]
