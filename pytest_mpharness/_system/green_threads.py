"""Lets the harness wait in a process whose threads gevent or eventlet have turned into greenlets.

In such a process a blocking system call stops every thread. A server that a fixture runs in a thread would
not answer while the controller waits for its ranks, or while a rank waits in a barrier. So those waits go
through the library's own event loop.

This module never imports either library. It only uses one that is already in ``sys.modules``.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import sys
from io import FileIO
from typing import Any


class _TimedOut(Exception):
    """The exception that the libraries are told to raise when a wait times out."""


def are_in_use() -> bool:
    """Return whether gevent or eventlet has patched this process's threads."""
    return _uses_gevent() or _uses_eventlet()


def wait_until_readable(fd: int, seconds: float | None) -> None:
    """Let other greenlets run until ``fd`` is readable or the time has passed. None means no time limit."""
    try:
        if _uses_gevent():
            sys.modules["gevent.socket"].wait_read(fd, seconds, _TimedOut())
        else:
            sys.modules["eventlet.hubs"].trampoline(fd, read=True, timeout=seconds, timeout_exc=_TimedOut)
    except _TimedOut:
        pass


def watch_child(pid: int) -> Any:
    """Return a gevent watcher for a child process, or None if gevent cannot reap the child.

    Once gevent has started one process, its event loop reaps all children, including those of the harness.
    If it reaps this child, it sets the watcher's ``rpid``, and stores the exit status in ``rstatus``.
    """
    if not _uses_gevent() or not hasattr(_signal, "SIGCHLD"):
        return None
    loop = sys.modules["gevent"].get_hub().loop
    if not loop.default:  # Only the main thread's loop reaps children.
        return None
    was_reaping = _handles_sigchld()
    watcher = loop.child(pid, ref=False)
    watcher.start(watcher.stop)
    if not was_reaping:
        # Creating the watcher has made the loop start to reap. Undo that, or the loop would take the exit
        # codes of multiprocessing's children.
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        _reinstall_sigchld_on_demand(loop)
    return watcher


def reset_after_fork() -> None:
    """Give a forked child its own event loop, as the libraries' own versions of ``fork`` would."""
    if _uses_gevent():
        sys.modules["gevent"].reinit()
        # A rank resets the handler of SIGCHLD as it starts, which removes gevent's.
        _reinstall_sigchld_on_demand(sys.modules["gevent"].get_hub().loop)
    elif _uses_eventlet():
        sys.modules["eventlet.hubs"].use_hub()


def _handles_sigchld() -> bool:
    """Return whether the process has a handler for SIGCHLD, or True if that cannot be determined.

    This asks the kernel, because Python does not know about a handler that C code has installed.
    """
    try:
        with FileIO("/proc/self/status") as file:
            _, _, after_label = file.readall().partition(b"SigCgt:")
            handled_mask = int(after_label.split()[0], 16)
    except (OSError, IndexError):
        return True
    sigchld_bit = 1 << (_signal.SIGCHLD - 1)
    return bool(handled_mask & sigchld_bit)


def _reinstall_sigchld_on_demand(loop: Any) -> None:
    """Make gevent install its SIGCHLD handler again the next time that it watches a child."""
    if hasattr(loop, "reset_sigchld"):  # Only libev's loop needs this.
        loop.reset_sigchld()


def _uses_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and "gevent.socket" in sys.modules and monkey.is_module_patched("threading")


def _uses_eventlet() -> bool:
    patcher = sys.modules.get("eventlet.patcher")
    return patcher is not None and bool(patcher.is_monkey_patched("thread"))
