"""Lets a controller learn the name and the Python stacks of any descendant of a rank.

A rank dumps its stacks to a pipe, but its descendants have no connection to the controller. So each Python
process below a rank keeps a file open whose first line is its name. faulthandler appends the stacks to that
file when the process gets ``DESCENDANT_STACK_REQUEST``.

The controller finds the file among the process's open files. It therefore never signals a process that has
closed the file or has replaced itself with another program. If it did, nothing would happen, because the
default action of that signal is to ignore it.

Descendants call ``create``, and the controller calls the other functions.
"""

from __future__ import annotations

import contextlib
import re
from io import FileIO

from .. import _system as system
from .._util.unpatched import os

FORK_SERVER_NAME = "fork server"  # Reports leave out the processes that have this name.

_PATH = re.compile(r".*/pytest-mpharness-[^/]+/(\d+)\.stacks")

_own: FileIO | None = None  # This is the file of this process, which must stay open.


def path_in(folder: str, pid: int) -> str:
    """Return the path of the file that the process has, or had, in this folder."""
    return os.path.join(folder, f"{pid}.stacks")


def create(folder: str, name: str) -> FileIO | None:
    """Create this process's file, and dump the stacks to it on request. Return None if that fails."""
    global _own
    close()
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        _own = FileIO(path_in(folder, system.getpid()), "w")
        _own.write(" ".join(name.split()).encode(errors="backslashreplace") + b"\n")
    except OSError:
        return None
    system.signals.dump_descendant_stacks_on_request(_own)
    return _own


def close() -> None:
    """Close this process's file, if it has one. A forked child must not write to its parent's."""
    global _own
    if _own is not None:
        system.signals.dump_descendant_stacks_on_request(None)
        with contextlib.suppress(OSError):  # The user's code may have closed the descriptor.
            _own.close()
        _own = None


def find(pid: int) -> str | None:
    """Return the path of the process's file, or None if it has no such file open."""
    if not system.HAS_SIGNALS:
        return None
    for path in system.files.paths_open_in(pid):
        match = _PATH.fullmatch(path)
        if match and int(match[1]) == pid:
            return path
    return None


def read(path: str) -> tuple[str, str]:
    """Return the process's name and all its dumps. Both are empty if the file cannot be read."""
    try:
        with FileIO(path) as file:
            name, _, dumps = file.readall().decode(errors="replace").partition("\n")
    except OSError:
        return "", ""
    return name, dumps


system.at_fork(after_in_child=close)
