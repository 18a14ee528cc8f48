"""Creates a rank's process, by fork or by spawn, as the leader of a new process group.

The module also defines ``ChildFiles``, the files that a rank starts with, and ``Process``, the interface
through which the supervisor follows a rank's process however it was started.

Processes are created in the controller and in the fork server.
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
    """The rank's ends of the pipes and files that connect it to its controller."""

    channel: system.pipes.DuplexPipe  # This carries messages in both directions.
    parent_death_pipe: FileIO  # This is a read end. The controller holds the write end while it lives.
    stacks: FileIO  # faulthandler writes the rank's stacks to this pipe.
    stdout: FileIO
    stderr: FileIO

    @classmethod
    def from_fds(cls, fds: Sequence[int]) -> ChildFiles:
        """Open the files in the process that has received the result of ``fds()``."""
        channel, parent_death_pipe, stacks, stdout, stderr = fds
        return cls(
            system.pipes.DuplexPipe(channel),
            FileIO(parent_death_pipe),
            FileIO(stacks, "w"),
            FileIO(stdout, "w"),
            FileIO(stderr, "w"),
        )

    def fds(self) -> list[int]:
        return [file.fileno() for file in self]


# A spawned rank runs this code with `python -c`.
# It turns the garbage collector off until the harness's modules have loaded, since they create no garbage.
# It removes the working directory from sys.path, since a user's queue.py there would hide the standard one.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from pytest_mpharness._rank.main import run_spawned; run_spawned()"
)


class Lost(Exception):
    """The exit status of a process will never be known. The message says why."""


class Process(Protocol):
    """The controller's handle on a process. Its pid is safe to signal until ``poll`` has reported its end."""

    pid: int
    sentinel: FileIO | None  # This file becomes readable when the process ends. Without it, callers poll.

    def poll(self) -> int | None:
        """Return the exit code, or None while the process runs. Raise Lost if the code cannot be known."""

    def wake_reaper(self) -> None:
        """Resume the fork server that passes on this process's exit code, in case it is suspended."""

    def close(self) -> None:
        """Close the handle's own files. This does not affect the process."""


# A starter creates one process for each ChildFiles. It must yield them one at a time, so that the caller
# already has the earlier processes if a later one fails to start.
Starter = Callable[[Sequence[ChildFiles]], Iterable[Process]]


class Child:
    """A ``Process`` that is a direct child of this process."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        sentinel = system.processes.exit_sentinel(pid)
        self.sentinel = None if sentinel is None else private_fds.adopt(sentinel)
        self._gevent_watcher = system.green_threads.watch_child(pid)

    def poll(self) -> int | None:
        try:
            return system.processes.reap(self.pid)
        except ChildProcessError:
            # Other code has reaped the child. If that was gevent, its watcher has the status.
            if self._gevent_watcher is not None and self._gevent_watcher.rpid:
                return os.waitstatus_to_exitcode(self._gevent_watcher.rstatus)
            raise Lost(
                "other code took its exit status. Do not ignore SIGCHLD or call os.wait() beside ranks"
            ) from None

    def wake_reaper(self) -> None:
        """Do nothing, because this process reaps the child itself."""

    def close(self) -> None:
        private_fds.close(self.sentinel, self._gevent_watcher)


def fork(child_files: ChildFiles, main: Callable[[ChildFiles], object]) -> Child:
    """Fork a child that runs ``main(child_files)``, and return the child.

    ``main`` starts with all signals blocked, so that the parent's handlers never run in the child.
    """
    flush_streams()  # Otherwise both processes would write the buffered output.
    with system.signals.blocked(system.signals.ALL), private_fds.handing_over(*child_files):
        pid = system.processes.fork()
        if pid == 0:
            try:
                ide_debugger.reattach_after_fork()
                main(child_files)
            except BaseException:
                os.write(2, traceback.format_exc().encode(errors="replace"))
            finally:
                os._exit(1)  # The child must never return into the parent's code.
        return Child(pid)


def interpreter_flags() -> list[str]:
    """Return the command-line flags that give a new interpreter the same settings as this one."""
    flags: list[str] = unpatched.subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # That function leaves out most -X options.
    flags += [f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()]
    return flags


def spawn(
    child_files: ChildFiles,
    environ: Mapping[str, str],
    cwd: str,
    flags: Sequence[str] | None = None,
    other_fds: Sequence[int] = (),
) -> Child:
    """Start a new interpreter that runs a rank. Its ``flags`` are by default those of this one.

    The rank also inherits ``other_fds``, and leaves them alone.
    """
    flags = interpreter_flags() if flags is None else flags
    python, variables = system.processes.python()
    # The rank inherits the signal mask. A request that arrives before the rank has set its handlers
    # therefore stays pending, and is neither lost nor fatal.
    requests = (system.signals.STOP_REQUEST, system.signals.STACK_REQUEST)
    # The rank inherits the signals that this process ignores, as under nohup. Blocking those keeps them
    # pending until the rank has restored their default actions.
    ignored = [
        number
        for number in system.signals.TO_RESET
        if system.signals.handler_of(number) == system.signals.IGNORE
    ]
    with system.signals.blocked([*requests, *ignored]), private_fds.handing_over(*child_files):
        pid = system.processes.start(
            ide_debugger.command_for_child([python, *flags, "-u", "-c", _BOOT, system.PACKAGE_PARENT]),
            fds=[*child_files.fds(), *other_fds],
            stdin=unpatched.subprocess.DEVNULL,
            stdout=child_files.stdout,
            stderr=child_files.stderr,
            env={**environ, **variables},
            cwd=cwd,
        )
    return Child(pid)


def flush_streams() -> None:
    """Flush the current and the original stdout and stderr. Skip any that is missing, closed or broken."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]


def reset_signals() -> None:
    """In a new process, undo the ignoring and blocking of signals that it has inherited."""
    for number in system.signals.TO_RESET:
        system.signals.set_handler(number, system.signals.DEFAULT)
    system.signals.unblock_all()
