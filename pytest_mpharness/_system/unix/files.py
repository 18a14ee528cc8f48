"""Creates and reads the unnamed files that hold the ranks' output and large messages, on Unix."""

from __future__ import annotations

import contextlib
import sys
from io import FileIO
from typing import Any

from ..._util import unpatched
from ..._util.unpatched import os
from .. import temporary_folders

assert sys.platform != "win32"

try:
    from ..._util.unpatched import fcntl as _fcntl

    fcntl: Any = _fcntl
except ImportError:
    fcntl = None

_MIN_FREE_BYTES = 1 << 16  # A disk with less free space than this counts as full.


def on_disk() -> FileIO:
    """Return a new temporary file. It has no name, so a killed process cannot leave it behind."""
    return unpatched.tempfile.TemporaryFile(buffering=0, dir=temporary_folders.own())


def in_memory() -> FileIO:
    """Return a new unnamed file that is kept in memory, or on disk if the system cannot do that."""
    memfd_create = getattr(os, "memfd_create", None)
    if memfd_create:
        with contextlib.suppress(OSError):
            return FileIO(memfd_create("mpharness"), "r+")
    return on_disk()


def appender(file: FileIO) -> FileIO:
    """Return a duplicate of ``file`` that always writes at the end.

    A shell's ``> /dev/stderr`` reopens a rank's output file and empties it. A later write at the old offset
    would then leave a hole of zero bytes.
    """
    if fcntl is not None:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return FileIO(os.dup(file.fileno()), "w")


def read_at(fd: int, length: int, offset: int) -> bytes:
    """Read up to ``length`` bytes at ``offset``, without moving the file position that the writers share."""
    return os.pread(fd, length, offset)


def is_disk_full(file: FileIO) -> bool:
    """Return whether the file system that holds ``file`` is known to have almost no space left."""
    try:
        disk = os.fstatvfs(file.fileno())
    except OSError:
        return False
    free_bytes = disk.f_bavail * disk.f_frsize
    # Some file systems report no size at all.
    return disk.f_blocks > 0 and free_bytes < _MIN_FREE_BYTES


def open_in(pid: int) -> dict[int, os.stat_result] | None:
    """Return the status of each file that a process has open, by descriptor, or None if that is unknown."""
    found = {}
    try:
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                found[int(name)] = os.stat(f"/proc/{pid}/fd/{name}")
    except OSError:
        return None
    return found


def paths_open_in(pid: int) -> list[str]:
    """Return the paths of the files that a process has open. The list is empty if they are unknown."""
    if sys.platform != "linux":
        try:
            return [file.path for file in unpatched.psutil.Process(pid).open_files()]
        except (unpatched.psutil.Error, OSError):
            return []
    # psutil would also examine each file, which blocks if the file is on a dead network mount.
    paths = []
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                paths.append(os.readlink(f"/proc/{pid}/fd/{name}"))
    return paths
