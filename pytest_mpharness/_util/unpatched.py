"""Private copies of the modules through which the harness calls the system. Every process uses them.

Tests mock ``os.fork`` and ``subprocess.Popen``, gevent and eventlet rewrite ``select`` and ``_thread``, and
pyfakefs swaps ``os`` in every module that has imported it. Binding a name at import is no defence, because
the harness may be first imported while such a patch is active.

So ``from .unpatched import os`` runs the code of ``os`` a second time, into a module that is not in
``sys.modules``, where no test can reach it. The imports of a copy resolve to other copies. Each is made on
first use, so a session that does not use the harness makes none.

The classes of a copy are not those of the original, so do not pickle their instances or give them to users.
"""

from __future__ import annotations

import _thread as _shared_thread
import builtins
import contextlib
import importlib.util
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module as import_module  # bound as the plugin loads, before any test runs
from importlib.machinery import (
    BuiltinImporter,
    ExtensionFileLoader,
    FrozenImporter,
    ModuleSpec,
    PathFinder,
)
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import _thread as _thread
    import fcntl as fcntl
    import io as io
    import os as os
    import resource as resource
    import select as select
    import selectors as selectors
    import shutil as shutil
    import subprocess as subprocess
    import tempfile as tempfile
    import time as time

    import psutil as psutil

_COPIED = {
    *("os", "posix", "nt", "posixpath", "ntpath", "genericpath", "io", "fcntl", "shutil", "tempfile"),
    *("select", "selectors", "subprocess", "_posixsubprocess", "_thread", "time", "resource", "psutil"),
}


class _SysForCopies:
    """``sys`` as the copies see it: what they write to ``sys.modules`` stays among them."""

    platform = sys.platform

    def __getattr__(self, name: str) -> Any:
        return ChainMap(_copies, sys.modules) if name == "modules" else getattr(sys, name)


# ``_io`` cannot be initialised twice, and nothing patches it in place, so the original serves.
_copies: dict[str, Any] = {"sys": _SysForCopies(), "_io": sys.modules["_io"]}
_search_path = list(sys.path)  # before a test puts a select.py of its own in front
_lock = _shared_thread.RLock()  # type: ignore[attr-defined, unused-ignore]


def _copy_of(name: str) -> Any:
    with _lock:
        if name not in _copies:
            with bypassing_pytest():
                _make_copy(name)
        return _copies[name]


def _make_copy(name: str) -> None:
    package, _, child = name.rpartition(".")
    spec = _find(name, _copy_of(package).__path__ if package else [*_search_path, *sys.path])
    assert spec.loader is not None
    if package and isinstance(spec.loader, ExtensionFileLoader):
        # Unlike those of the standard library, a package's extension may break if initialised twice.
        module = _copies[name] = import_module(name)
    else:
        module = _copies[name] = importlib.util.module_from_spec(spec)
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import, "open": _copies["_io"].open}
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del _copies[name]
            raise
        module.__name__ = f"unpatched {name}"  # pyfakefs recognises the modules that it replaces by name
    if package:
        setattr(_copies[package], child, module)
    if name == "os":
        vars(module)["environ"] = sys.modules["os"].environ  # a process has only one environment


def _find(name: str, path: Sequence[str]) -> ModuleSpec:
    spec = _find_without_hooks(name, path) or importlib.util.find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return spec


def _import(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    """The ``__import__`` of the copies."""
    if level:
        name = importlib.util.resolve_name("." * level + name, (globals or {})["__package__"])
    top = name.partition(".")[0]
    if top not in _COPIED and top not in _copies:
        return builtins.__import__(name, globals, locals, fromlist or ())
    module: ModuleType = _copy_of(name)
    for attribute in fromlist or ():
        if hasattr(module, "__path__") and attribute != "*" and not hasattr(module, attribute):
            _copy_of(f"{name}.{attribute}")
    return module if fromlist else _copies[top]


def _find_without_hooks(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    return (
        BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name) or PathFinder.find_spec(name, path)
    )


class _Finder:
    """Finds the harness's modules ahead of pytest's import hook, which fails while ``os.path`` is mocked."""

    def __init__(self) -> None:
        self.importing_threads: list[int] = []  # those inside bypassing_pytest()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name.startswith("pytest_mpharness.") or _shared_thread.get_ident() in self.importing_threads:
            return _find_without_hooks(name, path)
        return None


_finder = _Finder()


@contextlib.contextmanager
def bypassing_pytest() -> Iterator[None]:
    """What this thread imports in the block does not pass through pytest's import hook."""
    finders = [other for other in sys.meta_path if other is not _finder]
    # Not at the very front, which is where pyfakefs expects to find its own hook.
    place = next(
        (i for i, other in enumerate(finders) if type(other).__module__.startswith("_pytest.")), None
    )
    if place is not None:
        sys.meta_path[:] = [*finders[:place], _finder, *finders[place:]]
    thread = _shared_thread.get_ident()
    _finder.importing_threads.append(thread)
    try:
        yield
    finally:
        _finder.importing_threads.remove(thread)


def import_part(name: str) -> ModuleType:
    """Import a module through which the harness is entered, whatever a test has patched."""
    if name in sys.modules:
        return import_module(name)  # which waits if another thread is importing it
    with contextlib.ExitStack() as stack:
        # pyfakefs would give the modules a fake `os`, and unload them at the end of the test.
        pyfakefs = sys.modules.get("pyfakefs.fake_filesystem_unittest")
        patcher = None if pyfakefs is None else pyfakefs.Patcher.PATCHER
        if patcher is not None and patcher.is_patching:
            patcher.pause()
            stack.callback(patcher.resume)
        stack.enter_context(bypassing_pytest())
        return import_module(name)


def reset_lock_after_fork() -> None:
    """Another thread of the parent may have held the lock."""
    global _lock
    _lock = type(_lock)()


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _COPIED:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _copy_of(name)
