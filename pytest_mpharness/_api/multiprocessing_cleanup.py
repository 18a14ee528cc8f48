"""Ties the processes, pools and queues of ``multiprocessing`` to the test or fixture that creates them.

``mp_context.Process`` is a subclass of the standard class. It registers each process with the current
``CleanupScope``, and gives it a process tag. When the scope closes, the processes are stopped in the same way
as ranks, and their descendants are found by the tag and killed. These processes are not ranks, so their
failures are not reported.

Runs in the controller, apart from the steps that a child runs as it starts.
"""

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
    """Return a subclass of the start method's ``Process`` class, whose processes end with their scope.

    Args:
        find_scope: Returns the scope that must clean up a process that starts at this moment, or None.
        routine: How to stop the processes that are still running when the scope closes.
    """
    standard_class: Any = multiprocessing.get_context(start_method).Process  # type: ignore[attr-defined]
    scope_tags: dict[CleanupScope, int] = {}  # All the processes of a scope carry the same tag.
    latest_preparations: list[Preparations] = []  # This holds at most one item.

    class Tracked(standard_class):  # type: ignore[misc]
        def start(self) -> None:
            scope = find_scope()
            if scope is None:
                self._start_and_verify()
                return
            if scope not in scope_tags:
                tag = watchdog.current.new_tag()
                scope_tags[scope] = tag
                # The first clean-up in the list runs last, and so after those of any pools.
                scope.cleanups.insert(0, lambda: _stop_processes(scope.processes, tag, routine))
            # The child tags itself, so that it has the tag before it can start children. This process also
            # tags it, below, in case this process dies before the child gets that far.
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
            """Start the process, and return whether it is still running.

            multiprocessing calls the system through names that the test may have mocked. So the pid that it
            reports is trusted only if it is new, and belongs to a descendant of this process.
            """
            older_pids = process_tags.all_pids()
            # A pool replaces its workers from another thread, at a moment when any test may be running. So
            # other threads reuse the latest preparations, instead of asking the hook for the current test's.
            if system.is_main_thread() or not latest_preparations:
                functions = host.current.preparations(start_method)
                latest_preparations[:] = [Preparations.pack(functions, start_method)]
            # Make this the first attribute, so that a spawned child runs the preparations before it
            # unpickles its target.
            self.__dict__ = {"_mp_preparations": _RunWhenUnpickled(latest_preparations[0]), **vars(self)}
            try:
                super().start()
            finally:
                del self._mp_preparations
            pid = self.pid
            if pid is None:  # The test has mocked start() itself.
                return False
            if system.signalling.is_real_pid(pid) and pid not in older_pids:
                try:
                    ancestors = system.signalling.ancestry(pid)[1:]
                except ProcessLookupError:
                    return False
                # `ancestry` leaves out pid 1, which is an ancestor of every process.
                own_pid = system.getpid()
                if own_pid == 1 or own_pid in ancestors:
                    return True
            # Make multiprocessing forget the pid too, or it would signal it at exit.
            self._popen = None
            multiprocessing.process._children.discard(self)  # type: ignore[attr-defined]
            raise RuntimeError(
                f"mp_context.Process was given {pid!r} as its pid, and has started no such process. "
                "Do not mock os.fork, or the parts of multiprocessing that start a process, while it starts."
            )

        def _bootstrap(self, *args: Any, **kwargs: Any) -> Any:
            """Run in the child. A forked child unpickles nothing, so it must run the preparations here."""
            if start_method == "fork":
                self._mp_preparations.preparations.run()
            return super()._bootstrap(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> Any:
            """Pickle the process as an instance of the standard class. A child cannot import this one."""
            if type(self) is not Tracked:
                return super().__reduce_ex__(protocol)
            return functools.partial(object.__new__, standard_class), (), vars(self)

    Tracked.__name__ = Tracked.__qualname__ = standard_class.__name__
    return Tracked


def track_pool(scope: CleanupScope, pool: Pool, kill_after: float) -> None:
    """Terminate the pool when the scope closes.

    This happens before the scope stops its processes, because a running pool would replace its workers.
    """

    def terminate() -> None:
        # Limit the time, because `Pool.terminate` waits forever for a worker that ignores SIGTERM, or that
        # has died while holding a queue's lock.
        with contextlib.suppress(TimeLimitExceeded), interrupts.force_kill_on_ctrl_c():
            seconds = 0.1 if interrupts.must_force_kill() else max(kill_after, 1)
            TimeLimit(seconds).run(pool.terminate)

    scope.cleanups.append(terminate)


def track_queue(scope: CleanupScope, queue: Queue[Any]) -> None:
    """When the scope closes, allow Python to exit without flushing the queue.

    Otherwise Python would not exit until some process had read the items that the test put into the queue.
    """
    reference = weakref.ref(queue)

    def cancel_join() -> None:
        live_queue = reference()
        if live_queue is not None:
            live_queue.cancel_join_thread()

    scope.afterwards.append(cancel_join)


class _RunWhenUnpickled:
    """An attribute of a process that runs the preparations when the child unpickles it."""

    def __init__(self, preparations: Preparations) -> None:
        self.preparations = preparations

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.preparations.pickled.values:
            # There is nothing to run. Unpickle as an empty tuple, which needs no imports in the child.
            return tuple, ()
        return Preparations.run, (self.preparations,)


class _TagWhenUnpickled:
    """An attribute of a process that gives the child its process tag when the child unpickles it."""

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


def _stop_processes(processes: list[BaseProcess], tag: int, routine: StopRoutine) -> None:
    """Stop the processes in the same way as ranks, and then kill their descendants."""
    supervisor = Supervisor(routine)
    try:
        for process in processes:
            with contextlib.suppress(ValueError):  # A process raises this after the user has closed it.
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
