"""``point()``, with which the user's code marks a place where a search may hold it."""

from __future__ import annotations

import sys

from .._protocol.scheduling import Question

__tracebackhide__ = True


def point(name: str | None = None) -> None:
    """Let a search hold, kill or pause the caller here. Outside a search, this does nothing.

    A search sees files, locks, pipes, collectives and sleeps by itself. Call this between accesses to
    something that it cannot see, such as shared memory. It also works in a rank's threads and children.

    Args:
        name: The name of what the caller is about to touch. It appears in the table of steps.
    """
    if sys.platform == "linux":
        Question("point", "point", f"point:{'' if name is None else name}").ask()
