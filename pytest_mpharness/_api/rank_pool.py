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
from .._controller.persistent_ranks import Crew
from .._model.errors import ProcessException
from .._model.options import PACKAGE_DEFAULTS, Options
from .._model.verdicts import Rule
from .._rank import connection
from .._util.callbacks import call_with_or_without
from .launcher import Launcher, check_target, retried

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
        self._crew = Crew()
        self._lock = threading.RLock()
        self._pid = system.getpid()
        self._is_closed = False
        self._start()
        atexit.register(self.close)
        if cleanup_scope.stack:
            cleanup_scope.stack[-1].cleanups.append(self.close)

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
                self._retire(may_raise=True)

    def _attempt(self, fn: Callable[..., object], args: Any, kwargs: Any) -> list[Any]:
        if not self._crew.is_fit():
            self._retire(may_raise=self._crew.has_lost_a_resting_rank())
            self._start()
        return self._take_turn(fn, args, kwargs, self._options, self._rules)

    def _start(self) -> None:
        options = replace(self._options, expect=None)
        self._take_turn(partial(_initialize, self._initializer), (), {}, options, [Rule()] * options.nprocs)

    def _take_turn(
        self, fn: Callable[..., object], args: Any, kwargs: Any, options: Options, rules: list[Rule]
    ) -> list[Any]:
        group = self._launch(fn, args, kwargs, options, rules, lasts=True)
        handle = Launcher(options).hand_over(group)
        try:
            handle.join()
            group.close()
        except BaseException:
            group.observed = True
            group.close("cancel")
            group.report_findings(may_raise=False)
            self._retire(may_raise=False)
            raise
        group.report_findings()
        return handle.results

    def _retire(self, *, may_raise: bool) -> None:
        try:
            if self._crew.is_resting():
                options = self._crew.options_to_retire(self._options)
                group = self._launch(abs, (), {}, options, [Rule()] * options.nprocs, lasts=False)
                try:
                    group.settle(grace_period=options.kill_after)
                finally:
                    group.close("cancel")
                error = group.unobserved_error()
                group.report_findings(may_raise=may_raise and error is None)
                if error and may_raise:
                    raise error
        finally:
            self._crew.disband()

    def _launch(
        self,
        fn: Callable[..., object],
        args: Any,
        kwargs: Any,
        options: Options,
        rules: list[Rule],
        lasts: bool,
    ) -> Group:
        # Ranks that exist inherit nothing more.
        method = "spawn" if self._crew.is_resting() else options.start_method
        work = Launcher(options).work(fn, args, kwargs, replace(options, start_method=method))
        group = self._crew.launch(work, options, rules, "plain", lasts=lasts)
        if cleanup_scope.stack:  # so that the test's timeout shows its stacks
            cleanup_scope.stack[-1].groups.append(group)
        return group


def _initialize(initializer: Callable[..., object] | None, rank: int) -> None:
    assert connection.current is not None
    if initializer is not None:
        with connection.current.baseline.keeping():
            call_with_or_without(initializer, rank)
