"""Starts the warden's process, and talks to it."""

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

_BOOT = (
    "import sys; sys.path[:] = [*filter(None, sys.path), *sys.argv[1:3]]; "
    "from pytest_mpharness._watchdog import main; main()"
)
_EXIT_TIMEOUT = 10.0


class WatchdogProcess:
    def __init__(self, own_tags: range, folders: str, *, is_a_fork: bool) -> None:
        """Raises OSError."""
        overseer = 0 if is_a_fork else _overseer()
        means = (int(system.signals.ALARM), process_tags.limit or 0)
        numbers = (system.getpid(), overseer, *means, own_tags.start, own_tags.stop)
        self._socket, theirs = private_fds.private_pair(socket.socketpair)
        counter = None
        try:
            theirs.setblocking(True)
            self._socket.setblocking(False)
            counter = self._counter = private_fds.private(system.files.in_memory)
            _start({SOCKET_FD: theirs.fileno(), COUNTER_FD: counter.fileno()}, [folders, *map(str, numbers)])
        except BaseException:
            private_fds.close(self._socket, counter)
            raise
        finally:
            private_fds.close(theirs)

    def is_running(self) -> bool:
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
        return self._counter.tell() / 1000

    def stop(self) -> None:
        try:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
                self._socket.settimeout(_EXIT_TIMEOUT)
                self._socket.recv(1)
        finally:
            private_fds.close(self._socket, self._counter)


def _start(fds: dict[int, int], arguments: list[str]) -> None:
    """Through a shell that exits, so that code which waits for or kills all its children misses it."""
    with unpatched.bypassing_pytest():
        psutil = importlib.util.find_spec("psutil")
    libraries = os.path.dirname(os.path.dirname((psutil and psutil.origin) or system.PACKAGE_PARENT))
    python = [system.processes.python()[0], "-S", "-B", "-c", _BOOT, system.PACKAGE_PARENT, libraries]
    environ = {
        k: v for k, v in environment.current().items() if k == "PYTHONHOME" or not k.startswith("PYTHON")
    }
    # In two steps, since dup2 of a descriptor onto itself would leave it close-on-exec.
    spare = max(*fds, *fds.values()) + 1
    files: list[tuple[object, ...]] = [
        *((os.POSIX_SPAWN_DUP2, ours, spare + index) for index, ours in enumerate(fds.values())),
        *((os.POSIX_SPAWN_DUP2, spare + index, theirs) for index, theirs in enumerate(fds)),
        *((os.POSIX_SPAWN_OPEN, standard, os.devnull, os.O_RDWR, 0) for standard in range(3)),
    ]
    argv = ["sh", "-c", '"$@" &', "sh", *python, *arguments]
    shell = os.posix_spawn("/bin/sh", argv, environ, file_actions=files, setpgroup=0)
    with contextlib.suppress(ChildProcessError):
        if os.waitpid(shell, 0)[1]:
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))


def _overseer() -> int:
    """The parent, if this is an xdist worker. That would run on for seconds after pytest's death."""
    is_worker = any("exec(eval(sys.stdin.readline()))" in argument for argument in sys.orig_argv[1:])
    return int(os.getppid()) if is_worker else 0
