"""Tells the project's own code from the standard library and from installed packages."""

from __future__ import annotations

import contextlib
import functools
import re
from types import ModuleType

from .unpatched import os

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PYTEST_FOLDERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("_pytest", "pluggy"))
_STANDARD_FOLDER = os.path.dirname(contextlib.__file__) + os.sep
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]([^/\\]+)")


def is_harness_file(filename: str) -> bool:
    return filename.startswith(PACKAGE_FOLDER)


def is_internal_file(filename: str) -> bool:
    """Whether a frame is the harness's, pytest's, pluggy's or the import system's."""
    return filename.startswith((PACKAGE_FOLDER, "<frozen importlib")) or any(
        x in filename for x in _PYTEST_FOLDERS
    )


def is_standard(file: str) -> bool:
    return file.startswith("<frozen ") or (file.startswith(_STANDARD_FOLDER) and not _INSTALLED.match(file))


class ProjectCode:
    """Whatever is not standard or installed, and installed copies of packages whose source is in the project.

    tox installs the project beside its dependencies, for example.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        self._known: dict[str, bool] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return project_at, (self._root,)

    def is_library(self, module: ModuleType) -> bool:
        """Return whether it is someone else's code. A namespace package could be anyone's."""
        origin = getattr(getattr(module, "__spec__", None), "origin", None)
        return isinstance(origin, str) and not self.owns_file(origin)

    def short_path(self, file: str) -> str:
        return file.removeprefix(os.path.join(self._root, ""))

    def owns_module(self, module: ModuleType) -> bool:
        file = vars(module).get("__file__")
        return isinstance(file, str) and self.owns_file(file)

    def owns_file(self, file: str) -> bool:
        if file not in self._known:
            self._known[file] = self._decide(file)
        return self._known[file]

    def _decide(self, file: str) -> bool:
        if is_harness_file(file) or is_standard(file) or not file.endswith(".py"):
            return False
        installed = _INSTALLED.match(file)
        if installed is None:
            return True
        inside = file[installed.start(1) :]
        return any(os.path.exists(os.path.join(self._root, folder, inside)) for folder in ("", "src"))


@functools.cache
def project_at(root: str) -> ProjectCode:
    return ProjectCode(root)
