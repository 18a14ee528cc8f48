"""``Context``, which is the value of ``mp_context``, and the package's launch functions.

A ``Context`` is a ``multiprocessing`` context that can also launch groups of ranks. The package's
``start_processes``, ``spawn`` and ``launch`` call the methods of a context that has the package's defaults.
The first two are replacements for the functions of the same names in ``torch.multiprocessing``.

Runs in the controller.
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
    """A ``multiprocessing`` context that can also launch supervised groups of ranks.

    This is the type of the ``mp_context`` fixture, and of the result of ``get_context``. Do not create one
    yourself.

    It has ``Queue``, ``Lock``, ``Process``, ``Pool`` and the other usual members, and you can pass it to
    ``ProcessPoolExecutor``. Every process that a test starts through it has ended by the end of the test's
    teardown.
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._name = launcher.defaults.start_method

    def __repr__(self) -> str:
        return f"<mp_context {self.start_method}, nprocs={self.nprocs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Context, (self._launcher,)

    @property
    def start_method(self) -> str:
        """The default start method: ``"fork"``, ``"spawn"`` or ``"forkserver"``."""
        return self._name

    @property
    def nprocs(self) -> int:
        """The default number of ranks for a launch."""
        return self._launcher.defaults.nprocs

    @functools.cached_property
    def Process(self) -> type[BaseProcess]:
        """This context's ``multiprocessing.Process`` class. Its processes are stopped when the test ends.

        A failed assert in such a process fails the test, unless the test has read the process's ``exitcode``
        or has signalled it. The option ``children`` decides what follows from other failures.
        """
        launcher = self._launcher
        return tracked_process_class(
            launcher.defaults,
            lambda: launcher.for_this_process().scope,
            may_stop_test=launcher.own_scope is not None,
        )

    def Pool(self, *args: Any, **kwargs: Any) -> Pool:
        """Return a ``multiprocessing`` pool that is terminated when the test ends."""
        pool = super().Pool(*args, **kwargs)
        scope = self._launcher.for_this_process().scope
        if scope is not None:
            track_pool(scope, pool, self._launcher.defaults.kill_after)
        return pool

    def Queue(self, maxsize: int = 0) -> Queue[Any]:
        """Return a ``multiprocessing`` queue. Items that are left unread do not keep pytest from exiting."""
        queue = super().Queue(maxsize)
        scope = self._launcher.for_this_process().scope
        if scope is not None:
            track_queue(scope, queue)
        return queue

    def JoinableQueue(self, maxsize: int = 0) -> JoinableQueue[Any]:
        """Return a joinable queue. Items that the test leaves unread do not keep pytest from exiting."""
        queue = super().JoinableQueue(maxsize)
        scope = self._launcher.for_this_process().scope
        if scope is not None:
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
        """Start a group of ranks, and call ``fn(rank, *args, **kwargs)`` in each.

        Args:
            fn: The function to run. It may be a lambda or a closure.
            args: The positional arguments that follow the rank's number.
            nprocs: The number of ranks. The default is this context's ``nprocs``.
            join: Whether to wait for the ranks, and raise an exception if one fails. If it is false, the call
                returns as soon as the processes exist.
            daemon: Whether ``multiprocessing`` treats the ranks as daemonic processes.
            start_method: ``"fork"``, ``"spawn"`` or ``"forkserver"``. The default is this context's.
            kwargs: The keyword arguments for ``fn``.
            **options: Other options, such as ``timeout``, ``expect`` and ``env``. They override this
                context's defaults.

        Returns:
            The group. Its ``results`` are the values that ``fn`` has returned.

        Raises:
            ProcessStartException: The function or an argument cannot be pickled, or a rank cannot start.
            ProcessException: ``join`` is true, and a rank has failed or the group has timed out.
            TypeError, ValueError: An argument or an option is invalid.
        """
        options.update(nprocs=nprocs, start_method=start_method)
        return self._launcher.for_this_process().start(fn, args, kwargs, options, join=join, daemon=daemon)

    def launch(self, *roles: Role, **options: Any) -> ProcessGroup:
        """Start programs and functions in one group, and return the group once every role is ready.

        Each role starts when the roles before it are ready. Ranks are numbered across all roles, in order.
        If this raises an exception, it first stops the ranks that it has started.

        Args:
            *roles: The roles to start.
            **options: The same options as for ``start_processes``, except for ``nprocs``, ``retries``,
                ``explore`` and ``launcher``.

        Returns:
            The running group.

        Raises:
            ProcessStartException: A role cannot start, or has ended before it was ready.
            ProcessTimeoutException: A role was not ready within the timeout.
            ProcessException: An earlier role has failed while the launch was waiting for a later one.
        """
        from .roles import launch_roles

        return launch_roles(self._launcher.for_this_process(), roles, options)

    def plan(self, *roles: Role, **options: Any) -> list[PlannedRank]:
        """Show what ``launch`` would start, without starting anything.

        Args:
            *roles: The same roles as for ``launch``.
            **options: The same options as for ``launch``.

        Returns:
            For each rank, an object with the attributes ``rank``, ``role``, ``replica``, ``argv``, ``env``
            and ``cwd``.
        """
        from .roles import plan_roles

        return plan_roles(self._launcher.for_this_process(), roles, options)

    def executor(
        self,
        max_workers: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        pickler: Pickler = cloudpickle,
        job_timeout: float | None = None,
        **options: Any,
    ) -> Executor:
        """Start an ``Executor`` that uses this context's defaults.

        Args:
            max_workers: The number of workers. The default is this context's ``nprocs``.
            initializer: A function that each worker calls before its first job.
            initargs: The arguments for ``initializer``.
            pickler: An object with ``dumps`` and ``loads``, which serialises jobs and results.
            job_timeout: The seconds for which each job may run, or None for no limit.
            **options: The same options as for ``start_processes``, except for ``expect``, ``retries``,
                ``explore`` and ``launcher``.

        Returns:
            The executor, whose workers have been started.
        """
        from .executor import Executor

        # Bypass `Executor.__init__`, which would use the package's defaults.
        executor = Executor.__new__(Executor)
        executor._open(
            self._launcher.for_this_process(),
            max_workers,
            initializer,
            initargs,
            pickler,
            job_timeout,
            options,
        )
        return executor

    def free_port(self) -> int:
        """Return a free TCP port, which no other test or group gets until this test's teardown.

        Raises:
            OSError: No port could be reserved.
        """
        ports = Ports()
        scope = self._launcher.for_this_process().scope
        if scope is not None:
            scope.afterwards.append(ports.release)
        return ports.reserve()

    def assert_dead(self, pids: int | Iterable[int], within: float = 5) -> None:
        """Wait for processes to end, and fail if they do not. A zombie counts as ended.

        Args:
            pids: One process id, or several. It does not matter who started the processes.
            within: The seconds to wait.

        Raises:
            AssertionError: Some of the processes are still alive. The message shows their command lines.
        """
        from .assertions import assert_dead  # It imports psutil, which is slow to load.

        assert_dead(pids, within)

    def compare_start_times(
        self, fn: Callable[..., object], args: Iterable[Any] = (), nprocs: int | None = None, repeats: int = 1
    ) -> StartTimes:
        """Measure how long ranks take to start one after another, and how long they take in parallel.

        All the launches run without preloading.

        Args:
            fn: The function to launch, as for ``start_processes``.
            args: The positional arguments that follow the rank's number.
            nprocs: The number of ranks. The default is this context's ``nprocs``.
            repeats: How many launches of each kind to measure.

        Returns:
            An object that prints as a table. Its ``serial`` and ``parallel`` attributes are the median
            seconds, and ``speedup`` is their ratio.
        """
        return compare_start_times(self._launcher.for_this_process(), fn, args, nprocs, repeats)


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
    """Start a group of ranks, and call ``fn(rank, *args, **kwargs)`` in each.

    This works with or without pytest. By default there is no timeout and no preloading. Markers, the command
    line and the ini file do not affect it. ``spawn`` is another name for this function.

    Args:
        fn: The function to run. It may be a lambda or a closure.
        args: The positional arguments that follow the rank's number.
        nprocs: The number of ranks.
        join: Whether to wait for the ranks, and raise an exception if one fails. If it is false, the call
            returns as soon as the processes exist.
        daemon: Whether ``multiprocessing`` treats the ranks as daemonic processes.
        start_method: ``"fork"``, ``"spawn"`` or ``"forkserver"``.
        kwargs: The keyword arguments for ``fn``.
        **options: Other options, such as ``timeout``, ``expect`` and ``env``.

    Returns:
        The group. Its ``results`` are the values that ``fn`` has returned.

    Raises:
        ProcessStartException: The function or an argument cannot be pickled, or a rank cannot start.
        ProcessException: ``join`` is true, and a rank has failed or the group has timed out.
        TypeError, ValueError: An argument or an option is invalid.
    """
    return get_context().start_processes(fn, args, nprocs, join, daemon, start_method, kwargs, **options)


spawn = start_processes


def launch(*roles: Role, **options: Any) -> ProcessGroup:
    """Start programs and functions in one group, and return the group once every role is ready.

    Each role starts when the roles before it are ready. This is ``mp_context.launch`` with the defaults of
    the package's ``start_processes``, and it works with or without pytest.

    Args:
        *roles: The roles to start.
        **options: The same options as for ``start_processes``, except for ``nprocs``, ``retries``,
            ``explore`` and ``launcher``.

    Returns:
        The running group.

    Raises:
        ProcessStartException: A role cannot start, or has ended before it was ready.
        ProcessTimeoutException: A role was not ready within the timeout.
        ProcessException: An earlier role has failed while the launch was waiting for a later one.
    """
    return get_context().launch(*roles, **options)


def get_context(method: str | None = None) -> Context:
    """Return a context like ``mp_context``, with the defaults of the package's ``start_processes``.

    Args:
        method: The start method, which is ``"fork"``, ``"spawn"`` or ``"forkserver"``. None means
            ``"spawn"``.

    Returns:
        A ``multiprocessing`` context that can also launch groups.

    Raises:
        ValueError: There is no such start method.
    """
    defaults = PACKAGE_DEFAULTS.overridden({"start_method": method}, "get_context")
    return Context(Launcher(defaults))


@dataclass(frozen=True)
class StartTimes:
    """The result of ``compare_start_times``. Each time lasts until the last rank has loaded its target.

    Attributes:
        serial: The median seconds of the launches in which the ranks started one after another.
        parallel: The median seconds of the launches in which the ranks started together.
    """

    serial: float
    parallel: float

    @property
    def speedup(self) -> float:
        """How many times faster the parallel start was."""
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

    if isinstance(args, Iterator):
        args = list(args)  # Several launches read the arguments.

    def measure(parallel: bool) -> float:
        options = {"nprocs": nprocs, "parallel_start": parallel, "preload": False}
        return launcher.start(fn, args, None, options, join=True).start_seconds

    # The first launch has to start the fork server, so keep it out of both measurements.
    launcher.start(noop, (), None, {"nprocs": 1, "preload": False, "expect": None}, join=True)
    serial_times = []
    parallel_times = []
    for _ in range(repeats):
        serial_times.append(measure(parallel=False))
        parallel_times.append(measure(parallel=True))
    return StartTimes(statistics.median(serial_times), statistics.median(parallel_times))
