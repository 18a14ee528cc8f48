"""Watches mpi4py in a rank, without importing it.

With a launcher that belongs to another MPI library, each rank is a world of its own, in which every
collective succeeds. So a launcher's rank checks ``COMM_WORLD`` after the import of ``mpi4py.MPI``, before
``MPI.Finalize``, and before it reports its result.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from .._protocol.messages import StartJob
from .._system import mpi_memory
from .._util.unpatched import os

_NAME = "mpi4py.MPI"


def is_loaded() -> bool:
    return _module() is not None


def is_active() -> bool:
    """Return whether MPI has been initialised and not finalised, so that the exit will finalise it."""
    mpi = _module()
    return mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()


def is_finalized() -> bool:
    mpi = _module()
    return mpi is not None and mpi.Is_finalized()


def inspect_world(start_message: StartJob) -> str | None:
    """Return an error message if MPI is active and its world is not the rank's group.

    If MPI is active, also list its shared memory for later removal, and hide its engine from children.
    """
    if not is_active():
        return None
    mpi_memory.list_own(start_message.children_folder + mpi_memory.SUFFIX)
    # MPI has read these by now. A child that saw them would try to take this rank's place, and would abort.
    os.unsetenv("PMI_FD")
    os.unsetenv("PMI_PORT")
    world = _module().COMM_WORLD
    rank, size = start_message.rank, start_message.size
    if (world.rank, world.size) == (rank, size):
        return None
    return (
        f"to MPI it is rank {world.rank} of {world.size}, and not {rank} of {size}. "
        "Use the mpiexec of the MPI library that mpi4py has loaded, or give srun the --mpi option for it"
    )


class ImportWatcher:
    """An import finder that calls ``check`` after ``mpi4py.MPI`` has loaded, and before its ``Finalize``."""

    def __init__(self, check: Callable[[], object]) -> None:
        self._check = check
        self._is_searching = False  # This is true while `find_spec` asks the other finders.

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return the spec of ``mpi4py.MPI``, with a loader that runs the check.

        This finder stays installed, because a caller may ask for the spec without importing the module.
        """
        if name != _NAME or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            vars(spec.loader)["exec_module"] = functools.partial(self._load, spec.loader.exec_module)
        return spec

    def _load(self, exec_module: Callable[[Any], object], module: Any) -> None:
        exec_module(module)
        finalize = module.Finalize

        @functools.wraps(finalize)
        def check_and_finalize() -> None:
            self._check()
            finalize()

        module.Finalize = check_and_finalize
        self._check()


def _module() -> Any:
    """Return ``mpi4py.MPI``, or None if it has not been imported or is a mock."""
    module = sys.modules.get(_NAME)
    return module if type(module) is type(sys) and hasattr(module, "Is_finalized") else None
