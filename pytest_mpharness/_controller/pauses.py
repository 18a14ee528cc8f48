"""Measures the time that must not count towards a timeout: after Ctrl-Z, or under an IDE's debugger.

A suspended process cannot measure anything, so the watchdog adds up how long the controller is suspended.

Runs in the controller.
"""

from __future__ import annotations

import math

from .._system import ide_debugger
from . import watchdog


class Pauses:
    """Tracks the pauses that affect one deadline. Create it at the moment when that deadline is set."""

    def __init__(self) -> None:
        self._suspended_seconds = watchdog.current.suspended_seconds()

    def take(self) -> float:
        """Return how many seconds to add to the deadline, for the pauses since the previous call."""
        if ide_debugger.is_attached():
            # The harness cannot see whether a process is at an IDE's breakpoint, so the deadline is removed.
            return math.inf
        earlier = self._suspended_seconds
        self._suspended_seconds = watchdog.current.suspended_seconds()
        return self._suspended_seconds - earlier
