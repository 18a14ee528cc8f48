"""The one function that sends signals, and its check that the target is not a stranger.

The harness kills processes on shared machines. So a pid is signalled only if it is an ``int`` above 1,
and belongs to a process that this one has started or to a descendant of one. There are two more targets,
whose pids come straight from the kernel and may be 1 in a container: this process itself, and the
controller that has started it.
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
    def __init__(self) -> None:
        self.started: set[int] = set()  # until their exit has been seen
        self.groups: set[int] = set()  # the process groups that they lead, which may outlive them
        self.controller: int | None = None


_targets = _Targets()


def add_started(pid: int, *, leads_group: bool) -> None:
    """Record a process that this one has just started. Raises NotOurProcess for anything but a real pid."""
    if not is_real_pid(pid):
        raise _rejection(pid)
    _targets.started.add(pid)
    if leads_group:
        _targets.groups.add(pid)


def forget_started(pid: int) -> None:
    """Call it when the process has ended, since the system may give its pid to a stranger."""
    _targets.started.discard(pid)


def forget_group(pid: int) -> None:
    _targets.groups.discard(pid)


def set_controller(pid: int) -> None:
    """Allow a rank or the warden to wake the controller that has started it."""
    _targets.controller = pid


def is_real_pid(pid: object) -> bool:
    """A mock converts to 1, and 0 and negative numbers stand for many processes."""
    return type(pid) is int and pid > 1


def send_signal(
    pid: int, number: int, *, to_group: bool = False, has_our_tag: Callable[[int], bool] | None = None
) -> None:
    """Signal a process, or the process group that it leads. Raises NotOurProcess and ProcessLookupError.

    ``has_our_tag`` recognises descendants whose parents have ended.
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
    """Return ``pid``, its parent and so on, without pid 1. Raises ProcessLookupError if ``pid`` has ended."""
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
    for ancestor in ancestry(pid):
        if ancestor == getpid():
            return False  # the test has started it, and not the harness
        if ancestor in _targets.started or (has_our_tag is not None and has_our_tag(ancestor)):
            return True
        if _targets.groups and processes.group_of(ancestor) in _targets.groups:
            return True
    return False


def _forget_in_child() -> None:
    global _targets
    _targets = _Targets()


at_fork(after_in_child=_forget_in_child)
