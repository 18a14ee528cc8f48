"""A number that a rank wears and all its descendants inherit, so that they can be found anywhere.

On Linux it is the soft RLIMIT_LOCKS, which the kernel keeps but has not enforced since 2.4. Unlike a
variable it is visible after a bare fork, and outlasts a wiped environment and a new process title.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Container, Iterator
from io import FileIO
from typing import Any

from . import environment, newcomers, system
from .unpatched import os

_VARIABLE = "MP_HARNESS_MARK"
_LIMIT = 10  # RLIMIT_LOCKS, which the module does not name
_RESCANS = 10

_next_child = threading.local()

try:
    from .unpatched import resource as _resource

    resource: Any = _resource
except ImportError:
    resource = None


def _can_use_the_limit() -> bool:
    if sys.platform != "linux" or not hasattr(resource, "prlimit"):
        return False
    try:
        limits = resource.prlimit(0, _LIMIT)
        resource.prlimit(0, _LIMIT, limits)  # a sandbox may refuse
        is_own_proc = os.readlink("/proc/self") == str(system.getpid())
        return bool(is_own_proc and limits[1] == resource.RLIM_INFINITY)
    except (OSError, ValueError):
        return False


by_limit = _can_use_the_limit()


def new_range() -> range:
    """The marks of one controller: too large to limit anything, and random enough to be nobody else's."""
    start = 1 << 62 | int.from_bytes(os.urandom(5), "big") << 22
    return range(start, start + (1 << 22) - 1)


def variables(mark: int) -> dict[str, str]:
    """What the environment of its wearer must hold."""
    return {} if by_limit else {_VARIABLE: str(mark)}


def wear(mark: int) -> None:
    if by_limit:
        put_on(0, mark)
    else:
        environment.change(variables(mark))


def put_on(pid: int, mark: int) -> None:
    if by_limit:
        with contextlib.suppress(OSError, ValueError):
            resource.prlimit(pid, _LIMIT, (mark, resource.RLIM_INFINITY))


@contextlib.contextmanager
def passing_on(mark: int) -> Iterator[None]:
    """The child that this thread forks in the block wears ``mark``."""
    _next_child.mark = mark
    try:
        yield
    finally:
        del _next_child.mark


def worn_by(pid: int) -> int | None:
    """Raises ProcessLookupError."""
    if by_limit:
        try:
            return int(resource.prlimit(pid, _LIMIT)[0])
        except PermissionError:  # its user or group is another
            return _listed_limit(pid)
    from .unpatched import psutil

    try:
        return int(psutil.Process(pid).environ()[_VARIABLE])
    except (psutil.ZombieProcess, psutil.AccessDenied, KeyError, ValueError, OSError):
        return None
    except psutil.NoSuchProcess:
        raise ProcessLookupError from None


def _listed_limit(pid: int) -> int | None:
    try:
        with FileIO(f"/proc/{pid}/limits") as file:
            return int(file.readall().partition(b"Max file locks")[2].split()[0])
    except (FileNotFoundError, PermissionError, ProcessLookupError, IndexError, ValueError):
        return None


def in_use(wanted: Container[int]) -> set[int]:
    """Those of the marks that a process wears, be it a zombie."""
    return {mark for _, mark in survey() if mark is not None and mark in wanted}


def in_use_since(wanted: Container[int], first_pid: int, moment: float) -> set[int]:
    """As ``in_use``, where only ``first_pid``, given out after ``moment``, and later ones can wear them."""
    found = set()
    if by_limit:
        with contextlib.suppress(newcomers.Unknown):
            for pid in newcomers.since(first_pid, moment):
                try:
                    mark = worn_by(pid)
                except ProcessLookupError:
                    continue
                if mark is not None and mark in wanted:
                    found.add(mark)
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
                yield pid, worn_by(pid)
            except ProcessLookupError:
                is_whole = False  # it may have forked before it ended, as a daemon does
        if is_whole:
            return


def all_pids() -> set[int]:
    if by_limit:
        return {int(name) for name in os.listdir("/proc") if name.isdecimal()}
    from .unpatched import psutil

    return set(psutil.pids())


def _wear_in_child() -> None:
    if (mark := getattr(_next_child, "mark", None)) is not None:
        _next_child.mark = None
        wear(mark)


system.at_fork(after_in_child=_wear_in_child)
