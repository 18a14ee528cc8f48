"""The main loop of the watchdog, a small helper process that each controller starts on Unix.

The watchdog waits on a socket whose other end the controller holds. It has three jobs:

- It cleans up when the socket closes, which means that the controller has ended or has stopped the watchdog.
  The parent-death pipes only kill each rank's process group. The watchdog kills every process that carries
  one of the controller's tags, including those that have left their group. It then removes the controller's
  temporary folders.
- It is the controller's timer. The controller sends a time over the socket, and the watchdog signals the
  controller at that time. The controller therefore needs neither a thread nor SIGALRM.
- It measures how long the controller is suspended, as by Ctrl-Z, so that timeouts can leave that time out.

The controller's side is in ``_controller/watchdog_unix.py``.

Runs in: the watchdog.
May import: ``_util`` and ``_system``.
"""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import contextlib
import math
import signal
import struct

from . import _system as system
from ._system import leftovers, mpi_memory, process_tags
from ._util import unpatched
from ._util.unpatched import os, select

SOCKET_FD = 3
# The controller shares this file. Its offset is the number of milliseconds for which the controller has been
# suspended.
COUNTER_FD = 4
# Each message on the socket has this format. It holds the time of the next alarm, by ``system.now``.
MOMENT = struct.Struct("d")

# The alarm is repeated until the controller sends another time. One signal is not enough: if it arrives just
# before a blocking call, Python does not run the handler until that call returns.
_ALARM_REPEAT_INTERVAL = 0.05
# This is how often the watchdog checks whether the controller is suspended, or has lost its xdist parent.
_POLL_INTERVAL = 0.25


def main() -> None:
    """Serve the controller until its socket closes, then clean up and exit."""
    # The first two arguments are folders that the boot code has added to sys.path. The third is the prefix of
    # the controller's temporary folders. Among the numbers, an xdist_parent or tag_limit of 0 means "none".
    controller, xdist_parent, alarm_signal, tag_limit, tags_start, tags_stop = map(int, sys.argv[4:])
    system.signalling.set_controller(controller)
    process_tags.use_limit(tag_limit or None)
    own_tags = range(tags_start, tags_stop)
    # The signals that end the controller's shell job, session or service must not end the watchdog, which
    # has to clean up afterwards.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM))
    os.setsid()
    os.chdir("/")
    os.closerange(COUNTER_FD + 1, 4096)
    try:
        _serve(controller, xdist_parent, alarm_signal, own_tags)
    finally:
        leftovers.kill_tagged(own_tags)
        parent_folder, prefix = os.path.split(sys.argv[3])
        _remove_folders(parent_folder, prefix)
    os._exit(0)


def _serve(controller: int, xdist_parent: int, alarm_signal: int, own_tags: range) -> None:
    """Send alarms and count suspended time until the controller's socket closes.

    The controller's pid is safe to signal here, because it cannot be reused while that socket is open.
    ``xdist_parent`` is the pid of pytest's main process if the controller is an xdist worker, and else 0.
    """
    wake_at = math.inf
    while True:
        wait_began = system.now()
        timeout = min(max(0, wake_at - wait_began), _POLL_INTERVAL)
        with contextlib.suppress(ProcessLookupError):
            readable, _, _ = select.select([SOCKET_FD], [], [], timeout)
            if readable:
                data = os.read(SOCKET_FD, 512 * MOMENT.size)
                if not data:
                    return
                (wake_at,) = MOMENT.unpack(data[-MOMENT.size :])  # Only the latest message counts.
            elif xdist_parent and _parent_of(controller) != xdist_parent:
                # pytest's main process has died. Interrupt the worker now, once. xdist itself would do that
                # only five seconds later.
                xdist_parent = 0
                system.signalling.send_signal(controller, signal.SIGINT)
                leftovers.kill_tagged(own_tags)
            elif system.processes.is_suspended(controller):
                suspended_seconds = system.now() - wait_began
                os.lseek(COUNTER_FD, round(1000 * suspended_seconds), os.SEEK_CUR)
                # Postpone an alarm that is due, or this loop would spin until the controller resumes.
                wake_at = max(wake_at, system.now() + _POLL_INTERVAL)
            elif system.now() >= wake_at:
                system.signalling.send_signal(controller, alarm_signal)
                wake_at = system.now() + _ALARM_REPEAT_INTERVAL


def _parent_of(pid: int) -> int | None:
    """Return the pid of a process's parent, or None if the process cannot be examined."""
    from ._util.unpatched import psutil

    try:
        return psutil.Process(pid).ppid()
    except psutil.Error:
        return None


def _remove_folders(parent: str, prefix: str) -> None:
    """Remove the folders in ``parent`` whose names start with ``prefix``, and ignore any errors."""
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith(prefix) and name.endswith(mpi_memory.SUFFIX):
                mpi_memory.remove_listed(os.path.join(parent, name))
            elif name.startswith(prefix):
                unpatched.shutil.rmtree(os.path.join(parent, name), ignore_errors=True)
