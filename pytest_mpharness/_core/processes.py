"""Creates a rank's process, by fork or by spawn, as the leader of a process group."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from io import FileIO
from multiprocessing.spawn import get_executable
from typing import Any, Protocol

from . import descriptors, system
from .ends import Ends
from .interpreter import flush_streams

# The collector stays off until the job has loaded the harness's part, in which it would find nothing.
# The working directory leaves the path, since a user's queue.py there would hide the standard one.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from pytest_mpharness._core.rank_main import run_spawned; run_spawned()"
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


Starter = Callable[[Sequence[Ends]], Iterable[Process]]  # lazy, so that none is lost if a later one fails


class Child:
    """A process whose parent is this one."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        sentinel = system.exit_sentinel(pid)
        self.sentinel = sentinel and descriptors.adopt(sentinel)

    @classmethod
    def of(cls, popen: subprocess.Popen[bytes]) -> Child:
        popen.returncode = 0  # this does the waiting: Popen would take a lost status for success
        return cls(popen.pid)

    def poll(self) -> int | None:
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:
            raise Lost(
                "other code took its exit status. Do not ignore SIGCHLD or call os.wait() beside ranks"
            ) from None
        return os.waitstatus_to_exitcode(status) if pid else None

    def wake_reaper(self) -> None:
        pass

    def close(self) -> None:
        descriptors.close(self.sentinel)


def fork(ends: Ends, main: Callable[[Ends], object]) -> Child:
    """``main`` starts with all signals blocked, so that none meets a handler of the parent's."""
    flush_streams()
    with system.signals_blocked(system.ALL_SIGNALS), descriptors.handing_over(*ends):
        if (pid := os.fork()) == 0:
            try:
                os.setpgid(0, 0)
                main(ends)
            except BaseException:
                os.write(2, traceback.format_exc().encode(errors="replace"))
            finally:
                os._exit(1)  # never back into the parent's code
        # Both sides set the group, so that it exists whichever runs first.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.setpgid(pid, pid)
        return Child(pid)


def spawn(ends: Ends, environ: Mapping[str, str], cwd: str) -> Child:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    fds = ends.fds()
    own_group: dict[str, Any] = {"process_group": 0}
    if sys.version_info < (3, 11):
        own_group = {"preexec_fn": os.setpgrp}
    # A request that comes before the rank listens stays pending, and so is neither lost nor fatal.
    with system.signals_blocked(system.REQUESTS), descriptors.handing_over(*ends):
        popen = subprocess.Popen(
            [get_executable(), *flags, "-u", "-c", _BOOT, system.PACKAGE_PARENT, *map(str, fds)],
            stdin=subprocess.DEVNULL,
            stdout=ends.stdout,
            stderr=ends.stderr,
            pass_fds=fds,
            env=environ,
            cwd=cwd,
            **own_group,
        )
    return Child.of(popen)
