"""Exceptions that nothing in a launched function can catch: those of threads, finalizers and exit handlers.

Python only prints them. The rank also sends them to its controller, which warns as pytest does for a plain
test. In the rank of a rank test, pytest's own hooks do this.
"""

from __future__ import annotations

import sys
import threading
from typing import Any

from .._protocol.messages import Unhandled
from .._protocol.remote_errors import RemoteError
from .connection import ControllerConnection

_MAX_REPORTS = 10  # for one job


class Reporter:
    def __init__(self, connection: ControllerConnection) -> None:
        self._connection = connection
        self._count = 0
        self._thread_hook, self._unraisable_hook = threading.excepthook, sys.unraisablehook

    def take_from_thread(self, args: Any) -> None:
        self._thread_hook(args)
        if not issubclass(args.exc_type, SystemExit):  # which only ends the thread
            self._send(
                f"Exception in thread {getattr(args.thread, 'name', '<unknown>')}", args, in_thread=True
            )

    def take_unraisable(self, args: Any) -> None:
        self._unraisable_hook(args)
        self._send(args.err_msg or "Exception ignored in a finalizer", args, in_thread=False)

    def _send(self, title: str, args: Any, *, in_thread: bool) -> None:
        # A stop breaks what threads are using, and that is no fault of theirs.
        if self._count < _MAX_REPORTS and not self._connection.interrupted and args.exc_value is not None:
            self._count += 1
            traceback = RemoteError.capture(args.exc_value.with_traceback(args.exc_traceback)).traceback
            self._connection.send(Unhandled(f"{title}\n\n{traceback}", in_thread))


def report_to_controller(connection: ControllerConnection) -> None:
    """Call it at the start of each job."""
    earlier = getattr(threading.excepthook, "__self__", None)
    if isinstance(earlier, Reporter):  # that of a reused rank's last job, or of the parent of a fork
        threading.excepthook, sys.unraisablehook = earlier._thread_hook, earlier._unraisable_hook
    reporter = Reporter(connection)
    threading.excepthook, sys.unraisablehook = reporter.take_from_thread, reporter.take_unraisable
