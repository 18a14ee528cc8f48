"""The groups of this process that may still have processes. Holding them keeps their lifelines open."""

from __future__ import annotations

import atexit
import contextlib

from .. import _system as system
from . import forkserver, timers, watchdog
from .groups import Group

_groups: list[Group] = []
_exit_handler_pid: int | None = None


def add(group: Group) -> None:
    global _exit_handler_pid
    if _exit_handler_pid != system.getpid():  # a forked rank starts with no exit handlers
        _exit_handler_pid = system.getpid()
        atexit.register(_close_all)  # after the warden's, and so it runs first
    for other in every():
        if other.is_finished():
            other.kill_and_release()
            with contextlib.suppress(ValueError):  # another thread came first
                _groups.remove(other)
    _groups.append(group)


def every() -> list[Group]:
    return list(_groups)


def poll() -> None:
    """Let every group reap its ranks and act on its timeout."""
    for group in every():
        group.supervisor.poll()


def pausing_timeouts() -> contextlib.AbstractContextManager[None]:
    """Of every group: those that wait for a process at a prompt are not late either."""
    return timers.paused(group.supervisor for group in _groups)


def stop_helpers() -> None:
    """End the helpers that nothing needs any more."""
    forkserver.shut_down_all()
    if all(group.is_finished() for group in _groups) and watchdog.current.is_idle():
        watchdog.stop()


def _close_all() -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(forkserver.shut_down_all)
        for group in _groups:
            stack.callback(group.report_findings, may_raise=False)
            stack.callback(group.close, "cancel")


system.at_fork(after_in_child=_groups.clear)
