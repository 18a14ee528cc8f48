"""The warden's alarm clock, for a system on which no other process can signal this one.

A controller's hold on its warden: the helper that outlives it, and wakes it at its deadlines.
"""

from __future__ import annotations

import atexit
import itertools
import math
import sys
import threading
from queue import Empty, SimpleQueue  # a signal handler may put into this one
from typing import TYPE_CHECKING

from .. import _host as host
from .. import _system as system
from .._system import environment, process_tags
from .._util.unpatched import _thread, os

_REPEAT = 0.05


class AlarmThread:
    def __init__(self, own_tags: range, folders: str, *, is_a_fork: bool) -> None:
        """It dies with the controller, and so cannot clean up after it."""
        self._moments: SimpleQueue[float] = SimpleQueue()
        _thread.start_new_thread(self._run, ())  # not a threading.Thread, which the user's code would see

    def is_running(self) -> bool:
        return True

    def wake_at(self, moment: float) -> None:
        self._moments.put(moment)

    def suspended_seconds(self) -> float:
        return 0

    def stop(self) -> None:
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


if sys.platform != "win32" and (TYPE_CHECKING or system.HAS_SIGNALS):
    from .watchdog_unix import WatchdogProcess as _Helper
else:
    _Helper = AlarmThread


class _Watchdog:
    def __init__(self) -> None:
        self._tags = process_tags.new_range()
        self._serials = itertools.count()
        self._helper: _Helper | None = None
        self._folders = ""  # how their paths begin
        self._wakes_at = math.inf
        self._suspended_earlier = 0.0
        self._has_exit_handler = False
        self._lock = threading.RLock()

    def new_tag(self) -> int:
        """Whoever wears it dies with this process."""
        self.start()
        if weakness := process_tags.weakness():
            host.current.note(weakness)
        return self._tags[next(self._serials) % len(self._tags)]

    def make_folder(self, name: str) -> str:
        """A temporary one, which the warden removes if this process does not."""
        self.start()
        os.makedirs(folder := f"{self._folders}{name}", 0o700)
        return folder

    def start(self) -> None:
        """Start it, unless it runs. Raises OSError."""
        with self._lock:
            if self._helper is not None and self._helper.is_running():
                return
            self.stop()  # if someone has killed it
            if not self._has_exit_handler:
                self._has_exit_handler = True
                atexit.register(stop)
            self._folders = os.path.join(_temporary_folder(), f"pytest-mpharness-{self._tags.start:x}-")
            self._helper = _Helper(self._tags, self._folders, is_a_fork=_is_a_fork)
            self._helper.wake_at(self._wakes_at)

    def wake_at(self, moment: float) -> None:
        """From then on it sends the signal ``ALARM`` again and again, until it is given another time."""
        with self._lock:
            if moment != self._wakes_at:
                self._wakes_at = moment
                if self._helper is not None:
                    self._helper.wake_at(moment)

    def suspended_seconds(self) -> float:
        """Return for how long this process has been suspended in all, while a warden ran."""
        with self._lock:
            return self._suspended_earlier + (self._helper.suspended_seconds() if self._helper else 0)

    def is_idle(self) -> bool:
        return self._helper is None or (self._wakes_at == math.inf and not process_tags.in_use(self._tags))

    def stop(self) -> None:
        """It does what it would do at this process's death. Returns when it has ended."""
        with self._lock:
            self._suspended_earlier = self.suspended_seconds()
            helper, self._helper = self._helper, None
        if helper is not None:
            helper.stop()


def _temporary_folder() -> str:
    try:
        return system.temporary_folders.own()
    except OSError:  # none can be written to, which the launch will explain
        return environment.current().get("TMPDIR", "/tmp")


def stop() -> None:
    current.stop()


def _forget_in_child() -> None:
    global current, _is_a_fork
    current, _is_a_fork = _Watchdog(), True


current = _Watchdog()
_is_a_fork = False
system.at_fork(after_in_child=_forget_in_child)
