"""The controller's handle on its watchdog.

The watchdog is a helper process that outlives the controller. When the controller ends, the watchdog kills
every process that carries one of the controller's process tags, and removes its temporary folders. Until then
it signals the controller at its deadlines, and measures how long the controller is suspended.

On a system where no other process can signal the controller, a thread replaces the watchdog process. That
thread only keeps time.

Runs in the controller. The watchdog's own code is in ``_watchdog``.
"""

from __future__ import annotations

import atexit
import itertools
import math
import sys
import threading
from queue import Empty, SimpleQueue  # Unlike Queue, SimpleQueue is safe in a signal handler.
from typing import TYPE_CHECKING

from .. import _host as host
from .. import _system as system
from .._system import environment, process_tags
from .._util.unpatched import _thread, os

# The alarm is repeated at this interval until the controller sets another time.
_REPEAT_INTERVAL = 0.05


class AlarmThread:
    """A substitute for ``WatchdogProcess`` on systems without signals.

    It dies with the controller, so it cannot clean up afterwards, and it ignores its arguments.
    """

    def __init__(self, own_tags: range, folder_prefix: str, *, is_a_fork: bool) -> None:
        # Each item is a new time for the alarm. NaN tells the thread to exit.
        self._alarm_times: SimpleQueue[float] = SimpleQueue()
        # The user's code would see a threading.Thread, for example in threading.enumerate().
        _thread.start_new_thread(self._run, ())

    def is_running(self) -> bool:
        return True

    def wake_at(self, moment: float) -> None:
        self._alarm_times.put(moment)

    def suspended_seconds(self) -> float:
        return 0

    def stop(self) -> None:
        self._alarm_times.put(math.nan)

    def _run(self) -> None:
        moment = math.inf
        while not math.isnan(moment):
            remaining = max(0, moment - system.now())
            try:
                moment = self._alarm_times.get(timeout=min(remaining, system.LONGEST_WAIT))
            except Empty:
                if system.now() >= moment:
                    system.signals.deliver(system.signals.ALARM)
                    moment = system.now() + _REPEAT_INTERVAL


if sys.platform != "win32" and (TYPE_CHECKING or system.HAS_SIGNALS):
    from .watchdog_unix import WatchdogProcess as _Helper
else:
    _Helper = AlarmThread


class _Watchdog:
    """Owns this controller's process tags, and starts the watchdog when it is first needed."""

    def __init__(self) -> None:
        self._tags = process_tags.new_range()
        self._tag_counter = itertools.count()
        self._helper: _Helper | None = None
        self._folder_prefix = ""  # The path of every temporary folder starts with this.
        self._wakes_at = math.inf
        self._suspended_earlier = 0.0  # the seconds that were counted by earlier watchdog processes
        self._has_exit_handler = False
        self._lock = threading.RLock()

    def new_tag(self) -> int:
        """Return a new process tag. The watchdog kills every process that carries it when this one ends."""
        self.start()
        weakness = process_tags.weakness()
        if weakness:
            host.current.note(weakness)
        return self._tags[next(self._tag_counter) % len(self._tags)]

    def make_folder(self, name: str) -> str:
        """Create a temporary folder and return its path. The watchdog removes it if this process does not."""
        self.start()
        folder = f"{self._folder_prefix}{name}"
        os.makedirs(folder, 0o700)
        return folder

    def new_children_folder(self) -> str:
        """Return a path for a folder in which descendants report. The first one that does so creates it.

        The controller unpickles what it finds there. The name is therefore random, so that no other user can
        create the folder first.
        """
        self.start()
        return f"{self._folder_prefix}children-{os.urandom(8).hex()}"

    def start(self) -> None:
        """Start the watchdog, unless it is running. Raises OSError."""
        with self._lock:
            if self._helper is not None and self._helper.is_running():
                return
            if self._helper is not None:
                host.current.note(
                    "The harness's watchdog process has died or could not start, so a new one was started. "
                    "Without it, daemons that ranks start can survive if pytest is killed."
                )
                self.stop()
            if not self._has_exit_handler:
                self._has_exit_handler = True
                atexit.register(stop)
            self._folder_prefix = os.path.join(_temporary_folder(), f"pytest-mpharness-{self._tags.start:x}-")
            self._helper = _Helper(self._tags, self._folder_prefix, is_a_fork=_is_a_fork)
            self._helper.wake_at(self._wakes_at)

    def wake_at(self, moment: float) -> None:
        """Have the watchdog send ``ALARM`` at this time, and repeat it until it is given another time."""
        with self._lock:
            if moment != self._wakes_at:
                self._wakes_at = moment
                if self._helper is not None:
                    self._helper.wake_at(moment)

    def suspended_seconds(self) -> float:
        """Return the total time for which this process has been suspended while a watchdog was running."""
        with self._lock:
            if self._helper is None:
                return self._suspended_earlier
            return self._suspended_earlier + self._helper.suspended_seconds()

    def is_idle(self) -> bool:
        """Return whether the watchdog is not running, or has no alarm set and no tagged process to kill."""
        return self._helper is None or (self._wakes_at == math.inf and not process_tags.in_use(self._tags))

    def stop(self) -> None:
        """Make the watchdog clean up as if this process had died, and wait for it to exit."""
        with self._lock:
            self._suspended_earlier = self.suspended_seconds()
            helper, self._helper = self._helper, None
        if helper is not None:
            helper.stop()


def _temporary_folder() -> str:
    try:
        return system.temporary_folders.own()
    except OSError:
        # No temporary folder is writable. The launch reports that when it creates the ranks' files.
        return environment.current().get("TMPDIR", "/tmp")


def stop() -> None:
    """Stop the current watchdog. Unlike a bound method, this follows ``current`` after a fork."""
    current.stop()


def _forget_in_child() -> None:
    """Give a forked child its own process tags and watchdog. The inherited ones belong to its parent."""
    global current, _is_a_fork
    current = _Watchdog()
    _is_a_fork = True


current = _Watchdog()
_is_a_fork = False
system.at_fork(after_in_child=_forget_in_child)
