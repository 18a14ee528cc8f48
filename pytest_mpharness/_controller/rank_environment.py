"""Captures the state that a rank takes over from its controller, and builds the rank's start message.

That state is the environment variables, the working directory, the resource limits and the import path. It is
captured at each launch and sent to the rank, because a fork server or a persistent rank was started earlier
and would otherwise have stale values.

Runs in the controller.
"""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from .. import _host as host
from .. import _system as system
from .._model.option_table import AUTOMATIC, DEFAULTS
from .._model.options import Options
from .._protocol.coverage import CoverageConfig
from .._protocol.messages import ExploreSetting, StartJob
from .._rank import child_hooks, connection
from .._system import children, environment, process_tags, resource_limits
from .._system.environment import changes_in, updated
from .._system.resource_limits import Limits
from .._util.records import light_dataclass
from .._util.unpatched import os
from . import outer_job, timers, watchdog

if TYPE_CHECKING:
    from .._protocol.launcher_messages import StartRank
    from .launchers.remote_process import RemoteProcess

__tracebackhide__ = True

_IDENTITY_VARIABLES = ("MP_RANK", "MP_WORLD_SIZE")
_THREADS_VARIABLE = "OMP_NUM_THREADS"


class Rendezvous(NamedTuple):
    """What the ranks of a group with the option ``torchrun_env`` use to find each other."""

    port: int
    run_id: str
    address: str = "127.0.0.1"


@light_dataclass
class RankEnvironment:
    """The state in which a rank starts a job. The methods return changed copies."""

    environ: dict[str, str]  # all of the rank's environment variables
    env_option: Mapping[str, str | None]  # the option `env`, in which None removes a variable
    cwd: str
    limits: Limits
    sys_path: list[str]
    # These are the controller's variables after its imports and before any test, if they are known.
    import_environ: Mapping[str, str] | None
    threads: int | None = None  # the value that `with_threads` has set
    tag: int = 0  # the process tag, which `tagged` sets
    children_folder: str = ""  # where the rank's descendants report, which `tagged` also sets
    remote: RemoteProcess | None = None  # the agent that runs the rank, which `on_host_of` sets

    @classmethod
    def at_launch(cls, options: Options, import_environ: Mapping[str, str] | None) -> RankEnvironment:
        """Return the result of ``as_asked``, but raise ValueError if its working directory does not exist."""
        rank_env = cls.as_asked(options, import_environ)
        if not os.path.isdir(rank_env.cwd):
            raise ValueError(f"cwd={options.cwd!r}: there is no folder {rank_env.cwd}.")
        return rank_env

    @classmethod
    def as_asked(
        cls, options: Options, import_environ: Mapping[str, str] | None, own_path: Sequence[str] | None = None
    ) -> RankEnvironment:
        """Return this process's current state, with the options ``cwd`` and ``env`` applied.

        The variables of an outer job are left out. ``own_path`` is used in place of ``sys.path``.
        """
        cwd = os.path.abspath(options.cwd or ".")
        # The rank replaces its sys.path with this list, so a PYTHONPATH in `env` works only if it is added
        # here.
        python_path = options.env.get("PYTHONPATH") or ""
        sys_path = [os.path.join(cwd, entry) for entry in python_path.split(os.pathsep) if entry]
        sys_path += [_absolute_path_entry(entry) for entry in own_path or sys.path]
        current = environment.current()
        removed = outer_job.variables_to_remove(current, options.env)
        if removed and import_environ is not None:
            import_environ = updated(import_environ, removed)
        environ = updated(current, {**removed, **options.env})
        return cls(environ, options.env, cwd, resource_limits.current(), sys_path, import_environ)

    def with_threads(self, options: Options, cpus: frozenset[int] | None) -> RankEnvironment:
        """Return a copy that limits the threads of a rank on these CPUs, unless the user has set a limit."""
        count = options.thread_count(cpus)
        if count is None or _THREADS_VARIABLE in self.env_option:
            return self
        current = self.environ.get(_THREADS_VARIABLE)
        # If this controller is a rank itself, the value may come from the harness and not from the user.
        own_count = None if connection.current is None else connection.current.start_message.threads
        if not current or current in (str(own_count), str(count)):
            return replace(self, environ={**self.environ, _THREADS_VARIABLE: str(count)}, threads=count)
        if options.threads != AUTOMATIC:
            host.current.note(f"threads={count} has no effect, because {_THREADS_VARIABLE}={current} is set.")
        return self

    def with_defaults(self, variables: Mapping[str, str]) -> RankEnvironment:
        """Return a copy that includes the variables, except those that the option ``env`` names."""
        added = {name: value for name, value in variables.items() if name not in self.env_option}
        return replace(self, environ={**self.environ, **added}) if added else self

    def on_host_of(self, remote: RemoteProcess) -> RankEnvironment:
        """Return a copy for the rank of this agent.

        The variables that the launcher or the host has set replace the controller's, except for those that a
        test has set. The limits stay those of the host, where they may allow for other hardware.
        """
        environ = updated({**self.environ, **remote.engine_variables}, self._late_environ())
        limits = {**remote.limits, "umask": self.limits["umask"]}
        moved = replace(self, environ=environ, limits=limits, remote=remote)
        if self.threads is not None and _THREADS_VARIABLE in remote.engine_variables:
            environ[_THREADS_VARIABLE] = remote.engine_variables[_THREADS_VARIABLE]  # The user has set it.
            return replace(moved, threads=None)
        return moved

    def for_rank(self, rank: int, nprocs: int, rendezvous: Rendezvous | None) -> RankEnvironment:
        """Return a copy that includes the variables of one rank."""
        return replace(self, environ={**self.environ, **self.rank_variables(rank, nprocs, rendezvous)})

    def rank_variables(self, rank: int, nprocs: int, rendezvous: Rendezvous | None) -> dict[str, str]:
        """Return the variables that tell a rank its number and the size of its group.

        With a ``rendezvous``, torchrun's variables are included, except those that the option ``env`` names.
        """
        variables: dict[str, object] = dict(zip(_IDENTITY_VARIABLES, (rank, nprocs), strict=True))
        if rendezvous is not None:
            torchrun = self._torchrun_variables(rank, nprocs, rendezvous)
            variables |= {name: value for name, value in torchrun.items() if name not in self.env_option}
        return {name: str(value) for name, value in variables.items()}

    def _torchrun_variables(self, rank: int, nprocs: int, rendezvous: Rendezvous) -> dict[str, object]:
        """Return what torchrun sets for a worker. To torchrun, a "group" is the workers of one machine."""
        place = None if self.remote is None else self.remote.place
        return {
            "RANK": rank,
            "LOCAL_RANK": place.local_rank if place else rank,
            "ROLE_RANK": rank,
            "GROUP_RANK": place.host_number if place else 0,
            "WORLD_SIZE": nprocs,
            "LOCAL_WORLD_SIZE": place.local_size if place else nprocs,
            "ROLE_WORLD_SIZE": nprocs,
            "GROUP_WORLD_SIZE": place.host_count if place else 1,
            "ROLE_NAME": "default",
            "MASTER_ADDR": rendezvous.address,
            "MASTER_PORT": rendezvous.port,
            "TORCHELASTIC_RUN_ID": rendezvous.run_id,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            # There is no agent, so rank 0 must run the store itself.
            "TORCHELASTIC_USE_AGENT_STORE": False,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": self.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        }

    def for_fork_server(
        self, before_tests: Mapping[str, str], kept: Mapping[str, str | None]
    ) -> RankEnvironment:
        """Return a copy for a fork server, whose variables are ``before_tests`` plus ``kept`` and ``env``.

        The variables that identify a rank are removed. The controller has them if it is a rank itself.
        """
        removed = dict.fromkeys(_IDENTITY_VARIABLES, None)
        environ = updated(before_tests, {**kept, **self.env_option, **removed})
        return replace(self, environ=environ, import_environ=None, threads=None)

    def tagged(self, tag: int = 0, children_folder: str = "") -> RankEnvironment:
        """Return a copy with a process tag and a folder for children. Both are new unless given."""
        tag = tag or watchdog.current.new_tag()
        children_folder = children_folder or watchdog.current.new_children_folder()
        if self.remote is not None:
            children_folder = os.path.join(
                self.remote.agent.temporary_folder, os.path.basename(children_folder)
            )
        environ = {**self.environ, **process_tags.variables(tag)}
        return replace(self, environ=environ, tag=tag, children_folder=children_folder)

    def _late_environ(self) -> dict[str, str | None]:
        """Return the variables that the rank sets again once it has loaded its target.

        In the controller, a test's changes came after the imports, and so override what those have set. They
        must override the rank's imports too, and so must the option ``env``.
        """
        since_import = {} if self.import_environ is None else changes_in(self.environ, self.import_environ)
        return {**since_import, **self.env_option}

    def start_request(self) -> StartRank:
        """Return the request with which an agent starts the process of this rank."""
        from .._protocol.launcher_messages import StartRank

        flags = children.interpreter_flags()
        return StartRank(self.environ, self.cwd, flags, self.sys_path, self.tag, self.children_folder)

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
        explore: ExploreSetting = "off",
    ) -> tuple[StartJob, list[int]]:
        """Return the message that starts a job in a rank, and the descriptors to send with it.

        Most arguments are copied to the fields of ``StartJob`` with the same names.

        Args:
            job: The pickled job, or None for a forked rank that has inherited its job.
            fds: The descriptors that the pickled job refers to.
            options: The options of the launch, or None for a fork server.
            is_new: False for a persistent rank that has already run a job.
            may_wake_controller: Whether the rank may signal the controller to get a request answered.
        """
        controller = multiprocessing.current_process()
        # All ranks share the controller's resource tracker, as in multiprocessing. A rank's own tracker would
        # unlink shared memory when the rank exits. Newer Pythons close the tracker's descriptor in a forked
        # child, so a `fork` rank needs it too, but no tracker is started just for that rank.
        remote = self.remote
        tracker = system.processes.resource_tracker(start=job is not None) if is_new and not remote else None
        message = StartJob(
            name=name,
            rank=rank,
            size=size,
            cpus=cpus,
            threads=self.threads,
            tag=self.tag,
            environ=self.environ,
            late_environ={} if job is None else self._late_environ(),
            cwd=self.cwd,
            limits=self.limits,
            temporary_folder=None if remote else system.temporary_folders.for_environment(self.environ),
            sys_path=self.sys_path,
            argv=list(sys.argv),
            authkey=bytes(controller.authkey),
            daemon=daemon,
            stop_signal=int((options or DEFAULTS).stop_signal),
            parent=(controller.name, remote.agent.pid if remote else system.getpid()),
            may_wake_controller=timers.listen() and may_wake_controller and system.HAS_SIGNALS,
            # A fork server must have no thread when it forks, so it does not watch the pipe. It exits when
            # its channel closes.
            watches_parent_death_pipe=options is not None
            and not system.processes.can_arm_parent_death_pipe(),
            job=job,
            with_tracker=tracker is not None,
            coverage=coverage,
            children_folder=self.children_folder,
            is_rank=options is not None,
            is_nested=child_hooks.reports_all_children(),
            torch_backend=(options or DEFAULTS).torch_backend,
            is_persistent=is_persistent,
            explore=explore,
            remote=remote.describe_host() if remote else None,
        )
        all_fds = list(fds)
        if tracker is not None:
            all_fds.append(tracker)
        return message, all_fds


def _absolute_path_entry(entry: str) -> str:
    """Return a form of the ``sys.path`` entry that means the same from any working directory."""
    if not os.path.isabs(entry) and os.path.exists(entry or "."):
        return os.path.abspath(entry)
    return entry
