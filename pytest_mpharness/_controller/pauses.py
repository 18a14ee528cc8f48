"""Time that must not count towards a timeout: under Ctrl-Z, or under the debugger of an IDE.

A suspended process cannot keep time, so the controller's warden adds up how long that has lasted.
"""

from __future__ import annotations

import math

from .._system import ide_debugger
from . import watchdog


class Pauses:
    """Serves one deadline. Create it as that is set."""

    def __init__(self) -> None:
        self._counted = watchdog.current.suspended_seconds()

    def take(self) -> float:
        """Return the seconds by which the deadline must move, for the time since the last call."""
        if ide_debugger.is_attached():
            return math.inf  # we cannot see which process waits at a breakpoint
        earlier, self._counted = self._counted, watchdog.current.suspended_seconds()
        return self._counted - earlier
