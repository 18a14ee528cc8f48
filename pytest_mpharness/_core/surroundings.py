"""What a rank takes over from its launcher: the environment, the working directory and the import path."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing import resource_tracker

from . import alarms, marks, system, warden
from .link import Job
from .measuring import Plan
from .messages import Begin
from .options import Options

__tracebackhide__ = True

_IDENTITY = ("MP_RANK", "MP_WORLD_SIZE")


@dataclass(frozen=True)
class Surroundings:
    environ: dict[str, str]
    env_option: Mapping[str, str | None]
    cwd: str
    sys_path: list[str]
    import_environ: Mapping[str, str] | None  # the launcher's after its imports, and before any test
    mark: int = 0

    @classmethod
    def at_launch(cls, options: Options, import_environ: Mapping[str, str] | None) -> Surroundings:
        cwd = os.path.abspath(options.cwd or ".")
        if not os.path.isdir(cwd):
            raise ValueError(f"cwd={options.cwd!r}: there is no folder {cwd}.")
        # The launcher's import path replaces the rank's, which would undo a PYTHONPATH in `env`.
        added = (options.env.get("PYTHONPATH") or "").split(os.pathsep)
        sys_path = [os.path.join(cwd, entry) for entry in added if entry] + list(map(_anchored, sys.path))
        return cls(_updated(os.environ, options.env), options.env, cwd, sys_path, import_environ)

    def for_rank(self, rank: int, nprocs: int) -> Surroundings:
        identity = dict(zip(_IDENTITY, (str(rank), str(nprocs)), strict=True))
        return replace(self, environ={**self.environ, **identity})._marked()

    def for_template(self, given: Mapping[str, str | None]) -> Surroundings:
        """Its imports serve many tests, so they do not see what one of them has set."""
        base = self.import_environ
        changes = {**given, **dict.fromkeys(_IDENTITY)}
        environ = _updated(self.environ if base is None else base, changes)
        return replace(self, environ=environ, import_environ=None)._marked()

    def _marked(self) -> Surroundings:
        mark = warden.current.new_mark()
        return replace(self, environ={**self.environ, **marks.variables(mark)}, mark=mark)

    def _late_environ(self) -> dict[str, str | None]:
        """What a test has set came after the launcher's imports, so it must outlast the rank's too."""
        since_import = {} if self.import_environ is None else changes_in(self.environ, self.import_environ)
        return {**since_import, **self.env_option}

    def begin(
        self,
        name: str,
        job: Job | None,
        fds: Sequence[int] = (),
        *,
        rank: int = 0,
        daemon: bool = False,
        stop_signal: int = signal.SIGTERM,
        coverage: Plan | None = None,
    ) -> tuple[Begin, list[int]]:
        """A rank's first message, and its descriptors. ``job`` is None for a rank that inherits it."""
        launcher = multiprocessing.current_process()
        # One tracker for all, as in multiprocessing: a rank's own would unlink shared memory at its exit.
        tracker = None if job is None else resource_tracker.getfd()
        message = Begin(
            name=name,
            rank=rank,
            mark=self.mark,
            environ=self.environ,
            late_environ={} if job is None else self._late_environ(),
            cwd=self.cwd,
            sys_path=self.sys_path,
            argv=list(sys.argv),
            authkey=bytes(launcher.authkey),
            daemon=daemon,
            stop_signal=int(stop_signal),
            parent=(launcher.name, system.getpid()),
            launcher_listens=alarms.listen(),
            job=None if job is None else pickle.dumps(job, pickle.HIGHEST_PROTOCOL),
            with_tracker=tracker is not None,
            coverage=coverage,
        )
        return message, [*fds] if tracker is None else [*fds, tracker]


def changes_in(now: Mapping[str, str], before: Mapping[str, str]) -> dict[str, str | None]:
    return {name: now.get(name) for name in {*now, *before} if now.get(name) != before.get(name)}


def _anchored(entry: str) -> str:
    """An entry of sys.path that means the same folder from another working directory."""
    return os.path.abspath(entry) if not os.path.isabs(entry) and os.path.exists(entry or ".") else entry


def _updated(environ: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**environ, **changes}.items() if value is not None}
