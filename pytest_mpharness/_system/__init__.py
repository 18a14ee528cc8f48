"""Operating system services: processes, signals, pipes, ports and process trees.

The code that differs between operating systems is in this package. ``files``, ``processes``, ``pipes``,
``signals`` and ``terminal`` each have two implementations with the same names. This module imports the right
one, and mypy checks the callers against each, depending on its ``--platform``. The Unix implementations have
a fallback for each feature that only Linux has.

The implementations are chosen once, on import, because tests mock ``sys.platform``.

Runs in: any process.
May import: ``_util``.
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

# A Unix system that lacks POSIX signals gets the emulation too. The tests use that to run it on Linux.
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
