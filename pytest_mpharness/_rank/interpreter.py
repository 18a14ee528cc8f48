"""Gives a rank's interpreter the same state under every start method.

A forked rank inherits exit handlers, streams and ``multiprocessing`` state that belong to its parent, and it
exits without finalising the interpreter. A spawned rank is unknown to ``multiprocessing``. The functions here
remove those differences, and ``main`` calls them as the rank starts and exits.

Most of the harness's use of the standard library's private state is in this module.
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

# These aliases have the type Any, so that mypy allows access to the modules' private names.
_process: Any = multiprocessing.process
_util: Any = multiprocessing.util

# This list keeps replaced objects alive. If an old stream were garbage collected, it would close or flush a
# descriptor that belongs to its replacement.
_replaced: list[object] = []


def forget_parent() -> None:
    """Drop the clean-up work that this process has inherited from its parent. Call it right after a fork.

    The parent's exit handlers and finalizers release the parent's resources, so they must not run here,
    either at exit or in a garbage collection.
    """
    gc.freeze()
    atexit._clear()
    finalize: Any = weakref.finalize
    finalize._registry.clear()
    finalize._registered_with_atexit = False
    _util._finalizer_registry.clear()

    # These modules register their exit handlers on import, and they will not be imported again.
    atexit.register(_util._exit_function)
    logging = sys.modules.get("logging")
    if logging:
        atexit.register(logging.shutdown)

    # Without this, a rank that was forked from a thread pool's thread would try to join itself at exit.
    thread_pools = sys.modules.get("concurrent.futures.thread")
    if thread_pools:
        thread_pools._threads_queues.clear()

    # The standard library's fork server is a child of the parent, so this process must start its own.
    fork_server = sys.modules.get("multiprocessing.forkserver")
    if fork_server:
        vars(fork_server._forkserver).update(_forkserver_pid=None, _forkserver_address=None)

    signal.set_wakeup_fd(-1)
    system.green_threads.reset_after_fork()


def enable_garbage_collection() -> None:
    """Turn on the garbage collector, which is off while a spawned rank starts.

    Call it before any of the user's code runs. It first freezes the objects that already exist, because the
    interpreter exits faster if it need not collect them.
    """
    gc.freeze()
    gc.enable()


def reset_signals(*signals: int) -> None:
    """Give each signal the handler that it has in a new interpreter."""
    for number in set(signals) - system.signals.UNCATCHABLE:
        handler = signal.default_int_handler if number == signal.SIGINT else system.signals.DEFAULT
        system.signals.set_handler(number, handler)


def redirect_output(child_files: ChildFiles) -> None:
    """Point descriptors 1 and 2 at the files from which the controller reads this rank's output."""
    for fd, file in ((1, child_files.stdout), (2, child_files.stderr)):
        os.dup2(file.fileno(), fd)
        file.close()


def replace_standard_streams() -> None:
    """Replace ``sys.stdin``, ``sys.stdout`` and ``sys.stderr``.

    The output streams are unbuffered, so that a crash loses no output. The input is the null device, because
    a rank would be suspended if it read from the terminal.
    """
    with io.FileIO(os.devnull) as null_device:
        os.dup2(null_device.fileno(), 0)
    _replaced.extend((sys.stdin, sys.stdout, sys.stderr))
    sys.stdin = io.open(0, encoding="utf-8", closefd=False)
    for name, fd in (("stdout", 1), ("stderr", 2)):
        raw = io.FileIO(fd, "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", "\n", write_through=True))


def apply_environment(start_message: StartJob) -> None:
    """Set the variables, working directory, limits, import path and arguments that the controller sent."""
    environment.become(start_message.environ)
    os.chdir(start_message.cwd)
    resource_limits.apply(start_message.limits)
    sys.path[:] = start_message.sys_path
    sys.argv[:] = start_message.argv


def limit_inherited_threads(count: int) -> None:
    """Apply ``OMP_NUM_THREADS`` to a PyTorch that the controller loaded before it forked this rank."""
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.set_num_threads(count)


def forget_cached_environment() -> None:
    """Clear the cached time zone and temporary folder.

    A fork server or an earlier job may have cached them under other environment variables.
    """
    if hasattr(time, "tzset"):
        time.tzset()
    tempfile = sys.modules.get("tempfile")
    if tempfile:
        tempfile.tempdir = None  # type: ignore[attr-defined]


def remember_temporary_folder(start_message: StartJob) -> None:
    """Tell ``tempfile`` which folder to use, so that it does not search for one.

    In an ordinary test, pytest has already caused that search. If it happened during the test instead, a mock
    that records the calls to ``os`` would see it.
    """
    tempfile: Any = sys.modules.get("tempfile")
    if tempfile is not None and tempfile.tempdir is None:
        tempfile.tempdir = start_message.temporary_folder


def join_multiprocessing(start_message: StartJob, parent_death_pipe: int, tracker: int | None) -> None:
    """Set up ``multiprocessing`` as if it had started this process, so that its queues and children work.

    ``tracker`` is the descriptor of the controller's resource tracker, or None if the controller sent none.
    """
    parent_name, parent_pid = start_message.parent
    current = _process.BaseProcess.__new__(_process.BaseProcess)
    vars(current).update(
        _identity=(start_message.rank + 1,),
        _name=start_message.name,
        _parent_pid=parent_pid,
        _popen=None,
        _closed=False,
        _config={"authkey": _process.AuthenticationString(start_message.authkey), "semprefix": "/mp"},
    )
    current.daemon = start_message.daemon
    _replaced.append(_process._current_process)
    _process._current_process = current
    sentinel = system.processes.parent_sentinel(parent_pid, parent_death_pipe)
    _process._parent_process = _process._ParentProcess(parent_name, parent_pid, sentinel)
    _process._process_counter = itertools.count(1)
    _process._children = set()
    _util._run_after_forkers()
    if tracker is not None:
        from multiprocessing.resource_tracker import _resource_tracker

        inherited_fd = vars(_resource_tracker).get("_fd")
        if inherited_fd is not None:
            os.close(inherited_fd)
        vars(_resource_tracker).update(_fd=tracker, _pid=None)


def act_as_main_process() -> None:
    """Make ``multiprocessing`` treat this rank as a main process, for a test that knows of no ranks."""
    vars(_process._current_process).update(_identity=(), _name="MainProcess", _parent_pid=None)
    _replaced.append(_process._parent_process)
    _process._parent_process = None


def wind_down() -> None:
    """Join the non-daemon threads and run the exit handlers, as the interpreter does when it exits.

    The rank does this itself, at a point where it can still report the errors that they raise. The plugin's
    tripwires look for this function's name on the stack, so rename it in both places or not at all.
    """
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def flush_open_files() -> None:
    """Write out the buffered data of the files that this forked rank has left open.

    A spawned interpreter does this as it finalises, but a forked rank ends with ``os._exit``.
    """
    io_base = sys.modules["_io"]._IOBase
    files = []
    # The objects from before the fork are frozen, so `get_objects` leaves out the parent's files.
    for obj in gc.get_objects():
        if issubclass(type(obj), io_base):
            with contextlib.suppress(Exception):
                # Flush only regular files, because a write to a pipe could block.
                if obj.writable() and stat.S_ISREG(os.fstat(obj.fileno()).st_mode):
                    obj.flush()
                    files.append(obj)
    # A wrapper such as a compressed file writes its last bytes only when it is closed. They go into the
    # buffer of a plain file, which must then be flushed again.
    close_methods = [file.close for file in files if type(file).__module__ != "_io"]
    flush_methods = [file.flush for file in files]
    for method in close_methods + flush_methods:
        with contextlib.suppress(Exception):
            method()
