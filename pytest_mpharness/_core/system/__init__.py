"""All that differs between operating systems.

``files``, ``processes``, ``wires``, ``signals`` and ``terminal`` each have two forms with the same names,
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
    from . import windows_files as files
    from . import windows_processes as processes
    from . import windows_wires as wires
else:
    from . import unix_files as files
    from . import unix_processes as processes
    from . import unix_wires as wires

if sys.platform != "win32" and (TYPE_CHECKING or HAS_SIGNALS):
    from . import unix_signals as signals
    from . import unix_terminal as terminal
else:
    from . import no_terminal as terminal
    from . import relayed_signals as signals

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
    "processes",
    "signalling",
    "signals",
    "temporary_folders",
    "terminal",
    "wall_clock",
    "wires",
]
