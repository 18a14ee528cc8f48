"""Starts the watchdog process on Unix, and communicates with it.

The controller sends alarm times over a socket, and the watchdog cleans up when that socket closes. The
watchdog never writes to the socket. It reports how long the controller has been suspended by moving the
offset of a file that the two share.

Runs in the controller.
"""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import _socket as socket
import contextlib
import errno
import importlib.util

from .. import _system as system
from .._system import environment, private_fds, process_tags
from .._util import unpatched
from .._util.unpatched import os
from .._watchdog import COUNTER_FD, MOMENT, SOCKET_FD

# This code starts the watchdog. It removes the working directory from sys.path, where a user's file could
# hide a standard module, and adds the folders that contain this package and psutil.
_BOOT = (
    "import sys; sys.path[:] = [*filter(None, sys.path), *sys.argv[1:3]]; "
    "from pytest_mpharness._watchdog import main; main()"
)
_EXIT_TIMEOUT = 10.0  # `stop` waits this many seconds for the watchdog to clean up and exit.


class WatchdogProcess:
    """A running watchdog process."""

    def __init__(self, own_tags: range, folder_prefix: str, *, is_a_fork: bool) -> None:
        """Start the process. Raises OSError.

        Args:
            own_tags: The watchdog kills the processes that carry these tags.
            folder_prefix: The watchdog removes the folders whose paths start with this.
            is_a_fork: Whether this process was forked. A fork of an xdist worker has the worker's command
                line, but is not a worker.
        """
        xdist_parent = 0 if is_a_fork else _xdist_parent_pid()
        # `_watchdog.main` reads these from its command line, in this order.
        numbers = (
            system.getpid(),
            xdist_parent,
            int(system.signals.ALARM),
            process_tags.limit or 0,
            own_tags.start,
            own_tags.stop,
        )
        self._socket, watchdog_end = private_fds.private_pair(socket.socketpair)
        counter = None
        try:
            watchdog_end.setblocking(True)
            self._socket.setblocking(False)
            counter = self._counter = private_fds.private(system.files.in_memory)
            fds = {SOCKET_FD: watchdog_end.fileno(), COUNTER_FD: counter.fileno()}
            _start(fds, [folder_prefix, *map(str, numbers)])
        except BaseException:
            private_fds.close(self._socket, counter)
            raise
        finally:
            private_fds.close(watchdog_end)

    def is_running(self) -> bool:
        """Return whether the watchdog is alive. A read would block for as long as its end is open."""
        try:
            self._socket.recv(1)
        except BlockingIOError:
            return True
        except ConnectionError:
            pass
        return False

    def wake_at(self, moment: float) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(MOMENT.pack(moment), system.pipes.NO_SIGPIPE)

    def suspended_seconds(self) -> float:
        # The file's offset counts milliseconds.
        return self._counter.tell() / 1000

    def stop(self) -> None:
        """Shut down the socket, which makes the watchdog clean up, and wait until it has exited."""
        try:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
                self._socket.settimeout(_EXIT_TIMEOUT)
                self._socket.recv(1)
        finally:
            private_fds.close(self._socket, self._counter)


def _start(fds: dict[int, int], arguments: list[str]) -> None:
    """Start the watchdog. ``fds`` maps each descriptor number that it expects to one of this process.

    It is started in the background by a shell that exits at once. So it is not the controller's child, and
    code that waits for or kills all its children does not affect it.
    """
    with unpatched.bypassing_pytest():
        psutil = importlib.util.find_spec("psutil")
    # The option -S leaves site-packages out of sys.path, so the watchdog must be told where psutil is.
    psutil_file = psutil.origin if psutil and psutil.origin else system.PACKAGE_PARENT
    libraries = os.path.dirname(os.path.dirname(psutil_file))
    executable, _ = system.processes.python()
    python = [executable, "-S", "-B", "-c", _BOOT, system.PACKAGE_PARENT, libraries]
    environ = environment.for_helpers()

    # Move each descriptor by way of a spare number. It may already have its target number, and dup2 of a
    # descriptor onto itself would leave it close-on-exec.
    first_spare = max(*fds, *fds.values()) + 1
    file_actions: list[tuple[object, ...]] = []
    for spare, source in enumerate(fds.values(), first_spare):
        file_actions.append((os.POSIX_SPAWN_DUP2, source, spare))
    for spare, target in enumerate(fds, first_spare):
        file_actions.append((os.POSIX_SPAWN_DUP2, spare, target))
    for standard_fd in (0, 1, 2):
        file_actions.append((os.POSIX_SPAWN_OPEN, standard_fd, os.devnull, os.O_RDWR, 0))

    argv = ["sh", "-c", '"$@" &', "sh", *python, *arguments]
    shell = os.posix_spawn("/bin/sh", argv, environ, file_actions=file_actions, setpgroup=0)
    with contextlib.suppress(ChildProcessError):
        _, status = os.waitpid(shell, 0)
        if status != 0:  # The shell could not fork.
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))


def _xdist_parent_pid() -> int:
    """Return the parent's pid if this process is an xdist worker, and 0 otherwise.

    A worker keeps running for seconds after pytest has died, so its watchdog also watches for that death.
    """
    # execnet, which xdist uses, starts its workers with this code on the command line.
    is_worker = any("exec(eval(sys.stdin.readline()))" in argument for argument in sys.orig_argv[1:])
    return int(os.getppid()) if is_worker else 0
