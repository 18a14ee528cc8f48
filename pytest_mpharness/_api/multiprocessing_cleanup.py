"""Ties the processes, pools and queues of ``multiprocessing`` to the test or fixture that creates them.

``mp_context.Process`` is a subclass of the standard class. It gives each process to a
``ContextChildren`` of the current ``CleanupScope``, which judges the process and stops it when the scope
closes.

Runs in the controller, apart from the steps that a child runs as it starts.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

from .. import _host as host
from .. import _system as system
from .._controller import interrupts
from .._controller.cleanup_scope import CleanupScope
from .._controller.context_children import ContextChildren
from .._controller.timers import TimeLimit, TimeLimitExceeded
from .._model.options import Options
from .._protocol.preparations import Preparations
from .._rank import child_hooks
from .._system import process_tags

if TYPE_CHECKING:
    from multiprocessing.pool import Pool
    from multiprocessing.queues import Queue


def tracked_process_class(
    options: Options, find_scope: Callable[[], CleanupScope | None], *, may_stop_test: bool
) -> type[BaseProcess]:
    """Return a subclass of the start method's ``Process`` class, whose processes end with their scope.

    Args:
        find_scope: Returns the scope that must clean up a process that starts at this moment, or None.
        may_stop_test: Whether a child's failure stops a driver test that keeps running.
    """
    start_method = options.start_method
    standard_class: Any = multiprocessing.get_context(start_method).Process  # type: ignore[attr-defined]
    children_by_scope: dict[CleanupScope, ContextChildren] = {}
    latest_preparations: list[Preparations] = []  # This holds at most one item.

    class Tracked(standard_class):  # type: ignore[misc]
        def start(self) -> None:
            scope = find_scope()
            if scope is None:
                self._start_and_verify()
                return
            children = children_by_scope.get(scope)
            if children is None:
                children = children_by_scope[scope] = ContextChildren(options, may_stop_test=may_stop_test)
                scope.children.append(children)
                # The first clean-up in the list runs last, and so after those of any pools.
                scope.cleanups.insert(0, children.stop)
            # The child tags itself, so that it has the tag before it can start children. This process also
            # tags it, below, in case this process dies before the child gets that far.
            tag = children.tag
            self._mp_tag = _TagWhenUnpickled(tag)
            try:
                with process_tags.passing_on(tag), child_hooks.reporting_to(children.settings):
                    is_running = self._start_and_verify()
            finally:
                del self._mp_tag
            if is_running:
                system.signalling.add_started(self.pid, leads_group=False)
                scope.afterwards.append(functools.partial(system.signalling.forget_started, self.pid))
                process_tags.tag_process(self.pid, tag)
            if self.pid is not None:
                children.processes.append(self)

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
            return child_hooks.with_child_setup(
                (functools.partial(object.__new__, standard_class), (), vars(self))
            )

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
