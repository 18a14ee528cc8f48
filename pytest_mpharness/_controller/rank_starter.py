"""Starts the ranks of a group: by any start method, as commands, or in ranks that rest."""

from __future__ import annotations

import contextlib
import errno
import itertools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from functools import cached_property, partial

from .. import _system as system
from .._model.errors import ProcessException, ProcessStartException
from .._model.verdicts import Rule
from .._protocol.coverage import CoverageData, CoverageMerger, current_merger
from .._protocol.messages import StartJob
from .._protocol.pickling import PickledValues
from .._rank.connection import Job
from .._rank.main import run_forked
from .._system import children, ide_debugger
from .._system.ports import Ports
from .._util.records import light_dataclass
from .._util.text import name_with_role
from . import commands, forkserver, preloading
from .groups import Group
from .rank_environment import RankEnvironment
from .rank_handle import RankHandle
from .supervisor import Listener

__tracebackhide__ = True

_BATCH = 4  # ranks that are forked in one go. Each holds twice its descriptors meanwhile

_ADVICE: dict[int | None, str] = {
    errno.EMFILE: ". A rank takes seven descriptors: raise `ulimit -n`, or launch fewer ranks",
    errno.EAGAIN: ". Raise `ulimit -u`, or launch fewer ranks",
    errno.ENOMEM: ". Free some memory, or launch fewer ranks",
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT), ". A rank's output goes to the temporary folder: free it, or set TMPDIR"
    ),
}

_launches = itertools.count()


@light_dataclass
class JobSpec:
    """What ranks run."""

    job: Job
    pickled: PickledValues  # the values inside the job
    preload: preloading.Preload | None = None
    warm: Sequence[str] = ()  # libraries that a template imports, with or without preloading
    listeners: Mapping[type, Listener] = field(default_factory=dict)
    coverage_merger: CoverageMerger | None = field(default_factory=current_merger)
    import_environ: Mapping[str, str] | None = None  # see Surroundings
    runs_in_background: bool = False  # the controller may do other things while the ranks run
    daemon: bool = False
    is_persistent: bool = False  # it is a crew's turn, and not the last
    has_world: bool = True

    @cached_property
    def pickled_job(self) -> bytes:
        return pickle.dumps(self.job, pickle.HIGHEST_PROTOCOL)


@light_dataclass
class RankSpec:
    """What is settled about a rank before it starts."""

    rule: Rule
    cpus: frozenset[int] | None = None
    role: str | None = None
    replica: int = 0
    is_command: bool = False


class RankStarter:
    """Starts the ranks of one group, in the order of their specs. ``launch`` creates it."""

    def __init__(
        self, group: Group, rank_specs: Sequence[RankSpec], ports: Ports, *, is_parallel: bool
    ) -> None:
        self.group = group
        self._supervisor = group.supervisor
        self._rank_specs = list(rank_specs)
        self._ports = ports
        self._is_parallel = is_parallel
        # Launches take turns between a fork server's two processes, so that two launches of one rank each
        # differ in their hash seed.
        self._launch_number = next(_launches)

    def add_rank_spec(self, spec: RankSpec) -> None:
        self._rank_specs.append(spec)
        self.group.add_rule(spec.rule)

    def master_port(self) -> int | None:
        with self.explaining_os_errors():
            return self._ports.master() if self.group.options.torchrun_env else None

    def start(self, job_spec: JobSpec, rank_env: RankEnvironment, count: int) -> bool:
        """The next ``count`` ranks. False if the timeout has passed, and all others are on record as late."""
        method, end = self.group.options.start_method, len(self.group.ranks) + count
        if method == "forkserver" and ide_debugger.is_attached():
            method = "spawn"  # a template cannot have the debugger's threads, and the verdict is the same
        size = _BATCH if self._is_parallel and method != "spawn" else 1
        self._take_on(job_spec)
        try:
            with self.explaining_os_errors(), contextlib.ExitStack() as stack:
                fork_server = self._fork_server(job_spec, rank_env, stack) if method == "forkserver" else None
                for first in range(end - count, end, size):
                    if not self._wait_to_start_next():
                        return False
                    self._start_batch(range(first, min(first + size, end)), job_spec, rank_env, fork_server)
        except forkserver.ForkServerTimeout as timeout:
            self._time_out_the_rest(timeout.stacks)
            return False
        if system.pipes.MAY_LOSE_SOCKETS and job_spec.pickled.fds:
            # The caller may close its copies next. One of ours would keep a peer from seeing the rank's end.
            self._supervisor.run_until(self.group.all_loaded)
        return True

    def _start_batch(
        self,
        indices: range,
        job_spec: JobSpec,
        rank_env: RankEnvironment,
        fork_server: forkserver.ForkServer | None,
    ) -> None:
        owns = {index: self._own(index, rank_env) for index in indices}
        start_messages = [
            self._start_message(index, job_spec, own, is_new=True) for index, own in owns.items()
        ]
        starter: children.Starter
        if fork_server is not None:
            starter = partial(
                fork_server.fork,
                first_process=self._launch_number + indices.start,
                deadline=self._supervisor.deadline,
            )
        elif self.group.options.start_method == "fork":
            starter = partial(map, partial(children.fork, main=partial(run_forked, job=job_spec.job)))
        else:
            [own] = owns.values()
            starter = partial(map, partial(children.spawn, environ=own.environ, cwd=own.cwd))
        try:
            tags = [own.tag for own in owns.values()]
            self._supervisor.start(starter, tags, partial(self._apply_spec, logs=not job_spec.is_persistent))
        finally:  # those that have started can be stopped only once they listen
            for rank, start_message in zip(self.group.ranks[indices.start :], start_messages, strict=False):
                rank.send(*start_message)

    def start_command(self, command: commands.Command, rank_env: RankEnvironment) -> bool:
        """As ``start``, for the next rank."""
        with self.explaining_os_errors():
            if not self._wait_to_start_next():
                return False
            own = self._own(index := len(self.group.ranks), rank_env)
            files = commands.Files(f"{self.group.id}-{index}")
            self.group.call_when_closed(files.remove)

            def prepare(rank: RankHandle) -> None:
                self._apply_spec(rank)
                rank.when_ended = files.read
                if command.prelude is None:
                    rank.record.enter("body", system.now())

            starter = partial(commands.start, command, own, files.variables, self._rank_specs[index].cpus)
            self._supervisor.start(partial(map, starter), [own.tag], prepare)
        return True

    def resume(self, job_spec: JobSpec, rank_env: RankEnvironment) -> None:
        supervisor = self._supervisor
        self._take_on(job_spec)
        for index in range(len(self._rank_specs)):
            if idle := supervisor.idle.get(index):
                with self.explaining_os_errors():
                    start_message = self._start_message(
                        index, job_spec, self._own(index, rank_env, idle.tag), is_new=False
                    )
                    supervisor.resume(index).send(*start_message)
            else:  # it has ended in an earlier turn, which has told of that
                supervisor.add_unstarted().record.record_stop("cancel", system.now())

    def _take_on(self, job_spec: JobSpec) -> None:
        self.group.keep_alive(job_spec)
        merger = job_spec.coverage_merger
        if merger is not None:
            self._supervisor.add_listeners({CoverageData: lambda rank, data: merger.add(data)})
        self._supervisor.add_listeners(job_spec.listeners)

    def _fork_server(
        self, job_spec: JobSpec, rank_env: RankEnvironment, stack: contextlib.ExitStack
    ) -> forkserver.ForkServer:
        # A template is not measured, and under `env` its imports may take branches of their own.
        preloads = self.group.options.preload and not (job_spec.coverage_merger and rank_env.env_option)
        warm = [*job_spec.warm, "coverage"] if job_spec.coverage_merger else job_spec.warm
        preload = job_spec.preload if preloads else None
        own = rank_env.rank_variables(0, self.group.options.nprocs, self.master_port())
        supervisor = self._supervisor
        timeout = supervisor.deadline - system.now()
        fork_server = preloading.acquire(rank_env, own, preload, warm, timeout, stack)
        # That may have taken several imports where a spawned rank does one, so each had the whole timeout.
        supervisor.set_deadline(system.now() + timeout)
        return fork_server

    def _wait_to_start_next(self) -> bool:
        if not self._is_parallel:
            self._supervisor.run_until(self.group.all_loaded)
        if not self._supervisor.is_past_deadline(system.now()):
            return True
        self._time_out_the_rest()
        return False

    def _own(self, index: int, rank_env: RankEnvironment, tag: int = 0) -> RankEnvironment:
        own = rank_env.for_rank(index, self.group.options.nprocs, self.master_port())
        return own.tagged(tag)

    def _start_message(
        self, index: int, job_spec: JobSpec, own: RankEnvironment, *, is_new: bool
    ) -> tuple[StartJob, list[int]]:
        options = self.group.options
        return own.start_message(
            f"Rank-{index}",
            None if options.start_method == "fork" and is_new else job_spec.pickled_job,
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
        )

    def _apply_spec(self, rank: RankHandle, *, logs: bool = True) -> None:
        """A lasting rank's files outlive the group, so the logbook copies its part at the end."""
        record, spec = rank.record, self._rank_specs[rank.record.rank]
        record.role, record.replica, record.is_command = spec.role, spec.replica, spec.is_command
        if logs and self.group.log_directory is not None:
            rank.stdout.path, rank.stderr.path = self.group.log_directory.create_rank_folder(record)

    def _time_out_the_rest(self, stacks: str = "") -> None:
        while len(self.group.ranks) < len(self._rank_specs):
            self._apply_spec(self._supervisor.add_unstarted(), logs=False)
        for record in self.group.records:
            if record.pid is None:
                record.record_stop("timeout", system.now())
                record.stacks = stacks

    @contextlib.contextmanager
    def explaining_os_errors(self) -> Iterator[None]:
        try:
            yield
        except ProcessException:
            raise
        except OSError as error:
            started = sum(rank.record.pid is not None for rank in self.group.ranks)
            index = min(started, len(self._rank_specs) - 1)
            name = name_with_role([index], self._rank_specs[index].role)
            for record in self.group.records[started:]:
                record.fault = str(error)
            message = f"{name}: could not start: {error}{_ADVICE.get(error.errno, '')}"
            raise ProcessStartException(message, index, None) from None
