"""Reads and sets a process's umask and resource limits, so that a rank has those of its controller.

A rank that is forked or spawned inherits them, but one from a template or one that is reused would have
those of an earlier moment.
"""

from __future__ import annotations

from typing import Any

from .._util.unpatched import os
from .process_tags import limit, resource

# The umask under "umask", and each soft and hard limit under the number of its resource.
Limits = dict[str | int, Any]

# Without the one that holds each rank's own mark.
_RESOURCES = sorted(
    {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")} - {limit}
)
_PRIVATE = 0o077


def current() -> Limits:
    # The umask can be read only by setting it. A file that another thread creates meanwhile is private.
    umask = os.umask(_PRIVATE)
    os.umask(umask)
    return {"umask": umask, **{number: resource.getrlimit(number) for number in _RESOURCES}}


def changed_since(earlier: Limits) -> Limits:
    return dict(current().items() - earlier.items())


def apply(limits: Limits) -> None:
    for name, value in limits.items():
        if name == "umask":
            os.umask(value)
        elif resource.getrlimit(name) != value:
            _set_limit(name, *value)


def _set_limit(number: str | int, soft: int, hard: int) -> None:
    try:
        resource.setrlimit(number, (soft, hard))
    except ValueError:
        # This process has lowered its own hard limit, and may not raise it again.
        ceiling = resource.getrlimit(number)[1]
        is_above = soft == resource.RLIM_INFINITY or soft > ceiling
        resource.setrlimit(number, (ceiling if is_above else soft, ceiling))
