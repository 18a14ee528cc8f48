"""The environment, working directory, limits, import path and streams that a lasting rank restores."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from io import FileIO

from .._protocol.messages import StartJob
from .._system import environment, private_fds, resource_limits
from .._system.environment import changes_in
from .._system.resource_limits import Limits
from .._util.unpatched import os


@dataclass(eq=False)
class _Changes:
    environ: dict[str, str | None] = field(default_factory=dict)
    cwd: str | None = None
    limits: Limits = field(default_factory=dict)
    sys_path: list[str] = field(default_factory=list)


class SavedState:
    """The controller's at that turn, with the changes of imports and of whatever else lasts."""

    def __init__(self, start_message: StartJob) -> None:
        self._start_message = start_message
        self._imported = _Changes()
        self._kept: list[_Changes] = []
        self._before_load = start_message.environ
        self._path_before_load = start_message.sys_path
        self._streams = sys.stdout, sys.stderr
        self._fds = {
            fd: private_fds.adopt(FileIO(os.dup(fd), "w")) for fd in (1, 2) if start_message.is_persistent
        }

    def restore(self, start_message: StartJob) -> None:
        self._start_message = start_message
        self._before_load = environment.updated(
            start_message.environ, self._imported.environ | self._late_environ()
        )
        environment.become(self._before_load)
        os.chdir(
            next((c.cwd for c in reversed(self._kept) if c.cwd and os.path.isdir(c.cwd)), start_message.cwd)
        )
        resource_limits.apply(self._limits())
        added = [entry for changes in (*reversed(self._kept), self._imported) for entry in changes.sys_path]
        sys.path[:] = self._path_before_load = [*added, *start_message.sys_path]
        for fd, own in self._fds.items():
            os.dup2(own.fileno(), fd)
        sys.stdout, sys.stderr = self._streams

    def loaded(self) -> None:
        """What the controller has set since its own imports outranks the rank's."""
        if self._start_message.is_persistent:
            self._imported.environ |= changes_in(environment.current(), self._before_load)
            self._imported.sys_path += [entry for entry in sys.path if entry not in self._path_before_load]
            self._streams = sys.stdout, sys.stderr
        environment.change(self._late_environ())
        resource_limits.apply(self._limits())

    @contextlib.contextmanager
    def keeping(self) -> Iterator[Callable[[], object]]:
        """What the block changes stays for later turns, until the function that it gets is called."""
        changes = _Changes()
        self._kept.append(changes)
        environ, cwd, path = environment.current(), current_directory(), list(sys.path)
        limits_before = resource_limits.current()
        try:
            yield lambda: self._kept.remove(changes)
        finally:
            changes.environ = changes_in(environment.current(), environ)
            changes.cwd = None if current_directory() == cwd else current_directory()
            changes.limits = resource_limits.changed_since(limits_before)
            changes.sys_path = [entry for entry in sys.path if entry not in path]

    def _limits(self) -> Limits:
        kept = {name: value for changes in self._kept for name, value in changes.limits.items()}
        return {**self._start_message.limits, **kept}

    def _late_environ(self) -> dict[str, str | None]:
        kept = {name: value for changes in self._kept for name, value in changes.environ.items()}
        return {**self._start_message.late_environ, **kept}


def current_directory() -> str | None:
    """Return the working directory, or None if it has been deleted."""
    with contextlib.suppress(OSError):
        return os.getcwd()
    return None
