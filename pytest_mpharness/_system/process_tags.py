"""Tags each rank with a number that all its descendants inherit, so that the harness can find them.

A descendant may leave the rank's process group and outlive its parent, as a daemon does. The tag still shows
which rank it came from. The controller and the watchdog read tags to find such processes.

On Linux the tag is the soft limit of RLIMIT_LOCKS, which the kernel stores but has not enforced since version
2.4. That is more reliable than an environment variable. A limit is visible from outside after a fork with no
exec, and it survives a wiped environment and a new process title. If the hard limit is finite, the numbers
below it are too few to distinguish our processes from unrelated ones. The harness then uses RLIMIT_RSS or
RLIMIT_RTTIME, neither of which has an effect at the size of a tag. Where no limit can be used, as on other
systems, the tag is an environment variable.

Reading the tag of every process is slow on a busy machine. A rank's descendants can only have pids that the
kernel has assigned since the rank started, so ``in_use_since`` reads only those recent pids when it can.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Container, Iterator
from io import FileIO
from typing import Any

from .. import _system as system
from .._util.unpatched import os
from . import environment, pid_counter

_VARIABLE = "MP_HARNESS_MARK"
# These limits can hold a tag, in order of preference. Each has the label of its line in /proc/PID/limits.
_CANDIDATE_LIMITS = {
    10: b"Max file locks",  # RLIMIT_LOCKS
    5: b"Max resident set",  # RLIMIT_RSS
    15: b"Max realtime timeout",  # RLIMIT_RTTIME
}
_MAX_SCANS = 10

# Inside passing_on(), the attribute `tag` holds the tag for the child that this thread forks.
_next_child = threading.local()

try:
    from .._util.unpatched import resource as _resource

    resource: Any = _resource
except ImportError:  # Windows has no such module.
    resource = None


def _can_hold_tag(number: int) -> bool:
    """Return whether this process may set the resource limit, and its hard limit is unlimited."""
    try:
        soft, hard = resource.prlimit(0, number)
        resource.prlimit(0, number, (soft, hard))  # This changes nothing, but a sandbox may refuse it.
        return bool(hard == resource.RLIM_INFINITY)
    except (OSError, ValueError):
        return False


def _choose_limit() -> int | None:
    """Return the number of the resource limit that will hold tags, or None if none can."""
    if sys.platform != "linux" or not hasattr(resource, "prlimit"):
        return None
    with contextlib.suppress(OSError):
        # Processes are listed through /proc, so it must be mounted and belong to our pid namespace.
        if os.readlink("/proc/self") == str(system.getpid()):
            for number in _CANDIDATE_LIMITS:
                if _can_hold_tag(number):
                    return number
    return None


# The soft limit of this resource holds the tag. If this is None, the environment variable holds it.
limit = _choose_limit()


def use_limit(number: int | None) -> None:
    """Read tags from this resource limit. The watchdog calls this with its controller's choice."""
    global limit
    limit = number


def weakness() -> str | None:
    """Return a note for the user if this is Linux and tags cannot be kept in a resource limit."""
    if sys.platform != "linux" or (limit is not None and _can_hold_tag(limit)):
        return None
    return (
        "Containment is weaker here. A daemon that has left its rank's process group may go unnoticed, even "
        'under leaks="fail", and may outlive this run.\n'
        "The harness tags processes through a resource limit. That needs /proc, and a hard limit that is "
        "unlimited from the start of the run for `ulimit -x`, `ulimit -m` or `ulimit -R`."
    )


def new_range() -> range:
    """Return a range of about four million tags for one controller.

    Bit 62 is set, so a tag is too large to have an effect as a limit. The next 40 bits are random, so that
    no other controller has the same tags. The lowest 22 bits distinguish the tags within the range.
    """
    random_bits = int.from_bytes(os.urandom(5), "big")
    start = (1 << 62) | (random_bits << 22)
    return range(start, start + (1 << 22) - 1)


def variables(tag: int) -> dict[str, str]:
    """Return the environment variables that a process needs to carry this tag. A limit needs none."""
    return {} if limit is not None else {_VARIABLE: str(tag)}


def tag_self(tag: int) -> None:
    """Give this process the tag, so that the processes that it starts inherit it."""
    if limit is not None:
        tag_process(0, tag)
    else:
        environment.change(variables(tag))


def tag_process(pid: int, tag: int) -> None:
    """Try to give a process the tag. Pid 0 means this process. Do nothing if tags are not kept in a limit."""
    if limit is not None:
        with contextlib.suppress(OSError, ValueError):
            resource.prlimit(pid, limit, (tag, resource.RLIM_INFINITY))


@contextlib.contextmanager
def passing_on(tag: int) -> Iterator[None]:
    """Give the tag to the child that this thread forks in the block."""
    _next_child.tag = tag
    try:
        yield
    finally:
        del _next_child.tag


def tag_of(pid: int) -> int | None:
    """Return the tag of a process, or None if it cannot be read. Raise ProcessLookupError if it is gone.

    For a process with no tag, the result is either None or its ordinary soft limit.
    """
    if limit is not None:
        try:
            soft, _ = resource.prlimit(pid, limit)
            return int(soft)
        except PermissionError:  # The process runs as another user or group.
            return _soft_limit_from_proc(pid, limit)
    from .._util.unpatched import psutil

    try:
        return int(psutil.Process(pid).environ()[_VARIABLE])
    except (psutil.ZombieProcess, psutil.AccessDenied, KeyError, ValueError, OSError, SystemError):
        return None
    except psutil.NoSuchProcess:
        raise ProcessLookupError from None


def _soft_limit_from_proc(pid: int, number: int) -> int | None:
    """Return a process's soft limit as /proc shows it, or None if it is unlimited or cannot be read."""
    try:
        with FileIO(f"/proc/{pid}/limits") as file:
            _, _, after_label = file.readall().partition(_CANDIDATE_LIMITS[number])
            return int(after_label.split()[0])
    except (FileNotFoundError, PermissionError, ProcessLookupError, IndexError, ValueError):
        return None


def in_use(wanted: Container[int]) -> set[int]:
    """Return the tags in ``wanted`` that some process carries. That process may be a zombie."""
    return {tag for _, tag in survey() if tag is not None and tag in wanted}


def in_use_since(wanted: Container[int], first_pid: int, moment: float) -> set[int]:
    """Return the same as ``in_use``, but look only at recent pids if that is certain to miss none.

    No process older than ``first_pid`` may carry one of the tags, and the kernel must have assigned that pid
    after the time ``moment``.
    """
    found = set()
    if limit is not None:
        with contextlib.suppress(pid_counter.RecentPidsUnknown):
            for pid in pid_counter.pids_since(first_pid, moment):
                try:
                    tag = tag_of(pid)
                except ProcessLookupError:
                    continue
                if tag is not None and tag in wanted:
                    found.add(tag)
            return found
    return in_use(wanted)


def survey() -> Iterator[tuple[int, int | None]]:
    """Yield the pid and the tag of every process on the machine."""
    seen: set[int] = set()
    for _ in range(_MAX_SCANS):
        is_complete = True
        for pid in all_pids() - seen:
            seen.add(pid)
            try:
                yield pid, tag_of(pid)
            except ProcessLookupError:
                # The process may have forked before it ended, as a daemon does. List the pids again to find
                # its child.
                is_complete = False
        if is_complete:
            return


def all_pids() -> set[int]:
    """Return the pids of all processes. This needs no psutil where tags are kept in a limit."""
    if limit is not None:
        return {int(name) for name in os.listdir("/proc") if name.isdecimal()}
    from .._util.unpatched import psutil

    return set(psutil.pids())


def _tag_in_child() -> None:
    """Apply the tag from ``passing_on`` in a child that has just been forked."""
    tag = getattr(_next_child, "tag", None)
    if tag is not None:
        _next_child.tag = None
        tag_self(tag)


system.at_fork(after_in_child=_tag_in_child)
