"""Which process group has the terminal. It takes POSIX signals."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import contextlib
import os
import signal
import termios
from collections.abc import Iterator

from . import unix_signals


def is_in_the_background() -> bool:
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:  # the terminal does not control this process, so anyone may read it
        return False


@contextlib.contextmanager
def in_the_foreground(process_group: int) -> Iterator[None]:
    """Any other group that reads the terminal is suspended. Ctrl-C goes to this one too."""
    modes = termios.tcgetattr(0)  # a rank that dies at its prompt leaves them raw
    with unix_signals.blocked([signal.SIGTTOU]):
        try:
            with contextlib.suppress(OSError):
                os.tcsetpgrp(0, process_group)
            yield
        finally:
            with contextlib.suppress(OSError):
                os.tcsetpgrp(0, os.getpgrp())
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, modes)
