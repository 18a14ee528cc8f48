"""Puts a rank under the control of its controller's scheduler, for one run of a search.

This takes two steps. ``prepare`` changes Python's clocks, waits and locks before the job is loaded, so that
the locks which the job brings along are covered. The changes have no effect until ``hand_over`` installs the
seccomp filter, once the job has loaded. Imports at the top of a module are therefore never points.

A forked descendant inherits all of it. A ``multiprocessing`` child with a new interpreter inherits the
filter, and calls ``prepare`` itself.
"""

from __future__ import annotations

import _socket
import contextlib
import errno
import faulthandler
import sys
from typing import Any

from .. import _system as system
from .._protocol import scheduling
from .._protocol.messages import ExploreSetting
from .._protocol.scheduling import STACK_FD, CallsAreHeld, CannotHoldCalls
from .._system import linux_proc, linux_seccomp
from .._util import unpatched
from .._util.unpatched import os
from . import simulated_clock, simulated_waits
from .connection import ControllerConnection

_REFUSALS: dict[int | None, str] = {
    errno.EBUSY: "another program already holds this process's system calls, as WSL2 and some sandboxes do",
    errno.EINVAL: "this kernel cannot hold system calls in the way that a search needs. It needs Linux 5.19",
}


def prepare(children_folder: str, setting: ExploreSetting) -> None:
    """Prepare this interpreter to be scheduled."""
    simulated_clock.install()
    simulated_waits.install()
    # The handler is always installed, since it also tells the scheduler that this process has been prepared.
    vars(faulthandler)["register"](scheduling.STACK_SIGNAL, STACK_FD, all_threads=False)
    if setting == "steps with stacks" and not linux_proc.open_file(system.getpid(), STACK_FD):
        with contextlib.suppress(OSError):  # The table of steps then has no source lines.
            os.makedirs(children_folder, 0o700, exist_ok=True)
            with unpatched.io.FileIO(scheduling.stack_path(children_folder), "a") as file:
                os.dup2(file.fileno(), STACK_FD, inheritable=False)


def hand_over(connection: ControllerConnection) -> None:
    """Have the kernel hold this rank's calls, and send the listener to the controller.

    If the system refuses, tell the controller why and exit, so that the job never runs without a scheduler.
    """
    message = _describe_pipes(connection)
    exempt_fd = STACK_FD if connection.start_message.explore == "steps with stacks" else None
    try:
        listener = linux_seccomp.hold_calls(scheduling.HELD_CALLS, except_writes_to=exempt_fd)
    except OSError as error:
        reason = _REFUSALS.get(error.errno, f"the system has refused a seccomp filter: {error}")
        connection.send(CannotHoldCalls(reason))
        os._exit(1)
    connection.send(message, [listener])
    os.close(listener)  # This is the first call that the kernel holds.


def _describe_pipes(connection: ControllerConnection) -> CallsAreHeld:
    """Return the message that tells the scheduler which pipes and sockets the rank has at this moment."""
    tracker: Any = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", None)
    own_fds = {*connection.descriptors(), getattr(tracker, "_fd", None)}
    given = set()
    own = set()
    has_sockets = False
    for fd, name in linux_proc.open_files(system.getpid()).items():
        if fd in own_fds:
            own.add(name)
        elif name.startswith("pipe:") or (name.startswith("socket:") and _is_socket_pair(fd)):
            given.add(name)
        elif name.startswith("socket:"):
            has_sockets = True
    return CallsAreHeld(frozenset(given - own), frozenset(own), has_sockets)


def _is_socket_pair(fd: int) -> bool:
    """Return whether neither end of the socket has an address, as with ``multiprocessing.Pipe``."""
    posix: Any = os
    was_blocking = posix.get_blocking(fd)
    sock = _socket.socket(fileno=fd)
    try:
        return bool(sock.getsockname() == sock.getpeername() == "")
    except OSError:
        return False
    finally:
        sock.detach()
        posix.set_blocking(fd, was_blocking)  # The constructor changes this if there is a default timeout.
