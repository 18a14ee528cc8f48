"""The warden's alarm clock, for a system on which no other process can signal this one."""

from __future__ import annotations

import math
from queue import Empty, SimpleQueue  # a signal handler may put into this one

from .. import _system as system
from .._util.unpatched import _thread

_REPEAT = 0.05


class AlarmThread:
    def __init__(self, own_marks: range, folders: str, *, is_a_fork: bool) -> None:
        """It dies with the controller, and so cannot clean up after it."""
        self._moments: SimpleQueue[float] = SimpleQueue()
        _thread.start_new_thread(self._run, ())  # not a threading.Thread, which the user's code would see

    def is_running(self) -> bool:
        return True

    def wake_at(self, moment: float) -> None:
        self._moments.put(moment)

    def suspended_seconds(self) -> float:
        return 0

    def dismiss(self) -> None:
        self._moments.put(math.nan)

    def _run(self) -> None:
        moment = math.inf
        while not math.isnan(moment):
            try:
                moment = self._moments.get(timeout=min(max(0, moment - system.now()), system.LONGEST_WAIT))
            except Empty:
                if system.now() >= moment:
                    system.signals.deliver(system.signals.ALARM)
                    moment = system.now() + _REPEAT
