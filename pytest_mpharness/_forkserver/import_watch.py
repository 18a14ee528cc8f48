"""Watches an import in a template, to learn whether its result can serve many ranks.

Under ``spawn`` every rank imports a module for itself. A template imports it once, which gives the same
result only if the import has done nothing that differs between processes. So the template records:

- the variables, files and working directory that the import reads. The controller compares them with those
  of each launch.
- calls by the project's code whose result is a process's own, such as ``os.getpid()``. A profile function
  sees them, also where the code has bound them to other names. It is off while a library is imported, since
  it would double that time.
- the use of random generators, and what is left open or running. ``generators`` and ``fork_safety`` do that.
"""

from __future__ import annotations

import contextlib
import importlib
import os as shared_os
import stat
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import FrameType
from typing import Any

from .. import _system as system
from .._system import environment
from .._util.code_origins import ProjectCode, is_internal_file
from .._util.text import first_line
from .._util.unpatched import os
from . import file_reads, fork_safety, random_generators
from .file_reads import FileRead
from .random_generators import Generators

# By the module and the name of a function. They count at any depth below the project's code.
_OWN_TO_A_PROCESS: dict[tuple[str | None, str], str] = {
    ("posix", "getpid"): "asks for its process id",
    ("posix", "getppid"): "asks for its parent's process id",
    ("posix", "sched_getaffinity"): "asks for its CPUs",
    ("_thread", "get_native_id"): "asks for its thread id",
    ("multiprocessing.process", "current_process"): "asks which process it is",
    ("posix", "urandom"): "draws random bytes",
    ("posix", "getrandom"): "draws random bytes",
    ("uuid", "uuid1"): "creates a UUID",
    (None, "Generator.seed"): "creates a random generator without a seed",  # PyTorch's
    (None, "socket.bind"): "binds a socket",
    (None, "socket.connect"): "connects to a server",
    ("_posixsubprocess", "fork_exec"): "runs a program",
    ("posix", "posix_spawn"): "runs a program",
    ("posix", "system"): "runs a program",
    ("posix", "chdir"): "changes the working directory",
    ("posix", "register_at_fork"): "registers a fork handler",
    ("atexit", "register"): "registers an exit handler",
    ("_signal", "alarm"): "sets a timer",
    ("_signal", "setitimer"): "sets a timer",
}
# They count only if the project's code calls them itself. Every function with a timeout reads a clock.
_CLOCKS = {
    *(("time", name + unit) for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")),
    *((None, name) for name in ("datetime.now", "datetime.utcnow", "datetime.today")),
}
_DRAWS = ("random", "getrandbits")  # on which all other methods of random.Random build
_NAMES = frozenset(
    {"getcwd", "seed", "_gettempdir", *file_reads.LOOKUPS, *file_reads.LISTINGS}
    | {name.rpartition(".")[2] for _, name in (*_OWN_TO_A_PROCESS, *_CLOCKS)}
)
# Every log record notes the time and the process, and the search for a version number lists all of sys.path.
_IGNORED_MODULES = ("logging", "importlib.metadata")
_MAPPING_MODULES = ("os", "collections.abc", "_collections_abc")  # which implement os.environ
_bootstrap: Any = vars(importlib)["_bootstrap"]


@dataclass
class ImportReport:
    """What an import has done. Each text is a clause, such as ``utils.py:3 draws random bytes``."""

    obstacle: str | None = None  # why no rank can be forked after it
    variables: dict[str, str] = field(default_factory=dict)  # those that it has read, each with a text
    files: dict[FileRead, tuple[object, str]] = field(default_factory=dict)  # each with its version
    cwd: tuple[str, str] | None = None  # the working directory, if the result may depend on it
    overwritten: set[str] = field(default_factory=set)  # the variables to which it has given other values
    readers: dict[str, set[str]] = field(default_factory=dict)  # by variable, the libraries that read it
    libraries: list[str] = field(default_factory=list)  # those that it has loaded, in order
    has_run_project_code: bool = False
    modules: frozenset[str] = frozenset()  # all that the template now has


class ImportedState:
    """The effects of a template's imports that the start of a rank would undo. Its forks inherit it."""

    def __init__(self) -> None:
        self.variables: dict[str, str | None] = {}
        self.sys_path: list[str] = []
        self.generators = Generators()

    def restore(self) -> None:
        """Call it in a fork, once that has the surroundings of its launch."""
        environment.change(self.variables)
        sys.path[:] = self.sys_path
        self.generators.renew()


class ImportWatch:
    """Serves one import."""

    def __init__(self, project: ProjectCode, state: ImportedState) -> None:
        self._project = project
        self._state = state
        self._report = ImportReport()
        self._resources = fork_safety.Snapshot()
        self._libraries: list[str] = []  # those whose import is under way, the innermost last
        self._is_watching_calls = False
        self._call_watch = contextlib.ExitStack()
        self._is_open = True
        # The code that is going through all variables, and those that it has yet to fetch.
        self._walk: tuple[int, set[str]] = 0, set()

    def run(self, load: Callable[[], object]) -> ImportReport:
        report, before = self._report, environment.current()
        self._state.generators.changed()
        try:
            with (
                self._watching_variables(),
                self._watching_modules(),
                self._state.generators.noting_instances(),
            ):
                self._watch_calls(True)
                try:
                    load()
                finally:
                    self._watch_calls(False)
        except BaseException as error:  # the ranks will meet it themselves, and report it
            self._object(f"its import outside a rank raises {first_line(f'{type(error).__name__}: {error}')}")
        self._is_open = False
        if report.obstacle is None and (resource := self._resources.obstacle()):
            self._object(f"its import {resource}")
        after = environment.current()
        report.overwritten = set(environment.changes_in(after, before))
        self._state.variables.update({name: after.get(name) for name in self._state.variables})
        self._state.sys_path = list(sys.path)
        report.modules = frozenset(sys.modules)
        return report

    def _object(self, reason: str) -> None:
        self._report.obstacle = self._report.obstacle or reason

    def _project_caller(self, frame: FrameType | None) -> str | None:
        """Return the line of the project's code on whose behalf ``frame`` runs, or None."""
        while frame is not None and frame.f_code.co_filename in (__file__, random_generators.__file__):
            frame = frame.f_back
        while frame is not None:
            file = frame.f_code.co_filename
            if self._project.owns_file(file):
                return f"{self._project.short_path(file)}:{frame.f_lineno}"
            if is_internal_file(file) or frame.f_globals.get("__name__") in _IGNORED_MODULES:
                return None
            frame = frame.f_back
        return None

    # Modules

    @contextlib.contextmanager
    def _watching_modules(self) -> Iterator[None]:
        """importlib has no public hook for the end of a module's import, so this wraps a private function."""
        load_module = _bootstrap._load_unlocked

        def load_and_watch(spec: ModuleSpec) -> object:
            if spec.origin is None:  # a namespace package runs no code
                return load_module(spec)
            if self._is_library(spec):
                with self._importing_library(spec.name):
                    return load_module(spec)
            self._note_file(FileRead(spec.origin), "its import")
            with self._importing_project():
                return load_module(spec)

        _bootstrap._load_unlocked = load_and_watch
        try:
            yield
        finally:
            _bootstrap._load_unlocked = load_module

    def _is_library(self, spec: ModuleSpec) -> bool:
        package = sys.modules.get(spec.name.partition(".")[0])
        is_extension_of_project = package is not None and self._project.owns_module(package)
        return not (self._project.owns_file(spec.origin or "") or is_extension_of_project)

    @contextlib.contextmanager
    def _importing_project(self) -> Iterator[None]:
        self._report.has_run_project_code = True
        if not self._is_watching_calls:
            self._check_library(self._libraries[-1])
        was_watching = self._watch_calls(True)
        try:
            yield
        finally:
            self._watch_calls(was_watching)

    @contextlib.contextmanager
    def _importing_library(self, name: str) -> Iterator[None]:
        was_watching = self._watch_calls(False)
        if was_watching:
            self._state.generators.prepare_for_library()
        libraries = self._report.libraries
        # What a package imports of itself may not be importable in another order.
        is_listed = not self._libraries or self._libraries[-1].partition(".")[0] != name.partition(".")[0]
        if is_listed:
            libraries.append(name)
        self._libraries.append(name)
        try:
            yield
        except BaseException:
            if is_listed:
                libraries.remove(name)
            raise
        finally:
            if was_watching or name in random_generators.MODULES:
                self._check_library(name)
            self._libraries.pop()
            self._watch_calls(was_watching)

    # Calls and generators

    def _watch_calls(self, is_wanted: bool) -> bool:
        """Turn the watch on or off, and return whether it was on."""
        was_on, self._is_watching_calls = self._is_watching_calls, is_wanted
        if is_wanted and not was_on:
            self._call_watch.enter_context(self._state.generators.noting_seeds(self._check_generators))
            sys.setprofile(self._profile)
        elif was_on and not is_wanted:
            if sys.getprofile() != self._profile:
                self._object("its import sets a profile function")
            sys.setprofile(None)
            self._call_watch.close()
            self._check_generators()
        return was_on

    def _check_library(self, name: str) -> None:
        """No wrapper is in place while a library loads, so the seed that it has set is not known."""
        for module in self._state.generators.changed(by_library=True):
            self._object(f"the library {name} changes the global generator of {module}")
        self._state.generators.prepare_for_library()

    def _check_generators(self) -> None:
        if self._is_open:  # the project's code may have kept a wrapper that calls this
            for module in self._state.generators.changed():
                self._object(f"its import uses the global generator of {module} without a seed")

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            if function.__name__ in _NAMES:
                self._note_call(frame, function.__module__, function.__qualname__)
            elif function.__name__ in _DRAWS and self._state.generators.is_unseeded(function.__self__):
                self._object_to_call(frame, "draws from a random generator without a seed")
        elif event == "call":
            if frame.f_code.co_name in _NAMES:
                self._note_python_call(frame)
        elif event == "c_return" and function.__name__ == "open":
            self._note_open_files(frame)
        elif event == "c_exception" and function.__name__ == "open":
            self._note_lookup(frame, is_listing=False)

    def _object_to_call(self, frame: FrameType | None, reason: str) -> None:
        if place := self._project_caller(frame):
            self._object(f"{place} {reason}")

    def _note_python_call(self, frame: FrameType) -> None:
        module = frame.f_globals.get("__name__")
        if (module, frame.f_code.co_name) != ("random", "seed"):
            self._note_call(frame, module, frame.f_code.co_name)
        elif frame.f_locals["a"] is None:
            self._object_to_call(frame.f_back, "creates a random generator without a seed")

    def _note_call(self, frame: FrameType, module: str | None, name: str) -> None:
        if (place := self._project_caller(frame)) is None:
            return
        if (module, name) in _OWN_TO_A_PROCESS:
            self._object(f"{place} {_OWN_TO_A_PROCESS[module, name]}")
        elif (module, name) in _CLOCKS and self._project.owns_file(frame.f_code.co_filename):
            self._object(f"{place} reads the clock")
        elif (module, name) == ("posix", "getcwd"):
            self._report.cwd = os.getcwd(), f"{place} uses the working directory"
        elif (module, name) == ("tempfile", "_gettempdir"):  # which may have its answer from before
            for variable in system.temporary_folders.VARIABLES:
                self._note_read(variable, frame)
        elif module == "posix" and name in (*file_reads.LOOKUPS, *file_reads.LISTINGS):
            self._note_lookup(frame, is_listing=name in file_reads.LISTINGS)

    # Files

    def _note_file(self, read: FileRead, reader: str) -> None:
        text = f"{reader} reads {self._project.short_path(read.path)}"
        self._report.files.setdefault(read, (read.version(os.getcwd()), text))

    def _note_lookup(self, frame: FrameType, *, is_listing: bool) -> None:
        if (place := self._project_caller(frame)) is None:
            return
        paths = [] if self._project.owns_file(frame.f_code.co_filename) else file_reads.possible_paths(frame)
        for path in paths:
            self._note_file(FileRead(path, is_listing), place)
        if not paths:
            self._object(f"{place} looks for a file")

    def _note_open_files(self, frame: FrameType) -> None:
        """A profile function is not given the result of ``open``, so this looks for new descriptors."""
        if (place := self._project_caller(frame)) is None:
            return
        for fd, status in fork_safety.open_descriptors().items():
            path = fork_safety.path_of(fd)
            if fd in self._resources.descriptors or path is None or not stat.S_ISREG(status.st_mode):
                continue
            if fork_safety.is_readable(fd):
                self._note_file(FileRead(path), place)
                if path.startswith(os.path.join(os.getcwd(), "")):  # so its name may have been relative
                    self._report.cwd = os.getcwd(), f"{place} reads a file in the working directory"

    # Variables

    @contextlib.contextmanager
    def _watching_variables(self) -> Iterator[None]:
        kind: Any = vars(shared_os)["_Environ"]
        get, put, delete, names = kind.__getitem__, kind.__setitem__, kind.__delitem__, kind.__iter__

        def watched_get(environ: object, name: str) -> object:
            self._note_read(os.fsdecode(name), _user_of_environ())
            return get(environ, name)

        def watched_put(environ: object, name: str, value: str) -> None:
            put(environ, name, value)
            self._state.variables[os.fsdecode(name)] = None  # `run` fills in the final value

        def watched_delete(environ: object, name: str) -> None:
            delete(environ, name)
            self._state.variables[os.fsdecode(name)] = None

        def watched_names(environ: object) -> object:
            self._note_walk(_user_of_environ())
            return names(environ)

        kind.__getitem__, kind.__setitem__ = watched_get, watched_put
        kind.__delitem__, kind.__iter__ = watched_delete, watched_names
        try:
            yield
        finally:
            kind.__getitem__, kind.__setitem__, kind.__delitem__, kind.__iter__ = get, put, delete, names

    def _note_read(self, name: str, frame: FrameType) -> None:
        walker, unfetched = self._walk
        if walker == id(frame.f_code) and name in unfetched:
            unfetched.remove(name)
        elif name not in self._state.variables:  # else the value is an import's own, and not the launch's
            reader = self._project_caller(frame) or frame.f_globals.get("__name__")
            self._report.variables.setdefault(name, f"{reader} reads the variable {name}")
            self._report.readers.setdefault(name, set()).update(self._libraries)

    def _note_walk(self, frame: FrameType) -> None:
        """Many libraries go through all variables as they load, and keep none of a launch's."""
        self._walk = id(frame.f_code), set(environment.current())
        self._object_to_call(frame, "reads the whole environment")


def _user_of_environ() -> FrameType:
    """Return the frame that has used ``os.environ``. Call it from a method of that."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _MAPPING_MODULES:
        frame = frame.f_back
    return frame
