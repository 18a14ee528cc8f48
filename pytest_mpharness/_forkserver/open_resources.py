"""Finds resources that an import has left in the fork server, and that make it unsafe to fork ranks.

A forked process has none of its parent's threads or child processes, and cannot use CUDA if its parent has
initialised it. It also shares its parent's open files and shared memory, whereas each ``spawn`` rank would
have its own. A ``Snapshot`` records these resources before an import, and reports any that the import adds.

Runs in the fork server.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from io import FileIO
from typing import Any

from .. import _system as system
from .._util import unpatched
from .._util.unpatched import os, time

# The type checker rejects Unix-only names in `os` when it checks for Windows, where no fork server ever runs.
_unix: Any = os
_DESCRIPTOR_FOLDER = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
# Ranks can share a descriptor of one of these files without affecting each other.
_STATELESS_FILES = ("/dev/null", "/dev/random", "/dev/urandom")
# Threads with these names, as /proc gives them, are not counted. pyarrow's allocator starts them, and it
# works without them in a forked process.
_FORK_SAFE_THREADS = (b"jemalloc_bg_thd\n",)
# The system gets this many seconds to stop listing a thread that has ended.
_THREAD_EXIT_TIMEOUT = 0.1


class Snapshot:
    """A record of the open files, threads, shared memory and children of this process before an import."""

    def __init__(self) -> None:
        self.descriptors = open_descriptors()
        self._python_threads = threading.active_count()
        self._native_threads = _count_native_threads()
        self._shared_mappings = _count_shared_mappings()
        self._had_children = _has_children()

    def obstacle(self) -> str | None:
        """Return why it has become unsafe to fork since the snapshot, or None if it is still safe.

        The text completes a sentence that starts with "its import".
        """
        if threading.active_count() > self._python_threads:
            return "starts a thread"
        if _has_started_cuda():
            return "initialises CUDA"
        if self._new_files():
            gc.collect()  # This closes any file that only garbage refers to, so that it is not reported.
        new_files = self._new_files()
        if new_files:
            return f"leaves {new_files[0]} open"
        if _count_shared_mappings() > self._shared_mappings:
            return "creates shared memory"
        if _has_children() and not self._had_children:
            return "starts a process"
        if self._has_new_native_threads():
            return "starts native threads"
        return None

    def _new_files(self) -> list[str]:
        """Return the paths of the files that have been opened since the snapshot and are still open."""
        # Ignore copies of stdout and stderr, and the stateless devices. pytest itself keeps a copy of stderr
        # open, and also a log file that is /dev/null.
        harmless = [os.fstat(1), os.fstat(2)]
        harmless += [os.stat(path) for path in _STATELESS_FILES if system.exists(path)]
        return [
            path_of(fd) or "a file"
            for fd, status in open_descriptors().items()
            if fd not in self.descriptors and not any(os.path.samestat(status, each) for each in harmless)
        ]

    def _has_new_native_threads(self) -> bool:
        """Return whether there are more threads than at the snapshot, even after a trial fork.

        NumPy and PyTorch have at-fork handlers that shut down their idle thread pools, so those threads do no
        harm. The trial fork runs the handlers, and only the threads that remain are counted.
        """
        if _count_native_threads() <= self._native_threads:
            return False
        pid = system.processes.fork()
        if pid == 0:
            os._exit(0)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
        # The system still lists a thread for a moment after it has been joined.
        deadline = system.now() + _THREAD_EXIT_TIMEOUT
        while _count_native_threads() > self._native_threads:
            if system.now() > deadline:
                return True
            time.sleep(system.TICK)
        return False


def open_descriptors() -> dict[int, os.stat_result]:
    """Return each open descriptor of this process, with the status of its file."""
    found = {}
    for name in os.listdir(_DESCRIPTOR_FOLDER):
        # The listing includes the descriptor that `listdir` itself used, which is closed by now.
        with contextlib.suppress(OSError):
            found[int(name)] = os.fstat(int(name))
    return found


def path_of(fd: int) -> str | None:
    """Return the path of the descriptor's file, or None if the system does not provide it."""
    try:
        return os.readlink(f"{_DESCRIPTOR_FOLDER}/{fd}")
    except OSError:
        return None


def is_readable(fd: int) -> bool:
    """Return whether the descriptor was opened for reading, or for both reading and writing."""
    fcntl: Any = unpatched.fcntl
    return not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_WRONLY


def _count_native_threads() -> int:
    """Return the number of threads that the system lists, which includes those that native code started."""
    if sys.platform == "linux":
        names = [_read(f"/proc/self/task/{thread}/comm") for thread in os.listdir("/proc/self/task")]
        return sum(name not in _FORK_SAFE_THREADS for name in names)
    return unpatched.psutil.Process().num_threads()


def _count_shared_mappings() -> int:
    """Return the number of writable, shared memory mappings. The result is 0 on a system without /proc."""
    return _read("/proc/self/maps").count(b" rw-s ")


def _read(path: str) -> bytes:
    """Return the contents of a file, or no bytes if it cannot be read."""
    try:
        with FileIO(path) as file:
            return file.readall()
    except OSError:
        return b""


def _has_children() -> bool:
    """Return whether this process has a child, without reaping one that has exited."""
    if not hasattr(_unix, "waitid"):  # On macOS, Python has this function only from version 3.13 on.
        return bool(unpatched.psutil.Process().children())
    try:
        _unix.waitid(_unix.P_ALL, 0, _unix.WEXITED | _unix.WNOHANG | _unix.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _has_started_cuda() -> bool:
    """Return whether any library has initialised the GPU driver. If so, forked ranks cannot use a GPU."""
    # Ask both PyTorch and NVIDIA's driver. PyTorch's flag also covers the GPUs of other makers, but it stays
    # False when torch.cuda.is_available() initialises the driver.
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        return True
    try:
        import ctypes

        # With RTLD_NOLOAD, this call fails unless something else has already loaded the driver.
        driver = ctypes.CDLL("libcuda.so.1", _unix.RTLD_NOLOAD)
    except (ImportError, OSError):
        return False
    # This function returns an error code until the driver has been initialised, and 0 afterwards.
    return not driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
