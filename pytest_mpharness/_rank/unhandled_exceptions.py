"""Reports the exceptions of a launched function's threads, finalizers and exit handlers. Runs in a rank.

No caller can catch these exceptions, and Python only prints them. The rank also sends them to its controller,
which gives the same warning that pytest gives in an ordinary test. A rank test does not use this module,
because pytest's own hooks are active in its ranks.
"""

from __future__ import annotations

import sys
import threading
from typing import Any

from .._protocol.messages import Unhandled
from .._protocol.remote_errors import RemoteError
from .connection import ControllerConnection

_MAX_REPORTS_PER_JOB = 10


class Reporter:
    """Wraps ``threading.excepthook`` and ``sys.unraisablehook``, and sends their errors to the controller."""

    def __init__(self, connection: ControllerConnection) -> None:
        self._connection = connection
        self._count = 0
        self._previous_thread_hook = threading.excepthook
        self._previous_unraisable_hook = sys.unraisablehook

    def on_thread_exception(self, args: Any) -> None:
        self._previous_thread_hook(args)
        if not issubclass(args.exc_type, SystemExit):  # SystemExit is a normal way to end a thread.
            thread_name = getattr(args.thread, "name", "<unknown>")
            self._send(f"Exception in thread {thread_name}", args, in_thread=True)

    def on_unraisable(self, args: Any) -> None:
        self._previous_unraisable_hook(args)
        self._send(args.err_msg or "Exception ignored in a finalizer", args, in_thread=False)

    def _send(self, title: str, args: Any, *, in_thread: bool) -> None:
        # Report nothing after a stop. Unwinding closes things that other threads are using, and the errors
        # that follow are not bugs in those threads.
        if (
            self._count < _MAX_REPORTS_PER_JOB
            and not self._connection.interrupted
            and args.exc_value is not None
        ):
            self._count += 1
            error = args.exc_value.with_traceback(args.exc_traceback)
            traceback = RemoteError.capture(error).traceback
            self._connection.send(Unhandled(f"{title}\n\n{traceback}", in_thread))


def report_to_controller(connection: ControllerConnection) -> None:
    """Install the hooks that send unhandled exceptions to the controller. Call it as each job starts."""
    previous_reporter = getattr(threading.excepthook, "__self__", None)
    if isinstance(previous_reporter, Reporter):
        # Remove the hooks of this rank's previous job, or those inherited from the rank that forked it.
        threading.excepthook = previous_reporter._previous_thread_hook
        sys.unraisablehook = previous_reporter._previous_unraisable_hook
    reporter = Reporter(connection)
    threading.excepthook = reporter.on_thread_exception
    sys.unraisablehook = reporter.on_unraisable
