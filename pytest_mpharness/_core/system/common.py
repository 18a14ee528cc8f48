"""What this system has, and the calls that need no more than a choice of name."""

from __future__ import annotations

import faulthandler
import functools
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

HAS_SIGNALS = hasattr(faulthandler, "register") and all(
    hasattr(signal, name) for name in ("SIGKILL", "SIGCHLD", "SIGALRM", "SIG_BLOCK", "pthread_sigmask")
)
HAS_ABSTRACT_SOCKETS = sys.platform == "linux"
LOOPBACK = {"linux": "lo", "win32": None}.get(sys.platform, "lo0")  # the name of that interface
PACKAGE_PARENT = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))

# How often to look where the system has no event to wait on.
TICK = 0.005
LONGEST_WAIT = 86400.0  # selectors overflow on very long ones

# Tests of locks and pid files like to mock the functions of `os`.
bare_os: Any = sys.modules[os.name]
getpid: Callable[[], int] = bare_os.getpid

at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **hooks: None)

# Clocks that are the same in all processes, and that the libraries which freeze time for tests leave alone.
if sys.platform == "win32":
    now, wall_clock = functools.partial(time.perf_counter), functools.partial(time.time)
else:
    now = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
    wall_clock = functools.partial(time.clock_gettime, time.CLOCK_REALTIME)


def exists(path: str) -> bool:
    """Whatever a test has mocked in ``os``."""
    try:
        bare_os.stat(path)
    except (OSError, ValueError):
        return False
    return True
