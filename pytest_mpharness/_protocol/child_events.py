"""The events through which a controller learns what happens to ``multiprocessing`` children.

A child may be at any depth below a rank, and may have been started by any method, so it has no channel to the
controller. Instead, all processes below one rank, or below one test's ``mp_context``, share a folder. Each
event is a small file in that folder, which the controller reads and then removes. A file gets its final name
only when it is complete, so a process that is killed cannot leave half an event.

``_rank/child_hooks.py`` writes the events, and ``_controller/child_monitor.py`` reads them.
"""

from __future__ import annotations

import contextlib
import pickle
from io import FileIO
from typing import NamedTuple

from .._util.unpatched import os
from .channel import write_all
from .coverage import CoverageData
from .remote_errors import RemoteError

_SUFFIX = ".event"


class Started(NamedTuple):
    """The process ``parent`` has started a child. ``at`` is a time just before that."""

    pid: int
    at: float
    name: str
    parent: int


class Raised(NamedTuple):
    """An exception has ended the child."""

    pid: int
    at: float
    error: RemoteError


class Exited(NamedTuple):
    """The child has ended with this exit code, which is negative for a signal."""

    pid: int
    at: float
    code: int


class ExitCodeRead(NamedTuple):
    """The test's code has read the exit code of the child."""

    pid: int
    at: float


class Signalled(NamedTuple):
    """The child is about to get a signal, either from the test's code or from multiprocessing's clean-up."""

    pid: int
    at: float
    by_test: bool


class Measured(NamedTuple):
    """The child has run these lines so far."""

    pid: int
    at: float
    coverage: CoverageData


Event = Started | Raised | Exited | ExitCodeRead | Signalled | Measured


def write(folder: str, event: Event) -> None:
    """Add an event to the folder. Raise OSError if that is not possible."""
    os.makedirs(folder, 0o700, exist_ok=True)
    path = os.path.join(folder, os.urandom(8).hex())
    data = pickle.dumps(event)
    with FileIO(path, "x") as file:
        write_all(file, data)
    os.rename(path, path + _SUFFIX)


def take(folder: str) -> list[Event]:
    """Remove the events from the folder, and return them in order of time."""
    events: list[Event] = []
    # The folder exists only once a child has been started. After any other error, the next call tries again.
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith(_SUFFIX):
                path = os.path.join(folder, name)
                with FileIO(path) as file:
                    events.append(pickle.loads(file.readall()))
                os.unlink(path)
    return sorted(events, key=lambda event: event.at)
