"""The one function through which every group of ranks is launched.

``start_processes``, roles, ``Executor``, ``RankPool`` and rank tests differ in how they start their ranks,
which a ``LaunchPlan`` describes. ``launch`` does what they all need: it creates the group, connects it to the
collectives and the debugger, and registers it for clean-up before the first process exists.

Runs in the controller.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from .. import _host as host
from .._model.errors import ProcessException
from .._model.options import AVAILABLE_START_METHODS, Options
from .._model.verdicts import Rule
from .._system import affinity
from .._system.ports import Ports
from .._util.records import light_dataclass
from . import interrupts, open_groups, timers, watchdog
from .cleanup_scope import CleanupScope
from .collectives import CollectiveCoordinator
from .gpu_leases import Lease
from .groups import Group
from .output import LiveOutput
from .rank_environment import RankEnvironment
from .rank_handle import RankHandle
from .rank_starter import JobSpec, RankSpec, RankStarter
from .supervisor import Scheduler
from .terminal import TerminalBroker

__tracebackhide__ = True


class GroupScheduler(Scheduler, Protocol):
    """A scheduler that has not been given its group yet."""

    def attach(self, group: Group, terminal: TerminalBroker) -> None:
        """Take the group, which has no ranks yet, and the object that lends its ranks the terminal."""


@light_dataclass
class LaunchPlan:
    """The ranks of a group, and the function that starts them."""

    rank_specs: Sequence[RankSpec]
    start: Callable[[RankStarter], object]
    runs_in_background: bool = False  # The caller may do other things while the ranks run.
    can_grow: bool = False  # The caller may start more ranks later, until it calls `Group.end_launch`.


def same_job_for_all(job_spec: JobSpec, options: Options, rules: Sequence[Rule]) -> LaunchPlan:
    """Return the plan for ranks that all run one job. Raises ValueError for a wrong ``cwd`` or ``cpus``."""
    rank_env = RankEnvironment.at_launch(options, job_spec.import_environ)
    cpus_by_rank = affinity.assign_cpus(options.cpus, options.nprocs)
    rank_specs = [RankSpec(rule, cpus) for rule, cpus in zip(rules, cpus_by_rank, strict=True)]

    def start(starter: RankStarter) -> None:
        if starter.group.is_reused:
            starter.resume(job_spec, rank_env)
        else:
            starter.start(job_spec, rank_env, options.nprocs)

    return LaunchPlan(rank_specs, start, job_spec.runs_in_background)


def launch(
    plan: LaunchPlan,
    options: Options,
    live_output: LiveOutput,
    scope: CleanupScope | None,
    *,
    group_id: str | None = None,
    idle: dict[int, RankHandle] | None = None,
    ports: Ports | None = None,
    lease: Lease | None = None,
    logs_stops: bool = True,
    announces_end: bool = True,
    is_reported_elsewhere: Callable[[RankHandle], bool] | None = None,
    scheduler: GroupScheduler | None = None,
) -> Group:
    """Start a group, and return it once every rank has a process. The ranks may still be loading.

    ``scope`` closes the group at the end of its test or fixture. With None, the caller must close it.
    Persistent ranks pass their own ``idle``, ``ports`` and ``lease``, which outlast the group. A run of a
    search passes its ``scheduler``. The other keyword arguments are those of ``Group``.

    If this raises, the ranks that it has started are gone.
    """
    if options.start_method not in AVAILABLE_START_METHODS:
        raise ValueError(f"start_method={options.start_method!r}: this platform has only 'spawn'.")
    is_parallel = options.starts_in_parallel()
    # A group without a scope is a rank test's own, whose capture fixtures are in its ranks.
    is_read_by_test = scope is not None and host.current.test_reads_output()
    if is_read_by_test:
        live_output = "plain"
    elif live_output == "plain" and host.current.captures_output():
        # Captured output is kept in memory, so limit its size.
        live_output = "cut"
    is_own_lease = lease is None
    # The group's timeout begins when it is created, so wait for the GPUs before that.
    lease = lease or acquire_gpus(options)
    try:
        group = Group(
            options,
            [spec.rule for spec in plan.rank_specs],
            live_output,
            group_id=group_id,
            idle=idle,
            lease=lease if is_own_lease else None,
            logs_stops=logs_stops,
            announces_end=announces_end,
            is_reported_elsewhere=is_reported_elsewhere,
        )
    except BaseException:
        if is_own_lease:
            lease.release()
        raise
    host.current.group_launched(group)
    if is_read_by_test:
        host.current.call_before_output_is_read(group.show_new_output)
    if ports is None:
        ports = Ports()
        group.call_when_closed(ports.release)
    _connect_services(group, plan.rank_specs, ports, scheduler)
    starter = RankStarter(group, plan.rank_specs, ports, lease, is_parallel=is_parallel)

    interrupts.reset_force_kill()
    try:
        with starter.explaining_os_errors():
            watchdog.current.start()
        open_groups.add(group)
        if scope is not None:
            scope.groups.append(group)
        plan.start(starter)
        if plan.runs_in_background and not group.supervisor.all_ended():
            # Enforce the timeout even if no thread is waiting on the group when it passes.
            timers.watch(group.supervisor)
        if not plan.can_grow:
            group.end_launch()
    except BaseException as error:
        group.abort_launch(is_failure=isinstance(error, Exception))
        if isinstance(error, ProcessException) and not error.outcomes:
            error.outcomes = [record.outcome() for record in group.records]
        raise
    return group


def acquire_gpus(options: Options) -> Lease:
    """Return the lease that the options ask for. No timeout runs while this waits for the GPUs."""
    return Lease.acquire(options, open_groups.pausing_timeouts)


def _connect_services(
    group: Group, rank_specs: Sequence[RankSpec], ports: Ports, scheduler: GroupScheduler | None
) -> None:
    """Let the group's ranks use collectives and borrow the terminal, and put them under their scheduler."""
    supervisor = group.supervisor
    commands = [rank for rank, spec in enumerate(rank_specs) if spec.is_command]
    coordinator = CollectiveCoordinator(supervisor, group.options.nprocs, ports, commands)
    group.call_when_closed(coordinator.close)
    supervisor.add_listeners(coordinator.listeners, before_waiting=coordinator.fail_stuck_calls)
    terminal = TerminalBroker(supervisor, open_groups.pausing_timeouts)
    supervisor.add_listeners(terminal.listeners)
    if scheduler is not None:
        supervisor.scheduler = scheduler
        scheduler.attach(group, terminal)
