"""Starts the ranks of a group: by any start method, through a launcher, as commands, or from idle ranks.

A Python rank is started in two steps. The supervisor first creates its files and its process. The starter
then sends it a ``StartJob`` message, which holds its environment and, unless it was inherited, its job.

Runs in the controller.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from functools import cached_property, partial
from typing import TYPE_CHECKING

from .. import _system as system
from .._model.errors import ProcessException, ProcessStartException
from .._model.verdicts import Rule
from .._protocol.coverage import CoverageData, CoverageMerger, current_merger
from .._protocol.messages import StartJob
from .._protocol.pickling import PickledValues
from .._rank.child_hooks import EXPLORING_MODULE
from .._rank.connection import Job
from .._rank.main import run_forked
from .._system import children, ide_debugger
from .._system.ports import Ports
from .._util import unpatched
from .._util.records import light_dataclass
from .._util.text import name_with_role
from . import commands, forkserver, open_groups, preloading
from .child_monitor import ChildMonitor
from .gpu_leases import Lease
from .groups import Group
from .rank_environment import RankEnvironment, Rendezvous
from .rank_handle import RankHandle
from .supervisor import Listener

if TYPE_CHECKING:
    from .launchers.job import LauncherJob
    from .launchers.remote_process import RemoteProcess

__tracebackhide__ = True

# This many ranks are forked in one go. The number is small because the controller holds twice as many
# descriptors for a rank while it is being started.
_BATCH_SIZE = 4
_REMOTE_BATCH_SIZE = 16  # Each batch of a launcher's ranks also costs a round trip to their agents.

# These texts are appended to the message when a rank cannot be started.
_DISK_ADVICE = ". A rank's output goes to the temporary folder: free it, or set TMPDIR"
_ADVICE: dict[int | None, str] = {
    errno.EMFILE: ". A rank takes seven descriptors: raise `ulimit -n`, or launch fewer ranks",
    errno.EAGAIN: ". Raise `ulimit -u`, or launch fewer ranks",
    errno.ENOMEM: ". Free some memory, or launch fewer ranks",
    errno.ENOSPC: _DISK_ADVICE,
    errno.EDQUOT: _DISK_ADVICE,
}

_launch_counter = itertools.count()


@light_dataclass
class JobSpec:
    """A job for Python ranks, together with what the controller needs in order to run it."""

    job: Job
    pickled: PickledValues  # the values inside the job
    preload: preloading.Preload | None = None  # what a fork server should import in advance
    extra_libraries: Sequence[str] = ()  # A fork server imports these even if preloading is off.
    listeners: Mapping[type, Listener] = field(default_factory=dict)  # handlers for the job's own messages
    coverage_merger: CoverageMerger | None = field(default_factory=current_merger)
    import_environ: Mapping[str, str] | None = None  # See `RankEnvironment.import_environ`.
    runs_in_background: bool = False  # The controller may do other things while the ranks run.
    daemon: bool = False
    is_persistent: bool = False  # After this job, the ranks wait for another one instead of exiting.
    has_world: bool = True  # The ranks can use collectives. An executor's workers cannot.
    source_files: Sequence[str] = ()  # The hosts of a launcher must have the same content in these files.

    @cached_property
    def pickled_job(self) -> bytes:
        return pickle.dumps(self.job, pickle.HIGHEST_PROTOCOL)


@light_dataclass
class RankSpec:
    """The properties of one rank that are decided before it starts."""

    rule: Rule
    cpus: frozenset[int] | None = None
    role: str | None = None
    replica: int = 0
    is_command: bool = False


class RankStarter:
    """Starts the ranks of one group, in the order of their specs. ``launch`` creates it."""

    def __init__(
        self, group: Group, rank_specs: Sequence[RankSpec], ports: Ports, lease: Lease, *, is_parallel: bool
    ) -> None:
        self.group = group
        self._supervisor = group.supervisor
        self._rank_specs = list(rank_specs)
        self._ports = ports
        self._lease = lease
        self._is_parallel = is_parallel
        # Launches take turns between a fork server's two processes, so that two launches of one rank each
        # differ in their hash seed.
        self._launch_number = next(_launch_counter)

    def add_rank_spec(self, spec: RankSpec) -> None:
        """Make room in the group for one more rank, which the caller then starts."""
        self._rank_specs.append(spec)
        self.group.add_rule(spec.rule)

    def _rendezvous(self, remote: RemoteProcess | None = None) -> Rendezvous | None:
        """Return where the ranks meet, or None if the option ``torchrun_env`` is off."""
        if not self.group.options.torchrun_env:
            return None
        with self.explaining_os_errors():
            if remote is not None:
                return Rendezvous(
                    remote.job.master_port(), self.group.id, remote.job.processes[0].agent.address
                )
            return Rendezvous(self._ports.master(), self.group.id)

    def start(self, job_spec: JobSpec, rank_env: RankEnvironment, count: int) -> bool:
        """Start the job in the next ``count`` ranks. Raises ProcessStartException.

        Return False if the timeout has passed first. All ranks that have not been started, including those of
        later calls, are then recorded as timed out.
        """
        options = self.group.options
        if options.launcher is not None:
            self._start_remote(job_spec, self._with_resources(0, rank_env))
            return True
        specs = self._rank_specs[len(self.group.ranks) :][:count]
        # Libraries read the number of threads as they load, so each number needs a fork server of its own.
        for _, alike in itertools.groupby(specs, key=lambda spec: options.thread_count(spec.cpus)):
            shared_env = self._with_resources(len(self.group.ranks), rank_env)
            if not self._start_alike(job_spec, shared_env, len(list(alike))):
                return False
        return True

    def _start_alike(self, job_spec: JobSpec, rank_env: RankEnvironment, count: int) -> bool:
        """Do the work of ``start`` for ranks that have the same number of threads."""
        method = self.group.options.start_method
        end = len(self.group.ranks) + count
        if method == "forkserver" and ide_debugger.is_attached():
            # A fork server must not have the debugger's threads. `spawn` gives the same verdict.
            method = "spawn"
        batch_size = _BATCH_SIZE if self._is_parallel and method != "spawn" else 1
        self._register_job(job_spec)
        try:
            with self.explaining_os_errors(), contextlib.ExitStack() as stack:
                fork_server = (
                    self._acquire_fork_server(job_spec, rank_env, stack) if method == "forkserver" else None
                )
                for first in range(end - count, end, batch_size):
                    if not self._wait_to_start_next():
                        return False
                    indices = range(first, min(first + batch_size, end))
                    self._start_batch(indices, job_spec, rank_env, fork_server)
        except forkserver.ForkServerTimeout as timeout:
            self._time_out_unstarted_ranks(timeout.stacks)
            return False
        if system.pipes.MAY_LOSE_SOCKETS and job_spec.pickled.fds:
            # macOS may discard a socket in transit once the sender has closed it, which the caller may do
            # next. So wait until the ranks have received theirs. Keeping a duplicate open instead would stop
            # the socket's other end from seeing the rank exit.
            self._supervisor.run_until(self.group.all_loaded)
        return True

    def _start_remote(self, job_spec: JobSpec, rank_env: RankEnvironment) -> None:
        """Have the launcher start all ranks. The wait for its processes is outside every other timeout."""
        options = self.group.options
        self._register_job(job_spec)
        job: LauncherJob = unpatched.import_part(f"{__package__}.launchers.job").LauncherJob(
            options, rank_env.environ, rank_env.cwd
        )
        try:
            with self.explaining_os_errors():
                with open_groups.pausing_timeouts():
                    job.start()
                    job.wait_for_agents(job_spec.source_files)
                self.group.restart_clock()
                for first in range(0, options.nprocs, _REMOTE_BATCH_SIZE):
                    batch = enumerate(job.processes[first : first + _REMOTE_BATCH_SIZE], first)
                    envs = {
                        index: self._environment_for(index, rank_env, remote=each) for index, each in batch
                    }
                    starts = {index: env.start_request() for index, env in envs.items()}
                    self._create_ranks(envs, job_spec, partial(job.start_ranks, starts))
        except (ValueError, ProcessStartException) as error:
            job.close_unless_ranks_run()  # The report needs the launcher's exit code and last output.
            raise ProcessStartException(f"{error}\n\n{job.report()}", 0, None) from None
        finally:
            job.close_unless_ranks_run()

    def _start_batch(
        self,
        indices: range,
        job_spec: JobSpec,
        rank_env: RankEnvironment,
        fork_server: forkserver.ForkServer | None,
    ) -> None:
        """Start these ranks on this machine."""
        envs = {index: self._environment_for(index, rank_env) for index in indices}
        # A starter creates one process for each ChildFiles in a list. `map` does that lazily, so the
        # supervisor still gets the earlier processes if a later one fails.
        starter: children.Starter
        if fork_server is not None:
            starter = partial(
                fork_server.fork,
                first_process=self._launch_number + indices.start,
                deadline=self._supervisor.deadline,
            )
        elif self.group.options.start_method == "fork":
            rank_main = partial(run_forked, job=job_spec.job)
            fork_one = partial(children.fork, main=rank_main)
            starter = partial(map, fork_one)
        else:
            env = envs[indices.start]  # Under spawn, a batch has only one rank.
            spawn_one = partial(children.spawn, environ=env.environ, cwd=env.cwd)
            starter = partial(map, spawn_one)
        self._create_ranks(envs, job_spec, starter)

    def _create_ranks(
        self, envs: Mapping[int, RankEnvironment], job_spec: JobSpec, starter: children.Starter
    ) -> None:
        """Create the process of each rank in ``envs``, and send it its start message."""
        start_messages = [
            self._start_message(index, job_spec, env, is_new=True) for index, env in envs.items()
        ]

        def prepare(rank: RankHandle) -> None:
            env = envs[rank.record.rank]
            self._apply_spec(rank, writes_to_log_dir=not job_spec.is_persistent)
            rank.children = ChildMonitor(env.children_folder, self.group.options.children, env.remote)
            if env.remote is not None:
                rank.set_remote(env.remote)

        try:
            self._supervisor.start(starter, [env.tag for env in envs.values()], prepare)
        finally:
            # Send the messages even after an error. A rank answers a stop request only once it has its start
            # message.
            for rank, (message, fds) in zip(self.group.ranks[min(envs) :], start_messages, strict=False):
                rank.send(message, fds)

    def start_command(self, command: commands.Command, rank_env: RankEnvironment) -> bool:
        """Start a command as the next rank. Return False if the timeout has passed, as ``start`` does."""
        with self.explaining_os_errors():
            if not self._wait_to_start_next():
                return False
            index = len(self.group.ranks)
            env = self._environment_for(index, self._with_resources(index, rank_env))
            files = commands.ResultFiles(f"{self.group.id}-{index}")
            self.group.call_when_closed(files.remove)

            def prepare(rank: RankHandle) -> None:
                self._apply_spec(rank)
                rank.when_ended = files.read
                if command.prelude is None:
                    rank.record.enter("body", system.now())

            start_one = partial(commands.start, command, env, files.variables, self._rank_specs[index].cpus)
            self._supervisor.start(partial(map, start_one), [env.tag], prepare)
        return True

    def resume(self, job_spec: JobSpec, rank_env: RankEnvironment) -> None:
        """Start the job in the group's idle persistent ranks."""
        supervisor = self._supervisor
        self._register_job(job_spec)
        for index in range(len(self._rank_specs)):
            idle_rank = supervisor.idle.get(index)
            if idle_rank is not None:
                with self.explaining_os_errors():
                    env = self._environment_for(index, self._with_resources(index, rank_env), idle_rank)
                    message, fds = self._start_message(index, job_spec, env, is_new=False)
                    supervisor.resume(index).send(message, fds)
            else:
                # This rank has ended during an earlier job, whose group has reported that. Record it as
                # cancelled, so that it does not fail this job too.
                placeholder = supervisor.add_unstarted()
                placeholder.record.record_stop("cancel", system.now())

    def _register_job(self, job_spec: JobSpec) -> None:
        """Keep the job's values alive while the ranks run, and listen for the job's messages."""
        self.group.keep_alive(job_spec)
        merger = job_spec.coverage_merger
        if merger is not None:
            self._supervisor.add_listeners({CoverageData: lambda rank, data: merger.add(data)})
        self._supervisor.add_listeners(job_spec.listeners)

    def _acquire_fork_server(
        self, job_spec: JobSpec, rank_env: RankEnvironment, stack: contextlib.ExitStack
    ) -> forkserver.ForkServer:
        """Return the fork server for this job. It is kept running until ``stack`` closes."""
        preload = job_spec.preload if self.group.options.preload else None
        extra_libraries = job_spec.extra_libraries
        if self._supervisor.scheduler is not None:
            extra_libraries = [*extra_libraries, EXPLORING_MODULE]
        if job_spec.coverage_merger:
            extra_libraries = [*extra_libraries, "coverage"]
            # Coverage is not measured in a fork server. With `env`, the imports may take branches that they
            # did not take in the controller, so the ranks must run them.
            if rank_env.env_option:
                preload = None
        rank_variables = rank_env.rank_variables(0, self.group.options.nprocs, self._rendezvous())
        supervisor = self._supervisor
        timeout = supervisor.deadline - system.now()
        fork_server = preloading.acquire(rank_env, rank_variables, preload, extra_libraries, timeout, stack)
        # Preloading may have run an import several times where a spawned rank runs it once. So each attempt
        # had the whole timeout, and the time that they took does not count against the ranks.
        supervisor.set_deadline(system.now() + timeout)
        return fork_server

    def _wait_to_start_next(self) -> bool:
        """Wait until the next rank may start. If the timeout has passed, record that and return False."""
        if not self._is_parallel:
            self._supervisor.run_until(self.group.all_loaded)
        if not self._supervisor.is_past_deadline(system.now()):
            return True
        self._time_out_unstarted_ranks()
        return False

    def _with_resources(self, index: int, rank_env: RankEnvironment) -> RankEnvironment:
        """Return the environment with the variables that give this rank its threads and its GPUs."""
        with_threads = rank_env.with_threads(self.group.options, self._rank_specs[index].cpus)
        return with_threads.with_defaults(self._lease.variables)

    def _environment_for(
        self,
        index: int,
        rank_env: RankEnvironment,
        idle: RankHandle | None = None,
        remote: RemoteProcess | None = None,
    ) -> RankEnvironment:
        """Return one rank's environment. An ``idle`` rank keeps its tag, children's folder and host."""
        remote = remote if idle is None else idle.remote
        if remote is not None:
            rank_env = rank_env.on_host_of(remote)
        env = rank_env.for_rank(index, self.group.options.nprocs, self._rendezvous(remote))
        if idle is None:
            return env.tagged()
        assert idle.children is not None
        return env.tagged(idle.tag, idle.children.folder)

    def _start_message(
        self, index: int, job_spec: JobSpec, env: RankEnvironment, *, is_new: bool
    ) -> tuple[StartJob, list[int]]:
        options = self.group.options
        scheduler = self._supervisor.scheduler
        inherits_job = options.start_method == "fork" and is_new
        return env.start_message(
            f"Rank-{index}",
            None if inherits_job else job_spec.pickled_job,
            job_spec.pickled.fds,
            rank=index,
            size=options.nprocs if job_spec.has_world else 0,
            options=options,
            cpus=self._rank_specs[index].cpus,
            daemon=job_spec.daemon,
            coverage=job_spec.coverage_merger.config if job_spec.coverage_merger else None,
            is_persistent=job_spec.is_persistent,
            is_new=is_new,
            may_wake_controller=job_spec.runs_in_background,
            explore="off" if scheduler is None else scheduler.rank_setting,
        )

    def _apply_spec(self, rank: RankHandle, *, writes_to_log_dir: bool = True) -> None:
        """Copy the rank's spec to its record, and direct its output to the log directory if there is one.

        Pass ``writes_to_log_dir=False`` for a persistent rank. Its output files outlive the group, so the log
        directory copies this job's part of them at the end.
        """
        record = rank.record
        spec = self._rank_specs[record.rank]
        record.role = spec.role
        record.replica = spec.replica
        record.is_command = spec.is_command
        if writes_to_log_dir and self.group.log_directory is not None:
            rank.stdout.path, rank.stderr.path = self.group.log_directory.create_rank_folder(record)

    def _time_out_unstarted_ranks(self, stacks: str = "") -> None:
        """Record every rank that has no process as timed out. ``stacks`` are those of a stuck fork server."""
        while len(self.group.ranks) < len(self._rank_specs):
            self._apply_spec(self._supervisor.add_unstarted(), writes_to_log_dir=False)
        for record in self.group.records:
            if record.pid is None:
                record.record_stop("timeout", system.now())
                record.stacks = stacks

    @contextlib.contextmanager
    def explaining_os_errors(self) -> Iterator[None]:
        """Turn an OSError in the block into a ProcessStartException that names the rank and gives advice."""
        try:
            yield
        except ProcessException:
            raise
        except OSError as error:
            started = len([rank for rank in self.group.ranks if rank.record.pid is not None])
            index = min(started, len(self._rank_specs) - 1)
            name = name_with_role([index], self._rank_specs[index].role)
            for record in self.group.records[started:]:
                record.fault = str(error)
            message = f"{name}: could not start: {error}{_ADVICE.get(error.errno, '')}"
            raise ProcessStartException(message, index, None) from None
