"""All that differs between operating systems.

``files``, ``processes``, ``pipes``, ``signals`` and ``terminal`` each have two forms with the same names,
and mypy checks their callers against both. The Unix forms have a fallback for each feature of Linux.
Every choice is made on import, since tests mock ``sys.platform``.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from . import green_threads, signalling, temporary_folders
from .common import (
    HAS_ABSTRACT_SOCKETS,
    HAS_SIGNALS,
    LONGEST_WAIT,
    LOOPBACK,
    PACKAGE_PARENT,
    TICK,
    at_fork,
    exists,
    getpid,
    is_main_thread,
    now,
    wall_clock,
)

if sys.platform == "win32":
    from .windows import files, pipes, processes
else:
    from .unix import files, pipes, processes

if sys.platform != "win32" and (TYPE_CHECKING or HAS_SIGNALS):
    from .unix import signals, terminal
else:
    from . import emulated_signals as signals
    from . import no_terminal as terminal

__all__ = [
    "HAS_ABSTRACT_SOCKETS",
    "HAS_SIGNALS",
    "LONGEST_WAIT",
    "LOOPBACK",
    "PACKAGE_PARENT",
    "TICK",
    "at_fork",
    "exists",
    "files",
    "getpid",
    "green_threads",
    "is_main_thread",
    "now",
    "pipes",
    "processes",
    "signalling",
    "signals",
    "temporary_folders",
    "terminal",
    "wall_clock",
]
