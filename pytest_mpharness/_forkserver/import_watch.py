"""Watches an import in the fork server, to learn whether many ranks can share its result.

Under ``spawn``, every rank imports a module for itself. A fork server imports it once, which gives the same
result only if the import has done nothing that differs between processes or between launches. So the fork
server watches for:

- the environment variables, files and working directory that the import reads. The controller compares them
  with those of each launch.
- calls by the project's code whose result or effect belongs to one process, such as ``os.getpid()``. A
  profile function sees these calls, even if the code has bound the functions to other names. It is turned off
  while a library is imported, because it would double the time of that import.
- the use of random generators, which ``random_generators`` detects.
- anything that is left open or running, which ``open_resources`` detects.

A finding that rules out preloading is called an *obstacle*. All findings go into an ``ImportReport``.

Runs in the fork server. The controller imports this module to read the reports.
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
from . import file_reads, open_resources, random_generators
from .file_reads import FileRead
from .random_generators import Generators

# A call of one of these functions is an obstacle if the project's code makes it, directly or through a
# library. Each key is a function's module and name, and each value is the reason that the user sees. A method
# of a built-in type has no module, and its name includes the type.
_PER_PROCESS_CALLS: dict[tuple[str | None, str], str] = {
    ("posix", "getpid"): "asks for its process id",
    ("posix", "getppid"): "asks for its parent's process id",
    ("posix", "sched_getaffinity"): "asks for its CPUs",
    ("_thread", "get_native_id"): "asks for its thread id",
    ("multiprocessing.process", "current_process"): "asks which process it is",
    ("posix", "urandom"): "draws random bytes",
    ("posix", "getrandom"): "draws random bytes",
    ("uuid", "uuid1"): "creates a UUID",
    (None, "Generator.seed"): "creates a random generator without a seed",  # This is PyTorch's Generator.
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
# A call of one of these is an obstacle only if the project's code makes it directly. Indirect calls are
# ignored, because every library function that has a timeout reads a clock.
_CLOCKS = {
    ("time", "time"),
    ("time", "time_ns"),
    ("time", "monotonic"),
    ("time", "monotonic_ns"),
    ("time", "perf_counter"),
    ("time", "perf_counter_ns"),
    (None, "datetime.now"),
    (None, "datetime.utcnow"),
    (None, "datetime.today"),
}
# Every other method of random.Random draws its values through these two.
_DRAW_METHODS = ("random", "getrandbits")
# These are the unqualified names of the functions that `_record_call` and `_record_python_call` handle. The
# profile function runs at every call, so it uses this set to dismiss most calls quickly.
_WATCHED_NAMES = frozenset(
    {"getcwd", "seed", "_gettempdir", *file_reads.LOOKUPS, *file_reads.LISTINGS}
    | {name.rpartition(".")[2] for _, name in (*_PER_PROCESS_CALLS, *_CLOCKS)}
)
# The project's code is not held responsible for calls that these modules make. Every log record includes the
# time and the process id, and the search for a package's version number lists every folder in sys.path.
_IGNORED_MODULES = ("logging", "importlib.metadata")
# These modules implement os.getenv and the methods of os.environ.
_ENVIRON_MODULES = ("os", "collections.abc", "_collections_abc")
_bootstrap: Any = vars(importlib)["_bootstrap"]


@dataclass
class ImportReport:
    """A record of what an import has read and done, which the fork server sends to the controller.

    Several fields include a *description*. That is a clause for a message to the user, such as
    ``utils.py:3 draws random bytes``.

    Attributes:
        obstacle: A description of why no rank can be forked after this import, or None.
        variables: The environment variables that the import has read, each with a description.
        files: The files that it has looked at, each with its version at that time and a description.
        cwd: The working directory and a description, if the import's result may depend on that directory.
        overwritten: The environment variables that it has added, changed or removed.
        readers: For each variable, the libraries that were being imported when it was read.
        libraries: The library modules that it has loaded, in the order in which their imports began.
        has_run_project_code: Whether it has loaded any module of the project.
        modules: The names of all modules that the fork server has after the import.
    """

    obstacle: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    files: dict[FileRead, tuple[object, str]] = field(default_factory=dict)
    cwd: tuple[str, str] | None = None
    overwritten: set[str] = field(default_factory=set)
    readers: dict[str, set[str]] = field(default_factory=dict)
    libraries: list[str] = field(default_factory=list)
    has_run_project_code: bool = False
    modules: frozenset[str] = frozenset()


class ImportedState:
    """The effects of a fork server's imports that each forked process must apply again.

    A new rank takes on the environment and ``sys.path`` of its launch, which undoes the imports' changes to
    them. Under ``spawn`` the imports run after that step, so their changes stay in effect.
    """

    def __init__(self) -> None:
        # These are the environment variables that imports have set. The value is None for a removed one.
        self.variables: dict[str, str | None] = {}
        self.sys_path: list[str] = []
        self.generators = Generators()

    def restore(self) -> None:
        """Apply the imports' changes again, and reseed the random generators that they have not seeded.

        Call this in a forked process, after it has taken on the environment of its launch.
        """
        environment.change(self.variables)
        sys.path[:] = self.sys_path
        self.generators.reseed_after_fork()


class ImportWatch:
    """Runs one import with the hooks installed, and builds its report. Use a new instance each time."""

    def __init__(self, project: ProjectCode, state: ImportedState) -> None:
        self._project = project
        self._state = state
        self._report = ImportReport()
        self._resources = open_resources.Snapshot()
        self._library_stack: list[str] = []  # These libraries are being imported. The innermost is last.
        self._is_watching_calls = False
        self._seed_wrappers = contextlib.ExitStack()  # Closing this unwraps the seeding functions.
        self._is_running = True  # This becomes False when the import has ended.
        # These identify the code object that last began to iterate over os.environ, and the variables whose
        # values it has not fetched since then.
        self._iterating_code_id = 0
        self._unfetched_variables: set[str] = set()

    def run(self, load: Callable[[], object]) -> ImportReport:
        """Call ``load``, add its effects to the ``ImportedState``, and return the report."""
        report = self._report
        before = environment.current()
        self._state.generators.poll_changes()  # This saves the states with which later ones are compared.
        try:
            with (
                self._watching_variables(),
                self._watching_modules(),
                self._state.generators.recording_instances(),
            ):
                self._watch_calls(True)
                try:
                    load()
                finally:
                    self._watch_calls(False)
        except BaseException as error:
            # Each rank will now run the import itself, and will report the error if it happens there too.
            summary = first_line(f"{type(error).__name__}: {error}")
            self._record_obstacle(f"its import outside a rank raises {summary}")
        self._is_running = False
        if report.obstacle is None:
            resource_obstacle = self._resources.obstacle()
            if resource_obstacle is not None:
                self._record_obstacle(f"its import {resource_obstacle}")
        after = environment.current()
        report.overwritten = set(environment.changes_in(after, before))
        self._state.variables.update({name: after.get(name) for name in self._state.variables})
        self._state.sys_path = list(sys.path)
        report.modules = frozenset(sys.modules)
        return report

    def _record_obstacle(self, reason: str) -> None:
        """Record why the import cannot be preloaded. Only the first reason is kept."""
        self._report.obstacle = self._report.obstacle or reason

    def _project_caller(self, frame: FrameType | None) -> str | None:
        """Return the ``file:line`` of the project's code on whose behalf ``frame`` runs, or None.

        The search goes up the stack through any library functions. It gives up at a frame of the import
        system, pytest, the harness or an ignored module, because the project is not responsible for what
        those do.
        """
        # Skip the watch's own wrappers first. They are harness code, and so would end the search.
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
        """Track whether the project's code or a library is being imported, inside the ``with`` block.

        This wraps a private function of importlib, which has no public hook for the end of a module's import.
        """
        load_module = _bootstrap._load_unlocked

        def load_and_watch(spec: ModuleSpec) -> object:
            if spec.origin is None:  # This is a namespace package, which runs no code.
                return load_module(spec)
            if self._is_library(spec):
                with self._importing_library(spec.name):
                    return load_module(spec)
            self._record_file(FileRead(spec.origin), "its import")
            with self._importing_project():
                return load_module(spec)

        _bootstrap._load_unlocked = load_and_watch
        try:
            yield
        finally:
            _bootstrap._load_unlocked = load_module

    def _is_library(self, spec: ModuleSpec) -> bool:
        """Return whether the module that is about to be loaded comes from outside the project."""
        # `owns_file` accepts only .py files, so a compiled extension is recognised by its top-level package.
        package = sys.modules.get(spec.name.partition(".")[0])
        is_extension_of_project = package is not None and self._project.owns_module(package)
        return not (self._project.owns_file(spec.origin or "") or is_extension_of_project)

    @contextlib.contextmanager
    def _importing_project(self) -> Iterator[None]:
        """Watch calls while a module of the project is imported."""
        self._report.has_run_project_code = True
        if not self._is_watching_calls:
            # A library is importing this module. Check what the library has done to the generators so far, or
            # the project's code would be blamed for it.
            self._check_library(self._library_stack[-1])
        was_watching = self._watch_calls(True)
        try:
            yield
        finally:
            self._watch_calls(was_watching)

    @contextlib.contextmanager
    def _importing_library(self, name: str) -> Iterator[None]:
        """Stop watching calls while a library's module is imported, and add that module to the report."""
        was_watching = self._watch_calls(False)
        if was_watching:
            self._state.generators.prepare_for_library()
        libraries = self._report.libraries
        # The controller preloads the listed modules one by one. Leave out those that a package imports from
        # itself, because importing them in another order may fail.
        is_listed = (
            not self._library_stack or self._library_stack[-1].partition(".")[0] != name.partition(".")[0]
        )
        if is_listed:
            libraries.append(name)
        self._library_stack.append(name)
        try:
            yield
        except BaseException:
            if is_listed:
                libraries.remove(name)
            raise
        finally:
            # Check the generators when the outermost library ends. Also do so when a module that has a global
            # generator has just been loaded, to save that generator's first state.
            if was_watching or name in random_generators.MODULES:
                self._check_library(name)
            self._library_stack.pop()
            self._watch_calls(was_watching)

    # Calls and generators

    def _watch_calls(self, is_wanted: bool) -> bool:
        """Install or remove the profile function and the seeding wrappers. Return whether they were on."""
        was_on = self._is_watching_calls
        self._is_watching_calls = is_wanted
        if is_wanted and not was_on:
            self._seed_wrappers.enter_context(self._state.generators.recording_seeds(self._check_generators))
            sys.setprofile(self._profile)
        elif was_on and not is_wanted:
            if sys.getprofile() != self._profile:
                self._record_obstacle("its import sets a profile function")
            sys.setprofile(None)
            self._seed_wrappers.close()
            self._check_generators()
        return was_on

    def _check_library(self, name: str) -> None:
        """Record an obstacle if the library ``name`` has changed a global generator by more than a few draws.

        The seeding functions are not wrapped while a library loads, so the fork server cannot tell whether
        the library has set a fixed seed.
        """
        for module in self._state.generators.poll_changes(by_library=True):
            self._record_obstacle(f"the library {name} changes the global generator of {module}")
        self._state.generators.prepare_for_library()

    def _check_generators(self) -> None:
        """Record an obstacle if the project's code has used a global generator that has no seed."""
        # The project's code may have kept a seeding wrapper, as `from random import seed` does. That wrapper
        # still calls this method after the import has ended.
        if self._is_running:
            for module in self._state.generators.poll_changes():
                self._record_obstacle(f"its import uses the global generator of {module} without a seed")

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        """Inspect one call or return. This is the function that is given to ``sys.setprofile``.

        For an event that starts with ``c_``, ``function`` is a built-in function and ``frame`` is its caller.
        For a ``call`` event, ``frame`` belongs to the Python function that is being called.
        """
        if event == "c_call":
            if function.__name__ in _WATCHED_NAMES:
                self._record_call(frame, function.__module__, function.__qualname__)
            elif function.__name__ in _DRAW_METHODS and self._state.generators.is_unseeded(function.__self__):
                self._record_call_obstacle(frame, "draws from a random generator without a seed")
        elif event == "call":
            if frame.f_code.co_name in _WATCHED_NAMES:
                self._record_python_call(frame)
        elif event == "c_return" and function.__name__ == "open":
            self._record_open_files(frame)
        elif event == "c_exception" and function.__name__ == "open":
            # The import may depend on the absence of the file that it has failed to open.
            self._record_lookup(frame, is_listing=False)

    def _record_call_obstacle(self, frame: FrameType | None, reason: str) -> None:
        """Record an obstacle, but only if ``frame`` runs on behalf of the project's code."""
        place = self._project_caller(frame)
        if place is not None:
            self._record_obstacle(f"{place} {reason}")

    def _record_python_call(self, frame: FrameType) -> None:
        """Record a call of a Python function that has a watched name. ``frame`` is the function's own."""
        module = frame.f_globals.get("__name__")
        if (module, frame.f_code.co_name) != ("random", "seed"):
            self._record_call(frame, module, frame.f_code.co_name)
        # The parameter `a` of Random.seed is the seed. SystemRandom.seed has no such parameter.
        elif "a" in frame.f_locals and frame.f_locals["a"] is None:
            self._record_call_obstacle(frame.f_back, "creates a random generator without a seed")

    def _record_call(self, frame: FrameType, module: str | None, name: str) -> None:
        """Record what a call of ``module.name`` means for the import, if the project's code is behind it."""
        place = self._project_caller(frame)
        if place is None:
            return
        if (module, name) in _PER_PROCESS_CALLS:
            self._record_obstacle(f"{place} {_PER_PROCESS_CALLS[module, name]}")
        elif (module, name) in _CLOCKS and self._project.owns_file(frame.f_code.co_filename):
            self._record_obstacle(f"{place} reads the clock")
        elif (module, name) == ("posix", "getcwd"):
            self._report.cwd = os.getcwd(), f"{place} uses the working directory"
        elif (module, name) == ("tempfile", "_gettempdir"):
            # tempfile caches the folder, so this call may depend on the variables without reading them.
            for variable in system.temporary_folders.VARIABLES:
                self._record_variable_read(variable, frame)
        elif module == "posix" and name in (*file_reads.LOOKUPS, *file_reads.LISTINGS):
            self._record_lookup(frame, is_listing=name in file_reads.LISTINGS)

    # Files

    def _record_file(self, read: FileRead, reader: str) -> None:
        """Record a file with its current version. ``reader`` is the subject of its description."""
        text = f"{reader} reads {self._project.short_path(read.path)}"
        if f"{read.path}/".startswith(("/proc/self/", "/proc/thread-self/", f"/proc/{system.getpid()}/")):
            self._record_obstacle(f"{reader} reads about its own process in /proc")
        self._report.files.setdefault(read, (read.version(os.getcwd()), text))

    def _record_lookup(self, frame: FrameType, *, is_listing: bool) -> None:
        """Record the paths that ``frame`` may be looking up or listing, or an obstacle if they are unknown.

        A profile function cannot see the call's argument. A library function usually has the path in a local
        variable, but that cannot be assumed of the project's code, so a direct call is always an obstacle.
        """
        place = self._project_caller(frame)
        if place is None:
            return
        paths = [] if self._project.owns_file(frame.f_code.co_filename) else file_reads.possible_paths(frame)
        for path in paths:
            self._record_file(FileRead(path, is_listing), place)
        if not paths:
            self._record_obstacle(f"{place} looks for a file")

    def _record_open_files(self, frame: FrameType) -> None:
        """Record the regular files that the import has open for reading, just after a call of ``open``.

        A profile function is not given the result of that call, so this method looks for new descriptors.
        """
        place = self._project_caller(frame)
        if place is None:
            return
        for fd, status in open_resources.open_descriptors().items():
            path = open_resources.path_of(fd)
            if fd in self._resources.descriptors or path is None or not stat.S_ISREG(status.st_mode):
                continue
            if open_resources.is_readable(fd):
                self._record_file(FileRead(path), place)
                # A file below the working directory may have been opened by a relative path.
                if path.startswith(os.path.join(os.getcwd(), "")):
                    self._report.cwd = os.getcwd(), f"{place} reads a file in the working directory"

    # Environment variables

    @contextlib.contextmanager
    def _watching_variables(self) -> Iterator[None]:
        """Record each read, change and iteration of ``os.environ`` inside the ``with`` block."""
        # Take the class from the real `os` module. The harness's private copy has a class of its own, of
        # which os.environ is not an instance.
        environ_class: Any = vars(shared_os)["_Environ"]
        original_get = environ_class.__getitem__
        original_set = environ_class.__setitem__
        original_delete = environ_class.__delitem__
        original_iter = environ_class.__iter__

        def watched_get(environ: object, name: str) -> object:
            self._record_variable_read(os.fsdecode(name), _environ_caller())
            return original_get(environ, name)

        def watched_set(environ: object, name: str, value: str) -> None:
            original_set(environ, name, value)
            self._state.variables[os.fsdecode(name)] = None  # `run` fills in the final value.

        def watched_delete(environ: object, name: str) -> None:
            original_delete(environ, name)
            self._state.variables[os.fsdecode(name)] = None

        def watched_iter(environ: object) -> object:
            self._record_iteration(_environ_caller())
            return original_iter(environ)

        environ_class.__getitem__ = watched_get
        environ_class.__setitem__ = watched_set
        environ_class.__delitem__ = watched_delete
        environ_class.__iter__ = watched_iter
        try:
            yield
        finally:
            environ_class.__getitem__ = original_get
            environ_class.__setitem__ = original_set
            environ_class.__delitem__ = original_delete
            environ_class.__iter__ = original_iter

    def _record_variable_read(self, name: str, frame: FrameType) -> None:
        """Record that ``frame`` has read the environment variable ``name``.

        Two kinds of read are ignored. One is part of an iteration over all variables. The other is of a
        variable that an import has set, whose value therefore does not depend on the launch.
        """
        if self._iterating_code_id == id(frame.f_code) and name in self._unfetched_variables:
            self._unfetched_variables.remove(name)
        elif name not in self._state.variables:
            reader = self._project_caller(frame) or frame.f_globals.get("__name__")
            self._report.variables.setdefault(name, f"{reader} reads the variable {name}")
            self._report.readers.setdefault(name, set()).update(self._library_stack)

    def _record_iteration(self, frame: FrameType) -> None:
        """Record that ``frame`` has begun to iterate over all environment variables.

        That is an obstacle only if the project's code is behind it. Many libraries iterate over the variables
        as they load, but keep none of those that a launch sets. So the first fetch of each value by the same
        code does not count as a read.
        """
        self._iterating_code_id = id(frame.f_code)
        self._unfetched_variables = set(environment.current())
        self._record_call_obstacle(frame, "reads the whole environment")


def _environ_caller() -> FrameType:
    """Return the frame that has used ``os.environ``. Call this directly from a wrapper of its methods."""
    frame = sys._getframe(2)  # Frame 0 is this function, and frame 1 is the wrapper.
    while frame.f_back is not None and frame.f_globals.get("__name__") in _ENVIRON_MODULES:
        frame = frame.f_back
    return frame
