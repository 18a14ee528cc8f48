"""The warm processes from which ``forkserver`` ranks are forked. Each is a rank with a supervisor.

Forks share their parent's hash seed, and with it the order of sets. So a template is a pair of processes
that do the same imports, and ranks are forked from the two in turn.

The controller's templates. It keeps a few, and ends those that were used least recently.
"""

from __future__ import annotations

import math
import pickle
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from io import FileIO
from typing import Any

from .. import _host as host
from .. import _system as system
from .._forkserver.import_watch import ImportReport
from .._forkserver.main import Fork, Import, TemplateJob
from .._system import children, private_fds
from .._system.children import Ends
from .._system.signal_names import SIGKILL
from .._util.code_origins import project_at
from . import interrupts
from .rank_environment import Surroundings
from .rank_handle import Rank
from .stopping import StopRoutine
from .supervisor import Supervisor

_FORK_PATIENCE = 10.0  # one launch's short timeout must not cost other groups their template


class TemplateTimeout(Exception):
    def __init__(self, stacks: str) -> None:
        self.stacks = stacks


class TemplateDied(OSError):
    exit_code: int | None


class Template:
    def __init__(self, surroundings: Surroundings, parent: Template | None = None) -> None:
        """It is forked from ``parent``, or else spawned."""
        self.parent = parent
        self.used_at = system.now()
        self.modules: frozenset[str] = frozenset()
        self.step: ImportReport | None = None  # of the project's code that it has run
        self.read_by_libraries: set[str] = set()  # variables
        self._users = 0  # launches under way, and ranks that it has forked
        self._users_lock = threading.RLock()
        self._retired = False
        self._lock = threading.RLock()
        self._supervisor = Supervisor(StopRoutine(SIGKILL, 0))
        self._ranks = self._supervisor.ranks
        seed = surroundings.environ.get("PYTHONHASHSEED", "")
        has_fixed_seed = seed.isdecimal() and not sys.flags.ignore_environment
        try:
            for side in range(1 if has_fixed_seed else 2):
                self._start_process(side, surroundings.marked())
        except BaseException:
            self._supervisor.close()
            raise

    def _start_process(self, side: int, own: Surroundings) -> None:
        starter: children.Starter
        if self.parent is None:
            starter = partial(map, partial(children.spawn, environ=own.environ, cwd=own.cwd))
        else:
            starter = partial(self.parent.fork, first_turn=side, deadline=system.now())
        self._supervisor.start(starter, [own.mark])
        self._ranks[side].send(*own.begin("template", pickle.dumps(TemplateJob())))

    def is_alive(self) -> bool:
        self._supervisor.poll()
        return all(rank.running for rank in self._ranks)

    def load(self, load: Callable[[], object], timeout: float) -> ImportReport:
        request = Import(load, project_at(host.current.project_root()))
        try:
            reports = self._ask(request, dict.fromkeys(self._ranks, ()), system.now() + timeout).values()
        except TemplateDied as death:
            return ImportReport(
                f"its import outside a rank has ended the process with code {death.exit_code}"
            )
        report: ImportReport = max(reports, key=lambda each: each.obstacle is not None)
        self.modules = report.modules
        return report

    def fork(self, batch: Sequence[Ends], first_turn: int, deadline: float) -> Iterator[children.Process]:
        """``first_turn`` says which of its processes forks the first of the batch."""
        parents = [self._ranks[(first_turn + index) % len(self._ranks)] for index in range(len(batch))]
        statuses: list[FileIO] = []
        try:
            with ExitStack() as stack:
                fds: dict[Rank, list[int]] = {}
                for parent, ends in zip(parents, batch, strict=True):
                    status, theirs = private_fds.pipe()
                    statuses.append(status)
                    stack.callback(private_fds.close, theirs)
                    system.pipes.never_wait(status)
                    fds.setdefault(parent, []).extend([*ends.fds(), theirs.fileno()])
                answers = self._ask(Fork(), fds, max(deadline, system.now() + _FORK_PATIENCE))
            # After an error, a later fork of the other process finds its channel closed, and exits.
            for parent in parents:
                answer = answers[parent].pop(0)
                if isinstance(answer, OSError):
                    raise answer
                yield _Grandchild(answer, statuses.pop(0), self)
        finally:
            private_fds.close(*statuses)

    def wake(self) -> None:
        for rank in self._ranks:
            rank.request(system.signals.CONTINUE)

    def hold(self) -> None:
        with self._users_lock:
            self._users += 1

    def let_go(self, *, retire: bool = False) -> None:
        """A retired template takes no more launches, and ends with its last rank."""
        with self._users_lock:
            self._users -= 1
            self._retired |= retire
            unused = self._retired and self._users == 0
        if unused:
            self._supervisor.close()

    def _ask(self, request: object, fds: Mapping[Rank, Sequence[int]], deadline: float) -> dict[Rank, Any]:
        """Send the request to each of these processes, with its descriptors, and return their answers."""
        supervisor = self._supervisor

        def have_answered() -> bool:
            return all(rank.notes and not rank.history.stop_reason for rank in fds)

        def has_one_died() -> bool:
            return any(not rank.running and rank.history.stop_reason is None for rank in fds)

        with self._lock:
            supervisor.set_deadline(deadline)
            try:
                for rank, own in fds.items():
                    rank.send(request, own)
                supervisor.run_until(lambda: have_answered() or has_one_died())
                if have_answered():
                    return {rank: rank.notes.pop() for rank in fds}
                ended = [rank for rank in fds if not rank.running]
                raise _explain_end(min(ended, key=lambda rank: bool(rank.notes)))
            except BaseException:
                supervisor.close()  # an answer would be taken for that of the next request
                raise
            finally:
                supervisor.set_deadline(math.inf)


def _explain_end(rank: Rank) -> Exception:
    history = rank.history
    if history.kind == "timed_out":
        return TemplateTimeout(history.stacks)
    last_words = history.error.traceback if history.error else rank.stderr.tail()
    error = TemplateDied(f"its template ended with code {history.exit_code}\n{last_words}".rstrip())
    error.exit_code = history.exit_code
    return error


class _Grandchild:
    """A rank that a template forked. The template reaps it, and writes its exit code to a pipe."""

    def __init__(self, pid: int, status: FileIO, template: Template) -> None:
        self.pid = pid
        self.sentinel: FileIO | None = status
        self._template = template
        template.hold()

    def poll(self) -> int | None:
        assert self.sentinel is not None
        code = self.sentinel.read(16)
        if code == b"":
            raise children.Lost("the template that it was forked from has died")
        return None if code is None else int(code)

    def wake_reaper(self) -> None:
        self._template.wake()

    def close(self) -> None:
        private_fds.close(self.sentinel)
        self._template.let_go()


# Of spawned templates, and as many again of those that were forked from another. Each has two processes.
_MOST_OF_A_KIND = 4


@dataclass
class Pool:
    keys: dict[Template, Hashable] = field(default_factory=dict)  # the oldest template first
    lock: threading.RLock = field(default_factory=threading.RLock)
    # What `preloading` has learnt about imports, which outlasts the templates that have tried them.
    findings: dict[Hashable, object] = field(default_factory=dict)
    _first_environ: Mapping[str, str] | None = None

    def first_environ(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        """Return what the first call was given. It stands for the environment before any test."""
        self._first_environ = self._first_environ or environ
        return self._first_environ

    def find(self, key: Hashable, is_suitable: Callable[[Template], bool] | None = None) -> Template | None:
        """Return the oldest suitable template that was added with this key, and note its use."""
        for template in [template for template, own in self.keys.items() if own == key]:
            if not template.is_alive():
                self.retire(template)
            elif is_suitable is None or is_suitable(template):
                template.used_at = system.now()
                return template
        return None

    def add(self, key: Hashable, create: Callable[[], Template]) -> Template:
        with interrupts.held():  # one that is not in the pool would never be retired
            template = create()
            template.hold()
            self.keys[template] = key
        alike = [other for other in self.keys if (other.parent is None) == (template.parent is None)]
        if len(alike) > _MOST_OF_A_KIND:
            self.retire(min(alike, key=lambda other: other.used_at))
        return template

    def retire(self, template: Template) -> None:
        """End it, and the templates that were forked from it, once their ranks have ended."""
        for child in [other for other in self.keys if other.parent is template]:
            self.retire(child)
        with interrupts.held():
            del self.keys[template]
            template.let_go(retire=True)


pool = Pool()


def retire_all() -> None:
    with pool.lock:
        for template in [template for template in pool.keys if template.parent is None]:
            pool.retire(template)
        pool.findings.clear()


def _forget_in_child() -> None:
    global pool
    pool = Pool()


system.at_fork(after_in_child=_forget_in_child)
