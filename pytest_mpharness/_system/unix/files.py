"""The files that hold output and large messages, on Unix."""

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


def on_disk() -> FileIO:
    """A file with no name, so that no death can leave it behind."""
    return unpatched.tempfile.TemporaryFile(buffering=0, dir=temporary_folders.own())


def in_memory() -> FileIO:
    """Where the system can."""
    if create := getattr(os, "memfd_create", None):
        with contextlib.suppress(OSError):
            return FileIO(create("mpharness"), "r+")
    return on_disk()


def appender(file: FileIO) -> FileIO:
    """A copy that writes at the end: after `> /dev/stderr` has emptied the file, that leaves no hole."""
    if fcntl is not None:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return FileIO(os.dup(file.fileno()), "w")


def read_at(fd: int, length: int, offset: int) -> bytes:
    """Without disturbing the writers."""
    return os.pread(fd, length, offset)


def is_disk_full(file: FileIO) -> bool:
    try:
        disk = os.fstatvfs(file.fileno())
    except OSError:
        return False
    return disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < 1 << 16


def open_in(pid: int) -> dict[int, os.stat_result] | None:
    """A process's files, by descriptor. None where the system does not tell."""
    found = {}
    try:
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                found[int(name)] = os.stat(f"/proc/{pid}/fd/{name}")
    except OSError:
        return None
    return found
