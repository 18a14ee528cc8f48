"""Lets a rank import the same modules as its controller, even those that are not on ``sys.path``.

A pickle refers to a module only by its name. Under some of pytest's import modes, that name is not enough to
find a test module. So the controller records the file of each module that a pickle needs, in a ``Modules``
object. The rank or fork server that receives this object installs it as an import finder.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import NamedTuple

from .. import _host as host
from .._host import Rewriter
from .._util import unpatched
from .._util.records import light_dataclass
from .._util.unpatched import os


class _Location(NamedTuple):
    """The place from which the controller has loaded a module."""

    path: str | None  # This is the module's file, or None for a package that has no file.
    search_path: list[str] | None  # This is a package's `__path__`, or None for any other module.


@light_dataclass
class Modules:
    """The modules that a pickle needs. In a rank, this object is also the import finder for them.

    Attributes:
        needed: The names of the modules, except for those that a rank can always import.
        locations: The locations of those modules and of their parent packages, by name. Modules whose asserts
            pytest has rewritten are left out, because ``rewriter`` knows their files.
        rewriter: The object that loads modules with rewritten asserts, or None if there is none.
    """

    needed: tuple[str, ...]
    locations: Mapping[str, _Location]
    rewriter: Rewriter | None

    @classmethod
    def locate(cls, names: Iterable[str]) -> Modules:
        """Record where this process has loaded the named modules from. Skip any that it has not imported."""
        needed = sorted(name for name in set(names) if name in sys.modules and not _is_always_available(name))
        rewritten = host.rewriter.paths() if host.rewriter else {}
        locations = {}
        for name in needed:
            while name:  # Locate the module, and then each of its parent packages.
                location = _locate(name, rewritten)
                if location is not None:
                    locations[name] = location
                name = name.rpartition(".")[0]
        return cls(tuple(needed), locations, host.rewriter)

    def source_files(self) -> list[str]:
        """Return the files of the needed modules that are written in Python. Call this in the controller."""
        paths = [getattr(sys.modules.get(name), "__file__", None) or "" for name in self.needed]
        return [path for path in paths if path.endswith(".py")]

    @staticmethod
    def versions(names: Iterable[str]) -> Iterator[Hashable]:
        """Yield a key for each module, which consists of its name, its file and the file's modification time.

        The keys distinguish modules that have the same name, such as those that tests write to temporary
        folders.
        """
        for name in names:
            path = getattr(sys.modules.get(name), "__file__", None)
            modified_at = os.stat(path).st_mtime_ns if path and os.path.exists(path) else None
            yield name, path, modified_at

    def install(self) -> None:
        """Make this object the first import finder of the process, and remove any earlier ``Modules``."""
        other_finders = [finder for finder in sys.meta_path if not isinstance(finder, Modules)]
        sys.meta_path[:] = [self, *other_finders]
        if self.rewriter is not None:
            host.set_rewriter(self.rewriter)
            self.rewriter.prepare_for_imports(self.needed)

    def import_modules(self, names: Iterable[str]) -> None:
        """Install this finder and import the named modules. A fork server preloads modules in this way."""
        self.install()
        for name in names:
            unpatched.import_module(name)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Tell the import system how to load a module, or return None to leave it to the other finders."""
        if self.rewriter:
            file = self.rewriter.paths().get(name)
            if file:
                loader = self.rewriter.loader(name, file)
                return importlib.util.spec_from_file_location(name, file, loader=loader)
        location = self.locations.get(name)
        if location is None:
            return None
        if location.path is not None:
            return importlib.util.spec_from_file_location(
                name, location.path, submodule_search_locations=location.search_path
            )
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = location.search_path
        return spec


def _is_always_available(name: str) -> bool:
    """Return whether a rank can use the module without being told its location.

    That includes ``__main__``, because the functions and classes that it defines are pickled by value.
    """
    top = name.partition(".")[0]
    if top in ("__main__", "pytest_mpharness", "cloudpickle"):
        return True
    # A test module can look like part of the standard library. pytest's importlib mode names modules after
    # their folders, and a folder may be called "code" or "platform".
    return top in sys.stdlib_module_names and not (host.rewriter and name in host.rewriter.paths())


def _locate(name: str, rewritten: Mapping[str, str]) -> _Location | None:
    """Return the location of an ordinary source module, or of a parent package that has no file.

    Return None for any other module. In particular, if another library's import hook has created the module,
    that hook should create it in the rank too.
    """
    module = sys.modules.get(name)
    if module is None or name in rewritten:
        return None
    attributes = vars(module)
    search_path = list(attributes["__path__"]) if "__path__" in attributes else None
    if type(attributes.get("__loader__")) is SourceFileLoader and module.__name__ == name:
        return _Location(module.__file__, search_path)
    is_parent = any(child.startswith(f"{name}.") for child in sys.modules.copy())
    if attributes.get("__file__") is None and is_parent:
        return _Location(None, search_path or [])
    return None
