"""Records the files that an import has looked at, and tells later whether a rank would find the same.

A profile function sees that ``os.stat`` or ``open`` is called, but not with which arguments. Most such calls
come from ``os.path``, ``pathlib``, ``glob`` or another library, which hold the path in a local variable. So
every local variable that could be a path is recorded. One that is no path names no file, now or later.
"""

from __future__ import annotations

import pathlib
import stat
from types import FrameType
from typing import NamedTuple

from .._util.unpatched import os

LOOKUPS = ("stat", "lstat", "access")  # the names of functions in ``os``
LISTINGS = ("listdir", "scandir")


class FileRead(NamedTuple):
    path: str  # which may be relative
    is_listing: bool = False

    def version(self, cwd: str) -> object:
        """Return a value that changes when the result of this read does."""
        try:
            status = os.stat(os.path.join(cwd, self.path))
        except (OSError, ValueError):
            return None
        if stat.S_ISDIR(status.st_mode) and not self.is_listing:
            return "folder"
        return status.st_ino, status.st_size, status.st_mtime_ns


def possible_paths(frame: FrameType) -> list[str]:
    values = list(frame.f_locals.values())
    return [os.fsdecode(value) for value in values if issubclass(type(value), str | bytes | pathlib.PurePath)]
