"""The state of a rank's interpreter, made alike under every start method.

Most use of the standard library's private state is here.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import itertools
import multiprocessing.process
import multiprocessing.util
import signal
import stat
import sys
import threading
import weakref
from typing import Any

from .. import _system as system
from .._protocol.messages import StartJob
from .._system import environment, resource_limits
from .._system.children import ChildFiles
from .._util.unpatched import io, os, time

_process: Any = multiprocessing.process
_util: Any = multiprocessing.util

# Streams that were replaced. Collecting one would close or flush a descriptor that is no longer its own.
_replaced: list[object] = []


def forget_parent() -> None:
    """After a fork: what the parent means to clean up, at its exit or in a collection, is not ours."""
    gc.freeze()
    atexit._clear()
    finalize: Any = weakref.finalize
    finalize._registry.clear()
    finalize._registered_with_atexit = False
    _util._finalizer_registry.clear()
    atexit.register(_util._exit_function)
    if logging := sys.modules.get("logging"):
        atexit.register(logging.shutdown)
    if pools := sys.modules.get("concurrent.futures.thread"):
        pools._threads_queues.clear()  # else a rank forked from a pool's thread joins itself at exit
    if fork_server := sys.modules.get("multiprocessing.forkserver"):  # which is the parent's child
        vars(fork_server._forkserver).update(_forkserver_pid=None, _forkserver_address=None)
    signal.set_wakeup_fd(-1)
    system.green_threads.reset_after_fork()


def start_collecting() -> None:
    """After a spawn, and before any code of the user's. The exit is quicker without what is frozen."""
    gc.freeze()
    gc.enable()


def reset_signals(*signals: int) -> None:
    for number in set(signals) - system.signals.UNCATCHABLE:
        handler = signal.default_int_handler if number == signal.SIGINT else system.signals.DEFAULT
        system.signals.set_handler(number, handler)


def redirect_output(child_files: ChildFiles) -> None:
    for fd, end in ((1, child_files.stdout), (2, child_files.stderr)):
        os.dup2(end.fileno(), fd)
        end.close()


def renew_streams() -> None:
    """Unbuffered, so that a crash loses nothing. No stdin: reading the terminal would suspend the rank."""
    with io.FileIO(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    _replaced.extend((sys.stdin, sys.stdout, sys.stderr))
    sys.stdin = io.open(0, encoding="utf-8", closefd=False)
    for name, fd in (("stdout", 1), ("stderr", 2)):
        raw = io.FileIO(fd, "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", "\n", write_through=True))


def apply_environment(start_message: StartJob) -> None:
    environment.become(start_message.environ)
    os.chdir(start_message.cwd)
    resource_limits.apply(start_message.limits)
    sys.path[:] = start_message.sys_path
    sys.argv[:] = start_message.argv


def forget_cached_environment() -> None:
    """What a template or an earlier turn has learnt from its environment may be out of date."""
    if hasattr(time, "tzset"):
        time.tzset()
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = None  # type: ignore[attr-defined]


def remember_temporary_folder(start_message: StartJob) -> None:
    """Spare ``tempfile`` its first search, as pytest does for a plain test. A spy on ``os`` would see it."""
    tempfile: Any = sys.modules.get("tempfile")
    if tempfile is not None and tempfile.tempdir is None:
        tempfile.tempdir = start_message.temporary_folder


def join_multiprocessing(start_message: StartJob, parent_death_pipe: int, tracker: int | None) -> None:
    """Become a process that multiprocessing knows, so that queues, managers and children work."""
    current = _process.BaseProcess.__new__(_process.BaseProcess)
    vars(current).update(
        _identity=(start_message.rank + 1,),
        _name=start_message.name,
        _parent_pid=start_message.parent[1],
        _popen=None,
        _closed=False,
        _config={"authkey": _process.AuthenticationString(start_message.authkey), "semprefix": "/mp"},
    )
    current.daemon = start_message.daemon
    _replaced.append(_process._current_process)
    _process._current_process = current
    sentinel = system.processes.parent_sentinel(start_message.parent[1], parent_death_pipe)
    _process._parent_process = _process._ParentProcess(*start_message.parent, sentinel)
    _process._process_counter = itertools.count(1)
    _process._children = set()
    _util._run_after_forkers()
    if tracker is not None:
        from multiprocessing.resource_tracker import _resource_tracker

        if (inherited := vars(_resource_tracker).get("_fd")) is not None:
            os.close(inherited)
        vars(_resource_tracker).update(_fd=tracker, _pid=None)


def wind_down() -> None:
    """Do what an interpreter does at its exit, while the errors that come of it can still be reported."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def write_out_files() -> None:
    """Finish the files that this fork has left open, as a spawned interpreter does at its exit."""
    base = sys.modules["_io"]._IOBase
    files = []
    for each in gc.get_objects():  # without those from before the fork, which are frozen
        if issubclass(type(each), base):
            with contextlib.suppress(Exception):
                if each.writable() and stat.S_ISREG(os.fstat(each.fileno()).st_mode):  # a pipe could block
                    each.flush()
                    files.append(each)
    # A compressed file writes its end as it is closed, into a plain file that must then be flushed again.
    closes = [file.close for file in files if type(file).__module__ != "_io"]
    for finish in (*closes, *(file.flush for file in files)):
        with contextlib.suppress(Exception):
            finish()
