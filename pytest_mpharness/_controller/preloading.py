"""Chooses the template for a launch, so that its ranks find imported just what they would have imported.

Templates form a tree, and each step down runs more of the project's code:

    spawned:  pytest's session, if any, and the libraries of all modules so far
      forked: the conftests of one folder, and the project's packages that its modules begin with
        forked: one module

So only libraries accumulate, and no module of the project affects the ranks of another. Each step is watched
(see ``import_watch``). If its result cannot serve a launch, that launch forks from the step before, and each
rank does the rest itself. A library that cannot serve a launch is left out in the same way.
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

# The interpreter, the loader and the native code of common libraries read these as they start, where no watch
# sees it. Each set of values has templates of its own.
_READ_NATIVELY = (
    *("PYTHON", "LD_", "DYLD_", "LC_", "LANG", "TZ", "MALLOC_", "GLIBC_TUNABLES", "OPENSSL_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_", "VECLIB_", "NPY_"),
    *("ATEN_", "TORCH_CPP_", "TORCH_DISTRIBUTED_", "GLOG_", "XLA_", "TF_CPP_"),
)
_ANY_NATIVE = "=native"  # stands for all of them, which every library is taken to have read


@light_dataclass
class Step:
    """Work that a template does once for all of its ranks."""

    key: Hashable
    subject: str  # what it imports, for a message
    load: Callable[[], object]  # pickles


@light_dataclass
class Preload:
    session: Step | None = None  # which runs before any library is added
    libraries: Sequence[str] = ()
    steps: Sequence[Step] = ()


@dataclass
class _Findings:
    """What imports have done, in the templates of one environment, import path and session."""

    steps: dict[Hashable, ImportReport] = field(default_factory=dict)  # by route
    libraries: dict[str, None] = field(default_factory=dict)  # those of all launches so far
    unsafe_libraries: set[str] = field(default_factory=set)
    readers: dict[str, set[str]] = field(default_factory=dict)  # by variable, the libraries that read it

    def add_readers(self, report: ImportReport, *also: str) -> None:
        for variable, libraries in report.readers.items():
            self.readers.setdefault(variable, set()).update(libraries, also)


@dataclass
class _Plan:
    """The steps before the first that is known to be of no use to a launch."""

    steps: dict[Hashable, Step] = field(default_factory=dict)  # by route: the keys of all steps so far
    overwritten: set[str] = field(default_factory=set)  # the variables that change after libraries load
    explanation: str | None = None  # if a step is left out


def acquire(
    rank_env: RankEnvironment,
    rank_variables: Collection[str],
    preload: Preload | None,
    warm: Sequence[str],
    timeout: float,
    stack: ExitStack,
) -> ForkServer:
    """Return a template that is ready to fork, and hold it until ``stack`` closes.

    ``rank_variables`` are those that the launch sets for each rank. ``warm`` are libraries to import even
    without a ``preload``. ``timeout`` is for each import.
    """
    with forkserver.pool.lock:
        search = _Search(rank_env, rank_variables, preload, warm, timeout)
        fork_server = None
        while fork_server is None:  # each round that fails has ruled out a step or a library
            fork_server = search.try_once()
        with interrupts.held():
            fork_server.hold()
            stack.callback(fork_server.release)
    return fork_server


class _Search:
    def __init__(
        self,
        rank_env: RankEnvironment,
        rank_variables: Collection[str],
        preload: Preload | None,
        warm: Sequence[str],
        timeout: float,
    ) -> None:
        self._pool = forkserver.pool
        self._preload = preload or Preload()
        self._libraries = [*warm, *self._preload.libraries]
        self._timeout = timeout
        self._version_of = functools.cache(functools.partial(FileRead.version, cwd=rank_env.cwd))

        # Templates serve many tests, so their imports do not see what one of them has set.
        before_tests = rank_env.import_environ or self._pool.first_environ(rank_env.environ)
        by_test = environment.changes_in(rank_env.environ, before_tests)
        native = {name: value for name, value in by_test.items() if name.startswith(_READ_NATIVELY)}
        self._rank_env = rank_env.for_fork_server(before_tests, native)
        environ = self._rank_env.environ
        self._changed = {*environment.changes_in(rank_env.environ, environ), *rank_variables}

        session = self._preload.session
        kind_of_launch = preload is not None, session and session.key
        self._key = kind_of_launch, frozenset(environ.items()), tuple(rank_env.sys_path)
        findings = self._pool.findings.setdefault(self._key, _Findings())
        assert isinstance(findings, _Findings)
        self._findings = findings
        findings.libraries |= dict.fromkeys(self._libraries)

    def try_once(self) -> ForkServer | None:
        """Return None if an import has turned out to be of no use to this launch."""
        plan = self._plan()
        steps = list(plan.steps.items())
        has_session = self._preload.session is not None and bool(steps)
        changed = self._changed | plan.overwritten
        key: Hashable = self._key, has_session
        fork_server = self._pool.find(key, lambda found: changed.isdisjoint(found.read_by_libraries))
        fork_server = fork_server or self._pool.add(key, functools.partial(ForkServer, self._rank_env))
        if has_session and not self._take_step(fork_server, *steps.pop(0)):
            return None

        # A library that only steps have shown is added once something is about to import it again.
        is_ready = plan.explanation is None and self._has_taken(fork_server, [route for route, _ in steps])
        libraries = self._libraries if is_ready else list(self._findings.libraries)
        if not self._add_libraries(fork_server, libraries, changed):
            return None

        read_by_libraries = fork_server.read_by_libraries
        for route, step in steps:
            key = fork_server, route
            create = functools.partial(ForkServer, self._rank_env, fork_server)
            fork_server = self._pool.find(key) or self._pool.add(key, create)
            if not self._take_step(fork_server, route, step):
                return None
            if not read_by_libraries.isdisjoint(_overwritten(self._findings.steps[route]) - changed):
                return None  # the step sets a variable that a library has read already
        if plan.explanation is not None:
            host.current.note(plan.explanation, is_detail=True)
        return fork_server

    def _plan(self) -> _Plan:
        plan = _Plan()
        route: Hashable = tuple(sys.argv)  # no watch sees an import read it
        for step in filter(None, (self._preload.session, *self._preload.steps)):
            route = route, step.key
            report = self._findings.steps.get(route, ImportReport())
            obstacle = self._obstacle(report)
            if obstacle is not None or step is not self._preload.session:
                plan.overwritten |= _overwritten(report)
            if obstacle is not None:
                plan.explanation = f"Each forkserver rank imports {step.subject} anew, because {obstacle}."
                break
            plan.steps[route] = step
        return plan

    def _obstacle(self, report: ImportReport) -> str | None:
        """Return why the ranks of this launch cannot have the result of that import, or None."""
        if report.obstacle is not None:
            return report.obstacle
        if changed := self._changed & report.variables.keys():
            return f"{report.variables[min(changed)]}, which the launch sets"
        for read, (version, text) in report.files.items():
            if self._version_of(read) != version:
                return f"{text}, which has changed"
        if report.cwd is not None and report.cwd[0] != unpatched.os.path.realpath(self._rank_env.cwd):
            return f"{report.cwd[1]}, and the launch has another"
        return None

    def _has_taken(self, fork_server: ForkServer | None, routes: Sequence[Hashable]) -> bool:
        for route in routes:
            fork_server = self._pool.find((fork_server, route))
        return fork_server is not None

    def _take_step(self, fork_server: ForkServer, route: Hashable, step: Step) -> bool:
        """Have the template take it, unless it has. Return whether the result can serve this launch."""
        if fork_server.step is None:
            fork_server.step = fork_server.load(step.load, self._timeout)
            self._findings.add_readers(fork_server.step)
            self._findings.libraries |= dict.fromkeys(fork_server.step.libraries)
        report = self._findings.steps[route] = fork_server.step
        if report.obstacle is not None:
            self._pool.shut_down(fork_server)
        return self._obstacle(report) is None

    def _add_libraries(self, fork_server: ForkServer, names: Sequence[str], changed: set[str]) -> bool:
        """Return False if one of them has spoilt the template for this launch."""
        findings = self._findings
        if fork_server.modules.issuperset(names) or _ANY_NATIVE in changed:
            return True
        left_out = findings.unsafe_libraries.union(*(findings.readers.get(name, ()) for name in changed))
        for name in names:
            if name in fork_server.modules or not left_out.isdisjoint(_with_parents(name)):
                continue
            report = fork_server.load(functools.partial(import_library, name), self._timeout)
            fork_server.read_by_libraries |= {*report.variables, _ANY_NATIVE}
            findings.add_readers(report, name)
            if report.obstacle is not None or report.has_run_project_code:
                findings.unsafe_libraries.add(name)
                self._pool.shut_down(fork_server)
                return False
            if not changed.isdisjoint(report.variables):
                return False
        return True


def _overwritten(report: ImportReport) -> set[str]:
    return report.overwritten | {
        _ANY_NATIVE for name in report.overwritten if name.startswith(_READ_NATIVELY)
    }


def _with_parents(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
