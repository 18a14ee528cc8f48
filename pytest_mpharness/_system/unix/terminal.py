"""Lets the controller lend its terminal to a rank that is at a debugger's prompt.

Only the terminal's foreground process group may read from it, and each rank leads a group of its own. So the
controller puts the rank's group in the foreground for each prompt. This needs POSIX signals and job control.
A system without them uses ``no_terminal.py``.
"""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import contextlib
import signal
from collections.abc import Iterator

from ..._util.unpatched import os
from . import signals


def why_not_to_lend() -> str | None:
    """Return why no rank can have the terminal, as text for an error message, or None if one can."""
    if not os.isatty(0):
        return "the controller's stdin is not one. Run it from a terminal and, under pytest-xdist, add -n0"
    # tcgetpgrp() fails if this is not our controlling terminal. In that case any process may read from it.
    with contextlib.suppress(OSError):
        if os.tcgetpgrp(0) != os.getpgrp():
            return "the controller runs in the background. Run it in the foreground"
    return None


@contextlib.contextmanager
def in_the_foreground(process_group: int) -> Iterator[None]:
    """Make ``process_group`` the terminal's foreground group during the block.

    That group can then read from the terminal, and receives Ctrl-C. Any other group that tries to read is
    suspended.
    """
    import termios

    # Save the terminal's modes, because a rank that dies at its prompt leaves the terminal in raw mode.
    modes = termios.tcgetattr(0)
    # Without this, SIGTTOU would suspend this process when it takes the terminal back from the background.
    with signals.blocked([signal.SIGTTOU]):
        try:
            with contextlib.suppress(OSError):
                os.tcsetpgrp(0, process_group)
            yield
        finally:
            with contextlib.suppress(OSError):
                os.tcsetpgrp(0, os.getpgrp())
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, modes)


@contextlib.contextmanager
def ignoring_ctrl_z() -> Iterator[None]:
    """Ignore Ctrl-Z during the block. A rank uses this while it has the terminal.

    Ctrl-Z would suspend only the rank's process group. The shell does not know that group, and so could not
    resume it.
    """
    previous_handler = signal.signal(signal.SIGTSTP, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, previous_handler)
