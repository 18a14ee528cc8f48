"""Keeps a list of this controller's groups that may still have processes, and closes them at exit.

The list also keeps a group from being garbage collected. That would close its parent-death pipes, and so kill
its ranks.

Runs in the controller.
"""

from __future__ import annotations

import atexit
import contextlib

from .. import _system as system
from . import forkserver, timers, watchdog
from .groups import Group

_groups: list[Group] = []
_exit_handler_pid: int | None = None  # the process in which `_close_all` has been registered


def add(group: Group) -> None:
    """Add a group to the list, and release and remove the groups that have finished."""
    global _exit_handler_pid
    # A forked rank starts with no exit handlers, so each process must register its own.
    if _exit_handler_pid != system.getpid():
        _exit_handler_pid = system.getpid()
        # The watchdog's exit handler was registered earlier, so this one runs before it.
        atexit.register(_close_all)
    for other in every():
        if other.is_finished():
            other.kill_and_release()
            with contextlib.suppress(ValueError):  # Another thread may have removed it.
                _groups.remove(other)
    _groups.append(group)


def every() -> list[Group]:
    """Return a copy of the list, which stays valid while groups are added and removed."""
    return list(_groups)


def poll() -> None:
    """Let every group reap its ranks and act on its timeout."""
    for group in every():
        group.supervisor.poll()


def pausing_timeouts() -> contextlib.AbstractContextManager[None]:
    """Return a context manager that pauses the timeout of every group, for use at a debugger's prompt.

    Other groups are paused too, because their ranks may be waiting for the process that is being debugged.
    """
    return timers.paused(group.supervisor for group in _groups)


def stop_helpers() -> None:
    """Shut down the fork servers, and stop the watchdog if it has nothing left to watch."""
    forkserver.shut_down_all()
    if all(group.is_finished() for group in _groups) and watchdog.current.is_idle():
        watchdog.stop()


def _close_all() -> None:
    """Cancel every group, newest first, and then shut down the fork servers."""
    with contextlib.ExitStack() as stack:
        stack.callback(forkserver.shut_down_all)
        for group in _groups:
            stack.callback(group.report_findings, may_raise=False)
            stack.callback(group.close, "cancel")


system.at_fork(after_in_child=_groups.clear)
