"""The standard library's processes and pools, tied to a scope so that none outlives its test."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import weakref
from collections.abc import Callable
from io import FileIO
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

from .. import _host as host
from .. import _system as system
from .._controller import interrupts, watchdog
from .._controller.cleanup_scope import CleanupScope
from .._controller.stopping import StopRoutine
from .._controller.supervisor import Supervisor
from .._controller.timers import TimeLimit, TimeLimitExceeded
from .._protocol.preparations import Preparations
from .._system import process_tags
from .._system.children import Lost

if TYPE_CHECKING:
    from multiprocessing.pool import Pool
    from multiprocessing.queues import Queue


def tracked_process_class(
    start_method: str, find_scope: Callable[[], CleanupScope | None], routine: StopRoutine
) -> type[BaseProcess]:
    stock: Any = multiprocessing.get_context(start_method).Process  # type: ignore[attr-defined]
    scope_tags: dict[CleanupScope, int] = {}
    latest_preparations: list[Preparations] = []

    class Tracked(stock):  # type: ignore[misc]
        def start(self) -> None:
            if (scope := find_scope()) is None:
                self._start_and_verify()
                return
            if scope not in scope_tags:
                tag = scope_tags[scope] = watchdog.current.new_tag()
                scope.cleanups.insert(0, lambda: _end(scope.processes, tag, routine))
            # The child marks itself before it can have children, and the parent before it can die.
            tag = scope_tags[scope]
            self._mp_tag = _TagWhenUnpickled(tag)
            try:
                with process_tags.passing_on(tag):
                    is_running = self._start_and_verify()
            finally:
                del self._mp_tag
            if is_running:
                system.signalling.add_started(self.pid, leads_group=False)
                scope.afterwards.append(functools.partial(system.signalling.forget_started, self.pid))
                process_tags.tag_process(self.pid, tag)
            if self.pid is not None:
                scope.processes.append(self)

        def _start_and_verify(self) -> bool:
            """Start the process, and return whether it still runs.

            multiprocessing calls the system through names that the test may have mocked, so the pid that it
            reports is trusted only if it is a new one, and that of a descendant of this process.
            """
            older_pids = process_tags.all_pids()
            # A pool replaces its workers from a thread, at a moment when any test may be running.
            if system.is_main_thread() or not latest_preparations:
                latest_preparations[:] = [
                    Preparations.pack(host.current.preparations(start_method), start_method)
                ]
            # First among the attributes, so that a spawned child runs them before it unpickles its target.
            self.__dict__ = {"_mp_preparations": _RunWhenUnpickled(latest_preparations[0]), **vars(self)}
            try:
                super().start()
            finally:
                del self._mp_preparations
            pid = self.pid
            if pid is None:  # the test has mocked start() itself
                return False
            if system.signalling.is_real_pid(pid) and pid not in older_pids:
                try:
                    if system.getpid() in (1, *system.signalling.ancestry(pid)[1:]):
                        return True
                except ProcessLookupError:
                    return False
            # Make multiprocessing forget the pid too, or it would signal it at exit.
            self._popen = None
            multiprocessing.process._children.discard(self)  # type: ignore[attr-defined]
            raise RuntimeError(
                f"mp_context.Process was given {pid!r} as its pid, and has started no such process. "
                "Do not mock os.fork, or the parts of multiprocessing that start a process, while it starts."
            )

        def _bootstrap(self, *args: Any, **kwargs: Any) -> Any:
            """In the child."""
            if start_method == "fork":
                self._mp_preparations.preparations.run()
            return super()._bootstrap(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> Any:
            if type(self) is not Tracked:
                return super().__reduce_ex__(protocol)
            return functools.partial(object.__new__, stock), (), vars(self)

    Tracked.__name__ = Tracked.__qualname__ = stock.__name__
    return Tracked


def track_pool(scope: CleanupScope, pool: Pool, kill_after: float) -> None:
    """It ends before its workers, which it would replace."""

    def terminate() -> None:
        # It waits for good on a worker that ignores SIGTERM, or that has died with a queue's lock.
        with contextlib.suppress(TimeLimitExceeded), interrupts.force_kill_on_ctrl_c():
            TimeLimit(0.1 if interrupts.must_force_kill() else max(kill_after, 1)).run(pool.terminate)

    scope.cleanups.append(terminate)


def track_queue(scope: CleanupScope, queue: Queue[Any]) -> None:
    """Python would not exit before someone has read what the test has put in it."""
    reference = weakref.ref(queue)

    def let_go() -> None:
        if alive := reference():
            alive.cancel_join_thread()

    scope.afterwards.append(let_go)


class _RunWhenUnpickled:
    def __init__(self, preparations: Preparations) -> None:
        self.preparations = preparations

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.preparations.pickled.values:
            return tuple, ()  # and the child is spared the imports
        return Preparations.run, (self.preparations,)


class _TagWhenUnpickled:
    def __init__(self, tag: int) -> None:
        self._tag = tag

    def __reduce__(self) -> tuple[Any, ...]:
        return process_tags.tag_self, (self._tag,)


class _AdoptedProcess:
    """Gives a process of ``multiprocessing`` the interface that the supervisor needs."""

    sentinel: FileIO | None = None

    def __init__(self, process: BaseProcess) -> None:
        assert process.pid is not None
        self.pid = process.pid
        self._process = process

    def poll(self) -> int | None:
        code = self._process.exitcode
        if code is None and not system.processes.exists(self.pid):
            raise Lost("other code took its exit status")
        return code

    def wake_reaper(self) -> None:
        pass

    def close(self) -> None:
        pass


def _end(processes: list[BaseProcess], tag: int, routine: StopRoutine) -> None:
    """Stop the processes as ranks are stopped, and then kill their descendants."""
    supervisor = Supervisor(routine)
    try:
        for process in processes:
            with contextlib.suppress(ValueError):  # the user has closed it
                if process.pid is not None and process.exitcode is None:
                    supervisor.adopt(_AdoptedProcess(process))
        if supervisor.ranks and not interrupts.must_force_kill():
            with interrupts.force_kill_on_ctrl_c():
                supervisor.stop(supervisor.ranks, "cancel")
                supervisor.run_until(supervisor.all_ended)
    finally:
        supervisor.close()
        if process_tags.in_use({tag}):
            from .._system import process_tree

            process_tree.kill_tagged({tag})
        for process in processes:
            with contextlib.suppress(ValueError):
                process.join()
