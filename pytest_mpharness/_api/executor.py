"""``Executor``, a process pool in which a crash fails only one future. Runs in the controller.

This module checks the arguments and pickles the jobs. The thread in ``executor_dispatcher`` hands the jobs to
the workers, which run the loop in ``_rank/executor_worker.py``.
"""

from __future__ import annotations

import atexit
import concurrent.futures
import pickle
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

import cloudpickle

from .. import _system as system
from .._model.errors import CannotPickle
from .._model.options import PACKAGE_DEFAULTS, check_option
from .._protocol.imports import Modules
from .._protocol.pickling import PackError, PickledValues
from .._rank.executor_worker import Pickler, serve
from .._util.callbacks import noop
from .._util.unpatched import os
from .executor_dispatcher import Dispatcher, Submission
from .launcher import Launcher, check_target, reject_blocking_options

__tracebackhide__ = True

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """A ``concurrent.futures.Executor`` whose worker processes may crash without breaking it.

    If a job crashes its worker, runs for too long, or returns a result that cannot be pickled, only the
    future of that job fails, and the worker is replaced. The workers start immediately.

    Args:
        max_workers: The number of workers. The default is the number of CPUs.
        initializer: A function that each worker calls before its first job. If it fails, all futures and
            all later calls fail with ``BrokenProcessPool``.
        initargs: The arguments for ``initializer``. Under ``fork``, pass queues and locks here.
        pickler: An object with ``dumps`` and ``loads``, which serialises jobs and results.
        job_timeout: The seconds for which each job may run, or None for no limit.
        **options: The same options as for the package's ``start_processes``, with the same defaults, except
            for ``expect``, ``retries``, ``explore`` and ``launcher``. ``timeout`` limits how long a worker
            may take to start and to exit.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        pickler: Pickler = cloudpickle,
        job_timeout: float | None = None,
        **options: Any,
    ) -> None:
        launcher = Launcher(replace(PACKAGE_DEFAULTS, nprocs=os.cpu_count() or 1))
        self._open(launcher, max_workers, initializer, initargs, pickler, job_timeout, options)

    def _open(
        self,
        launcher: Launcher,
        max_workers: int | None,
        initializer: Callable[..., object] | None,
        initargs: Iterable[Any],
        pickler: Pickler,
        job_timeout: float | None,
        given: Mapping[str, object],
    ) -> None:
        """Check the arguments and start the workers. ``Context.executor`` calls this with its launcher."""
        scope = launcher.scope
        if scope is not None:
            scope.launches += 1
        options = replace(launcher.defaults.overridden(given, "Executor"), expect=None)
        options = options.without_launcher(given, "Executor")
        reject_blocking_options(given, "Executor")
        if given.get("expect") is not None:
            raise TypeError("Executor: expect does not apply. A future has its job's exception.")
        if max_workers is not None:
            size = check_option("nprocs", max_workers, f"Executor: max_workers={max_workers!r}")
            options = replace(options, nprocs=size)
        job_timeout = check_option("timeout", job_timeout, f"Executor: job_timeout={job_timeout!r}")
        check_target(noop if initializer is None else initializer, initargs, "Executor")
        if not all(callable(getattr(pickler, name, None)) for name in ("dumps", "loads")):
            raise TypeError(f"Executor: pickler={pickler!r}: give an object that has dumps and loads.")

        # None selects the harness's own pickling, which is built on cloudpickle.
        self._pickler = None if pickler is cloudpickle else pickler
        # The standard executors have this private attribute, and some libraries read it.
        self._max_workers = options.nprocs
        self._pid = system.getpid()
        job_spec = launcher.job_spec(serve, (self._pickler, initializer, *initargs), {}, options)
        loads = pickle.loads if self._pickler is None else pickler.loads
        self._dispatcher = Dispatcher(job_spec, options, launcher.live_output, scope, loads, job_timeout)
        self._group = self._dispatcher.group
        atexit.register(self.shutdown)
        if scope is not None:
            scope.cleanups.append(self.shutdown)

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        """Schedule ``fn(*args, **kwargs)`` to run in a worker.

        The job is pickled immediately. If that fails, the future gets the exception.

        Args:
            fn: The function to run. It may be a lambda or a closure.
            *args: The positional arguments for ``fn``.
            **kwargs: The keyword arguments for ``fn``.

        Returns:
            The job's future. It fails with ``ProcessExitedException`` if the worker dies, and with
            ``ProcessTimeoutException`` if the job runs for ``job_timeout`` seconds.

        Raises:
            BrokenProcessPool: A worker has failed to start, or the workers have been stopped.
            RuntimeError: The executor has been shut down, or was created by another process.
        """
        dispatcher = self._dispatcher
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        if self._pid != system.getpid():
            raise RuntimeError("only the process that made an Executor can use it")
        job = None
        try:
            job = Submission(future, self._pack(fn, args, kwargs))
        except Exception as error:
            future.set_exception(error)
        with dispatcher.lock:
            broken = dispatcher.broken
            if broken is not None:
                # Raise a copy, so that the exception that the futures share does not collect tracebacks.
                raise type(broken)(*broken.args) from broken.__cause__
            if dispatcher.is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if job is not None:
                dispatcher.add(job)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accept no more jobs, and let the workers exit when they have run the jobs that were submitted.

        Args:
            wait: Whether to wait until all futures are done and the workers have exited.
            cancel_futures: Whether to cancel the jobs that have not started.

        Raises:
            ProcessException: ``wait`` is true, and a worker has crashed while it was exiting, or has leaked
                a process under ``leaks="fail"``.
        """
        dispatcher = self._dispatcher
        if self._pid != system.getpid():
            return
        dispatcher.shut_down(cancel=cancel_futures)
        # A future's callback runs in the dispatcher's thread, which cannot wait for itself.
        if not wait or threading.current_thread() is dispatcher.thread:
            return
        try:
            dispatcher.thread.join()
        finally:
            atexit.unregister(self.shutdown)
            self._group.close()
        self._group.raise_unobserved_error()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Shut down and wait for the jobs. After Ctrl-C or the test's timeout, stop the workers instead."""
        if kind is not None and not issubclass(kind, Exception):
            self._group.cancel()
        self.shutdown()

    def _pack(
        self, fn: Callable[..., object], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> PickledValues:
        """Pickle a job, and record where a worker can find the modules that it needs."""
        if self._pickler is not None:
            modules = Modules.locate([getattr(fn, "__module__", None) or ""])
            return PickledValues(None, self._pickler.dumps((fn, args, kwargs)), modules)
        try:
            # The workers already exist and cannot inherit the job, so always pickle it as for spawn.
            return PickledValues.pack({"the job": (fn, args, kwargs)}, "spawn")
        except PackError as error:
            hint = " Under fork, give queues and locks through initargs." if error.advice else ""
            message = f"the job cannot be sent to a worker: {error.explanation}.{hint}"
            raise CannotPickle(message, 0, None) from None
