"""Keeps a rank that a launcher has started from using a ``tmp_path`` that its host does not share.

The folder may exist on that host too, or the test may create it there. Each host would then have files of its
own, and a test of a file lock would pass even if the lock is broken.
"""

from __future__ import annotations

import mmap

from .._protocol.messages import StartJob
from .._protocol.pickling import PickledValues
from .._util.unpatched import os

__tracebackhide__ = True


def describe_unseen_folder(host: str, folder: str) -> str:
    return (
        f"the host {host} cannot see tmp_path, which is in {folder} on pytest's machine. "
        "Give --basetemp a folder that all hosts share."
    )


def require_temporary_folder(start_message: StartJob) -> None:
    """Raise RuntimeError if this host cannot see the controller's folder for ``tmp_path``."""
    remote = start_message.remote
    if remote is not None and remote.unseen_folder is not None:
        raise RuntimeError(describe_unseen_folder(remote.host, remote.unseen_folder))


def check_paths_in(pickled: PickledValues, start_message: StartJob) -> None:
    """Raise RuntimeError if the values or the job's variables mention a folder that this host cannot see."""
    remote = start_message.remote
    if remote is None or remote.unseen_folder is None:
        return
    folder = os.fsencode(remote.unseen_folder)
    is_mentioned = folder in pickled.data
    if isinstance(pickled.file, int):
        with mmap.mmap(pickled.file, 0, access=mmap.ACCESS_READ) as data:
            is_mentioned = data.find(folder) >= 0
    if is_mentioned or any(remote.unseen_folder in value for value in start_message.environ.values()):
        require_temporary_folder(start_message)
