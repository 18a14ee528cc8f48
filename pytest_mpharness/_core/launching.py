"""Starts the ranks of a group, by any start method."""

from __future__ import annotations

import atexit
import contextlib
import errno
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from . import alarms, host, interruptions, processes, system, templates, warden
from .collectives import Hub
from .errors import ProcessStartException
from .groups import Group
from .link import Job
from .measuring import Measured, Meter, current_meter
from .messages import Begin
from .options import AVAILABLE_START_METHODS, Options
from .output import Echo
from .ports import Ports
from .rank_main import run_forked
from .ranks import Rank
from .supervisor import Listener
from .surroundings import Surroundings
from .terminal import Lender
from .travel import Parcel
from .verdicts import Rule

__tracebackhide__ = True

_ADVICE: dict[int | None, str] = {
    errno.EMFILE: ". A rank takes seven descriptors: raise `ulimit -n`, or launch fewer ranks",
    errno.EAGAIN: ". Raise `ulimit -u`, or launch fewer ranks",
    errno.ENOMEM: ". Free some memory, or launch fewer ranks",
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT), ". A rank's output goes to the temporary folder: free it, or set TMPDIR"
    ),
}

# Groups that may still have processes. Holding them keeps their lifelines open.
_open_groups: list[Group] = []
_exit_handler_pid: int | None = None


@dataclass(frozen=True)
class Work:
    """What to launch."""

    job: Job
    parcel: Parcel  # the values inside the job
    preload: templates.Preload | None = None
    warm: Sequence[str] = ()  # libraries that a template imports, with or without preloading
    listeners: Mapping[type, Listener] = field(default_factory=dict)
    meter: Meter | None = field(default_factory=current_meter)
    import_environ: Mapping[str, str] | None = None  # see Surroundings
    is_unattended: bool = False  # the launcher may do other things while the ranks run
    # For a crew's turn.
    lasts: bool = False
    resting: dict[int, Rank] = field(default_factory=dict)
    ports: Ports | None = None


def launch(work: Work, options: Options, rules: Sequence[Rule], echo: Echo, daemon: bool = False) -> Group:
    """Returns once every rank has a process. Under a parallel start their targets may still be loading."""
    if options.start_method not in AVAILABLE_START_METHODS:
        raise ValueError(f"start_method={options.start_method!r}: this platform has only 'spawn'.")
    parallel = options.starts_in_parallel()
    surroundings = Surroundings.at_launch(options, work.import_environ)
    group = Group(options, rules, "cut" if echo == "plain" and host.current.captures_output() else echo)
    group.keeps_alive = work
    listeners = group.supervisor.listeners
    listeners.update(Lender(group.supervisor, pausing_timeouts).listeners)
    if meter := work.meter:
        listeners[Measured] = lambda rank, measured: meter.add(measured)
    ports = work.ports or Ports()
    hub = Hub(group.supervisor, options.nprocs, ports)
    listeners.update({**hub.listeners, **work.listeners})
    group.supervisor.before_waiting, group.supervisor.resting = hub.release_the_stranded, work.resting
    group.when_closed += [hub.close] if work.ports else [hub.close, ports.release]
    interruptions.in_a_hurry = False
    try:
        warden.current.engage()
        _track(group)
        briefing = _Briefing(
            work, options, surroundings, ports.master() if options.torchrun_env else None, daemon
        )
        if work.resting:
            _resume_ranks(group, briefing)
        else:
            _start_ranks(group, briefing, parallel)
    except templates.TemplateTimeout as timeout:
        _time_out_the_rest(group, timeout.stacks)
    except BaseException as error:
        group.close("cancel")
        if not isinstance(error, OSError):
            raise
        rank = max(0, len(group.ranks) - 1)
        message = f"rank {rank}: could not start: {error}{_ADVICE.get(error.errno, '')}"
        raise ProcessStartException(message, rank, None) from None
    finally:
        group.launching = False
    return group


def poll_groups() -> None:
    """Let every group reap its ranks and act on its timeout."""
    for group in list(_open_groups):
        group.supervisor.poll()


def open_groups() -> list[Group]:
    return list(_open_groups)


def pausing_timeouts() -> contextlib.AbstractContextManager[None]:
    """Of every group: those that wait for a process at a prompt are not late either."""
    return alarms.paused(group.supervisor for group in _open_groups)


def rest() -> None:
    """End the helpers that nothing needs any more."""
    templates.retire_all()
    if all(group.is_spent() for group in _open_groups) and warden.current.is_idle():
        warden.dismiss()


@dataclass(frozen=True)
class _Briefing:
    work: Work
    options: Options
    surroundings: Surroundings
    master_port: int | None
    daemon: bool

    def of(self, rank: int, resting: Rank | None = None) -> tuple[Surroundings, Begin, list[int]]:
        work, options = self.work, self.options
        own = self.surroundings.for_rank(
            rank, options.nprocs, self.master_port, resting.mark if resting else 0
        )
        return own, *own.begin(
            f"Rank-{rank}",
            None if options.start_method == "fork" and not resting else work.job,
            work.parcel.fds,
            rank=rank,
            options=options,
            daemon=self.daemon,
            coverage=work.meter.plan if work.meter else None,
            lasts=work.lasts,
            is_new=not resting,
            may_ring=work.is_unattended,
        )


def _resume_ranks(group: Group, briefing: _Briefing) -> None:
    supervisor = group.supervisor
    for index in range(group.options.nprocs):
        if resting := supervisor.resting.get(index):
            _, begin, fds = briefing.of(index, resting)
            supervisor.resume(index).send(begin, fds)
        else:  # it has ended in an earlier turn, which has told of that
            supervisor.add_unstarted().history.note_stop("cancel", system.now())


def _start_ranks(group: Group, briefing: _Briefing, parallel: bool) -> None:
    options, supervisor, work, surroundings = (
        group.options,
        group.supervisor,
        briefing.work,
        briefing.surroundings,
    )
    method = options.start_method
    with contextlib.ExitStack() as stack:
        starter: processes.Starter
        if method == "fork":
            starter = partial(processes.fork, main=partial(run_forked, job=work.job))
        elif method == "forkserver":
            # A template is not measured, and under `env` its imports may take branches of their own.
            preload = work.preload if options.preload and not (work.meter and options.env) else None
            warm = [*work.warm, "coverage"] if work.meter else work.warm
            template = templates.acquire(surroundings, preload, warm, supervisor.deadline, stack)
            starter = partial(template.fork, deadline=supervisor.deadline)
        for rank in range(options.nprocs):
            if not parallel:
                supervisor.run_until(group.all_loaded)
            if system.now() >= supervisor.deadline:
                _time_out_the_rest(group)
                return
            own, begin, fds = briefing.of(rank)
            if method == "spawn":
                starter = partial(processes.spawn, environ=own.environ, cwd=own.cwd)
            supervisor.start(starter, begin, fds)


def _time_out_the_rest(group: Group, stacks: str = "") -> None:
    while len(group.ranks) < group.options.nprocs:
        group.supervisor.add_unstarted()
    for history in group.histories:
        if history.pid is None:
            history.note_stop("timeout", system.now())
            history.stacks = stacks


def _track(group: Group) -> None:
    global _exit_handler_pid
    if _exit_handler_pid != system.getpid():  # a forked rank starts with no exit handlers
        _exit_handler_pid = system.getpid()
        atexit.register(_close_all)  # after the warden's, and so it runs first
    for other in list(_open_groups):
        if other.is_spent():
            other.give_up_files()
            with contextlib.suppress(ValueError):  # another thread came first
                _open_groups.remove(other)
    _open_groups.append(group)


def _close_all() -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(templates.retire_all)
        for group in _open_groups:
            stack.callback(group.tell_of_leaks, may_raise=False)
            stack.callback(group.close, "cancel")


os.register_at_fork(after_in_child=_open_groups.clear)
