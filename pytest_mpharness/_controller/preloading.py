"""Chooses the fork server for a launch, so that its ranks start with the right modules already imported.

A ``forkserver`` rank must behave like a ``spawn`` rank, so it must not inherit project code that it would not
have imported itself. Fork servers therefore form a tree, in which each level runs one more *step* of the
project's code:

    spawned:  pytest's session, if any, and the libraries of all modules so far
      forked: the conftests of one folder, and the project's packages that its modules import first
        forked: one module

Only libraries accumulate, so no module of the project affects the ranks of another module.

A fork server records what each import reads and does (see ``_forkserver.import_watch``), and this module
compares that report with each launch. A step may be unusable, for example because it has read a variable that
the launch sets. The ranks are then forked from the level above, and each runs the remaining steps itself. If
a library is unusable, the launch gets a root fork server without that library.

Runs in the controller.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from .. import _host as host
from .._forkserver.file_reads import FileRead
from .._forkserver.import_watch import ImportReport
from .._forkserver.main import import_library
from .._system import environment
from .._util import unpatched
from .._util.records import light_dataclass
from . import forkserver, interrupts
from .forkserver import ForkServer
from .rank_environment import RankEnvironment

# The interpreter, the dynamic loader and the native code of common libraries read variables with these
# prefixes as they start. The import watch cannot see those reads, so each set of values gets its own fork
# servers.
_NATIVE_PREFIXES = (
    "PYTHON", "LD_", "DYLD_", "LC_", "LANG", "TZ", "MALLOC_", "GLIBC_TUNABLES", "OPENSSL_",
    "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_", "VECLIB_", "NPY_",
    "ATEN_", "TORCH_CPP_", "TORCH_DISTRIBUTED_", "GLOG_", "XLA_", "TF_CPP_",
)  # fmt: skip
# In a set of variable names, this entry stands for all of the above. Every library is assumed to read it.
_ANY_NATIVE = "=native"


@light_dataclass
class Step:
    """Imports of the project's code that a fork server runs once for all of its ranks."""

    key: Hashable  # Steps with equal keys do the same imports.
    subject: str  # This names what the step imports, for a message to the user.
    load: Callable[[], object]  # This runs in the fork server, so it must be picklable.


@light_dataclass
class Preload:
    """What a launch would like its fork server to have imported."""

    session: Step | None = None  # This runs in the root fork server, before any library is added.
    libraries: Sequence[str] = ()
    steps: Sequence[Step] = ()  # Each runs in a fork server that is forked from the previous one.


@dataclass
class _Findings:
    """What is known about imports in the fork servers of one environment, import path and session.

    A step is identified by its *route*, which combines its key with the keys of all steps before it.
    """

    steps: dict[Hashable, ImportReport] = field(default_factory=dict)  # the latest report for each route
    libraries: dict[str, None] = field(default_factory=dict)  # the libraries of all launches so far, in order
    unsafe_libraries: set[str] = field(default_factory=set)  # libraries that must never be preloaded
    readers: dict[str, set[str]] = field(default_factory=dict)  # the libraries that read each variable

    def add_readers(self, report: ImportReport, *importers: str) -> None:
        """Record the libraries that have read each variable. ``importers`` count as readers of them all."""
        for variable, libraries in report.readers.items():
            self.readers.setdefault(variable, set()).update(libraries, importers)


@dataclass
class _Plan:
    """The steps to run for a launch. They end before the first step that is known to be unusable."""

    steps: dict[Hashable, Step] = field(default_factory=dict)  # the steps in order, by route
    # The steps change these variables after the libraries have been imported.
    overwritten: set[str] = field(default_factory=set)
    explanation: str | None = None  # the note for the user, if a step is left out


class Root:
    """Says which root fork servers a launch can use.

    Attributes:
        rank_env: The environment in which they are started.
        key: Launches with equal keys share their root fork servers.
    """

    def __init__(self, rank_env: RankEnvironment, preload: Preload | None) -> None:
        self._pool = forkserver.pool
        self._session = None if preload is None else preload.session
        # A fork server is shared between tests, so its imports must not see the variables that one test has
        # set. Natively read variables are the exception, because they have no effect if they are set later.
        before_tests = rank_env.import_environ or self._pool.first_environ(rank_env.environ)
        changed_by_test = environment.changes_in(rank_env.environ, before_tests)
        native = {name: value for name, value in changed_by_test.items() if name.startswith(_NATIVE_PREFIXES)}
        self.rank_env = rank_env.for_fork_server(before_tests, native)
        kind_of_launch = (preload is not None, None if self._session is None else self._session.key)
        self.key = (kind_of_launch, frozenset(self.rank_env.environ.items()), tuple(rank_env.sys_path))

    def start_early(self, libraries: Sequence[str], rank_variables: Collection[str]) -> None:
        """Start a fork server that runs the session and then imports the libraries, and do not wait for it.

        It stops after an import that reads one of ``rank_variables``. The first launch with the same key
        reads its reports.
        """
        assert self._session is not None
        with self._pool.lock:
            fork_server = self._pool.add((self.key, True), functools.partial(ForkServer, self.rank_env))
            self._pool.started_early[self.key] = fork_server, libraries
            imports = [functools.partial(import_library, name) for name in libraries]
            fork_server.begin_loading([self._session.load, *imports], rank_variables)

    def cancel_early_start(self) -> None:
        """Shut down the fork server that ``start_early`` has started, unless a launch has used it."""
        with self._pool.lock:
            fork_server, _ = self._pool.started_early.pop(self.key, (None, ()))
            if fork_server in self._pool.keys:
                self._pool.shut_down(fork_server)

    def was_used(self) -> bool:
        """Return whether any launch has had this key."""
        return self.key in self._pool.findings


def acquire(
    rank_env: RankEnvironment,
    rank_variables: Collection[str],
    preload: Preload | None,
    extra_libraries: Sequence[str],
    timeout: float,
    stack: ExitStack,
) -> ForkServer:
    """Return a fork server that is ready to fork the ranks of a launch. Raises ForkServerTimeout.

    Args:
        rank_env: The environment of the launch.
        rank_variables: The names of the variables that the launch sets separately for each rank.
        preload: The imports to run in advance, or None to preload none of the project's code.
        extra_libraries: Libraries to import even without a ``preload``.
        timeout: The seconds allowed for each import.
        stack: The fork server is kept running until this closes.
    """
    with forkserver.pool.lock:
        search = _Search(rank_env, rank_variables, preload, extra_libraries, timeout)
        search.read_early_reports()
        fork_server = None
        # This loop ends, because each attempt that fails has ruled out a step or a library.
        while fork_server is None:
            fork_server = search.try_once()
        with interrupts.held():
            fork_server.hold()
            stack.callback(fork_server.release)
    return fork_server


class _Search:
    """Finds or builds the fork server for one launch."""

    def __init__(
        self,
        rank_env: RankEnvironment,
        rank_variables: Collection[str],
        preload: Preload | None,
        extra_libraries: Sequence[str],
        timeout: float,
    ) -> None:
        self._pool = forkserver.pool
        self._preload = preload or Preload()
        self._libraries = [*extra_libraries, *self._preload.libraries]
        self._timeout = timeout
        self._version_of = functools.cache(functools.partial(FileRead.version, cwd=rank_env.cwd))

        root = Root(rank_env, preload)
        self._rank_env = root.rank_env
        self._key = root.key
        # The ranks' values of these variables differ from the fork server's. An import that reads one of them
        # is unusable for this launch.
        differences = environment.changes_in(rank_env.environ, root.rank_env.environ)
        self._changed_variables = {*differences, *rank_variables}

        findings = self._pool.findings.setdefault(self._key, _Findings())
        assert isinstance(findings, _Findings)
        self._findings = findings
        findings.libraries |= dict.fromkeys(self._libraries)

    def read_early_reports(self) -> None:
        """Wait for the imports of a root fork server that was started early, and record their reports."""
        fork_server, libraries = self._pool.started_early.pop(self._key, (None, ()))
        if fork_server is None or fork_server not in self._pool.keys:
            return
        try:
            reports = fork_server.reports(self._timeout)
            self._record_step(fork_server, next(reports))
            for name, report in zip(libraries, reports, strict=False):
                if not self._record_library(fork_server, name, report):
                    return
        except BaseException:
            # A later launch would mistake the unread reports for the answers to its own requests.
            if fork_server in self._pool.keys:
                self._pool.shut_down(fork_server)
            raise

    def try_once(self) -> ForkServer | None:
        """Walk down the tree, creating fork servers as needed, and return the last one.

        Return None if an import turns out to be unusable for this launch. The findings then include that
        fact, so the next attempt avoids the import.
        """
        plan = self._plan()
        steps = list(plan.steps.items())
        has_session = self._preload.session is not None and bool(steps)
        changed = self._changed_variables | plan.overwritten

        # Get a root fork server whose libraries have not read any variable that will change.
        key: Hashable = (self._key, has_session)
        fork_server = self._pool.find(key, lambda found: changed.isdisjoint(found.read_by_libraries))
        if fork_server is None:
            fork_server = self._pool.add(key, functools.partial(ForkServer, self._rank_env))
        if has_session:
            route, session = steps.pop(0)
            if not self._run_step(fork_server, route, session):
                return None

        # Some libraries are known only because an earlier step has imported them. Add those to the root only
        # when a new fork server or the ranks are about to run a step, and so might import them again.
        routes = [route for route, _ in steps]
        is_ready = plan.explanation is None and self._has_servers_for(fork_server, routes)
        libraries = self._libraries if is_ready else list(self._findings.libraries)
        if not self._add_libraries(fork_server, libraries, changed):
            return None

        read_by_libraries = fork_server.read_by_libraries
        for route, step in steps:
            parent = fork_server
            key = (parent, route)
            fork_server = self._pool.find(key)
            if fork_server is None:
                fork_server = self._pool.add(key, functools.partial(ForkServer, self._rank_env, parent))
            if not self._run_step(fork_server, route, step):
                return None
            newly_overwritten = _overwritten_variables(self._findings.steps[route]) - changed
            if not read_by_libraries.isdisjoint(newly_overwritten):
                return None  # The step sets a variable that a library has already read.
        if plan.explanation is not None:
            host.current.note(plan.explanation, is_detail=True)
        return fork_server

    def _plan(self) -> _Plan:
        """Return the steps to try, given what is known so far."""
        plan = _Plan()
        # The import watch cannot see an import read sys.argv, so every route depends on it.
        route: Hashable = tuple(sys.argv)
        steps = list(self._preload.steps)
        if self._preload.session is not None:
            steps.insert(0, self._preload.session)
        for step in steps:
            route = (route, step.key)
            report = self._findings.steps.get(route, ImportReport())
            obstacle = self._obstacle(report)
            # A usable session runs before the libraries are imported. Every other step runs after them,
            # either in a fork server or in the ranks.
            if obstacle is not None or step is not self._preload.session:
                plan.overwritten |= _overwritten_variables(report)
            if obstacle is not None:
                plan.explanation = f"Each forkserver rank imports {step.subject} anew, because {obstacle}."
                break
            plan.steps[route] = step
        return plan

    def _obstacle(self, report: ImportReport) -> str | None:
        """Return why this launch's ranks cannot use the reported import, or None if they can."""
        if report.obstacle is not None:
            return report.obstacle
        changed = self._changed_variables & report.variables.keys()
        if changed:
            return f"{report.variables[min(changed)]}, which the launch sets"
        for read, (version, text) in report.files.items():
            if self._version_of(read) != version:
                return f"{text}, which has changed"
        if report.cwd is not None:
            cwd, text = report.cwd
            if cwd != unpatched.os.path.realpath(self._rank_env.cwd):
                return f"{text}, and the launch has another"
        return None

    def _has_servers_for(self, fork_server: ForkServer | None, routes: Sequence[Hashable]) -> bool:
        """Return whether the pool already has a chain of fork servers for these routes, below this one."""
        for route in routes:
            fork_server = self._pool.find((fork_server, route))
        return fork_server is not None

    def _run_step(self, fork_server: ForkServer, route: Hashable, step: Step) -> bool:
        """Run the step in the fork server, unless it has run there. Return whether this launch can use it."""
        report = fork_server.step_report
        if report is None:
            report = fork_server.load(step.load, self._timeout)
            self._record_step(fork_server, report)
        self._findings.steps[route] = report
        if report.obstacle is not None:
            self._pool.shut_down(fork_server)
        return self._obstacle(report) is None

    def _record_step(self, fork_server: ForkServer, report: ImportReport) -> None:
        fork_server.step_report = report
        self._findings.add_readers(report)
        self._findings.libraries |= dict.fromkeys(report.libraries)

    def _add_libraries(self, fork_server: ForkServer, names: Sequence[str], changed: set[str]) -> bool:
        """Import libraries in a root fork server. Return False if one has made it unusable for this launch.

        A library is left out if it is known to be unsafe, or to read one of the ``changed`` variables. All
        are left out if a natively read variable changes.
        """
        findings = self._findings
        if fork_server.modules.issuperset(names) or _ANY_NATIVE in changed:
            return True
        left_out = set(findings.unsafe_libraries)
        for variable in changed:
            left_out.update(findings.readers.get(variable, ()))
        for name in names:
            if name in fork_server.modules or not left_out.isdisjoint(_with_parents(name)):
                continue
            report = fork_server.load(functools.partial(import_library, name), self._timeout)
            if not self._record_library(fork_server, name, report):
                return False
            if not changed.isdisjoint(report.variables):
                return False
        return True

    def _record_library(self, fork_server: ForkServer, name: str, report: ImportReport) -> bool:
        """Record a library's import, and return whether it is safe. If not, shut the fork server down."""
        fork_server.read_by_libraries |= {*report.variables, _ANY_NATIVE}
        self._findings.add_readers(report, name)
        if report.obstacle is None and not report.has_run_project_code:
            return True
        self._findings.unsafe_libraries.add(name)
        self._pool.shut_down(fork_server)
        return False


def _overwritten_variables(report: ImportReport) -> set[str]:
    """Return the variables that an import has changed, plus ``_ANY_NATIVE`` if one is read natively."""
    names = set(report.overwritten)
    if any(name.startswith(_NATIVE_PREFIXES) for name in names):
        names.add(_ANY_NATIVE)
    return names


def _with_parents(module: str) -> list[str]:
    """Return the names of the module's parent packages and its own name: "a.b" gives "a" and "a.b"."""
    parts = module.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
