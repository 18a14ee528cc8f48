"""Modules travel by name and path: under some of pytest's import modes a name alone finds nothing."""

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
    path: str | None  # None for a package that has no file
    search_path: list[str] | None  # None unless it is a package


@light_dataclass
class Modules:
    """The modules that a pickle needs. In a rank it is also the finder that supplies them."""

    needed: tuple[str, ...]
    locations: Mapping[str, _Location]
    rewriter: Rewriter | None

    @classmethod
    def locate(cls, names: Iterable[str]) -> Modules:
        needed = tuple(
            sorted(name for name in set(names) if name in sys.modules and not _is_everywhere(name))
        )
        rewritten = host.rewriter.paths() if host.rewriter else {}
        locations = {}
        for name in needed:
            while name:
                if location := _locate(name, rewritten):
                    locations[name] = location
                name = name.rpartition(".")[0]
        return cls(needed, locations, host.rewriter)

    @staticmethod
    def versions(names: Iterable[str]) -> Iterator[Hashable]:
        """Tells apart two modules of one name, such as those that tests write to temporary folders."""
        for name in names:
            path = getattr(sys.modules.get(name), "__file__", None)
            yield name, path, os.stat(path).st_mtime_ns if path and os.path.exists(path) else None

    def install(self) -> None:
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if not isinstance(finder, Modules))]
        if self.rewriter is not None:
            host.set_rewriter(self.rewriter)
            self.rewriter.arrive(self.needed)

    def import_these(self, names: Iterable[str]) -> None:
        self.install()
        for name in names:
            unpatched.import_module(name)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if self.rewriter and (file := self.rewriter.paths().get(name)):
            return importlib.util.spec_from_file_location(name, file, loader=self.rewriter.loader(name, file))
        if (location := self.locations.get(name)) is None:
            return None
        if location.path is not None:
            return importlib.util.spec_from_file_location(
                name, location.path, submodule_search_locations=location.search_path
            )
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = location.search_path
        return spec


def _is_everywhere(name: str) -> bool:
    """Whether a rank has the module with no help. What ``__main__`` defines travels by value."""
    top = name.partition(".")[0]
    if top in ("__main__", "pytest_mpharness", "cloudpickle"):
        return True
    # The importlib mode names modules after folders, and those may be called "code" or "platform".
    return top in sys.stdlib_module_names and not (host.rewriter and name in host.rewriter.paths())


def _locate(name: str, rewritten: Mapping[str, str]) -> _Location | None:
    """None where an import hook of someone else's made the module, and should make it again."""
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
