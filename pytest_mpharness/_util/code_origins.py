"""Decides whom a source file belongs to: the user's project, a library, Python, pytest or the harness.

Reports use this to hide internal frames. The fork server and the forwarding of patches use it to treat the
project's code differently from libraries.
"""

from __future__ import annotations

import contextlib
import functools
import re
from types import ModuleType

from .unpatched import os

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PYTEST_FOLDERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("_pytest", "pluggy"))
_STDLIB_FOLDER = os.path.dirname(contextlib.__file__) + os.sep
# This matches the path of an installed file. Its group is the top-level package or module.
_INSTALLED_PATH = re.compile(r".*[/\\](?:site|dist)-packages[/\\]([^/\\]+)")


def is_harness_file(filename: str) -> bool:
    return filename.startswith(PACKAGE_FOLDER)


def is_internal_file(filename: str) -> bool:
    """Return whether the file belongs to the harness, pytest, pluggy or the import system."""
    if filename.startswith((PACKAGE_FOLDER, "<frozen importlib")):
        return True
    return any(folder in filename for folder in _PYTEST_FOLDERS)


def is_standard(file: str) -> bool:
    """Return whether the file belongs to the standard library."""
    if file.startswith("<frozen "):
        return True
    # site-packages is often inside the standard library's folder.
    return file.startswith(_STDLIB_FOLDER) and not _INSTALLED_PATH.match(file)


class ProjectCode:
    """Recognises the files and modules of the user's project. Get an instance from ``project_at``.

    A ``.py`` file is the project's if it is not part of the harness, the standard library or an installed
    package. An installed file also counts if the project holds its source, because tools such as tox
    install the project beside its dependencies.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        self._ownership_cache: dict[str, bool] = {}

    def __reduce__(self) -> tuple[object, ...]:
        # The receiving process uses its own instance for this root, with its own cache.
        return project_at, (self._root,)

    def is_library(self, module: ModuleType) -> bool:
        """Return whether the module is known to come from outside the project.

        The result is False for a namespace package, which has no file and could belong to anyone.
        """
        spec = getattr(module, "__spec__", None)
        origin = getattr(spec, "origin", None)
        return isinstance(origin, str) and not self.owns_file(origin)

    def short_path(self, file: str) -> str:
        """Return the path relative to the project's root, or unchanged if it is outside the root."""
        return file.removeprefix(os.path.join(self._root, ""))

    def owns_module(self, module: ModuleType) -> bool:
        file = vars(module).get("__file__")
        return isinstance(file, str) and self.owns_file(file)

    def owns_file(self, file: str) -> bool:
        if file not in self._ownership_cache:
            self._ownership_cache[file] = self._is_project_file(file)
        return self._ownership_cache[file]

    def _is_project_file(self, file: str) -> bool:
        if is_harness_file(file) or is_standard(file) or not file.endswith(".py"):
            return False
        installed = _INSTALLED_PATH.match(file)
        if installed is None:
            return True
        # Look for the source of the installed file, in a flat layout and in a src layout.
        relative_path = file[installed.start(1) :]
        return any(os.path.exists(os.path.join(self._root, folder, relative_path)) for folder in ("", "src"))


@functools.cache
def project_at(root: str) -> ProjectCode:
    """Return this process's one ``ProjectCode`` for the project in the folder ``root``."""
    return ProjectCode(root)
