"""What a rank takes over from its controller: the environment, the working directory and the import path."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .. import _system as system
from .._model.option_table import DEFAULTS
from .._model.options import Options
from .._protocol.coverage import CoverageConfig
from .._protocol.messages import StartJob
from .._system import environment, process_tags, resource_limits
from .._system.environment import changes_in, updated
from .._system.resource_limits import Limits
from .._util.records import light_dataclass
from .._util.unpatched import os
from . import timers, watchdog

__tracebackhide__ = True

_IDENTITY = ("MP_RANK", "MP_WORLD_SIZE")


@light_dataclass
class RankEnvironment:
    environ: dict[str, str]
    env_option: Mapping[str, str | None]
    cwd: str
    limits: Limits
    sys_path: list[str]
    import_environ: Mapping[str, str] | None  # the controller's after its imports, and before any test
    tag: int = 0

    @classmethod
    def at_launch(cls, options: Options, import_environ: Mapping[str, str] | None) -> RankEnvironment:
        rank_env = cls.as_asked(options, import_environ)
        if not os.path.isdir(rank_env.cwd):
            raise ValueError(f"cwd={options.cwd!r}: there is no folder {rank_env.cwd}.")
        return rank_env

    @classmethod
    def as_asked(cls, options: Options, import_environ: Mapping[str, str] | None) -> RankEnvironment:
        cwd = os.path.abspath(options.cwd or ".")
        # The controller's import path replaces the rank's, which would undo a PYTHONPATH in `env`.
        added = (options.env.get("PYTHONPATH") or "").split(os.pathsep)
        sys_path = [os.path.join(cwd, entry) for entry in added if entry] + list(map(_anchored, sys.path))
        environ = updated(environment.current(), options.env)
        return cls(environ, options.env, cwd, resource_limits.current(), sys_path, import_environ)

    def for_rank(self, rank: int, nprocs: int, master_port: int | None) -> RankEnvironment:
        return replace(self, environ={**self.environ, **self.rank_variables(rank, nprocs, master_port)})

    def rank_variables(self, rank: int, nprocs: int, master_port: int | None) -> dict[str, str]:
        """``master_port`` asks for torchrun's variables."""
        own: dict[str, object] = dict(zip(_IDENTITY, (rank, nprocs), strict=True))
        torchrun: dict[str, object] = {}
        if master_port is not None:
            torchrun = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": nprocs, "LOCAL_WORLD_SIZE": nprocs}
            torchrun |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": master_port}
        own |= {name: value for name, value in torchrun.items() if name not in self.env_option}
        return {name: str(value) for name, value in own.items()}

    def for_fork_server(
        self, before_tests: Mapping[str, str], kept: Mapping[str, str | None]
    ) -> RankEnvironment:
        """With the environment ``before_tests``, the option ``env`` and the variables ``kept``."""
        environ = updated(before_tests, {**kept, **self.env_option, **dict.fromkeys(_IDENTITY)})
        return replace(self, environ=environ, import_environ=None)

    def tagged(self, tag: int = 0) -> RankEnvironment:
        """With a new mark, or with that of a rank that exists."""
        tag = tag or watchdog.current.new_tag()
        return replace(self, environ={**self.environ, **process_tags.variables(tag)}, tag=tag)

    def _late_environ(self) -> dict[str, str | None]:
        """What a test has set came after the controller's imports, so it must outlast the rank's too."""
        since_import = {} if self.import_environ is None else changes_in(self.environ, self.import_environ)
        return {**since_import, **self.env_option}

    def start_message(
        self,
        name: str,
        job: bytes | None,
        fds: Sequence[int] = (),
        *,
        rank: int = 0,
        size: int = 0,
        options: Options | None = None,
        cpus: frozenset[int] | None = None,
        daemon: bool = False,
        coverage: CoverageConfig | None = None,
        is_persistent: bool = False,
        is_new: bool = True,
        may_wake_controller: bool = False,
    ) -> tuple[StartJob, list[int]]:
        """With its descriptors. A rank that inherits its job gets none, and a template no ``options``."""
        controller = multiprocessing.current_process()
        # One tracker for all, as in multiprocessing: a rank's own would unlink shared memory at its exit.
        # Newer Pythons close its descriptor in a fork, so that needs it too, but need not start one.
        tracker = system.processes.resource_tracker(start=job is not None) if is_new else None
        message = StartJob(
            name=name,
            rank=rank,
            size=size,
            cpus=cpus,
            tag=self.tag,
            environ=self.environ,
            late_environ={} if job is None else self._late_environ(),
            cwd=self.cwd,
            limits=self.limits,
            temporary_folder=system.temporary_folders.for_environment(self.environ),
            sys_path=self.sys_path,
            argv=list(sys.argv),
            authkey=bytes(controller.authkey),
            daemon=daemon,
            stop_signal=int((options or DEFAULTS).stop_signal),
            parent=(controller.name, system.getpid()),
            controller_listens=timers.listen() and may_wake_controller and system.HAS_SIGNALS,
            # A template must have no thread when it forks. It ends with its channel.
            watches_parent_death_pipe=options is not None
            and not system.processes.can_arm_parent_death_pipe(),
            job=job,
            with_tracker=tracker is not None,
            coverage=coverage,
            torch_backend=(options or DEFAULTS).torch_backend,
            is_persistent=is_persistent,
        )
        return message, [*fds] if tracker is None else [*fds, tracker]


def _anchored(entry: str) -> str:
    """An entry of sys.path that means the same folder from another working directory."""
    return os.path.abspath(entry) if not os.path.isabs(entry) and os.path.exists(entry or ".") else entry
