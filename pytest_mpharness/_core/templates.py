"""The warm processes from which ``forkserver`` ranks are forked. Each is a rank with a supervisor."""

from __future__ import annotations

import functools
import math
import pickle
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from io import FileIO
from typing import Any

from . import descriptors, processes, system
from .ends import Ends
from .signal_names import SIGKILL
from .stopping import StopRoutine
from .supervisor import Supervisor
from .surroundings import Surroundings
from .template_job import Fork, Import, TemplateJob

_FORK_PATIENCE = 10.0  # one launch's short timeout must not cost other groups their template


class TemplateTimeout(Exception):
    def __init__(self, stacks: str) -> None:
        self.stacks = stacks


class TemplateDied(OSError):
    pass


class Template:
    def __init__(self, surroundings: Surroundings) -> None:
        self.versions: dict[str, Hashable] = {}
        self._users = 0  # launches under way, and ranks that it has forked
        self._users_lock = threading.RLock()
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
