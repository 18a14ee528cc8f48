"""Facts about this system, and small calls that are the same or nearly the same on every system."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import faulthandler
import functools
import signal
import sys
from collections.abc import Callable

from .._util import unpatched
from .._util.unpatched import os, time

# This is True if the system has POSIX signals. Without them the harness uses `emulated_signals`.
HAS_SIGNALS = hasattr(faulthandler, "register") and all(
    hasattr(signal, name) for name in ("SIGKILL", "SIGCHLD", "SIGALRM", "SIG_BLOCK", "pthread_sigmask")
)
# An abstract socket is a Unix socket whose name is not a file.
HAS_ABSTRACT_SOCKETS = sys.platform == "linux"
# This is the name of the loopback network interface.
LOOPBACK = {"linux": "lo", "win32": None}.get(sys.platform, "lo0")
# This folder holds the harness's package. A new interpreter needs it on sys.path.
PACKAGE_PARENT = os.path.abspath(os.path.join(__file__, os.pardir, os.pardir, os.pardir))

# The harness polls at this interval, in seconds, where the system has no event to wait on.
TICK = 0.005
# No single wait is longer than this, in seconds, because selectors overflow on very long timeouts.
LONGEST_WAIT = 86400.0

getpid: Callable[[], int] = os.getpid

# This is os.register_at_fork, or a function that does nothing on a system that cannot fork.
at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **hooks: None)
at_fork(after_in_child=unpatched.reset_lock_after_fork)

# `now` is a monotonic clock, and `wall_clock` gives the seconds since the epoch. Their readings can be
# compared between processes, and the libraries that freeze time for tests do not affect them.
if sys.platform == "win32":
    now = functools.partial(time.perf_counter)
    wall_clock = functools.partial(time.time)
else:
    now = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
    wall_clock = functools.partial(time.clock_gettime, time.CLOCK_REALTIME)


def is_main_thread() -> bool:
    """Return whether this is the thread that runs signal handlers.

    ``threading`` gives the wrong answer under gevent and eventlet, so this function tries to set an invalid
    handler, which changes nothing. ``signal()`` checks the thread first, and raises ValueError in any other
    thread. Only in the main thread does it go on to reject the handler with TypeError.
    """
    try:
        _signal.signal(signal.SIGINT, None)
    except ValueError:
        return False
    except TypeError:
        pass
    return True


def exists(path: str) -> bool:
    """Return whether the path exists on the real file system, whatever a test has patched."""
    try:
        os.stat(path)
    except (OSError, ValueError):
        return False
    return True
