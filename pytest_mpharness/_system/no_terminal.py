"""Replaces ``unix/terminal.py`` on a system without POSIX signals.

Such a system has no job control, so the controller cannot lend its terminal to a rank for debugging.
"""

from __future__ import annotations

import contextlib


def why_not_to_lend() -> str | None:
    """Return the reason why no rank can have the terminal, for use in an error message."""
    return "this platform cannot lend it to a rank. Print, or attach a remote debugger"


def in_the_foreground(process_group: int) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def ignoring_ctrl_z() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()
