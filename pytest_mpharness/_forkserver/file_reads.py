"""Describes the files that an import has looked at, so that a later change to one can be detected.

A preloaded module is out of date once a file that it has read, listed or looked for has changed. The fork
server therefore records each such file with a version, and the controller computes the version again before
each launch.

A profile function sees that ``os.stat`` or ``open`` is called, but not with which arguments. Most such calls
come from ``os.path``, ``pathlib``, ``glob`` or another library, which hold the path in a local variable. So
every local variable that could be a path is recorded. A string that is not really a path does no harm,
because it names no file at the import or at the launch.

Runs in the fork server. The controller also calls ``FileRead.version``.
"""

from __future__ import annotations

import pathlib
import stat
from types import FrameType
from typing import NamedTuple

from .._util.unpatched import os

# These are the names of the functions in `os` that look up one path, and of those that list a folder.
LOOKUPS = ("stat", "lstat", "access", "readlink")
LISTINGS = ("listdir", "scandir")


class FileRead(NamedTuple):
    """A path that an import has opened, looked up or listed."""

    path: str  # This may be relative to the working directory.
    is_listing: bool = False  # Whether the import has listed the entries of the folder at this path.

    def version(self, cwd: str) -> object:
        """Return a value that changes when the result of this read does, or None if there is no such file."""
        try:
            status = os.stat(os.path.join(cwd, self.path))
        except (OSError, ValueError):
            return None
        if stat.S_ISDIR(status.st_mode) and not self.is_listing:
            # A lookup only shows that the folder exists, so a change to its entries must not count.
            return "folder"
        return status.st_ino, status.st_size, status.st_mtime_ns


def possible_paths(frame: FrameType) -> list[str]:
    """Return the values of the frame's local variables that are strings, bytes or paths."""
    values = list(frame.f_locals.values())
    return [os.fsdecode(value) for value in values if issubclass(type(value), str | bytes | pathlib.PurePath)]
