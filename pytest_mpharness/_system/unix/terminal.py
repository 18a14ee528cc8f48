"""Which process group has the terminal. It takes POSIX signals."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import contextlib
import signal
from collections.abc import Iterator

from ..._util.unpatched import os
from . import signals


def why_not_to_lend() -> str | None:
    if not os.isatty(0):
        return "the controller's stdin is not one. Run it from a terminal and, under pytest-xdist, add -n0"
    with contextlib.suppress(OSError):  # the terminal does not control this process, so anyone may read it
        if os.tcgetpgrp(0) != os.getpgrp():
            return "the controller runs in the background. Run it in the foreground"
    return None


@contextlib.contextmanager
def in_the_foreground(process_group: int) -> Iterator[None]:
    """Any other group that reads the terminal is suspended. Ctrl-C goes to this one too."""
    import termios

    modes = termios.tcgetattr(0)  # a rank that dies at its prompt leaves them raw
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
    """It would suspend a rank alone, where no shell can resume it."""
    before = signal.signal(signal.SIGTSTP, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, before)
