"""Launches a function in a group of ranks. Runs in the controller.

A ``Launcher`` holds the default options of a test or of the package, and knows which test or fixture cleans
up after a launch. It checks the arguments, packs the function, and decides what a fork server may preload.

This module also implements the ``retries`` option, which launches new ranks after a timeout. No other failure
is retried.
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
from .._controller.launching import GroupScheduler, launch, same_job_for_all
from .._controller.leading_imports import leading_imports
from .._controller.output import LiveOutput
from .._controller.preloading import Preload, Step
from .._controller.rank_starter import JobSpec
from .._model.errors import CannotPickle, ProcessTimeoutException
from .._model.options import Options
from .._model.verdicts import Rule
from .._protocol.imports import Modules
from .._protocol.pickling import PackError
from .._rank.function_job import FunctionJob
from .._util.code_origins import project_at
from .._util.records import light_dataclass
from .._util.text import first_line
from .process_group import ProcessGroup, process_group_of

__tracebackhide__ = True

_SOURCE = "start_processes"  # The name of the call in error messages.


@light_dataclass
class Launcher:
    """The defaults and the owner of the launches that are made through one context.

    Attributes:
        defaults: The options that apply unless a call overrides them.
        own_scope: The scope that closes the groups. None means the test or fixture that is running at the
            time of each launch.
        live_output: How the ranks' output is copied to the controller's streams.
        import_environ: The environment variables from before any test changed them, if they are known.
        scheduler_for: Returns the scheduler of a launch that has the option ``explore``, or None if the
            launch does not come from a test's body. Only ``mp_context`` in the controller has this function.
    """

    defaults: Options
    own_scope: cleanup_scope.CleanupScope | None = None
    live_output: LiveOutput = "plain"
    import_environ: Mapping[str, str] | None = None
    scheduler_for: Callable[[Options], GroupScheduler | None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Launcher, (self.defaults.nested(),)

    def for_this_process(self) -> Launcher:
        """Return the launcher to use in the calling process.

        A forked rank inherits its test's launcher, but the test's scope is closed only in the controller. So
        the rank gets a launcher for nested groups, like the one that a spawned rank unpickles.
        """
        inherited = self.own_scope is not None and self.own_scope.is_inherited()
        return Launcher(self.defaults.nested()) if inherited else self

    @property
    def scope(self) -> cleanup_scope.CleanupScope | None:
        """The scope that must close a group that is launched at this moment, or None if there is none."""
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
        """Implement ``start_processes``. ``given`` holds the options that the caller has passed."""
        scope = self.scope
        if scope is not None:
            scope.launches += 1
        options = self.defaults.overridden(given, _SOURCE).for_launcher(_SOURCE)
        rules = [Rule(expectation) for expectation in options.expectations(_SOURCE)]
        check_target(fn, args, _SOURCE)
        if kwargs and not isinstance(kwargs, Mapping):
            raise TypeError(f"{_SOURCE}: kwargs={kwargs!r}: give a dict of keyword arguments.")
        job_spec = self.job_spec(fn, args, kwargs or {}, options)
        job_spec = replace(job_spec, runs_in_background=not join, daemon=daemon)
        if not join:
            reject_blocking_options(given, f"{_SOURCE}(join=False)")
        scheduler = self._scheduler(options, given) if join and options.explore else None
        retries = options.retries if join else 0
        return call_with_retries(retries, lambda: self._attempt(job_spec, options, rules, join, scheduler))

    def _scheduler(self, options: Options, given: Mapping[str, object]) -> GroupScheduler | None:
        """Return the scheduler of a blocking launch. A marker's ``explore`` does not apply in fixtures."""
        reject_explore_with_retries(options, _SOURCE)
        scheduler = None if self.scheduler_for is None else self.scheduler_for(options)
        if scheduler is None and given.get("explore"):
            raise ValueError(
                f"{_SOURCE}: explore={options.explore!r}: a search runs the whole test again, so it works "
                "only through mp_context, in the body of a test that has that fixture as an argument and "
                "runs in pytest's own process."
            )
        return scheduler

    def _attempt(
        self,
        job_spec: JobSpec,
        options: Options,
        rules: Sequence[Rule],
        join: bool,
        scheduler: GroupScheduler | None,
    ) -> ProcessGroup:
        """Launch the group once, and wait for it if ``join`` is true."""
        scope = self.scope
        plan = same_job_for_all(job_spec, options, rules)
        group = launch(plan, options, self.live_output, scope, scheduler=scheduler)
        try:
            handle = process_group_of(group)
            if not join:
                return handle
            handle.join()
        except BaseException:
            # If all ranks have ended, leave the group open for its scope to close, as after a success. Close
            # it here if there is no scope, if ranks are still running, or if a retry may follow.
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
        self,
        fn: Callable[..., object],
        args: Iterable[Any],
        kwargs: Mapping[str, Any],
        options: Options,
        main_module: str | None = None,
    ) -> JobSpec:
        """Pack the function and its arguments into a job. Raise ``CannotPickle`` if they cannot be sent.

        ``main_module`` names the module that has the user's code, if that is not the function's own.
        """
        try:
            job = FunctionJob.pack(fn, args, kwargs, options.packing_method())
        except PackError as error:
            advice = error.advice or "Build it inside the function, or pass plain data to build it from."
            problem = (
                f"{error.label} cannot be sent to {options.packing_method()} ranks: {error.explanation}."
            )
            raise CannotPickle(f"{problem}\n{advice}", 0, None) from None
        preload = None
        if options.start_method == "forkserver" and options.preload and job.pickled.modules:
            unwrapped = fn.func if isinstance(fn, functools.partial) else fn
            preload = _plan_preload(
                main_module or getattr(unwrapped, "__module__", None) or "", job.pickled.modules
            )
        # A fork server imports these modules even without preloading. Test modules import pytest, which is
        # slow to load and is not the user's code.
        extra_libraries = [FunctionJob.__module__]
        if "pytest" in sys.modules:
            extra_libraries.append("pytest")
        source_files = job.pickled.modules.source_files() if options.launcher and job.pickled.modules else []
        return JobSpec(
            job,
            job.pickled,
            preload,
            extra_libraries,
            import_environ=self.import_environ,
            source_files=source_files,
        )


def _plan_preload(fn_module_name: str, modules: Modules) -> Preload:
    """Return what a fork server should import before it forks the ranks for this module's function.

    ``modules`` are those that a rank imports as it unpickles the function and its arguments. Libraries come
    first. The project's packages that the function's module depends on are a separate step, which other
    modules can share. The last step imports the project's modules among ``modules``.
    """
    project = project_at(host.current.project_root())
    libraries = [name for name in modules.needed if project.is_library(sys.modules[name])]
    project_modules = [name for name in modules.needed if name not in libraries]
    # A lambda is pickled by value, so a rank does not import its module. The rank is still likely to need
    # the libraries that this module imports.
    fn_module = None if fn_module_name in libraries else sys.modules.get(fn_module_name)
    leading = leading_imports(fn_module, project)
    steps = []
    if fn_module_name in project_modules:
        packages = list(leading.packages)
        parent_package = fn_module_name.rpartition(".")[0]
        if parent_package:
            packages.insert(0, parent_package)
        if packages:
            steps.append(_import_step(Modules.locate([*project_modules, *packages]), packages))
    if project_modules:
        steps.append(_import_step(modules, project_modules))
    return Preload(None, [*leading.libraries, *libraries], steps)


def _import_step(modules: Modules, names: Sequence[str]) -> Step:
    """Return a preloading step that imports ``names`` from the locations in ``modules``."""
    load = functools.partial(modules.import_modules, names)
    return Step(tuple(modules.versions(names)), ", ".join(names), load)


def reject_explore(given: Mapping[str, object], source: str) -> None:
    """Raise ValueError if the caller has asked for a search. Call it for a launch that cannot be explored."""
    if given.get("explore") is not None:
        raise ValueError(
            f"{source}: explore={given['explore']!r}: a search must control the ranks from their start to "
            "their end. Use a rank test, or mp_context.start_processes without join=False."
        )


def reject_explore_with_retries(options: Options, source: str) -> None:
    if options.explore and options.retries:
        raise ValueError(
            f"{source}: explore={options.explore!r} cannot be combined with retries, because a retry would "
            "hide the hang that the search has found. Remove retries."
        )


def reject_blocking_options(given: Mapping[str, object], source: str) -> None:
    """Raise ValueError if the caller has asked for retries or a search, for a launch that does not block."""
    reject_explore(given, source)
    if given.get("retries"):
        raise ValueError(f"{source}: retries={given['retries']!r}: only a launch that blocks can be retried.")


def check_target(fn: object, args: object, source: str) -> None:
    """Raise TypeError unless calling ``fn`` runs its body, and ``args`` is a collection of arguments."""
    if not callable(fn):
        raise TypeError(f"{source}: {fn!r} is not callable. Pass the function itself, and do not call it.")
    if inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"{source}: {fn!r} is async, so its body would never run. Call it in asyncio.run().")
    if inspect.isgeneratorfunction(fn):
        raise TypeError(f"{source}: {fn!r} is a generator, so its body would never run. Remove the yield.")
    if isinstance(args, str | bytes) or not isinstance(args, Iterable):
        raise TypeError(f"{source}: args={args!r} is not a tuple. Did you mean args=({args!r},)?")


T = TypeVar("T")


class Attempts:
    """Counts the attempts of a launch that has ``retries``, and keeps the reports of those that timed out."""

    def __init__(self, retries: int) -> None:
        self._total = retries + 1
        self.earlier: list[tuple[str, str]] = []  # A title and a report for each attempt that was retried.

    def has_more(self) -> bool:
        """Return whether another attempt may follow the current one."""
        return len(self.earlier) + 1 < self._total

    def try_again(self, report: str) -> None:
        """Record that the current attempt has timed out, restart the test's time limit, and warn the user."""
        title = f"attempt {len(self.earlier) + 1} of {self._total} timed out"
        self.earlier.append((title, report))
        timers.restart_limits()
        host.current.warn(f"{title}, so fresh ranks try again: {first_line(report)}")


def call_with_retries(retries: int, attempt: Callable[[], T]) -> T:
    """Call ``attempt`` and return its result. After a timeout, call it again, up to ``retries`` times.

    ``attempt`` must leave no ranks running when it raises. If the last attempt times out too, its exception
    also gets the reports of the earlier ones.
    """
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
