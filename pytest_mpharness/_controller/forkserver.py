"""Starts fork servers, sends them requests, and keeps a pool of them.

A fork server imports modules once, and ``forkserver`` ranks are then forked from it. The controller treats
each of its processes as a rank that runs a ``ForkServerJob``, under a supervisor of the fork server's own.

A forked process has the same hash seed as its parent, and therefore the same order of sets. Spawned ranks
would differ in that. So one ``ForkServer`` is a pair of processes that do the same imports with different
seeds, and ranks are forked from the two alternately.

The pool keeps a few fork servers, and shuts down the least recently used one when it is full. ``preloading``
decides which one a launch uses.

Runs in the controller. The fork server's own code is in the ``_forkserver`` package.
"""

from __future__ import annotations

import contextlib
import math
import pickle
import sys
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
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

# A fork server gets at least this many seconds to fork. A timeout kills the fork server, and other groups
# must not lose it just because one launch has a short timeout.
_FORK_TIMEOUT = 10.0


class ForkServerTimeout(Exception):
    """A fork server did not answer a request in time. ``stacks`` shows where it was stuck."""

    def __init__(self, stacks: str) -> None:
        self.stacks = stacks


class ForkServerDied(OSError):
    """A fork server's process ended while the controller was waiting for its answer."""

    exit_code: int | None


class ForkServer:
    """The controller's handle on one fork server, which has two processes unless the hash seed is fixed."""

    def __init__(self, rank_env: RankEnvironment, parent: ForkServer | None = None) -> None:
        """Start the processes. They are forked from ``parent`` if it is given, and spawned otherwise."""
        self.parent = parent
        self.used_at = system.now()
        self.modules: frozenset[str] = frozenset()  # all the modules that it has imported
        self.step_report: ImportReport | None = None  # the report on the preloading step that it has run
        self.read_by_libraries: set[str] = set()  # the environment variables that its libraries have read
        # The users are the pool, each launch in progress, and each live process that was forked from it.
        self._users = 0
        self._users_lock = threading.RLock()
        self._is_shut_down = False
        self._request_lock = threading.RLock()
        self._import_request: Import  # the request that `begin_loading` has sent most recently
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

    def _start_process(self, index: int, rank_env: RankEnvironment) -> None:
        starter: children.Starter
        if self.parent is None:
            spawn_one = partial(children.spawn, environ=rank_env.environ, cwd=rank_env.cwd)
            starter = partial(map, spawn_one)
        else:
            starter = partial(self.parent.fork, first_process=index, deadline=system.now())
        self._supervisor.start(starter, [rank_env.tag])
        message, fds = rank_env.start_message("fork server", pickle.dumps(ForkServerJob()))
        self._ranks[index].send(message, fds)

    def is_alive(self) -> bool:
        """Return whether all of its processes are running."""
        self._supervisor.poll()
        return all(rank.running for rank in self._ranks)

    def load(self, load: Callable[[], object], timeout: float) -> ImportReport:
        """Call ``load`` in each process, and return a report on what its imports have done.

        If a process dies, the report gives that as its obstacle. Raises ForkServerTimeout.
        """
        with self._request_lock, self._killed_on_error():
            self.begin_loading([load], ())
            return self._next_report(timeout)

    def begin_loading(self, loads: Sequence[Callable[[], object]], rank_variables: Collection[str]) -> None:
        """Send each process an ``Import`` request, and do not wait. Call ``reports`` before anything else."""
        self._import_request = Import(loads, project_at(host.current.project_root()), rank_variables)
        with self._killed_on_error():
            for rank in self._ranks:
                rank.send(self._import_request)

    def reports(self, timeout: float) -> Iterator[ImportReport]:
        """Yield a report for each function that was passed to ``begin_loading``, as its call finishes.

        The reports end early if the fork server leaves out the remaining calls. See ``Import.is_last``.
        """
        for _ in self._import_request.loads:
            report = self._next_report(timeout)
            yield report
            if self._import_request.is_last(report):
                return

    def _next_report(self, timeout: float) -> ImportReport:
        try:
            with self._request_lock, self._killed_on_error():
                answers = self._await_answers(self._ranks, system.now() + timeout)
        except ForkServerDied as death:
            return ImportReport(
                f"its import outside a rank has ended the process with code {death.exit_code}"
            )
        # An obstacle in either process makes the whole fork server unusable.
        reports: list[ImportReport] = list(answers.values())
        with_obstacle = [report for report in reports if report.obstacle is not None]
        report = with_obstacle[0] if with_obstacle else reports[0]
        self.modules = report.modules
        return report

    def fork(
        self, batch: Sequence[ChildFiles], first_process: int, deadline: float
    ) -> Iterator[children.Process]:
        """Fork one process for each item of ``batch``, and yield the processes in that order.

        The fork server's processes take turns. ``first_process``, modulo their number, selects the one that
        forks the first item.
        """
        parents = [self._ranks[(first_process + index) % len(self._ranks)] for index in range(len(batch))]
        status_pipes: list[FileIO] = []  # the read ends on which the exit codes will arrive
        try:
            with contextlib.ExitStack() as stack:
                fds: dict[RankHandle, list[int]] = {}
                for parent, child_files in zip(parents, batch, strict=True):
                    read_end, write_end = private_fds.pipe()
                    status_pipes.append(read_end)
                    stack.callback(private_fds.close, write_end)
                    system.pipes.never_wait(read_end)
                    fds.setdefault(parent, []).extend([*child_files.fds(), write_end.fileno()])
                with self._request_lock, self._killed_on_error():
                    for parent, its_fds in fds.items():
                        parent.send(Fork(), its_fds)
                    replies = self._await_answers(fds, max(deadline, system.now() + _FORK_TIMEOUT))
            # If one fork has failed, the fork server's other process may still have forked later ranks. Those
            # ranks find their channels closed, and exit.
            for parent in parents:
                reply = replies[parent].pop(0)
                if isinstance(reply, OSError):
                    raise reply
                yield _ForkedProcess(reply, status_pipes.pop(0), self)
        finally:
            private_fds.close(*status_pipes)

    def wake(self) -> None:
        """Resume the fork server's processes, in case they are suspended."""
        for rank in self._ranks:
            rank.send_request_signal(system.signals.CONTINUE)

    def hold(self) -> None:
        """Keep the fork server running until a matching call of ``release``."""
        with self._users_lock:
            self._users += 1

    def release(self, *, shut_down: bool = False) -> None:
        """Undo one call of ``hold``.

        The pool passes ``shut_down=True`` when it drops the fork server. From then on the fork server gets no
        new launches, and it is killed as soon as its last user has released it.
        """
        with self._users_lock:
            self._users -= 1
            if shut_down:
                self._is_shut_down = True
            unused = self._is_shut_down and self._users == 0
        if unused:
            self._supervisor.close()

    @contextlib.contextmanager
    def _killed_on_error(self) -> Iterator[None]:
        """Kill the fork server if the block raises. A late answer would be mistaken for the next one."""
        try:
            yield
        except BaseException:
            self._supervisor.close()
            raise

    def _await_answers(self, asked: Collection[RankHandle], deadline: float) -> dict[RankHandle, Any]:
        """Return the next answer of each of these processes. Raises ForkServerTimeout or ForkServerDied."""

        def have_answered() -> bool:
            return all(rank.messages and not rank.record.stop_reason for rank in asked)

        def has_one_died() -> bool:
            return any(not rank.running and rank.record.stop_reason is None for rank in asked)

        self._supervisor.set_deadline(deadline)
        try:
            self._supervisor.run_until(lambda: have_answered() or has_one_died())
        finally:
            self._supervisor.set_deadline(math.inf)
        if have_answered():
            return {rank: rank.messages.pop(0) for rank in asked}
        ended = [rank for rank in asked if not rank.running]
        unanswered = [rank for rank in ended if not rank.messages]
        raise _error_for_ended(unanswered[0] if unanswered else ended[0])


def _error_for_ended(rank: RankHandle) -> Exception:
    """Return the exception to raise for a fork server's process that has ended."""
    record = rank.record
    if record.kind == "timed_out":
        return ForkServerTimeout(record.stacks)
    stderr_tail = record.error.traceback if record.error else rank.stderr.tail()
    error = ForkServerDied(f"its fork server ended with code {record.exit_code}\n{stderr_tail}".rstrip())
    error.exit_code = record.exit_code
    return error


class _ForkedProcess:
    """A process that a fork server has forked. It implements ``children.Process``.

    The process is not the controller's child, so the fork server reaps it and writes its exit code to a pipe.
    That pipe is the sentinel.
    """

    def __init__(self, pid: int, status: FileIO, fork_server: ForkServer) -> None:
        self.pid = pid
        self.sentinel: FileIO | None = status
        self._fork_server = fork_server
        fork_server.hold()

    def poll(self) -> int | None:
        assert self.sentinel is not None
        code = self.sentinel.read(16)
        # The pipe does not block: None means that the process is running, and b"" that the writer is gone.
        if code == b"":
            raise children.Lost("the fork server that it was forked from has died")
        return None if code is None else int(code)

    def wake_reaper(self) -> None:
        self._fork_server.wake()

    def close(self) -> None:
        private_fds.close(self.sentinel)
        self._fork_server.release()


# The pool keeps at most this many spawned fork servers, and as many again that were forked from another one.
# Each of them has two processes.
_MAX_SERVERS_PER_KIND = 4


@dataclass
class ForkServerPool:
    """The fork servers of this controller, each stored with a key that says what it is for.

    Hold ``lock`` while using the pool.
    """

    keys: dict[ForkServer, Hashable] = field(default_factory=dict)  # The oldest fork server comes first.
    lock: threading.RLock = field(default_factory=threading.RLock)
    # `preloading` stores here what it has learnt about imports. That knowledge outlasts the fork servers that
    # ran the imports.
    findings: dict[Hashable, object] = field(default_factory=dict)
    # These fork servers are running imports whose reports no launch has read yet. `preloading` stores each
    # under the key of its launches, with the libraries that it imports.
    started_early: dict[Hashable, tuple[ForkServer, Sequence[str]]] = field(default_factory=dict)
    _first_environ: Mapping[str, str] | None = None

    def first_environ(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        """Return the ``environ`` of the first call, as a substitute for the environment before any test."""
        self._first_environ = self._first_environ or environ
        return self._first_environ

    def find(
        self, key: Hashable, is_suitable: Callable[[ForkServer], bool] | None = None
    ) -> ForkServer | None:
        """Return the oldest suitable fork server with this key, and mark it as recently used.

        A fork server that turns out to have died is removed from the pool.
        """
        candidates = [fork_server for fork_server, its_key in self.keys.items() if its_key == key]
        for fork_server in candidates:
            if not fork_server.is_alive():
                self.shut_down(fork_server)
            elif is_suitable is None or is_suitable(fork_server):
                fork_server.used_at = system.now()
                return fork_server
        return None

    def add(self, key: Hashable, create: Callable[[], ForkServer]) -> ForkServer:
        """Create a fork server and store it. Shut down the least recently used one if the pool is full."""
        # Ctrl-C must not come between these steps. Nothing would shut down a fork server outside the pool.
        with interrupts.held():
            fork_server = create()
            fork_server.hold()
            self.keys[fork_server] = key
        is_spawned = fork_server.parent is None
        same_kind = [other for other in self.keys if (other.parent is None) == is_spawned]
        if len(same_kind) > _MAX_SERVERS_PER_KIND:
            self.shut_down(min(same_kind, key=lambda other: other.used_at))
        return fork_server

    def shut_down(self, fork_server: ForkServer) -> None:
        """Remove the fork server, and those forked from it. Each is killed once its ranks have ended."""
        forked_from_it = [other for other in self.keys if other.parent is fork_server]
        for child in forked_from_it:
            self.shut_down(child)
        with interrupts.held():
            del self.keys[fork_server]
            fork_server.release(shut_down=True)


pool = ForkServerPool()


def shut_down_all() -> None:
    """Shut down every fork server, and forget what has been learnt about imports."""
    with pool.lock:
        roots = [fork_server for fork_server in pool.keys if fork_server.parent is None]
        for fork_server in roots:
            pool.shut_down(fork_server)
        pool.findings.clear()
        pool.started_early.clear()


def _forget_in_child() -> None:
    """Give a forked child an empty pool. The fork servers belong to its parent."""
    global pool
    pool = ForkServerPool()


system.at_fork(after_in_child=_forget_in_child)
