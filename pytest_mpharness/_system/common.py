"""What this system has, and the calls that need no more than a choice of name."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import faulthandler
import functools
import signal
import sys
from collections.abc import Callable

from .._util import unpatched
from .._util.unpatched import os, time

HAS_SIGNALS = hasattr(faulthandler, "register") and all(
    hasattr(signal, name) for name in ("SIGKILL", "SIGCHLD", "SIGALRM", "SIG_BLOCK", "pthread_sigmask")
)
HAS_ABSTRACT_SOCKETS = sys.platform == "linux"
LOOPBACK = {"linux": "lo", "win32": None}.get(sys.platform, "lo0")  # the name of that interface
PACKAGE_PARENT = os.path.abspath(os.path.join(__file__, *[os.pardir] * 3))

# How often to look where the system has no event to wait on.
TICK = 0.005
LONGEST_WAIT = 86400.0  # selectors overflow on very long ones

getpid: Callable[[], int] = os.getpid

at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **hooks: None)
at_fork(after_in_child=unpatched.reset_lock_after_fork)

# Clocks that are the same in all processes, and that the libraries which freeze time for tests leave alone.
if sys.platform == "win32":
    now, wall_clock = functools.partial(time.perf_counter), functools.partial(time.time)
else:
    now = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
    wall_clock = functools.partial(time.clock_gettime, time.CLOCK_REALTIME)


def is_main_thread() -> bool:
    """Return whether this is the thread that runs signal handlers.

    ``threading`` does not know that under gevent and eventlet. ``signal()`` checks the thread first, and only
    then rejects the handler, so this call changes nothing.
    """
    try:
        _signal.signal(signal.SIGINT, None)
    except ValueError:
        return False
    except TypeError:
        pass
    return True


def exists(path: str) -> bool:
    try:
        os.stat(path)
    except (OSError, ValueError):
        return False
    return True
