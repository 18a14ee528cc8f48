"""Decides which files the ranks of a run share, and gives short names to everything that they touch."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from .._util.unpatched import os

# The harness keeps the ranks' output and its own files in folders whose names contain this.
_OWN_FOLDERS = "/pytest-mpharness-"
_NUMBER = re.compile(r"(?<![0-9a-zA-Z])[0-9]{3,}(?![0-9a-zA-Z])")


class SharedThings:
    """The shared paths of one run, and the names that its table of steps uses.

    Attributes:
        untouched_paths: The entries of ``explore_paths`` under which no call has touched anything so far.
        missed_path: A file that a rank has changed in another of pytest's temporary folders. That change was
            not a point, although the ranks may share the file.
    """

    def __init__(
        self, tmp_path: str | None, other_paths: Sequence[str], log_folder: str | None, base_temp: str | None
    ) -> None:
        self.untouched_paths = set(other_paths)
        self.missed_path: str | None = None
        self._base_temp = base_temp
        self._tmp_paths = _spellings(tmp_path) if tmp_path else []
        # Each pair holds a shared path, and the folder to which the names of the files in it are relative.
        self._roots = [(path, path) for path in self._tmp_paths]
        self._spellings = {given: _spellings(given) for given in other_paths}
        for spellings in self._spellings.values():
            self._roots += [(path, os.path.dirname(path)) for path in spellings]
        self._real_roots = {root: os.path.realpath(root) for root, _ in self._roots}
        self._log_folders = tuple(f"{path}/" for path in _spellings(log_folder)) if log_folder else ()
        self._numbered: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self.pid_names: dict[int, str] = {}  # These replace the pids in file names.

    def shared_path(self, path: str) -> str | None:
        """Return the absolute path in a spelling that all ranks agree on, or None if it is not shared."""
        for root, _ in self._roots:
            if _is_within(path, root):
                if _OWN_FOLDERS in path[len(root.rstrip("/")) :] or path.startswith(self._log_folders):
                    return None
                self.untouched_paths = {
                    each for each in self.untouched_paths if not self._is_under(path, each)
                }
                return self._real_roots[root] + path[len(root) :]
        return None

    def _is_under(self, path: str, given: str) -> bool:
        return any(_is_within(path, root) for root in self._spellings[given])

    def note_unshared_change(self, path: str) -> None:
        """Take note of a change to a file that is not shared, which may become the ``missed_path``."""
        is_users_file = _OWN_FOLDERS not in path and not path.startswith(self._log_folders)
        # What is directly in the base folder is made by `tmp_path_factory` itself.
        if (
            is_users_file
            and self._base_temp is not None
            and os.path.dirname(path).startswith(f"{self._base_temp}/")
        ):
            self.missed_path = path

    def is_tmp_path(self, path: str) -> bool:
        return path in self._tmp_paths

    def file_name(self, path: str) -> str:
        """Return the name of a file in the table, such as ``lock.<pid0>``."""
        if self.is_tmp_path(path):
            return "tmp_path"
        base = next((base for root, base in self._roots if _is_within(path, root)), None)
        name = path if base is None else path[len(base) :].lstrip("/")
        if not name.isprintable():
            name = repr(name)
        return _NUMBER.sub(lambda number: self.pid_names.get(int(number[0]), number[0]), name)

    def numbered_name(self, kind: str, thing: str) -> str:
        """Return a name such as ``pipe 2``, for a thing that has no name of its own."""
        if thing not in self._numbered:
            self._counts[kind] += 1
            self._numbered[thing] = f"{kind} {self._counts[kind]}"
        return self._numbered[thing]


class PathUse:
    """Combines the ``untouched_paths`` and the ``missed_path`` of all runs of a search."""

    def __init__(self) -> None:
        self.untouched_paths: set[str] | None = None
        self.missed_path: str | None = None

    def add(self, things: SharedThings) -> None:
        # A path that a fixture provides may differ from run to run, so the runs' sets cannot be intersected.
        # Keep the smallest set instead.
        if self.untouched_paths is None or len(things.untouched_paths) < len(self.untouched_paths):
            self.untouched_paths = things.untouched_paths
        self.missed_path = things.missed_path or self.missed_path


def _spellings(path: str) -> list[str]:
    """Return the path as programs will give it, and as the kernel shows it, which is without links."""
    return list(dict.fromkeys([os.path.abspath(path), os.path.realpath(path)]))


def _is_within(path: str, root: str) -> bool:
    return path == root or path.startswith(root.rstrip("/") + "/")
