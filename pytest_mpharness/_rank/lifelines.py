"""A rank's watch on its lifeline, where the kernel does not keep it."""

from __future__ import annotations

from .. import _system as system
from .._system.signal_names import SIGKILL
from .._util.unpatched import _thread, os


def watch(read_end: int, mark: int) -> None:
    _thread.start_new_thread(_watch, (read_end, mark))  # the user's code would see a threading.Thread


def _watch(read_end: int, mark: int) -> None:
    with system.signals.blocked(system.signals.ALL):
        try:
            while request := os.read(read_end, 1):
                system.signals.deliver(request[0])
            if not system.HAS_SIGNALS:  # and so no warden
                from .._system import process_tree

                process_tree.kill_wearers({mark})
        finally:
            system.signalling.send_signal(system.getpid(), SIGKILL, to_group=True)
