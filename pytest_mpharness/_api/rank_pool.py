"""``RankPool``, which keeps ranks alive to run one function after another. Runs in the controller.

The pool is built on ``PersistentRanks``. Its start, each call of ``run`` and its shutdown are each one job,
with a group of its own.
"""

from __future__ import annotations

import atexit
import contextlib
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from .. import _system as system
from .._controller import cleanup_scope
from .._controller.persistent_ranks import PersistentRanks
from .._controller.rank_starter import JobSpec
from .._model.errors import ProcessException
from .._model.options import PACKAGE_DEFAULTS, Options
from .._model.verdicts import Rule
from .._rank.connection import rank_connection
from .._util.callbacks import call_with_or_without, noop
from .launcher import Launcher, call_with_retries, check_target, reject_explore
from .process_group import process_group_of

__tracebackhide__ = True


class RankPool:
    """A set of ranks that stay alive, and run one function after another.

    The ranks start immediately. The pool closes at the end of its ``with`` block, at the end of the test or
    fixture that created it, or when the program exits.

    Args:
        nprocs: The number of ranks.
        initializer: A function that each rank calls once, when it starts. If it requires an argument, it
            receives the rank's number. Its changes to the environment and the working directory last.
        **options: The same options as for the package's ``start_processes``, with the same defaults.

    Raises:
        ProcessException: A rank cannot start, or the initializer has failed.
    """

    def __init__(self, nprocs: int, initializer: Callable[..., object] | None = None, **options: Any) -> None:
        self._options = PACKAGE_DEFAULTS.overridden({**options, "nprocs": nprocs}, "RankPool").for_launcher(
            "RankPool"
        )
        reject_explore(options, "RankPool")
        self._rules = [Rule(expectation) for expectation in self._options.expectations("RankPool")]
        if initializer is not None:
            check_target(initializer, (), "RankPool")
        self._initializer = initializer
        self._ranks = PersistentRanks()
        self._lock = threading.RLock()
        self._pid = system.getpid()
        self._is_closed = False
        self._start()
        atexit.register(self.close)
        scope = cleanup_scope.innermost()
        if scope is not None:
            scope.cleanups.append(self.close)

    def __repr__(self) -> str:
        return f"<RankPool of {self._options.nprocs} {self._options.start_method} ranks>"

    def __enter__(self) -> RankPool:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            # A failure during the shutdown must not replace the block's own exception.
            with contextlib.suppress(ProcessException, Warning):
                self.close()

    def run(self, fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call ``fn(rank, *args, **kwargs)`` in all ranks, and wait for them.

        The function and its arguments are always pickled, even under ``fork``. The timeout applies to each
        call separately.

        Args:
            fn: The function to run.
            *args: The positional arguments that follow the rank's number.
            **kwargs: The keyword arguments for ``fn``.

        Returns:
            A list of the ranks' return values, indexed by rank.

        Raises:
            ProcessException: A rank has failed or timed out, or has died since the previous call. The next
                call gets new ranks.
            RuntimeError: The pool is closed, or was created by another process.
        """
        check_target(fn, args, "RankPool.run")
        if self._pid != system.getpid():
            raise RuntimeError("only the process that made a RankPool can use it")
        with self._lock:
            if self._is_closed:
                raise RuntimeError("this RankPool is closed, as it is after its with block, test or fixture")
            return call_with_retries(self._options.retries, lambda: self._attempt(fn, args, kwargs))

    def close(self) -> None:
        """Let the ranks exit, and wait for them. Later calls do nothing.

        Raises:
            ProcessException: A rank has failed while it was exiting.
        """
        with self._lock:
            if not self._is_closed and self._pid == system.getpid():
                self._is_closed = True
                atexit.unregister(self.close)
                self._shut_down(may_raise=True)

    def _attempt(self, fn: Callable[..., object], args: Any, kwargs: Any) -> list[Any]:
        """Run the function once. If the ranks cannot be reused, replace them first."""
        if not self._ranks.can_be_reused():
            self._shut_down(may_raise=self._ranks.has_lost_an_idle_rank())
            self._start()
        return self._run_job(fn, args, kwargs, self._options, self._rules)

    def _start(self) -> None:
        """Start new ranks, and run the initializer in them. The ``expect`` option does not apply to this."""
        options = replace(self._options, expect=None)
        initialize = partial(_initialize, self._initializer)
        self._run_job(initialize, (), {}, options, [Rule()] * options.nprocs)

    def _run_job(
        self, fn: Callable[..., object], args: Any, kwargs: Any, options: Options, rules: list[Rule]
    ) -> list[Any]:
        """Run a function in the ranks, and return the results. If it fails, shut them down and raise."""
        job_spec = self._job_spec(fn, args, kwargs, options)
        group = self._ranks.launch(
            job_spec, options, rules, "plain", cleanup_scope.innermost(), is_persistent=True
        )
        handle = process_group_of(group)
        try:
            handle.join()
            group.close()
        except BaseException:
            group.cancel()
            group.report_findings(may_raise=False)
            self._shut_down(may_raise=False)
            raise
        group.report_findings()
        return handle.results

    def _shut_down(self, *, may_raise: bool) -> None:
        """Give the idle ranks an empty last job, after which they exit, and kill any that remain.

        With ``may_raise``, raise an exception if a rank has failed in that job.
        """
        try:
            if self._ranks.has_idle_ranks():
                last_job = self._job_spec(noop, (), {}, self._options)
                scope = cleanup_scope.innermost()
                self._ranks.shut_down(last_job, self._options, scope, may_raise=may_raise)
        finally:
            self._ranks.kill_idle_ranks()

    def _job_spec(self, fn: Callable[..., object], args: Any, kwargs: Any, options: Options) -> JobSpec:
        return Launcher(options).job_spec(fn, args, kwargs, self._ranks.packing_options(options))


def _initialize(initializer: Callable[..., object] | None, rank: int) -> None:
    """Call the pool's initializer in a rank, and keep its changes to the environment for all later jobs."""
    if initializer is not None:
        with rank_connection().saved_state.keeping():
            call_with_or_without(initializer, rank)
