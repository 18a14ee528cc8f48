"""A launcher's hold on its warden: the helper that outlives it, and wakes it at its deadlines."""

from __future__ import annotations

import atexit
import contextlib
import errno
import importlib.util
import itertools
import math
import os
import posix
import socket
import sys
import tempfile
import threading
from multiprocessing.spawn import get_executable

from . import descriptors, marks, system
from .warden_main import MOMENT, SOCKET_FD

_BOOT = (
    "import sys; sys.path[:] = [*filter(None, sys.path), *sys.argv[1:3]]; "
    "from pytest_mpharness._core.warden_main import main; main()"
)
_EXIT_PATIENCE = 10.0


class _Warden:
    def __init__(self) -> None:
        self._marks = marks.new_range()
        self._serials = itertools.count()
        self._socket: socket.socket | None = None
        self._folders = ""  # how their paths begin
        self._wakes_at = math.inf
        self._has_exit_handler = False
        self._lock = threading.RLock()

    def new_mark(self) -> int:
        """Whoever wears it dies with this process."""
        self.engage()
        return self._marks[next(self._serials) % len(self._marks)]

    def make_folder(self, name: str) -> str:
        """A temporary one, which the warden removes if this process does not."""
        self.engage()
        os.makedirs(folder := f"{self._folders}{name}", 0o700)
        return folder

    def engage(self) -> None:
        """Start it, unless it runs. Raises OSError."""
        with self._lock:
            if self._socket is not None:
                with contextlib.suppress(ConnectionError):
                    try:
                        self._socket.recv(1)
                    except BlockingIOError:
                        return
                descriptors.close(self._socket)  # someone has killed it
                self._socket = None
            if not self._has_exit_handler:
                self._has_exit_handler = True
                atexit.register(dismiss)
            self._folders = os.path.join(_temporary_folder(), f"pytest-mpharness-{self._marks.start:x}-")
            self._socket = _start(self._marks, self._folders)
            self._send()

    def wake_at(self, moment: float) -> None:
        """From then on it sends ``system.ALARM`` again and again, until it is given another time."""
        with self._lock:
            if moment != self._wakes_at:
                self._wakes_at = moment
                self._send()

    def is_idle(self) -> bool:
        return self._socket is None or (self._wakes_at == math.inf and not marks.in_use(self._marks))

    def dismiss(self) -> None:
        """It does what it would do at this process's death. Returns when it has ended."""
        with self._lock:
            own, self._socket = self._socket, None
        if own is not None:
            try:
                with contextlib.suppress(OSError):
                    own.shutdown(socket.SHUT_WR)
                    own.settimeout(_EXIT_PATIENCE)
                    own.recv(1)
            finally:
                descriptors.close(own)

    def _send(self) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.send(MOMENT.pack(self._wakes_at), system.NO_SIGPIPE)


def _temporary_folder() -> str:
    try:
        return tempfile.gettempdir()
    except OSError:  # none can be written to, which the launch will explain
        return os.environ.get("TMPDIR", "/tmp")


def _start(own_marks: range, folders: str) -> socket.socket:
    """Through a shell that exits, so that code which waits for or kills all its children misses it."""
    psutil = importlib.util.find_spec("psutil")
    libraries = os.path.dirname(os.path.dirname((psutil and psutil.origin) or system.PACKAGE_PARENT))
    means = (int(system.ALARM), int(marks.by_limit))
    numbers = (system.getpid(), _overseer(), *means, own_marks.start, own_marks.stop)
    python = [os.fsdecode(get_executable()), "-S", "-B", "-c", _BOOT, system.PACKAGE_PARENT, libraries]
    environ = {k: v for k, v in os.environ.items() if k == "PYTHONHOME" or not k.startswith("PYTHON")}
    ours, theirs = descriptors.socket_pair()
    try:
        theirs.setblocking(True)
        ours.setblocking(False)
        # In two steps, since dup2 of a descriptor onto itself would leave it close-on-exec.
        spare = max(theirs.fileno(), SOCKET_FD) + 1
        files: list[tuple[object, ...]] = [
            (os.POSIX_SPAWN_DUP2, theirs.fileno(), spare),
            (os.POSIX_SPAWN_DUP2, spare, SOCKET_FD),
            *((os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)),
        ]
        argv = ["sh", "-c", '"$@" &', "sh", *python, folders, *map(str, numbers)]
        shell = posix.posix_spawn("/bin/sh", argv, environ, file_actions=files, setpgroup=0)
        with contextlib.suppress(ChildProcessError):
            if posix.waitpid(shell, 0)[1]:
                raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
    except BaseException:
        descriptors.close(ours)
        raise
    finally:
        descriptors.close(theirs)
    return ours


def _overseer() -> int:
    """The parent, if this is an xdist worker. That would run on for seconds after pytest's death."""
    is_worker = any("exec(eval(sys.stdin.readline()))" in argument for argument in sys.orig_argv[1:])
    return posix.getppid() if is_worker and not _is_a_fork else 0


def dismiss() -> None:
    current.dismiss()


def _forget_in_child() -> None:
    global current, _is_a_fork
    current, _is_a_fork = _Warden(), True


current = _Warden()
_is_a_fork = False
os.register_at_fork(after_in_child=_forget_in_child)
