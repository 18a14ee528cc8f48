"""The value of ``mp_context``: a multiprocessing context that also launches groups.

The package's own launch functions. They take the place of ``torch.multiprocessing``'s.

Compares a serial start with a parallel one.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

import cloudpickle

from .._controller.stopping import StopRoutine
from .._model.options import PACKAGE_DEFAULTS
from .._system.ports import Ports
from .._util.callbacks import noop
from .launcher import Launcher
from .multiprocessing_cleanup import track_pool, track_queue, tracked_process_class
from .process_group import ProcessGroup

if TYPE_CHECKING:
    from multiprocessing.pool import Pool
    from multiprocessing.queues import JoinableQueue, Queue

    from .._rank.executor_worker import Pickler
    from .executor import Executor
    from .roles import PlannedRank, Role

__tracebackhide__ = True


class Context(BaseContext):
    """The type of ``mp_context``, and of what ``get_context`` returns. Do not create one yourself."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._name = launcher.defaults.start_method

    def __repr__(self) -> str:
        return f"<mp_context {self.start_method}, nprocs={self.nprocs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Context, (self._launcher,)

    @property
    def start_method(self) -> str:
        return self._name

    @property
    def nprocs(self) -> int:
        return self._launcher.defaults.nprocs

    @functools.cached_property
    def Process(self) -> type[BaseProcess]:
        launcher = self._launcher
        routine = StopRoutine(launcher.defaults.stop_signal, launcher.defaults.kill_after)
        return tracked_process_class(self._name, lambda: launcher.here().scope, routine)

    def Pool(self, *args: Any, **kwargs: Any) -> Pool:
        pool = super().Pool(*args, **kwargs)
        if scope := self._launcher.here().scope:
            track_pool(scope, pool, self._launcher.defaults.kill_after)
        return pool

    def Queue(self, maxsize: int = 0) -> Queue[Any]:
        queue = super().Queue(maxsize)
        if scope := self._launcher.here().scope:
            track_queue(scope, queue)
        return queue

    def JoinableQueue(self, maxsize: int = 0) -> JoinableQueue[Any]:
        queue = super().JoinableQueue(maxsize)
        if scope := self._launcher.here().scope:
            track_queue(scope, queue)
        return queue

    def start_processes(
        self,
        fn: Callable[..., object],
        args: Iterable[Any] = (),
        nprocs: int | None = None,
        join: bool = True,
        daemon: bool = False,
        start_method: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> ProcessGroup:
        """Call ``fn(rank, *args, **kwargs)`` in each rank. With ``join``, wait, and raise on a failure."""
        options.update(nprocs=nprocs, start_method=start_method)
        return self._launcher.here().start(fn, args, kwargs, options, join=join, daemon=daemon)

    def launch(self, *roles: Role, **options: Any) -> ProcessGroup:
        """Start the roles in one group, each once those before it are ready. Returns once all are."""
        from .roles import launch_roles

        return launch_roles(self._launcher.here(), roles, options)

    def plan(self, *roles: Role, **options: Any) -> list[PlannedRank]:
        """The ``argv``, ``env`` and ``cwd`` that ``launch`` would give each rank. It starts nothing."""
        from .roles import plan_roles

        return plan_roles(self._launcher.here(), roles, options)

    def executor(
        self,
        max_workers: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        pickler: Pickler = cloudpickle,
        job_timeout: float | None = None,
        **options: Any,
    ) -> Executor:
        """An ``Executor`` with this context's defaults, ``nprocs`` for ``max_workers`` among them."""
        from .executor import Executor

        executor = Executor.__new__(Executor)
        executor._open(
            self._launcher.here(), max_workers, initializer, initargs, pickler, job_timeout, options
        )
        return executor

    def free_port(self) -> int:
        """A TCP port that is free, and that no other test or group is given before this test's teardown."""
        ports = Ports()
        if scope := self._launcher.here().scope:
            scope.afterwards.append(ports.release)
        return ports.reserve()

    def assert_dead(self, pids: int | Iterable[int], within: float = 5) -> None:
        """Fail, naming them, if any of ``pids`` lives after ``within`` seconds. A zombie has ended."""
        from .assertions import assert_dead  # psutil is slow to import

        assert_dead(pids, within)

    def compare_start_times(
        self, fn: Callable[..., object], args: Iterable[Any] = (), nprocs: int | None = None, repeats: int = 1
    ) -> StartTimes:
        """Launch ``fn`` serially and in parallel, without preloading, and time both starts."""
        return compare_start_times(self._launcher.here(), fn, args, nprocs, repeats)


if TYPE_CHECKING:
    from .roles import Role


def start_processes(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int | None = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str | None = "spawn",
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> ProcessGroup:
    """Call ``fn(rank, *args, **kwargs)`` in each rank. With ``join``, wait, and raise on a failure.

    Works with or without pytest. Markers, the command line and the ini file do not apply.
    """
    return get_context().start_processes(fn, args, nprocs, join, daemon, start_method, kwargs, **options)


spawn = start_processes


def launch(*roles: Role, **options: Any) -> ProcessGroup:
    """Start the roles in one group, each once those before it are ready. Returns once all are."""
    return get_context().launch(*roles, **options)


def get_context(method: str | None = None) -> Context:
    """A multiprocessing context with the methods of ``mp_context``, and the defaults of this module."""
    return Context(Launcher(PACKAGE_DEFAULTS.overridden({"start_method": method}, "get_context")))


@dataclass(frozen=True)
class StartTimes:
    """Median seconds from a launch until its last rank had loaded the target."""

    serial: float
    parallel: float

    @property
    def speedup(self) -> float:
        return self.serial / self.parallel

    def __str__(self) -> str:
        return (
            f"serial    {self.serial:8.3f} s\n"
            f"parallel  {self.parallel:8.3f} s\n"
            f"speedup   {self.speedup:8.2f} x"
        )


def compare_start_times(
    launcher: Launcher, fn: Callable[..., object], args: Iterable[Any], nprocs: int | None, repeats: int
) -> StartTimes:
    if type(repeats) is not int or repeats < 1:
        raise ValueError(f"compare_start_times: repeats={repeats!r}: give a whole number from 1 up.")

    args = list(args) if isinstance(args, Iterator) else args

    def measure(parallel: bool) -> float:
        options = {"nprocs": nprocs, "parallel_start": parallel, "preload": False}
        return launcher.start(fn, args, None, options, join=True).start_seconds

    # The first launch starts the template, and neither side should pay for that.
    launcher.start(noop, (), None, {"nprocs": 1, "preload": False, "expect": None}, join=True)
    serial, parallel = zip(*((measure(False), measure(True)) for _ in range(repeats)), strict=True)
    return StartTimes(statistics.median(serial), statistics.median(parallel))
