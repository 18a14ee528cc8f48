"""An executor whose workers may crash."""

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
from .._protocol.pickling import PickledValues, Unsendable
from .._rank.executor_worker import Pickler, serve
from .._util.callbacks import noop
from .._util.unpatched import os
from .executor_dispatcher import Dispatcher, Submission
from .launcher import Launcher, check_target, reject_retries

__tracebackhide__ = True

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Its workers start at once. A crash, a timeout or a result that cannot travel fails that future alone.

    The options and their defaults are those of the package's ``start_processes``.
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
        if scope := launcher.scope:
            scope.launches += 1
        options = replace(launcher.defaults.overridden(given, "Executor"), expect=None)
        reject_retries(given, "Executor")
        if given.get("expect") is not None:
            raise TypeError("Executor: expect does not apply. A future has its job's exception.")
        if max_workers is not None:
            size = check_option("nprocs", max_workers, f"Executor: max_workers={max_workers!r}")
            options = replace(options, nprocs=size)
        job_timeout = check_option("timeout", job_timeout, f"Executor: job_timeout={job_timeout!r}")
        check_target(noop if initializer is None else initializer, initargs, "Executor")
        if not all(callable(getattr(pickler, name, None)) for name in ("dumps", "loads")):
            raise TypeError(f"Executor: pickler={pickler!r}: give an object that has dumps and loads.")

        self._pickler = None if pickler is cloudpickle else pickler
        self._max_workers = options.nprocs  # which libraries read, as of the standard executors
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
        """Pickles the job now. If that fails, so does the future."""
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
            if dispatcher.broken is not None:
                raise type(dispatcher.broken)(*dispatcher.broken.args) from dispatcher.broken.__cause__
            if dispatcher.is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if job is not None:
                dispatcher.add(job)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        dispatcher = self._dispatcher
        if self._pid != system.getpid():
            return
        dispatcher.shut_down(cancel=cancel_futures)
        if not wait or threading.current_thread() is dispatcher.thread:
            return
        try:
            dispatcher.thread.join()
        finally:
            atexit.unregister(self.shutdown)
            self._group.close()
        self._group.raise_unobserved_error()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Ctrl-C and the test's timeout do not wait for jobs."""
        if kind is not None and not issubclass(kind, Exception):
            self._group.cancel()
        self.shutdown()

    def _pack(
        self, fn: Callable[..., object], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> PickledValues:
        if self._pickler is not None:
            modules = Modules.locate([getattr(fn, "__module__", None) or ""])
            return PickledValues(None, self._pickler.dumps((fn, args, kwargs)), modules)
        try:
            return PickledValues.pack({"the job": (fn, args, kwargs)}, "spawn")
        except Unsendable as error:
            hint = " Under fork, give queues and locks through initargs." if error.advice else ""
            message = f"the job cannot be sent to a worker: {error.explanation}.{hint}"
            raise CannotPickle(message, 0, None) from None
