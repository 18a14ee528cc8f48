"""Lets the harness wait in a process whose threads gevent or eventlet have turned into greenlets.

A blocking system call there stops every thread. A server that a fixture runs in a thread would not answer
while the controller waits for its ranks, or while a rank waits in a barrier. So those waits go through the
library's own event loop. Neither library is imported here.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import sys
from io import FileIO
from typing import Any


class _TimedOut(Exception):
    pass


def are_in_use() -> bool:
    return _uses_gevent() or _uses_eventlet()


def wait_until_readable(fd: int, seconds: float | None) -> None:
    """Let other greenlets run until ``fd`` is readable or the time has passed."""
    try:
        if _uses_gevent():
            sys.modules["gevent.socket"].wait_read(fd, seconds, _TimedOut())
        else:
            sys.modules["eventlet.hubs"].trampoline(fd, read=True, timeout=seconds, timeout_exc=_TimedOut)
    except _TimedOut:
        pass


def watch_child(pid: int) -> Any:
    """Return gevent's watcher for a child, or None. Its ``rstatus`` is set if gevent reaps the child.

    Once gevent has started one process, its event loop reaps all children, the harness's among them.
    """
    if not _uses_gevent() or not hasattr(_signal, "SIGCHLD"):
        return None
    loop = sys.modules["gevent"].get_hub().loop
    if not loop.default:  # only the main thread's loop reaps
        return None
    was_reaping = _handles_sigchld()
    watcher = loop.child(pid, ref=False)
    watcher.start(watcher.stop)
    if not was_reaping:
        # The watcher has made the loop reap, which would take the exit codes of multiprocessing's children.
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        _reinstall_sigchld_on_demand(loop)
    return watcher


def reset_after_fork() -> None:
    """Do what the libraries' own ``fork`` would, so that the child does not share the parent's event loop."""
    if _uses_gevent():
        sys.modules["gevent"].reinit()
        _reinstall_sigchld_on_demand(sys.modules["gevent"].get_hub().loop)  # a rank resets that handler
    elif _uses_eventlet():
        sys.modules["eventlet.hubs"].use_hub()


def _handles_sigchld() -> bool:
    """Return whether the process has a handler for SIGCHLD, or True if the system does not tell."""
    try:
        with FileIO("/proc/self/status") as file:
            handled = int(file.readall().partition(b"SigCgt:")[2].split()[0], 16)
    except (OSError, IndexError):
        return True
    return bool(handled >> (_signal.SIGCHLD - 1) & 1)


def _reinstall_sigchld_on_demand(loop: Any) -> None:
    if hasattr(loop, "reset_sigchld"):  # only libev's loop needs it
        loop.reset_sigchld()


def _uses_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and "gevent.socket" in sys.modules and monkey.is_module_patched("threading")


def _uses_eventlet() -> bool:
    patcher = sys.modules.get("eventlet.patcher")
    return patcher is not None and bool(patcher.is_monkey_patched("thread"))
