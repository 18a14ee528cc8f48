"""Finds what an import has left in a template that its forks could not have for themselves.

A fork has none of its parent's threads or children, and shares its open files and its shared memory.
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

_unix: Any = os  # templates do not exist on Windows
_DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
_STATELESS_FILES = ("/dev/null", "/dev/random", "/dev/urandom")
_FORK_SAFE_THREADS = (b"jemalloc_bg_thd\n",)  # pyarrow's allocator, which works in a fork without them
_THREAD_EXIT_TIMEOUT = 0.1


class Snapshot:
    """The resources of this process before an import."""

    def __init__(self) -> None:
        self.descriptors = open_descriptors()
        self._python_threads = threading.active_count()
        self._native_threads = _count_native_threads()
        self._shared_mappings = _count_shared_mappings()
        self._had_children = _has_children()

    def obstacle(self) -> str | None:
        """Return what has been added since, as the end of a sentence about the import, or None."""
        if threading.active_count() > self._python_threads:
            return "starts a thread"
        if _has_started_cuda():
            return "initialises CUDA"
        if self._new_files():
            gc.collect()  # a file that only garbage refers to is about to be closed
        for path in self._new_files():
            return f"leaves {path} open"
        if _count_shared_mappings() > self._shared_mappings:
            return "creates shared memory"
        if _has_children() and not self._had_children:
            return "starts a process"
        if self._has_new_native_threads():
            return "starts native threads"
        return None

    def _new_files(self) -> list[str]:
        # pytest keeps a copy of stderr, and a log file that is /dev/null.
        harmless = [*map(os.fstat, (1, 2)), *map(os.stat, filter(system.exists, _STATELESS_FILES))]
        return [
            path_of(fd) or "a file"
            for fd, status in open_descriptors().items()
            if fd not in self.descriptors and not any(os.path.samestat(status, each) for each in harmless)
        ]

    def _has_new_native_threads(self) -> bool:
        """The idle pools of NumPy and PyTorch end in their at-fork handlers, so a trial fork comes first."""
        if _count_native_threads() <= self._native_threads:
            return False
        pid = system.processes.fork()
        if pid == 0:
            os._exit(0)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
        # The system lists a thread for a moment after it has been joined.
        deadline = system.now() + _THREAD_EXIT_TIMEOUT
        while _count_native_threads() > self._native_threads:
            if system.now() > deadline:
                return True
            time.sleep(system.TICK)
        return False


def open_descriptors() -> dict[int, os.stat_result]:
    found = {}
    for name in os.listdir(_DESCRIPTORS):
        with contextlib.suppress(OSError):  # that of the listing itself
            found[int(name)] = os.fstat(int(name))
    return found


def path_of(fd: int) -> str | None:
    """Return None where the system does not tell."""
    try:
        return os.readlink(f"{_DESCRIPTORS}/{fd}")
    except OSError:
        return None


def is_readable(fd: int) -> bool:
    fcntl: Any = unpatched.fcntl
    return not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_WRONLY


def _count_native_threads() -> int:
    if sys.platform == "linux":
        names = [_read(f"/proc/self/task/{thread}/comm") for thread in os.listdir("/proc/self/task")]
        return sum(name not in _FORK_SAFE_THREADS for name in names)
    return unpatched.psutil.Process().num_threads()


def _count_shared_mappings() -> int:
    return _read("/proc/self/maps").count(b" rw-s ")


def _read(path: str) -> bytes:
    try:
        with FileIO(path) as file:
            return file.readall()
    except OSError:
        return b""


def _has_children() -> bool:
    if not hasattr(_unix, "waitid"):  # macOS has it from Python 3.13 on
        return bool(unpatched.psutil.Process().children())
    try:
        _unix.waitid(_unix.P_ALL, 0, _unix.WEXITED | _unix.WNOHANG | _unix.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _has_started_cuda() -> bool:
    """Return whether any library has initialised the driver. A fork of this process cannot use a GPU then."""
    # PyTorch's own flag misses torch.cuda.is_available(), but covers GPUs of other makers.
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        return True
    try:
        import ctypes

        driver = ctypes.CDLL("libcuda.so.1", _unix.RTLD_NOLOAD)
    except (ImportError, OSError):
        return False
    return not driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))  # an error until then
