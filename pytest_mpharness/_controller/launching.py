"""Starts the ranks of a group: by any start method, as commands, or in ranks that rest."""

from __future__ import annotations

import contextlib
import errno
import itertools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from functools import cached_property, partial

from .. import _host as host
from .. import _system as system
from .._model.errors import ProcessException, ProcessStartException
from .._model.options import AVAILABLE_START_METHODS, Options
from .._model.verdicts import Rule
from .._protocol.coverage import Measured, Meter, current_meter
from .._protocol.messages import Begin
from .._protocol.pickling import Parcel
from .._rank.connection import Job
from .._rank.main import run_forked
from .._system import affinity, children, ide_debugger
from .._system.ports import Ports
from .._util.records import record
from .._util.text import name_with_role
from . import commands, forkserver, interrupts, open_groups, preloading, watchdog
from .collectives import Hub
from .groups import Group
from .log_dir import Logbook
from .output import Echo
from .rank_environment import Surroundings
from .rank_handle import Rank
from .supervisor import Listener
from .terminal import Lender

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


@record
class Work:
    """What ranks run."""

    job: Job
    parcel: Parcel  # the values inside the job
    preload: preloading.Preload | None = None
    warm: Sequence[str] = ()  # libraries that a template imports, with or without preloading
    listeners: Mapping[type, Listener] = field(default_factory=dict)
    meter: Meter | None = field(default_factory=current_meter)
    import_environ: Mapping[str, str] | None = None  # see Surroundings
    is_unattended: bool = False  # the controller may do other things while the ranks run
    daemon: bool = False
    lasts: bool = False  # it is a crew's turn, and not the last
    has_world: bool = True

    @cached_property
    def pickled_job(self) -> bytes:
        return pickle.dumps(self.job, pickle.HIGHEST_PROTOCOL)


@record
class Seat:
    """What is settled about a rank before it starts."""

    rule: Rule
    cpus: frozenset[int] | None = None
    role: str | None = None
    replica: int = 0
    is_command: bool = False


def launch(
    work: Work,
    options: Options,
    rules: Sequence[Rule],
    echo: Echo,
    resting: dict[int, Rank] | None = None,
    ports: Ports | None = None,
) -> Group:
    """Returns once every rank has a process. Under a parallel start their targets may still be loading.

    ``resting`` and ``ports`` are a crew's.
    """
    surroundings = Surroundings.at_launch(options, work.import_environ)
    seats = [
        Seat(*pair) for pair in zip(rules, affinity.share_out(options.cpus, options.nprocs), strict=True)
    ]
    opening = Launch(options, seats, echo, ports)
    if resting is not None:
        opening.group.supervisor.resting = resting
    with opening.under_way():
        if resting:
            opening.resume(work, surroundings)
        else:
            opening.start(work, surroundings, options.nprocs)
    return opening.group


class Launch:
    """A group in the making. Its ranks start in the order of their seats."""

    def __init__(
        self, options: Options, seats: Sequence[Seat], echo: Echo, ports: Ports | None = None
    ) -> None:
        if options.start_method not in AVAILABLE_START_METHODS:
            raise ValueError(f"start_method={options.start_method!r}: this platform has only 'spawn'.")
        self._is_parallel = options.starts_in_parallel()
        self._seats = list(seats)
        self._first_turn = next(_launches)  # so that two launches of one rank each differ in their hash seed
        self._rules = [seat.rule for seat in seats]
        echo = "cut" if echo == "plain" and host.current.captures_output() else echo
        group = self.group = Group(options, self._rules, echo)
        self._ports = ports or Ports()
        supervisor = self._supervisor = group.supervisor
        hub = Hub(
            supervisor, options.nprocs, self._ports, [i for i, seat in enumerate(seats) if seat.is_command]
        )
        supervisor.listeners |= {
            **Lender(supervisor, open_groups.pausing_timeouts).listeners,
            **hub.listeners,
        }
        supervisor.before_waiting = hub.release_the_stranded
        group.when_closed += [hub.close] if ports else [hub.close, self._ports.release]

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        """If the block raises, the ranks that it has started are gone."""
        group = self.group
        interrupts.in_a_hurry = False
        if group.options.log_dir is not None:
            group.logbook = Logbook(group.options.log_dir, group.id, host.current.test_id())
        try:
            with self._explaining():
                watchdog.current.engage()
            open_groups.add(group)
            yield
        except BaseException as error:
            group.observed, group.has_failed_to_start = True, isinstance(error, Exception)
            group.close("cancel")
            if isinstance(error, ProcessException) and not error.outcomes:
                error.outcomes = [history.outcome() for history in group.histories]
            raise
        finally:
            group.launching = False

    def add_seat(self, seat: Seat) -> None:
        self._seats.append(seat)
        self._rules.append(seat.rule)

    def master_port(self) -> int | None:
        with self._explaining():
            return self._ports.master() if self.group.options.torchrun_env else None

    def start(self, work: Work, surroundings: Surroundings, count: int) -> bool:
        """The next ``count`` ranks. False if the timeout has passed, and all others are on record as late."""
        method, end = self.group.options.start_method, len(self.group.ranks) + count
        if method == "forkserver" and ide_debugger.is_attached():
            method = "spawn"  # a template cannot have the debugger's threads, and the verdict is the same
        size = _BATCH if self._is_parallel and method != "spawn" else 1
        self._take_on(work)
        try:
            with self._explaining(), contextlib.ExitStack() as stack:
                template = self._template(work, surroundings, stack) if method == "forkserver" else None
                for first in range(end - count, end, size):
                    if not self._wait_for_a_turn():
                        return False
                    self._start_batch(range(first, min(first + size, end)), work, surroundings, template)
        except forkserver.TemplateTimeout as timeout:
            self._time_out_the_rest(timeout.stacks)
            return False
        if system.pipes.MAY_LOSE_SOCKETS and work.parcel.fds:
            # The caller may close its copies next. One of ours would keep a peer from seeing the rank's end.
            self._supervisor.run_until(self.group.all_loaded)
        return True

    def _start_batch(
        self, indices: range, work: Work, surroundings: Surroundings, template: forkserver.Template | None
    ) -> None:
        owns = {index: self._own(index, surroundings) for index in indices}
        begins = [self._begin(index, work, own, is_new=True) for index, own in owns.items()]
        starter: children.Starter
        if template is not None:
            starter = partial(
                template.fork, first_turn=self._first_turn + indices.start, deadline=self._supervisor.deadline
            )
        elif self.group.options.start_method == "fork":
            starter = partial(map, partial(children.fork, main=partial(run_forked, job=work.job)))
        else:
            [own] = owns.values()
            starter = partial(map, partial(children.spawn, environ=own.environ, cwd=own.cwd))
        try:
            marks = [own.mark for own in owns.values()]
            self._supervisor.start(starter, marks, partial(self._seat, logs=not work.lasts))
        finally:  # those that have started can be stopped only once they listen
            for rank, begin in zip(self.group.ranks[indices.start :], begins, strict=False):
                rank.send(*begin)

    def start_command(self, command: commands.Command, surroundings: Surroundings) -> bool:
        """As ``start``, for the next rank."""
        with self._explaining():
            if not self._wait_for_a_turn():
                return False
            own = self._own(index := len(self.group.ranks), surroundings)
            files = commands.Files(f"{self.group.id}-{index}")
            self.group.when_closed.append(files.remove)

            def prepare(rank: Rank) -> None:
                self._seat(rank)
                rank.when_ended = files.read
                if command.prelude is None:
                    rank.history.enter("body", system.now())

            starter = partial(commands.start, command, own, files.variables, self._seats[index].cpus)
            self._supervisor.start(partial(map, starter), [own.mark], prepare)
        return True

    def resume(self, work: Work, surroundings: Surroundings) -> None:
        supervisor = self._supervisor
        self._take_on(work)
        self.group.is_reused = True
        for index in range(len(self._seats)):
            if resting := supervisor.resting.get(index):
                with self._explaining():
                    begin = self._begin(
                        index, work, self._own(index, surroundings, resting.mark), is_new=False
                    )
                    supervisor.resume(index).send(*begin)
            else:  # it has ended in an earlier turn, which has told of that
                supervisor.add_unstarted().history.note_stop("cancel", system.now())

    def _take_on(self, work: Work) -> None:
        self.group.keeps_alive[id(work)] = work
        if meter := work.meter:
            self._supervisor.listeners[Measured] = lambda rank, measured: meter.add(measured)
        self._supervisor.listeners.update(work.listeners)

    def _template(
        self, work: Work, surroundings: Surroundings, stack: contextlib.ExitStack
    ) -> forkserver.Template:
        # A template is not measured, and under `env` its imports may take branches of their own.
        preloads = self.group.options.preload and not (work.meter and surroundings.env_option)
        warm = [*work.warm, "coverage"] if work.meter else work.warm
        preload = work.preload if preloads else None
        own = surroundings.rank_variables(0, self.group.options.nprocs, self.master_port())
        supervisor = self._supervisor
        timeout = supervisor.deadline - system.now()
        template = preloading.acquire(surroundings, own, preload, warm, timeout, stack)
        # That may have taken several imports where a spawned rank does one, so each had the whole timeout.
        supervisor.set_deadline(system.now() + timeout)
        return template

    def _wait_for_a_turn(self) -> bool:
        if not self._is_parallel:
            self._supervisor.run_until(self.group.all_loaded)
        if not self._supervisor.is_past_deadline(system.now()):
            return True
        self._time_out_the_rest()
        return False

    def _own(self, index: int, surroundings: Surroundings, mark: int = 0) -> Surroundings:
        own = surroundings.for_rank(index, self.group.options.nprocs, self.master_port())
        return own.marked(mark)

    def _begin(self, index: int, work: Work, own: Surroundings, *, is_new: bool) -> tuple[Begin, list[int]]:
        options = self.group.options
        return own.begin(
            f"Rank-{index}",
            None if options.start_method == "fork" and is_new else work.pickled_job,
            work.parcel.fds,
            rank=index,
            size=options.nprocs if work.has_world else 0,
            options=options,
            cpus=self._seats[index].cpus,
            daemon=work.daemon,
            coverage=work.meter.plan if work.meter else None,
            lasts=work.lasts,
            is_new=is_new,
            may_ring=work.is_unattended,
        )

    def _seat(self, rank: Rank, *, logs: bool = True) -> None:
        """A lasting rank's files outlive the group, so the logbook copies its part at the end."""
        history, seat = rank.history, self._seats[rank.history.rank]
        history.role, history.replica, history.is_command = seat.role, seat.replica, seat.is_command
        if logs and self.group.logbook is not None:
            rank.stdout.path, rank.stderr.path = self.group.logbook.make_room(history)

    def _time_out_the_rest(self, stacks: str = "") -> None:
        while len(self.group.ranks) < len(self._seats):
            self._seat(self._supervisor.add_unstarted(), logs=False)
        for history in self.group.histories:
            if history.pid is None:
                history.note_stop("timeout", system.now())
                history.stacks = stacks

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ProcessException:
            raise
        except OSError as error:
            started = sum(rank.history.pid is not None for rank in self.group.ranks)
            index = min(started, len(self._seats) - 1)
            name = name_with_role([index], self._seats[index].role)
            for history in self.group.histories[started:]:
                history.fault = str(error)
            message = f"{name}: could not start: {error}{_ADVICE.get(error.errno, '')}"
            raise ProcessStartException(message, index, None) from None
