"""Cooperates with pydevd, the debugger behind debugpy, VS Code and PyCharm."""

from __future__ import annotations

import sys


def is_attached() -> bool:
    pydevd = sys.modules.get("pydevd")
    return pydevd is not None and pydevd.get_global_debugger() is not None
