"""Private copies of the modules through which the harness calls the system. Every process uses them.

Tests mock ``os.fork`` and ``subprocess.Popen``, gevent and eventlet rewrite ``select`` and ``_thread``, and
pyfakefs swaps ``os`` in every module that has imported it. The harness must keep working under all of these.
Saving the original functions at import time is not enough, because the harness may be first imported while
such a patch is active.

So ``from .unpatched import os`` runs the code of ``os`` a second time, into a module that is not in
``sys.modules``, where no patch reaches it. When a copy imports another module that is listed in ``_COPIED``,
it gets the copy of that module. Each copy is made on first use, so a session that does not use the harness
makes none.

A copy has its own classes, which differ from those of the original module. Do not pickle their instances or
give them to users.

The harness also imports most of its own modules late, possibly during a test that has patched the file
system. ``import_part`` and ``bypassing_pytest`` keep those imports working.
"""

from __future__ import annotations

import _thread as _shared_thread
import builtins
import contextlib
import importlib.util
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module as import_module  # This is bound before any test can patch it.
from importlib.machinery import (
    BuiltinImporter,
    ExtensionFileLoader,
    FrozenImporter,
    ModuleSpec,
    PathFinder,
)
from types import ModuleType
from typing import TYPE_CHECKING, Any

# The type checker sees the original modules. At run time, __getattr__ below provides the copies.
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
    "_posixsubprocess",
    "_thread",
    "fcntl",
    "genericpath",
    "io",
    "nt",
    "ntpath",
    "os",
    "posix",
    "posixpath",
    "psutil",
    "resource",
    "select",
    "selectors",
    "shutil",
    "subprocess",
    "tempfile",
    "time",
}


class _SysForCopies:
    """The object that a copy gets from ``import sys``.

    What a copy writes to ``sys.modules`` goes to ``_copies``, and so does not affect the real modules.
    """

    platform = sys.platform  # This is read once, because tests mock sys.platform.

    def __getattr__(self, name: str) -> Any:
        if name == "modules":
            return ChainMap(_copies, sys.modules)
        return getattr(sys, name)


# The copies use the original _io. It cannot be initialised twice, and nothing patches it in place.
_copies: dict[str, Any] = {"sys": _SysForCopies(), "_io": sys.modules["_io"]}
# The path is saved now, because a test may later put a folder with its own select.py in front.
_search_path = list(sys.path)
_lock = _shared_thread.RLock()  # type: ignore[attr-defined, unused-ignore]


def _copy_of(name: str) -> Any:
    """Return the private copy of a module, and make it if this is its first use."""
    with _lock:
        if name not in _copies:
            with bypassing_pytest():
                _make_copy(name)
        return _copies[name]


def _make_copy(name: str) -> None:
    """Run a module's code into a new module object, and store that in ``_copies``."""
    package, _, child = name.rpartition(".")
    search_path = _copy_of(package).__path__ if package else [*_search_path, *sys.path]
    spec = _find_spec(name, search_path)
    assert spec.loader is not None
    if package and isinstance(spec.loader, ExtensionFileLoader):
        # Use the original. Unlike the extensions of the standard library, one in a package (psutil's) may
        # break if it is initialised twice.
        module = _copies[name] = import_module(name)
    else:
        # The copy is stored before its code runs, so that circular imports find it.
        module = _copies[name] = importlib.util.module_from_spec(spec)
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import, "open": _copies["_io"].open}
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del _copies[name]
            raise
        module.__name__ = f"unpatched {name}"  # pyfakefs recognises the modules that it replaces by name.
    if package:
        setattr(_copies[package], child, module)
    if name == "os":
        # A process has only one environment, so the copy shares the original's mapping. The original may
        # not be loaded yet in the watchdog, which runs without `site`.
        vars(module)["environ"] = import_module("os").environ


def _find_spec(name: str, path: Sequence[str]) -> ModuleSpec:
    """Return a module's spec, or raise ModuleNotFoundError. Import hooks are only a last resort."""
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
    """Import a module for a copy. This function replaces ``__import__`` in each copy's built-ins."""
    if level:
        name = importlib.util.resolve_name("." * level + name, (globals or {})["__package__"])
    top_level = name.partition(".")[0]
    if top_level not in _COPIED and top_level not in _copies:
        return builtins.__import__(name, globals, locals, fromlist or ())
    module: ModuleType = _copy_of(name)
    # In `from package import name`, the name may be a submodule that has not been copied yet.
    for attribute in fromlist or ():
        if hasattr(module, "__path__") and attribute != "*" and not hasattr(module, attribute):
            _copy_of(f"{name}.{attribute}")
    return module if fromlist else _copies[top_level]


def _find_without_hooks(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """Look for a module with Python's three standard finders, and ignore the rest of ``sys.meta_path``."""
    return (
        BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name) or PathFinder.find_spec(name, path)
    )


class _Finder:
    """An import finder that runs before pytest's import hook, which fails while ``os.path`` is mocked.

    It finds the harness's own modules, and any module that a thread imports inside ``bypassing_pytest()``.
    """

    def __init__(self) -> None:
        self.importing_threads: list[int] = []  # These threads are inside bypassing_pytest().

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name.startswith("pytest_mpharness.") or _shared_thread.get_ident() in self.importing_threads:
            return _find_without_hooks(name, path)
        return None


_finder = _Finder()


@contextlib.contextmanager
def bypassing_pytest() -> Iterator[None]:
    """Make the imports that this thread does in the block skip pytest's import hook.

    The finder stays installed after the block, for later imports of the harness's own modules.
    """
    # Our finder goes just before pytest's hook. It must not go to the very front, because pyfakefs expects
    # to find its own hook there.
    finders = [other for other in sys.meta_path if other is not _finder]
    for index, finder in enumerate(finders):
        if type(finder).__module__.startswith("_pytest."):
            sys.meta_path[:] = [*finders[:index], _finder, *finders[index:]]
            break
    thread = _shared_thread.get_ident()
    _finder.importing_threads.append(thread)
    try:
        yield
    finally:
        _finder.importing_threads.remove(thread)


def import_part(name: str) -> ModuleType:
    """Import one of the harness's lazily loaded modules, whatever the running test has patched."""
    if name in sys.modules:
        return import_module(name)  # This call waits if another thread is still importing the module.
    with contextlib.ExitStack() as stack:
        # Pause pyfakefs. It would give the new modules a fake `os`, and unload them at the end of the test.
        pyfakefs = sys.modules.get("pyfakefs.fake_filesystem_unittest")
        patcher = None if pyfakefs is None else pyfakefs.Patcher.PATCHER
        if patcher is not None and patcher.is_patching:
            patcher.pause()
            stack.callback(patcher.resume)
        stack.enter_context(bypassing_pytest())
        return import_module(name)


def reset_lock_after_fork() -> None:
    """Replace the lock in a forked child, because another thread of the parent may have held it."""
    global _lock
    _lock = type(_lock)()


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _COPIED:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _copy_of(name)
