"""Looks at the state of mpi4py in a rank, without importing it."""

from __future__ import annotations

import sys
from typing import Any


def is_loaded() -> bool:
    return _module() is not None


def is_active() -> bool:
    """Return whether MPI has been initialised and not finalised, so that the exit will finalise it."""
    mpi = _module()
    return mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()


def describe_wrong_world(rank: int, size: int) -> str | None:
    """Return an error message if ``COMM_WORLD`` is not the group. Its collectives would then test nothing."""
    if not is_active():
        return None
    world = _module().COMM_WORLD
    if (world.rank, world.size) == (rank, size):
        return None
    return (
        f"this is rank {rank} of {size}, but to MPI it is rank {world.rank} of {world.size}. Use the mpiexec "
        "of the MPI library that mpi4py has loaded, or give srun the --mpi option for that library."
    )


def _module() -> Any:
    """Return ``mpi4py.MPI``, or None if it has not been imported or is a mock."""
    module = sys.modules.get("mpi4py.MPI")
    return module if type(module) is type(sys) and hasattr(module, "Is_finalized") else None
