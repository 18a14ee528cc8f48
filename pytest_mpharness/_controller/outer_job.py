"""Keeps the variables of an outer torchrun, MPI or Slurm job away from the ranks.

If such a job has started pytest, its variables describe pytest's own place in that job. A rank that inherited
them would take pytest's number for its own, or would connect to the outer job's store and hang there.

The same holds for the ranks of a nested group, if the option ``launcher`` has started their controller.

Only the values with which the session began are removed. A value that a test has set since is meant for its
ranks, and so is one in the option ``env``.

Runs in the controller.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from .. import _host as host
from .._rank import connection

# MPI writes to the descriptor that this variable names. In a rank, that number belongs to another file.
DESCRIPTOR_VARIABLE = "PMI_FD"


class _Engine(NamedTuple):
    """A program that starts the processes of a job."""

    name: str
    signs: tuple[str, ...]  # Any of these variables shows that it has started this process.
    sizes: tuple[str, ...]  # These variables hold the number of processes that it has started.
    variables: str  # This pattern matches the variables that describe one process of its job.


_ENGINES = (
    _Engine(
        "torchrun",
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"),
        ("WORLD_SIZE",),
        r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*",
    ),
    # The variables of the allocation, such as SLURM_JOB_ID, stay. A rank needs them to call srun itself.
    _Engine(
        "Slurm",
        ("SLURM_PROCID",),
        ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
        r"SLURM_(PROCID|LOCALID|NODEID|GTIDS|TASK_PID|NPROCS|NTASKS.*|STEP.*|SRUN_COMM_.*|PMIX?_.*)",
    ),
    # The settings that users give to MPI, such as OMPI_MCA_btl and PMIX_MCA_gds, stay.
    _Engine(
        "mpiexec",
        ("PMI_RANK", "PMI_FD", "PMI_PORT", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"),
        r"PMI_.*|PMIX_(?!MCA_).*|MPI_LOCAL(NRANKS|RANKID)|HYDI_.*|(OMPI|MV2)_COMM_WORLD_.*"
        r"|OMPI_(UNIVERSE_SIZE|APP_CTX_NUM_PROCS|NUM_APP_CTX|FIRST_RANKS|MCA_(orte_.*|ess.*|pmix))",
    ),
)


def variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables in ``environ`` that come from an outer job."""
    remote = None if connection.current is None else connection.current.start_message.remote
    at_start = remote.engine_variables if remote else host.current.environ_at_start() or {}
    patterns = [engine.variables for engine in _ENGINES if _has_started(engine, at_start)]
    if not patterns:
        return {}
    pattern = re.compile("|".join(patterns))
    return {
        name: value
        for name, value in environ.items()
        if pattern.fullmatch(name) and at_start.get(name) == value
    }


def variables_to_remove(environ: Mapping[str, str], kept: Collection[str]) -> dict[str, None]:
    """Return the changes that remove an outer job's variables, except for those in ``kept``.

    Add a note if the job runs several copies of the session.
    """
    removed = {name: None for name in variables(environ) if name not in kept}
    if removed.keys() - {DESCRIPTOR_VARIABLE}:
        _note_copies()
    if DESCRIPTOR_VARIABLE in environ and DESCRIPTOR_VARIABLE not in kept:
        removed[DESCRIPTOR_VARIABLE] = None
    return removed


def _has_started(engine: _Engine, environ: Mapping[str, str]) -> bool:
    # Other programs, such as Kubeflow's operator, set only these two of torchrun's variables.
    is_like_torchrun = engine.name == "torchrun" and "RANK" in environ and _size(engine, environ) > 1
    return is_like_torchrun or any(sign in environ for sign in engine.signs)


def _size(engine: _Engine, environ: Mapping[str, str]) -> int:
    """Return the number of processes that the engine has started."""
    is_batch_script = environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_NUM_TASKS" not in environ
    if engine.name == "Slurm" and is_batch_script:
        return 1  # sbatch runs its script once, however many tasks it has reserved.
    sizes = [environ[name] for name in engine.sizes if environ.get(name, "").isdecimal()]
    return int(sizes[0]) if sizes else 1


def _note_copies() -> None:
    at_start = host.current.environ_at_start() or {}
    for engine in _ENGINES:
        size = _size(engine, at_start)
        if size > 1 and _has_started(engine, at_start):
            host.current.note(
                f"{engine.name} has started pytest {size} times, and each copy starts ranks of its own. "
                "Run pytest once. To have such a program start the ranks, use the option launcher, as in "
                '@pytest.mark.mp(launcher="mpiexec").'
            )
            return
