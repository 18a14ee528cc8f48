"""The warm processes from which ``forkserver`` ranks are forked. Each is a rank with a supervisor."""

from __future__ import annotations

import functools
import importlib
import math
import pickle
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from io import FileIO
from typing import Any

from . import descriptors, interruptions, processes, system
from .ends import Ends
from .records import record
from .signal_names import SIGKILL
from .stopping import StopRoutine
from .supervisor import Supervisor
from .surroundings import Surroundings
from .template_job import Fork, Import, TemplateJob

_MAX_TEMPLATES = 6
_FORK_PATIENCE = 10.0  # one launch's short timeout must not cost other groups their template
_READ_AT_START = ("PYTHON", "LD_", "DYLD_", "LC_", "LANG")  # by the interpreter or the loader


@record
class Preload:
    """What a template can do once for all the ranks that it forks."""

    family: Hashable  # preloads of one family share a template
    versions: Mapping[str, Hashable]  # what `load` brings in, by name
    load: Callable[[], object]  # pickles


class TemplateTimeout(Exception):
    def __init__(self, stacks: str) -> None:
        self.stacks = stacks


class TemplateDied(OSError):
    pass


class Template:
    def __init__(self, surroundings: Surroundings) -> None:
        self.versions: dict[str, Hashable] = {}
        self._users = 0  # launches under way, and ranks that it has forked
        self._retired = False
        self._lock = threading.RLock()
        self._supervisor = Supervisor(StopRoutine(SIGKILL, 0))
        spawn = functools.partial(processes.spawn, environ=surroundings.environ, cwd=surroundings.cwd)
        try:
            self._supervisor.start(functools.partial(map, spawn), [surroundings.mark])
            [self._rank] = self._supervisor.ranks
            self._rank.send(*surroundings.begin("template", pickle.dumps(TemplateJob())))
        except BaseException:
            self._supervisor.close()
            raise

    def is_alive(self) -> bool:
        self._supervisor.poll()
        return self._rank.running

    def load(self, load: Callable[[], object], deadline: float) -> bool:
        try:
            return self._ask(Import(load), (), deadline) is True
        except TemplateDied:
            return False

    def fork(self, batch: Sequence[Ends], deadline: float) -> Iterator[processes.Process]:
        statuses: list[FileIO] = []
        try:
            with ExitStack() as stack:
                fds = []
                for ends in batch:
                    status, theirs = descriptors.pipe()
                    statuses.append(status)
                    stack.callback(descriptors.close, theirs)
                    system.wires.never_wait(status)
                    fds += [*ends.fds(), theirs.fileno()]
                answers = self._ask(Fork(), fds, max(deadline, system.now() + _FORK_PATIENCE))
            for answer in answers:
                if isinstance(answer, OSError):
                    raise answer
                yield _Grandchild(answer, statuses.pop(0), self)
        finally:
            descriptors.close(*statuses)

    def wake(self) -> None:
        self._rank.request(system.signals.CONTINUE)

    def hold(self) -> None:
        with _users_lock:
            self._users += 1

    def let_go(self, *, retire: bool = False) -> None:
        """A retired template takes no more launches, and ends with its last rank."""
        with _users_lock:
            self._users -= 1
            self._retired |= retire
            unused = self._retired and self._users == 0
        if unused:
            self._supervisor.close()

    def _ask(self, request: object, fds: Sequence[int], deadline: float) -> Any:
        rank, supervisor = self._rank, self._supervisor
        with self._lock:
            supervisor.deadline = deadline
            try:
                rank.send(request, fds)
                answered = supervisor.run_until(lambda: bool(rank.notes) and not rank.history.stop_reason)
            except BaseException:
                supervisor.close()  # its answer would be taken for that of the next request
                raise
            finally:
                supervisor.deadline = math.inf
            if answered:
                return rank.notes.pop()
        if rank.history.kind == "timed_out":
            raise TemplateTimeout(rank.history.stacks)
        last_words = rank.history.error.traceback if rank.history.error else rank.stderr.tail()
        raise TemplateDied(f"its template ended with code {rank.history.exit_code}\n{last_words}".rstrip())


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
            raise processes.Lost("the template that it was forked from has died")
        return None if code is None else int(code)

    def wake_reaper(self) -> None:
        self._template.wake()

    def close(self) -> None:
        descriptors.close(self.sentinel)
        self._template.let_go()


@dataclass
class _Pool:
    templates: dict[Hashable, Template] = field(default_factory=dict)  # least recently used first
    unsafe: set[Hashable] = field(default_factory=set)
    lock: threading.RLock = field(default_factory=threading.RLock)


_pool = _Pool()
_users_lock = threading.RLock()


def acquire(
    surroundings: Surroundings,
    preload: Preload | None,
    warm: Sequence[str],
    deadline: float,
    stack: ExitStack,
) -> Template:
    """A template that is ready to fork, and is held until ``stack`` closes.

    It has imported the libraries ``warm`` and, unless that fails or makes forking unsafe, ``preload``.
    """
    with _pool.lock:
        for wanted in filter(None, (preload, Preload(None, {}, int))):
            versions = {**dict.fromkeys(f"library {name}" for name in warm), **wanted.versions}
            load = functools.partial(_import_and_load, warm, wanted.load)
            if template := _prepared(
                surroundings, replace(wanted, versions=versions, load=load), deadline, stack
            ):
                return template
        template = _prepared(surroundings, Preload("bare", {}, int), deadline, stack)
        assert template is not None
        return template


def retire_all() -> None:
    with _pool.lock:
        for key in list(_pool.templates):
            _retire(key)
        _pool.unsafe.clear()


def _prepared(
    surroundings: Surroundings, preload: Preload, deadline: float, stack: ExitStack
) -> Template | None:
    early = {name: x for name, x in surroundings.environ.items() if name.startswith(_READ_AT_START)}
    given = {**early, **surroundings.env_option}
    key = (preload.family, frozenset(given.items()), tuple(surroundings.sys_path))
    attempt = (key, frozenset(preload.versions.items()))
    if attempt in _pool.unsafe:
        return None

    if template := _pool.templates.get(key):
        outdated = any(template.versions.get(name, new) != new for name, new in preload.versions.items())
        if outdated or not template.is_alive():
            _retire(key)
    with interruptions.held():  # one that is not in the pool would never be retired
        template = _pool.templates.pop(key, None)
        if template is None:
            template = Template(surroundings.for_template(given))
            template.hold()  # for the pool
        _pool.templates[key] = template
    if len(_pool.templates) > _MAX_TEMPLATES:
        _retire(next(iter(_pool.templates)))

    if preload.versions.keys() - template.versions.keys():
        if not template.load(preload.load, deadline):
            _pool.unsafe.add(attempt)
            _retire(key)
            return None
        template.versions.update(preload.versions)
    with interruptions.held():
        template.hold()
        stack.callback(template.let_go)
    return template


def _retire(key: Hashable) -> None:
    with interruptions.held():
        _pool.templates.pop(key).let_go(retire=True)


def _import_and_load(names: Sequence[str], load: Callable[[], object]) -> None:
    for name in names:
        importlib.import_module(name)
    load()


def _forget_in_child() -> None:
    global _pool, _users_lock
    _pool, _users_lock = _Pool(), threading.RLock()


system.at_fork(after_in_child=_forget_in_child)
