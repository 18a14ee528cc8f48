"""Reads and sets a process's umask and resource limits, so that a rank has the same ones as its controller.

A rank that is forked or spawned inherits the current values. A reused rank, or one from a fork server, would
otherwise have the values of an earlier moment.
"""

from __future__ import annotations

from typing import Any

from .._util.unpatched import os
from .process_tags import limit, resource

# The key "umask" holds the umask. Every other key is the number of a resource, and holds its soft and hard
# limits.
Limits = dict[str | int, Any]

# The limit that holds the process tag is left out, because each rank has its own value there.
_RESOURCES = sorted(
    {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")} - {limit}
)
_OWNER_ONLY_UMASK = 0o077


def current() -> Limits:
    """Return this process's umask and resource limits."""
    # The umask can be read only by setting it. The temporary value is a strict one, in case another thread
    # creates a file meanwhile.
    umask = os.umask(_OWNER_ONLY_UMASK)
    os.umask(umask)
    limits: Limits = {"umask": umask}
    for number in _RESOURCES:
        limits[number] = resource.getrlimit(number)
    return limits


def changed_since(earlier: Limits) -> Limits:
    """Return the current values that differ from those in ``earlier``."""
    return dict(current().items() - earlier.items())


def apply(limits: Limits) -> None:
    """Give this process these values, as far as its hard limits allow."""
    for name, value in limits.items():
        if name == "umask":
            os.umask(value)
        elif resource.getrlimit(name) != value:
            soft, hard = value
            _set_limit(name, soft, hard)


def _set_limit(number: str | int, soft: int, hard: int) -> None:
    try:
        resource.setrlimit(number, (soft, hard))
    except ValueError:
        # This process has lowered its own hard limit, and may not raise it again. Get as close as possible.
        _, current_hard = resource.getrlimit(number)
        if soft == resource.RLIM_INFINITY or soft > current_hard:
            soft = current_hard
        resource.setrlimit(number, (soft, current_hard))
