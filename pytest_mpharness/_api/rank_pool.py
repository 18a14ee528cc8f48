"""Ranks that stay, as an object."""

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
from .._controller.groups import Group
from .._controller.persistent_ranks import PersistentRanks
from .._model.errors import ProcessException
from .._model.options import PACKAGE_DEFAULTS, Options
from .._model.verdicts import Rule
from .._rank.connection import rank_connection
from .._util.callbacks import call_with_or_without, noop
from .launcher import Launcher, check_target, retried
from .process_group import process_group_of

__tracebackhide__ = True


class RankPool:
    """``nprocs`` ranks that start at once, call ``initializer``, and then run one function after another.

    The options and their defaults are those of the package's ``start_processes``.
    """

    def __init__(self, nprocs: int, initializer: Callable[..., object] | None = None, **options: Any) -> None:
        self._options = PACKAGE_DEFAULTS.overridden({**options, "nprocs": nprocs}, "RankPool")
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
        with contextlib.nullcontext() if kind is None else contextlib.suppress(ProcessException, Warning):
            self.close()

    def run(self, fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call ``fn(rank, *args, **kwargs)`` in all ranks, and return the results by rank.

        It raises if a rank fails, or has died since the last call. The next call then gets fresh ranks.
        """
        check_target(fn, args, "RankPool.run")
        if self._pid != system.getpid():
            raise RuntimeError("only the process that made a RankPool can use it")
        with self._lock:
            if self._is_closed:
                raise RuntimeError("this RankPool is closed, as it is after its with block, test or fixture")
            return retried(self._options.retries, lambda: self._attempt(fn, args, kwargs))

    def close(self) -> None:
        """Let the ranks exit. Raises if one fails on its way out."""
        with self._lock:
            if not self._is_closed and self._pid == system.getpid():
                self._is_closed = True
                atexit.unregister(self.close)
                self._shut_down(may_raise=True)

    def _attempt(self, fn: Callable[..., object], args: Any, kwargs: Any) -> list[Any]:
        if not self._ranks.can_be_reused():
            self._shut_down(may_raise=self._ranks.has_lost_an_idle_rank())
            self._start()
        return self._run_job(fn, args, kwargs, self._options, self._rules)

    def _start(self) -> None:
        options = replace(self._options, expect=None)
        self._run_job(partial(_initialize, self._initializer), (), {}, options, [Rule()] * options.nprocs)

    def _run_job(
        self, fn: Callable[..., object], args: Any, kwargs: Any, options: Options, rules: list[Rule]
    ) -> list[Any]:
        group = self._launch(fn, args, kwargs, options, rules, is_persistent=True)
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
        try:
            if self._ranks.has_idle_ranks():
                options = self._ranks.shutdown_options(self._options)
                group = self._launch(noop, (), {}, options, [Rule()] * options.nprocs, is_persistent=False)
                try:
                    group.run_to_end(grace_period=options.kill_after)
                finally:
                    group.close("cancel")
                group.raise_unobserved_error(may_raise=may_raise)
        finally:
            self._ranks.kill_idle_ranks()

    def _launch(
        self,
        fn: Callable[..., object],
        args: Any,
        kwargs: Any,
        options: Options,
        rules: list[Rule],
        is_persistent: bool,
    ) -> Group:
        # Ranks that exist inherit nothing more.
        method = "spawn" if self._ranks.has_idle_ranks() else options.start_method
        job_spec = Launcher(options).job_spec(fn, args, kwargs, replace(options, start_method=method))
        scope = cleanup_scope.innermost()
        # The last job only lets the ranks exit, and so is of no interest to hooks.
        return self._ranks.launch(
            job_spec, options, rules, "plain", scope, is_persistent=is_persistent, announces_end=is_persistent
        )


def _initialize(initializer: Callable[..., object] | None, rank: int) -> None:
    if initializer is not None:
        with rank_connection().saved_state.keeping():
            call_with_or_without(initializer, rank)
