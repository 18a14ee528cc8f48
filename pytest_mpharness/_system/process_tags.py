"""A number that a rank wears and all its descendants inherit, so that they can be found anywhere.

On Linux it is the soft RLIMIT_LOCKS, which the kernel keeps but has not enforced since 2.4. Unlike a
variable it is visible after a bare fork, and outlasts a wiped environment and a new process title.
Under a finite hard limit the numbers below it are too few to tell our processes from strangers, so another
limit serves that has no effect at such a size.

The pids given out since a moment. A rank's descendants are among them, however crowded the machine is.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Container, Iterator
from io import FileIO
from typing import Any

from .. import _system as system
from .._util.unpatched import os
from . import environment

_VARIABLE = "MP_HARNESS_MARK"
# RLIMIT_LOCKS, RLIMIT_RSS and RLIMIT_RTTIME, each with its line in /proc.
_LIMITS = {10: b"Max file locks", 5: b"Max resident set", 15: b"Max realtime timeout"}
_RESCANS = 10

_next_child = threading.local()

try:
    from .._util.unpatched import resource as _resource

    resource: Any = _resource
except ImportError:
    resource = None


def _has_room(number: int) -> bool:
    try:
        limits = resource.prlimit(0, number)
        resource.prlimit(0, number, limits)  # a sandbox may refuse
        return bool(limits[1] == resource.RLIM_INFINITY)
    except (OSError, ValueError):
        return False


def _choose_limit() -> int | None:
    if sys.platform != "linux" or not hasattr(resource, "prlimit"):
        return None
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self") == str(system.getpid()):
            return next(filter(_has_room, _LIMITS), None)
    return None


limit = _choose_limit()  # the resource whose soft limit holds marks, or None if the variable does


def use_limit(number: int | None) -> None:
    """Read tags from this resource limit. The watchdog calls this with its controller's choice."""
    global limit
    limit = number


def weakness() -> str | None:
    """Return a note for the user if marks are easier to lose than they usually are on this system."""
    if sys.platform != "linux" or (limit is not None and _has_room(limit)):
        return None
    return (
        "Containment is weaker here. A daemon that has left its rank's process group may go unnoticed, even "
        'under leaks="fail", and may outlive this run.\n'
        "The harness tags processes through a resource limit. That needs /proc, and a hard limit that is "
        "unlimited from the start of the run for `ulimit -x`, `ulimit -m` or `ulimit -R`."
    )


def new_range() -> range:
    """The marks of one controller: too large to limit anything, and random enough to be nobody else's."""
    start = 1 << 62 | int.from_bytes(os.urandom(5), "big") << 22
    return range(start, start + (1 << 22) - 1)


def variables(tag: int) -> dict[str, str]:
    """What the environment of its wearer must hold."""
    return {} if limit is not None else {_VARIABLE: str(tag)}


def tag_self(tag: int) -> None:
    if limit is not None:
        tag_process(0, tag)
    else:
        environment.change(variables(tag))


def tag_process(pid: int, tag: int) -> None:
    if limit is not None:
        with contextlib.suppress(OSError, ValueError):
            resource.prlimit(pid, limit, (tag, resource.RLIM_INFINITY))


@contextlib.contextmanager
def passing_on(tag: int) -> Iterator[None]:
    """The child that this thread forks in the block wears ``tag``."""
    _next_child.tag = tag
    try:
        yield
    finally:
        del _next_child.tag


def tag_of(pid: int) -> int | None:
    """Raises ProcessLookupError."""
    if limit is not None:
        try:
            return int(resource.prlimit(pid, limit)[0])
        except PermissionError:  # its user or group is another
            return _listed_limit(pid, limit)
    from .._util.unpatched import psutil

    try:
        return int(psutil.Process(pid).environ()[_VARIABLE])
    except (psutil.ZombieProcess, psutil.AccessDenied, KeyError, ValueError, OSError, SystemError):
        return None
    except psutil.NoSuchProcess:
        raise ProcessLookupError from None


def _listed_limit(pid: int, number: int) -> int | None:
    try:
        with FileIO(f"/proc/{pid}/limits") as file:
            return int(file.readall().partition(_LIMITS[number])[2].split()[0])
    except (FileNotFoundError, PermissionError, ProcessLookupError, IndexError, ValueError):
        return None


def in_use(wanted: Container[int]) -> set[int]:
    """Those of the marks that a process wears, be it a zombie."""
    return {tag for _, tag in survey() if tag is not None and tag in wanted}


def in_use_since(wanted: Container[int], first_pid: int, moment: float) -> set[int]:
    """As ``in_use``, where only ``first_pid``, given out after ``moment``, and later ones can wear them."""
    found = set()
    if limit is not None:
        with contextlib.suppress(_RecentPidsUnknown):
            for pid in _pids_since(first_pid, moment):
                try:
                    tag = tag_of(pid)
                except ProcessLookupError:
                    continue
                if tag is not None and tag in wanted:
                    found.add(tag)
            return found
    return in_use(wanted)


def survey() -> Iterator[tuple[int, int | None]]:
    """Every process, and its mark."""
    seen: set[int] = set()
    for _ in range(_RESCANS):
        is_whole = True
        for pid in all_pids() - seen:
            seen.add(pid)
            try:
                yield pid, tag_of(pid)
            except ProcessLookupError:
                is_whole = False  # it may have forked before it ended, as a daemon does
        if is_whole:
            return


def all_pids() -> set[int]:
    if limit is not None:
        return {int(name) for name in os.listdir("/proc") if name.isdecimal()}
    from .._util.unpatched import psutil

    return set(psutil.pids())


def _tag_in_child() -> None:
    if (tag := getattr(_next_child, "tag", None)) is not None:
        _next_child.tag = None
        tag_self(tag)


system.at_fork(after_in_child=_tag_in_child)


_MAX_PIDS = 512  # to try more would take longer than to list all processes
# More processes and threads a second than a kernel can create: 10 µs each, and under one lock.
_FASTEST_RATE = min(os.cpu_count() or 5, 5) * 100_000


class _RecentPidsUnknown(Exception):
    """The system does not tell which pids are new, or too many are."""


def _pids_since(first: int, moment: float) -> Iterator[int]:
    """From ``first``, given out after ``moment``, until no more have come. Some are threads'."""
    start = first
    while True:
        last = _number("ns_last_pid")
        is_in_reach = max(first, start - 1) <= last < first + _MAX_PIDS
        if not is_in_reach or system.now() > moment + _shortest_lap():
            raise _RecentPidsUnknown
        if last < start:
            return
        # One of these may fork and end before its turn, as a daemon does. The next round has its child.
        yield from range(start, last + 1)
        start = last + 1


@functools.cache
def _shortest_lap() -> float:
    """After this time the kernel may have gone once around the pids."""
    return _number("pid_max") / _FASTEST_RATE


def _number(name: str) -> int:
    try:
        fd = os.open(f"/proc/sys/kernel/{name}", os.O_RDONLY)
        try:
            return int(os.read(fd, 32))
        finally:
            os.close(fd)
    except (OSError, ValueError):
        raise _RecentPidsUnknown from None
