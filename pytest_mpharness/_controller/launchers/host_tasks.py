"""The functions that a controller has an agent call, because they must run on the host of its rank.

Runs in an agent. Each function imports what it needs, since most agents never call it.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from ... import _system as system
from ..._system.ports import Ports

if TYPE_CHECKING:
    from ..._system.process_tree import Members

# Each reserved port costs a descriptor. So an agent that holds `_MAX_PORTS` releases all but the first
# `_KEPT_PORTS` of them.
_KEPT_PORTS = 100
_MAX_PORTS = 500


@functools.cache
def _own_ports() -> Ports:
    return Ports()


def ping() -> None:
    """Do nothing. The reply shows that the agent still answers."""


def reserve_port() -> int:
    ports = _own_ports()
    if ports.count() >= _MAX_PORTS:
        ports.release(keep=_KEPT_PORTS)
    return ports.reserve()


def signal_group(pid: int, number: int) -> None:
    if _has_group(pid):
        system.signalling.send_signal(pid, number, to_group=True)


def descendants(pid: int, tag: int) -> dict[int, str]:
    """Return a description of each live descendant of the rank that is not a helper, by pid."""
    from ..._system import process_tree

    found = [each for each in _members(pid, tag) if each.pid != pid and not process_tree.is_helper(each)]
    return {process.pid: process_tree.describe(process) for process in found}


def allow_to_end(pid: int, tag: int) -> None:
    """Give the descendants of an ended rank a moment to exit."""
    from ..._system import process_tree

    process_tree.wait_briefly(
        [each for each in _members(pid, tag) if not process_tree.is_helper(each)], system.now()
    )


def kill_descendants(pid: int, tag: int) -> list[str]:
    """Kill the descendants of an ended rank, and return their descriptions."""
    from ..._system import process_tree

    return [victim.description for victim in process_tree.kill(lambda: _members(pid, tag))]


def _members(pid: int, tag: int) -> Members:
    from ..._system import process_tree

    return process_tree.members({tag}, {pid: tag} if _has_group(pid) else {})


def _has_group(pid: int) -> bool:
    """Return whether the rank's process group still exists, because the rank or another member is alive."""
    return system.signalling.has_started(pid) or system.processes.group_has_members(pid)
