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
from .._forkserver.main import Fork, ForkServerJob, Import
from .._system import children, private_fds
from .._system.children import ChildFiles
from .._system.signal_names import SIGKILL
from .._util.code_origins import project_at
from . import interrupts
from .rank_environment import RankEnvironment
from .rank_handle import RankHandle
from .stopping import StopRoutine
from .supervisor import Supervisor

_FORK_TIMEOUT = 10.0  # one launch's short timeout must not cost other groups their template


class ForkServerTimeout(Exception):
    def __init__(self, stacks: str) -> None:
        self.stacks = stacks


class ForkServerDied(OSError):
    exit_code: int | None


class ForkServer:
    def __init__(self, rank_env: RankEnvironment, parent: ForkServer | None = None) -> None:
        """It is forked from ``parent``, or else spawned."""
        self.parent = parent
        self.used_at = system.now()
        self.modules: frozenset[str] = frozenset()
        self.step: ImportReport | None = None  # of the project's code that it has run
        self.read_by_libraries: set[str] = set()  # variables
        self._users = 0  # launches under way, and ranks that it has forked
        self._users_lock = threading.RLock()
        self._is_shut_down = False
        self._lock = threading.RLock()
        self._supervisor = Supervisor(StopRoutine(SIGKILL, 0))
        self._ranks = self._supervisor.ranks
        seed = rank_env.environ.get("PYTHONHASHSEED", "")
        has_fixed_seed = seed.isdecimal() and not sys.flags.ignore_environment
        try:
            for index in range(1 if has_fixed_seed else 2):
                self._start_process(index, rank_env.tagged())
        except BaseException:
            self._supervisor.close()
            raise

    def _start_process(self, index: int, own: RankEnvironment) -> None:
        starter: children.Starter
        if self.parent is None:
            starter = partial(map, partial(children.spawn, environ=own.environ, cwd=own.cwd))
        else:
            starter = partial(self.parent.fork, first_process=index, deadline=system.now())
        self._supervisor.start(starter, [own.tag])
        self._ranks[index].send(*own.start_message("fork server", pickle.dumps(ForkServerJob())))

    def is_alive(self) -> bool:
        self._supervisor.poll()
        return all(rank.running for rank in self._ranks)

    def load(self, load: Callable[[], object], timeout: float) -> ImportReport:
        request = Import(load, project_at(host.current.project_root()))
        try:
            reports = self._ask(request, dict.fromkeys(self._ranks, ()), system.now() + timeout).values()
        except ForkServerDied as death:
            return ImportReport(
                f"its import outside a rank has ended the process with code {death.exit_code}"
            )
        report: ImportReport = max(reports, key=lambda each: each.obstacle is not None)
        self.modules = report.modules
        return report

    def fork(
        self, batch: Sequence[ChildFiles], first_process: int, deadline: float
    ) -> Iterator[children.Process]:
        """``first_process`` says which of its processes forks the first of the batch."""
        parents = [self._ranks[(first_process + index) % len(self._ranks)] for index in range(len(batch))]
        statuses: list[FileIO] = []
        try:
            with ExitStack() as stack:
                fds: dict[RankHandle, list[int]] = {}
                for parent, child_files in zip(parents, batch, strict=True):
                    status, theirs = private_fds.pipe()
                    statuses.append(status)
                    stack.callback(private_fds.close, theirs)
                    system.pipes.never_wait(status)
                    fds.setdefault(parent, []).extend([*child_files.fds(), theirs.fileno()])
                replies = self._ask(Fork(), fds, max(deadline, system.now() + _FORK_TIMEOUT))
            # After an error, a later fork of the other process finds its channel closed, and exits.
            for parent in parents:
                reply = replies[parent].pop(0)
                if isinstance(reply, OSError):
                    raise reply
                yield _Grandchild(reply, statuses.pop(0), self)
        finally:
            private_fds.close(*statuses)

    def wake(self) -> None:
        for rank in self._ranks:
            rank.send_request_signal(system.signals.CONTINUE)

    def hold(self) -> None:
        with self._users_lock:
            self._users += 1

    def release(self, *, shut_down: bool = False) -> None:
        """A retired template takes no more launches, and ends with its last rank."""
        with self._users_lock:
            self._users -= 1
            self._is_shut_down |= shut_down
            unused = self._is_shut_down and self._users == 0
        if unused:
            self._supervisor.close()

    def _ask(
        self, request: object, fds: Mapping[RankHandle, Sequence[int]], deadline: float
    ) -> dict[RankHandle, Any]:
        """Send the request to each of these processes, with its descriptors, and return their answers."""
        supervisor = self._supervisor

        def have_answered() -> bool:
            return all(rank.messages and not rank.record.stop_reason for rank in fds)

        def has_one_died() -> bool:
            return any(not rank.running and rank.record.stop_reason is None for rank in fds)

        with self._lock:
            supervisor.set_deadline(deadline)
            try:
                for rank, own in fds.items():
                    rank.send(request, own)
                supervisor.run_until(lambda: have_answered() or has_one_died())
                if have_answered():
                    return {rank: rank.messages.pop() for rank in fds}
                ended = [rank for rank in fds if not rank.running]
                raise _explain_end(min(ended, key=lambda rank: bool(rank.messages)))
            except BaseException:
                supervisor.close()  # an answer would be taken for that of the next request
                raise
            finally:
                supervisor.set_deadline(math.inf)


def _explain_end(rank: RankHandle) -> Exception:
    record = rank.record
    if record.kind == "timed_out":
        return ForkServerTimeout(record.stacks)
    stderr_tail = record.error.traceback if record.error else rank.stderr.tail()
    error = ForkServerDied(f"its fork server ended with code {record.exit_code}\n{stderr_tail}".rstrip())
    error.exit_code = record.exit_code
    return error


class _Grandchild:
    """A rank that a template forked. The template reaps it, and writes its exit code to a pipe."""

    def __init__(self, pid: int, status: FileIO, fork_server: ForkServer) -> None:
        self.pid = pid
        self.sentinel: FileIO | None = status
        self._fork_server = fork_server
        fork_server.hold()

    def poll(self) -> int | None:
        assert self.sentinel is not None
        code = self.sentinel.read(16)
        if code == b"":
            raise children.Lost("the fork server that it was forked from has died")
        return None if code is None else int(code)

    def wake_reaper(self) -> None:
        self._fork_server.wake()

    def close(self) -> None:
        private_fds.close(self.sentinel)
        self._fork_server.release()


# Of spawned templates, and as many again of those that were forked from another. Each has two processes.
_MAX_OF_A_KIND = 4


@dataclass
class ForkServerPool:
    keys: dict[ForkServer, Hashable] = field(default_factory=dict)  # the oldest template first
    lock: threading.RLock = field(default_factory=threading.RLock)
    # What `preloading` has learnt about imports, which outlasts the templates that have tried them.
    findings: dict[Hashable, object] = field(default_factory=dict)
    _first_environ: Mapping[str, str] | None = None

    def first_environ(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        """Return what the first call was given. It stands for the environment before any test."""
        self._first_environ = self._first_environ or environ
        return self._first_environ

    def find(
        self, key: Hashable, is_suitable: Callable[[ForkServer], bool] | None = None
    ) -> ForkServer | None:
        """Return the oldest suitable template that was added with this key, and note its use."""
        for fork_server in [fork_server for fork_server, own in self.keys.items() if own == key]:
            if not fork_server.is_alive():
                self.shut_down(fork_server)
            elif is_suitable is None or is_suitable(fork_server):
                fork_server.used_at = system.now()
                return fork_server
        return None

    def add(self, key: Hashable, create: Callable[[], ForkServer]) -> ForkServer:
        with interrupts.held():  # one that is not in the pool would never be retired
            fork_server = create()
            fork_server.hold()
            self.keys[fork_server] = key
        alike = [other for other in self.keys if (other.parent is None) == (fork_server.parent is None)]
        if len(alike) > _MAX_OF_A_KIND:
            self.shut_down(min(alike, key=lambda other: other.used_at))
        return fork_server

    def shut_down(self, fork_server: ForkServer) -> None:
        """End it, and the templates that were forked from it, once their ranks have ended."""
        for child in [other for other in self.keys if other.parent is fork_server]:
            self.shut_down(child)
        with interrupts.held():
            del self.keys[fork_server]
            fork_server.release(shut_down=True)


pool = ForkServerPool()


def shut_down_all() -> None:
    with pool.lock:
        for fork_server in [fork_server for fork_server in pool.keys if fork_server.parent is None]:
            pool.shut_down(fork_server)
        pool.findings.clear()


def _forget_in_child() -> None:
    global pool
    pool = ForkServerPool()


system.at_fork(after_in_child=_forget_in_child)
