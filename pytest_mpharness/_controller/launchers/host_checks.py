"""Checks that the hosts of a launcher's job have the controller's files, before any rank starts.

A host with an older checkout would run other code than the report shows. A host with a temporary folder of
its own would give its ranks another ``tmp_path`` than their peers have. Either could make a test pass
wrongly.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from io import FileIO

from ... import _host as host
from ... import _system as system
from ..._rank.remote_host import describe_unseen_folder
from ..._system import checksums, resource_limits
from ..._util.unpatched import os
from .remote_process import RemoteProcess, call_on_each

_ADVICE = "Every host needs the same checkout at the same path, for example on a shared file system."


def check_hosts(processes: Sequence[RemoteProcess], cwd: str, source_files: Sequence[str]) -> None:
    """Raise ValueError if a host lacks ``cwd`` or a source file, or has another version of such a file.

    This also sets ``limits`` and ``unseen_folder`` in each process.
    """
    for process, limits in call_on_each(processes, resource_limits.current).items():
        process.limits = limits
    one_per_host = [process for process in processes if process.place.local_rank == 0]
    _find_unseen_folders(processes)
    for process, exists in call_on_each(one_per_host, system.exists, cwd).items():
        if not exists and process.unseen_folder and cwd.startswith(process.unseen_folder):
            raise ValueError(describe_unseen_folder(process.place.host, process.unseen_folder))
        if not exists:
            raise ValueError(f"the host {process.place.host} has no folder {cwd}. {_ADVICE}")

    own = checksums.of_files(source_files)
    for process, theirs in call_on_each(one_per_host, checksums.of_files, source_files).items():
        for path in source_files:
            if own[path] is not None and theirs[path] != own[path]:
                problem = "has no file" if theirs[path] is None else "has another version of"
                raise ValueError(f"the host {process.place.host} {problem} {path}. {_ADVICE}")


def _find_unseen_folders(processes: Sequence[RemoteProcess]) -> None:
    """Set ``unseen_folder`` in each process whose host cannot see the folder of ``tmp_path``.

    A host may have a folder of its own at the same path, so the agents look for a new file in the folder.
    """
    folder = host.current.temporary_root()
    if folder is None:
        return
    probe = os.path.join(folder, f".mpharness-{os.urandom(8).hex()}")
    FileIO(probe, "x").close()
    try:
        results = call_on_each(processes, system.exists, probe)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(probe)
    for process, exists in results.items():
        process.unseen_folder = None if exists else folder
