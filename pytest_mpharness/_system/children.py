"""The files that a rank is started with.

Creates a rank's process, by fork or by spawn, as the leader of a process group.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from io import FileIO
from typing import NamedTuple, Protocol

from .. import _system as system
from .._util import unpatched
from .._util.unpatched import os
from . import ide_debugger, private_fds


class ChildFiles(NamedTuple):
    channel: system.pipes.DuplexPipe
    parent_death_pipe: FileIO  # the read end of a pipe that the controller holds open for as long as it lives
    stacks: FileIO  # where faulthandler writes
    stdout: FileIO
    stderr: FileIO

    @classmethod
    def from_fds(cls, fds: Sequence[int]) -> ChildFiles:
        channel, parent_death_pipe, *written = fds
        return cls(
            system.pipes.DuplexPipe(channel), FileIO(parent_death_pipe), *(FileIO(fd, "w") for fd in written)
        )

    def fds(self) -> list[int]:
        return [end.fileno() for end in self]


# The collector stays off until the job has loaded the harness's part, in which it would find nothing.
# The working directory leaves the path, since a user's queue.py there would hide the standard one.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from pytest_mpharness._rank.main import run_spawned; run_spawned()"
)


class Lost(Exception):
    """The exit status of a process will never be known."""


class Process(Protocol):
    """The controller's hold on a process. Until ``poll`` has reported its end, its pid is safe to signal."""

    pid: int
    sentinel: FileIO | None  # readable once the process has ended

    def poll(self) -> int | None:
        """The exit code, or None while it runs. Raises Lost."""

    def wake_reaper(self) -> None:
        """Whoever passes on its exit code may be suspended."""

    def close(self) -> None: ...


Starter = Callable[
    [Sequence[ChildFiles]], Iterable[Process]
]  # lazy, so that none is lost if a later one fails


class Child:
    """A process whose parent is this one."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        sentinel = system.processes.exit_sentinel(pid)
        self.sentinel = sentinel and private_fds.adopt(sentinel)
        self._gevent_watcher = system.green_threads.watch_child(pid)

    def poll(self) -> int | None:
        try:
            return system.processes.reap(self.pid)
        except ChildProcessError:
            if self._gevent_watcher is not None and self._gevent_watcher.rpid:
                return os.waitstatus_to_exitcode(self._gevent_watcher.rstatus)
            raise Lost(
                "other code took its exit status. Do not ignore SIGCHLD or call os.wait() beside ranks"
            ) from None

    def wake_reaper(self) -> None:
        pass

    def close(self) -> None:
        private_fds.close(self.sentinel, self._gevent_watcher)


def fork(child_files: ChildFiles, main: Callable[[ChildFiles], object]) -> Child:
    """``main`` starts with all signals blocked, so that none meets a handler of the parent's."""
    flush_streams()
    with system.signals.blocked(system.signals.ALL), private_fds.handing_over(*child_files):
        if (pid := system.processes.fork()) == 0:
            try:
                ide_debugger.reattach_after_fork()
                main(child_files)
            except BaseException:
                os.write(2, traceback.format_exc().encode(errors="replace"))
            finally:
                os._exit(1)  # never back into the parent's code
        return Child(pid)


def spawn(child_files: ChildFiles, environ: Mapping[str, str], cwd: str) -> Child:
    flags = unpatched.subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # That function leaves out most -X options.
    flags += [f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()]
    python, variables = system.processes.python()
    # A request that comes before the rank listens stays pending, and so is neither lost nor fatal.
    requests = (system.signals.STOP_REQUEST, system.signals.STACK_REQUEST)
    # The rank inherits the signals that this process ignores, as under nohup. Blocking those keeps them
    # pending until the rank has restored their default actions.
    ignored = [x for x in system.signals.TO_RESET if system.signals.handler_of(x) == system.signals.IGNORE]
    with system.signals.blocked([*requests, *ignored]), private_fds.handing_over(*child_files):
        pid = system.processes.start(
            ide_debugger.command_for_child([python, *flags, "-u", "-c", _BOOT, system.PACKAGE_PARENT]),
            fds=child_files.fds(),
            stdin=unpatched.subprocess.DEVNULL,
            stdout=child_files.stdout,
            stderr=child_files.stderr,
            env={**environ, **variables},
            cwd=cwd,
        )
    return Child(pid)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
