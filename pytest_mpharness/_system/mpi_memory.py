"""Removes the shared memory of MPICH, which only ``MPI_Finalize`` would remove otherwise.

Each job whose ranks crash or are stopped would leave megabytes in ``/dev/shm``, which can fill up. So a rank
lists its segments in a file as soon as it has them. Its agent removes them afterwards, or the watchdog does
if it has killed that agent. Segments are listed only on Linux.
"""

from __future__ import annotations

import contextlib
import re
from io import FileIO

from .._util.unpatched import os

SUFFIX = ".mpi"  # The path of a rank's list is that of its folder for children, followed by this.

# A line of /proc/PID/maps ends with the inode and the path of the mapped file.
_SEGMENT = re.compile(rb" (\d+) +(/dev/shm/mpich_\w+)$", re.MULTILINE)


def list_own(path: str) -> None:
    """Add the segments that this process has mapped to the list at ``path``."""
    with contextlib.suppress(OSError), FileIO("/proc/self/maps") as maps:
        lines = [match[0] + b"\n" for match in _SEGMENT.finditer(maps.readall())]
        if lines:
            with FileIO(path, "a") as file:
                file.write(b"".join(lines))


def remove_listed(path: str) -> None:
    """Remove the list at ``path`` and its segments, except where another file has taken a segment's name."""
    with contextlib.suppress(OSError), FileIO(path) as file:
        for inode, segment in _SEGMENT.findall(file.readall()):
            with contextlib.suppress(OSError):
                if os.stat(segment).st_ino == int(inode):
                    os.unlink(segment)
        os.unlink(path)
