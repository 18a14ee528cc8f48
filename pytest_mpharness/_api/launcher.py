"""Launches functions, with the defaults and the owner of a test or of the package.

The option ``retries``: after a timeout, and after nothing else, fresh ranks try again.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from .. import _host as host
from .._controller import cleanup_scope, timers
from .._controller.launching import launch, same_job_for_all
from .._controller.leading_imports import leading_imports
from .._controller.output import LiveOutput
from .._controller.preloading import Preload, Step
from .._controller.rank_starter import JobSpec
from .._model.errors import CannotPickle, ProcessTimeoutException
from .._model.options import Options
from .._model.verdicts import Rule
from .._protocol.imports import Modules
from .._protocol.pickling import Unsendable
from .._rank.function_job import FunctionJob
from .._util.code_origins import project_at
from .._util.records import light_dataclass
from .._util.text import first_line
from .process_group import ProcessGroup, process_group_of

__tracebackhide__ = True

_SOURCE = "start_processes"


@light_dataclass
class Launcher:
    defaults: Options
    own_scope: cleanup_scope.CleanupScope | None = None  # None: whichever test or fixture runs at the time
    live_output: LiveOutput = "plain"
    import_environ: Mapping[str, str] | None = None  # the environment before any test had changed it

    def __reduce__(self) -> tuple[Any, ...]:
        return Launcher, (self.defaults.nested(),)

    def here(self) -> Launcher:
        """A forked rank inherits its test's launcher, but not that test's clean-up."""
        inherited = self.own_scope is not None and self.own_scope.is_inherited()
        return Launcher(self.defaults.nested()) if inherited else self

    @property
    def scope(self) -> cleanup_scope.CleanupScope | None:
        return self.own_scope or cleanup_scope.innermost()

    def start(
        self,
        fn: Callable[..., object],
        args: Iterable[Any],
        kwargs: Mapping[str, Any] | None,
        given: Mapping[str, object],
        *,
        join: bool,
        daemon: bool = False,
    ) -> ProcessGroup:
        if scope := self.scope:
            scope.launches += 1
        options = self.defaults.overridden(given, _SOURCE)
        rules = [Rule(expectation) for expectation in options.expectations(_SOURCE)]
        check_target(fn, args, _SOURCE)
        if kwargs and not isinstance(kwargs, Mapping):
            raise TypeError(f"{_SOURCE}: kwargs={kwargs!r}: give a dict of keyword arguments.")
        job_spec = replace(
            self.job_spec(fn, args, kwargs or {}, options), runs_in_background=not join, daemon=daemon
        )
        if not join:
            reject_retries(given, f"{_SOURCE}(join=False)")
        return retried(options.retries if join else 0, lambda: self._attempt(job_spec, options, rules, join))

    def _attempt(
        self, job_spec: JobSpec, options: Options, rules: Sequence[Rule], join: bool
    ) -> ProcessGroup:
        scope = self.scope
        group = launch(same_job_for_all(job_spec, options, rules), options, self.live_output, scope)
        try:
            handle = process_group_of(group)
            if not join:
                return handle
            handle.join()
        except BaseException:
            is_left_to_the_scope = scope is not None and not options.retries and group.supervisor.all_ended()
            if not is_left_to_the_scope:
                group.cancel()
                group.report_findings(may_raise=False)
            raise
        if scope is None:
            group.close()
            group.report_findings()
        return handle

    def job_spec(
        self, fn: Callable[..., object], args: Iterable[Any], kwargs: Mapping[str, Any], options: Options
    ) -> JobSpec:
        try:
            job = FunctionJob.pack(fn, args, kwargs, options.start_method)
        except Unsendable as error:
            advice = error.advice or "Build it inside the function, or pass plain data to build it from."
            news = f"{error.label} cannot be sent to {options.start_method} ranks: {error.explanation}."
            raise CannotPickle(f"{news}\n{advice}", 0, None) from None
        preload = None
        if options.start_method == "forkserver" and options.preload and job.pickled.modules:
            preload = _preload(fn, job.pickled.modules)
        # Test modules import pytest, which is no user code and takes long.
        warm = [FunctionJob.__module__, *(["pytest"] if "pytest" in sys.modules else [])]
        return JobSpec(job, job.pickled, preload, warm, import_environ=self.import_environ)


def _preload(fn: Callable[..., object], modules: Modules) -> Preload:
    """``modules`` are those that a rank imports as it unpickles the function and its arguments."""
    project = project_at(host.current.project_root())
    libraries = [name for name in modules.needed if project.is_library(sys.modules[name])]
    own = [name for name in modules.needed if name not in libraries]
    home = getattr(fn.func if isinstance(fn, functools.partial) else fn, "__module__", None) or ""
    # A lambda travels without its module, but a rank is likely to use that module's libraries.
    leading = leading_imports(None if home in libraries else sys.modules.get(home), project)
    steps = []
    if home in own and (packages := [*filter(None, [home.rpartition(".")[0]]), *leading.packages]):
        steps.append(_import_step(Modules.locate([*own, *packages]), packages))
    if own:
        steps.append(_import_step(modules, own))
    return Preload(None, [*leading.libraries, *libraries], steps)


def _import_step(modules: Modules, names: Sequence[str]) -> Step:
    load = functools.partial(modules.import_these, names)
    return Step(tuple(modules.versions(names)), ", ".join(names), load)


def reject_retries(given: Mapping[str, object], source: str) -> None:
    if given.get("retries"):
        raise ValueError(f"{source}: retries={given['retries']!r}: only a launch that blocks can be retried.")


def check_target(fn: object, args: object, source: str) -> None:
    if not callable(fn):
        raise TypeError(f"{source}: {fn!r} is not callable. Pass the function itself, and do not call it.")
    if any(is_lazy(fn) for is_lazy in (inspect.iscoroutinefunction, inspect.isasyncgenfunction)):
        raise TypeError(f"{source}: {fn!r} is async, so its body would never run. Call it in asyncio.run().")
    if inspect.isgeneratorfunction(fn):
        raise TypeError(f"{source}: {fn!r} is a generator, so its body would never run. Remove the yield.")
    if isinstance(args, str | bytes) or not isinstance(args, Iterable):
        raise TypeError(f"{source}: args={args!r} is not a tuple. Did you mean args=({args!r},)?")


T = TypeVar("T")


class Attempts:
    def __init__(self, retries: int) -> None:
        self._total = retries + 1
        self.earlier: list[tuple[str, str]] = []  # a title and a report for each

    def has_more(self) -> bool:
        return len(self.earlier) + 1 < self._total

    def try_again(self, report: str) -> None:
        title = f"attempt {len(self.earlier) + 1} of {self._total} timed out"
        self.earlier.append((title, report))
        timers.restart_limits()
        host.current.warn(f"{title}, so fresh ranks try again: {first_line(report)}")


def retried(retries: int, attempt: Callable[[], T]) -> T:
    """``attempt`` leaves nothing running when it raises."""
    attempts = Attempts(retries)
    while True:
        try:
            return attempt()
        except ProcessTimeoutException as error:
            if not (attempts.has_more() and error._may_retry):
                if attempts.earlier:
                    last = f"That was attempt {len(attempts.earlier) + 1} of {retries + 1}."
                    earlier = (f"Before it, {title}:\n{report}" for title, report in attempts.earlier)
                    error.msg = "\n\n".join([error.msg, last, *earlier])
                    error.args = (error.msg,)
                raise
            report = error.msg
        attempts.try_again(report)
