"""Finds and removes the shared memory of MPICH, which only ``MPI_Finalize`` would remove otherwise.

Each job whose ranks are stopped would leave megabytes in ``/dev/shm``, until a small one is full. Runs in an
agent, and does nothing except on Linux.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from io import FileIO

from .._util.unpatched import os

# A line of /proc/PID/maps ends with the inode and the path of the mapped file.
_SEGMENT = re.compile(rb" (\d+) +(/dev/shm/mpich_\w+)$", re.MULTILINE)


def segments_of(pid: int) -> dict[bytes, int]:
    """Return the inode of each of MPICH's files that the process has mapped, by path."""
    try:
        with FileIO(f"/proc/{pid}/maps") as file:
            return {path: int(inode) for inode, path in _SEGMENT.findall(file.readall())}
    except OSError:
        return {}


def remove(segments: Mapping[bytes, int]) -> None:
    """Remove the files, except where another file has taken the name."""
    for path, inode in segments.items():
        with contextlib.suppress(OSError):
            if os.stat(path).st_ino == inode:
                os.unlink(path)
