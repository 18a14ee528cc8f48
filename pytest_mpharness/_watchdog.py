"""The warden's own process. It sleeps on a socket to its controller, and acts when that closes.

A lifeline kills a rank's process group. The warden kills those that have left the group.
It is also the controller's alarm clock, which so needs neither a thread nor SIGALRM, and it notes for
how long the controller is suspended.
"""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import contextlib
import math
import signal
import struct

from . import _system as system
from ._system import process_tags
from ._util import unpatched
from ._util.unpatched import os, select

SOCKET_FD = 3
COUNTER_FD = 4  # a file whose offset is the number of milliseconds that the controller has been suspended
MOMENT = struct.Struct("d")

_REPEAT = 0.05  # Python runs no handler for a signal that comes just before a blocking call
_POLL_INTERVAL = 0.25  # for the overseer, and for a suspension


def main() -> None:
    controller, overseer, alarm, limit, *span = map(int, sys.argv[4:])
    system.signalling.set_controller(controller)
    process_tags.use_limit(limit or None)
    own_tags = range(*span)
    # What ends the controller's job, session or service must leave this process to clean up.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM))
    os.setsid()
    os.chdir("/")
    os.closerange(COUNTER_FD + 1, 1 << 12)
    try:
        _serve(controller, overseer, alarm, own_tags)
    finally:
        _sweep(own_tags)
        _remove_folders(*os.path.split(sys.argv[3]))
    os._exit(0)


def _serve(controller: int, overseer: int, alarm: int, own_tags: range) -> None:
    """Until the controller ends. Its pid is safe to signal for as long as its socket is open."""
    wake_at = math.inf
    while True:
        began = system.now()
        seconds = min(max(0, wake_at - began), _POLL_INTERVAL)
        with contextlib.suppress(ProcessLookupError):
            if select.select([SOCKET_FD], [], [], seconds)[0]:
                if not (data := os.read(SOCKET_FD, MOMENT.size << 9)):
                    return
                (wake_at,) = MOMENT.unpack(data[-MOMENT.size :])
            elif overseer and _parent_of(controller) != overseer:
                overseer = 0
                # xdist itself would do that five seconds later.
                system.signalling.send_signal(controller, signal.SIGINT)
                _sweep(own_tags)
            elif system.processes.is_suspended(controller):
                seconds = system.now() - began
                os.lseek(COUNTER_FD, round(1000 * seconds), os.SEEK_CUR)
                wake_at = max(wake_at, system.now() + _POLL_INTERVAL)
            elif system.now() >= wake_at:
                system.signalling.send_signal(controller, alarm)
                wake_at = system.now() + _REPEAT


def _parent_of(pid: int) -> int | None:
    from ._util.unpatched import psutil

    try:
        return psutil.Process(pid).ppid()
    except psutil.Error:
        return None


def _remove_folders(parent: str, prefix: str) -> None:
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith(prefix):
                unpatched.shutil.rmtree(os.path.join(parent, name), ignore_errors=True)


def _sweep(own_tags: range) -> None:
    if process_tags.in_use(own_tags):
        from ._system import process_tree

        process_tree.kill_tagged(own_tags)
