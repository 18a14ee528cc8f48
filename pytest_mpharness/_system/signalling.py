"""Sends all of the harness's signals, and checks first that each target belongs to the harness.

The harness kills processes on shared machines, where a wrong pid could hit someone else's work. So
``send_signal`` accepts a pid only if it is an ``int`` above 1, and belongs to a process that the harness has
started from this process, or to a descendant of one.

Two more targets are allowed: this process itself, and the controller that has started it. Their pids come
straight from the kernel, and may be 1 in a container.

Each process keeps its own record of the allowed targets. A forked child starts with an empty one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from .._util import unpatched
from .common import at_fork, getpid

if sys.platform == "win32":
    from .windows import processes
else:
    from .unix import processes


class NotOurProcess(PermissionError):
    """The harness has refused to signal a process that it did not start."""


def _rejection(pid: object) -> NotOurProcess:
    return NotOurProcess(f"{pid!r} is not the id of a process that the harness has started")


class _Targets:
    """The processes and process groups that this process may signal."""

    def __init__(self) -> None:
        self.started: set[int] = set()  # A pid stays here until the harness has seen its process exit.
        self.groups: set[int] = set()  # These are kept separately, because a group may outlive its leader.
        self.controller: int | None = None


_targets = _Targets()


def add_started(pid: int, *, leads_group: bool) -> None:
    """Record a process that this one has just started. Raise NotOurProcess for anything but a real pid."""
    if not is_real_pid(pid):
        raise _rejection(pid)
    _targets.started.add(pid)
    if leads_group:
        _targets.groups.add(pid)


def forget_started(pid: int) -> None:
    """Stop allowing signals to a process. Call this when it has ended, since the system may reuse its pid."""
    _targets.started.discard(pid)


def has_started(pid: int) -> bool:
    """Return whether this process has started that one, and has not seen it end."""
    return pid in _targets.started


def forget_group(pid: int) -> None:
    """Stop allowing signals to the process group that ``pid`` has led."""
    _targets.groups.discard(pid)


def set_controller(pid: int) -> None:
    """Allow this process, a rank or the watchdog, to signal the controller that has started it."""
    _targets.controller = pid


def is_real_pid(pid: object) -> bool:
    """Return whether ``pid`` is a plain ``int`` above 1.

    A mock converts to 1, the pid of init. Zero and negative numbers would each signal many processes.
    """
    return type(pid) is int and pid > 1


def send_signal(
    pid: int, number: int, *, to_group: bool = False, has_our_tag: Callable[[int], bool] | None = None
) -> None:
    """Send a signal to a process or, with ``to_group``, to the process group that it leads.

    Raise NotOurProcess if the target is not allowed, and ProcessLookupError if it has ended.

    ``has_our_tag`` takes a pid, and returns whether that process carries one of the caller's process tags.
    It lets the check recognise a descendant whose parent has ended.
    """
    if to_group:
        is_ours = is_real_pid(pid) and (pid in _targets.groups or pid == getpid())
    elif type(pid) is int and pid in (getpid(), _targets.controller):
        is_ours = pid > 0
    else:
        is_ours = is_real_pid(pid) and (pid in _targets.started or _is_descendant(pid, has_our_tag))
    if not is_ours:
        raise _rejection(pid)
    processes.kill(pid, number, to_group=to_group)


def ancestry(pid: int) -> list[int]:
    """Return ``pid``, its parent and so on, without pid 1. Raise ProcessLookupError if ``pid`` has ended."""
    psutil = unpatched.psutil
    found: list[int] = []
    while pid > 1 and pid not in found:
        try:
            parent = psutil.Process(pid).ppid()
        except psutil.Error:
            break
        found.append(pid)
        pid = parent
    if not found:
        raise ProcessLookupError(pid)
    return found


def _is_descendant(pid: int, has_our_tag: Callable[[int], bool] | None) -> bool:
    """Return whether the process or an ancestor was started by us, carries our tag or is in our group."""
    for ancestor in ancestry(pid):
        if ancestor == getpid():
            return False  # It descends from a child that the test has started without the harness.
        if ancestor in _targets.started or (has_our_tag is not None and has_our_tag(ancestor)):
            return True
        if _targets.groups and processes.group_of(ancestor) in _targets.groups:
            return True
    return False


def _forget_in_child() -> None:
    global _targets
    _targets = _Targets()


at_fork(after_in_child=_forget_in_child)
