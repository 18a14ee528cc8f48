"""Decides which agent runs which rank, and checks that the agents can form the group that was asked for.

The functions are pure. They raise ValueError with the text for the user.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..._protocol.launcher_messages import AgentInfo

# Engines tell a process its number and the size of its job in these variables. Slurm's come last, because an
# mpiexec inside a Slurm job starts its own helpers through srun.
RANK_VARIABLES = (
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMI_ID",
    "PMIX_RANK",
    "PALS_RANKID",
    "FLUX_TASK_RANK",
    "SLURM_PROCID",
)
SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "FLUX_TASK_RANK": "FLUX_JOB_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}


class Place(NamedTuple):
    """Where a rank runs, among the ranks and the hosts of its group."""

    host: str  # the name of the host in reports
    local_rank: int
    local_size: int
    host_number: int
    host_count: int


def check_software(agent: AgentInfo, python: str, package_checksum: int) -> None:
    """Check that the agent has the controller's Python and the controller's version of the harness."""
    if agent.python != python:
        raise ValueError(
            f"the host {agent.host} has another Python: {agent.python}, where pytest runs on {python}. "
            "Install the same environment at the same path on every host."
        )
    if agent.package_checksum != package_checksum:
        raise ValueError(
            f"the host {agent.host} has another version of pytest-mpharness than pytest has here. "
            "Install the same one on every host."
        )


def check_size(agent: AgentInfo, nprocs: int) -> None:
    """Check the size of the job, if the engine has told it to the agent."""
    rank_variable = _rank_variable(agent)
    if rank_variable is None or rank_variable not in SIZE_VARIABLES:
        return
    size = agent.environ.get(SIZE_VARIABLES[rank_variable], "")
    if size.isdecimal() and int(size) != nprocs:
        raise ValueError(describe_wrong_size(int(size), nprocs))


def describe_wrong_size(size: int, nprocs: int) -> str:
    return (
        f"the launcher has started too {'few' if size < nprocs else 'many'} processes: {size}, where "
        f"nprocs is {nprocs}. Put ${{nprocs}} where it takes their number."
    )


def in_rank_order(agents: Sequence[AgentInfo]) -> list[int]:
    """Return the positions of the agents in the order of their ranks.

    If the launcher gives its processes no numbers, those of one host get consecutive ranks.
    """
    positions = range(len(agents))
    variables = [_rank_variable(agent) for agent in agents]
    if not any(variables):
        return sorted(positions, key=lambda position: (_host_key(agents[position]), agents[position].pid))
    numbers = [agent.environ.get(name or "", "none") for agent, name in zip(agents, variables, strict=True)]
    if sorted(numbers) != sorted(map(str, positions)):
        raise ValueError(
            f"the launcher has given its processes the numbers {', '.join(sorted(numbers))}, and not 0 to "
            f"{len(agents) - 1}. Start all of them as one job."
        )
    return sorted(positions, key=lambda position: int(numbers[position]))


def with_public_addresses(agents: Sequence[AgentInfo]) -> list[AgentInfo]:
    """Return the agents, each with an address at which the other hosts can reach it.

    An agent on the relay's machine may have connected through the loopback address. It gets the address at
    which the agents of other hosts have reached the relay, if there are any.
    """
    public = next((agent.relay_address for agent in agents if not _is_loopback(agent.relay_address)), None)
    return [
        agent._replace(address=public) if public and _is_loopback(agent.address) else agent
        for agent in agents
    ]


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def places(agents: Sequence[AgentInfo]) -> list[Place]:
    """Return the place of each agent. The agents are in the order of their ranks."""
    sizes = Counter(map(_host_key, agents))
    host_numbers = {key: number for number, key in enumerate(sizes)}
    uses_of_name = Counter(name for name, _ in sizes)
    seen: Counter[tuple[str, str]] = Counter()
    found = []
    for agent in agents:
        key = _host_key(agent)
        name = agent.host if uses_of_name[agent.host] == 1 else f"{agent.host} at {agent.address}"
        found.append(Place(name, seen[key], sizes[key], host_numbers[key], len(sizes)))
        seen[key] += 1
    return found


def _host_key(agent: AgentInfo) -> tuple[str, str]:
    """Return what the agents of one host share. Two machines or containers can have the same name."""
    return agent.host, agent.address


def _rank_variable(agent: AgentInfo) -> str | None:
    """Return the name of the variable in which the engine has told the agent its number, if it has."""
    return next((name for name in RANK_VARIABLES if name in agent.environ), None)
