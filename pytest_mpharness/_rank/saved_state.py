"""The state of the process that a persistent rank restores before each job.

A persistent rank runs several jobs, and one job's changes to the environment must not reach the next. Some
changes must last, however, because the code that made them does not run again. This module records those
changes, and applies them on top of the state that the controller sends with each job.
"""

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
    """The changes that some code has made to the state of the process."""

    environ: dict[str, str | None] = field(default_factory=dict)  # None means that a variable was removed.
    cwd: str | None = None  # None if the directory was not changed.
    limits: Limits = field(default_factory=dict)
    sys_path: list[str] = field(default_factory=list)  # The entries that were added.


class SavedState:
    """The environment, working directory, limits, ``sys.path`` and streams that a rank restores before a job.

    They are the controller's current values, plus the changes made in this rank by imports, by fixtures of
    wider scope and by a pool's initializer. Changes made by a test are discarded.
    """

    def __init__(self, start_message: StartJob) -> None:
        self._start_message = start_message
        self._imported = _Changes()  # The changes made while targets were loaded.
        self._kept: list[_Changes] = []  # The changes made in `keeping` blocks, oldest first.
        self._environ_before_load = start_message.environ
        self._path_before_load = start_message.sys_path
        self._streams = sys.stdout, sys.stderr
        # Keep copies of descriptors 1 and 2, in case a job closes or redirects them.
        self._output_copies: dict[int, FileIO] = {}
        if start_message.is_persistent:
            for fd in (1, 2):
                self._output_copies[fd] = private_fds.adopt(FileIO(os.dup(fd), "w"))

    def restore(self, start_message: StartJob) -> None:
        """Put the process into the state in which the job of ``start_message`` must start."""
        self._start_message = start_message
        changed_variables = self._imported.environ | self._late_environ()
        self._environ_before_load = environment.updated(start_message.environ, changed_variables)
        environment.become(self._environ_before_load)
        os.chdir(self._working_directory())
        resource_limits.apply(self._limits())
        self._path_before_load = self._import_path()
        sys.path[:] = self._path_before_load
        for fd, copy in self._output_copies.items():
            os.dup2(copy.fileno(), fd)
        sys.stdout, sys.stderr = self._streams

    def after_load(self) -> None:
        """Record what loading the target has changed, and then apply the settings that override that.

        A variable that a test has set in the controller was set after the controller's imports. It must
        therefore also override what the same imports have just set in this rank.
        """
        if self._start_message.is_persistent:
            self._imported.environ |= changes_in(environment.current(), self._environ_before_load)
            self._imported.sys_path += [entry for entry in sys.path if entry not in self._path_before_load]
            self._streams = sys.stdout, sys.stderr
        environment.change(self._late_environ())
        resource_limits.apply(self._limits())

    @contextlib.contextmanager
    def keeping(self) -> Iterator[Callable[[], object]]:
        """Keep the changes that the block makes, so that later jobs start with them.

        This yields a function that discards the changes again, for use when a fixture is torn down.
        """
        changes = _Changes()
        self._kept.append(changes)
        environ_before = environment.current()
        cwd_before = current_directory()
        path_before = list(sys.path)
        limits_before = resource_limits.current()
        try:
            yield lambda: self._kept.remove(changes)
        finally:
            changes.environ = changes_in(environment.current(), environ_before)
            changes.cwd = None if current_directory() == cwd_before else current_directory()
            changes.limits = resource_limits.changed_since(limits_before)
            changes.sys_path = [entry for entry in sys.path if entry not in path_before]

    def _working_directory(self) -> str:
        """Return the newest kept directory that still exists, or else the one that the controller sent."""
        for changes in reversed(self._kept):
            if changes.cwd and os.path.isdir(changes.cwd):
                return changes.cwd
        return self._start_message.cwd

    def _import_path(self) -> list[str]:
        """Return the entries that this rank has added, followed by the controller's ``sys.path``."""
        path: list[str] = []
        for changes in reversed(self._kept):
            path += changes.sys_path
        return path + self._imported.sys_path + self._start_message.sys_path

    def _limits(self) -> Limits:
        limits = dict(self._start_message.limits)
        for changes in self._kept:
            limits.update(changes.limits)
        return limits

    def _late_environ(self) -> dict[str, str | None]:
        """Return the variables that take priority over those that imports set."""
        variables = dict(self._start_message.late_environ)
        for changes in self._kept:
            variables.update(changes.environ)
        return variables


def current_directory() -> str | None:
    """Return the working directory, or None if it has been deleted."""
    with contextlib.suppress(OSError):
        return os.getcwd()
    return None
