"""The messages of a group that has the option ``launcher``, other than those of its ranks.

The controller sends the relay ``RunLauncher``, and the relay answers with an ``AgentConnected`` for each
agent. The controller then sends ``AttachAgent`` for each, after which it can send ``AgentCall`` to the agent
itself. ``AttachRank`` and ``StartRank`` start a rank, and ``Finish`` ends the launcher's job.

The classes are named tuples, because agents start faster without the module ``dataclasses``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

# The launcher passes the secret to the agents in these variables. Open MPI passes a variable on to other
# hosts only if its name starts with OMPI_.
SECRET_VARIABLES = ("MP_LAUNCH_SECRET", "OMPI_MP_LAUNCH_SECRET")
# The relay adds this to the launcher's output before it stops the launcher. Reports leave out what follows.
STOP_MARK = "[the harness stops the launcher]"


class RunLauncher(NamedTuple):
    """The controller's first message to the relay. ``environ`` includes the secret."""

    argv: list[str]
    environ: dict[str, str]
    cwd: str
    nprocs: int
    tag: int  # the process tag of the relay and the launcher


class AgentInfo(NamedTuple):
    """What an agent says about itself. It is sent as JSON, which any version of Python can read."""

    host: str
    address: str  # the address from which the agent has reached the relay
    relay_address: str  # the address at which it has reached the relay
    pid: int
    python: str  # such as "cpython 3.12"
    package_checksum: int
    temporary_folder: str
    environ: dict[str, str]


class AgentConnected(NamedTuple):
    """The relay's message that one more agent has authenticated itself.

    ``AttachAgent`` and ``AttachRank`` number the agents from 0, in the order of these messages.
    """

    info: AgentInfo


class AttachAgent(NamedTuple):
    """Gives the relay two descriptors for an agent: the channel for calls, and a pipe for the ``Ending``."""

    number: int


class AttachRank(NamedTuple):
    """Gives the relay the descriptors of the ``ChildFiles`` for an agent's rank."""

    number: int


class Finish(NamedTuple):
    """Tells the relay to release the agents, and to stop the launcher if it does not exit in time."""

    seconds: float


class LauncherEnded(NamedTuple):
    """The relay's message that the launcher has ended. ``error`` says why it could not even be started."""

    exit_code: int
    was_stopped: bool = False
    error: str = ""


class StartRank(NamedTuple):
    """The controller's request that an agent start its rank. The result is the rank's pid."""

    environ: dict[str, str]
    cwd: str
    flags: list[str]  # the flags of the controller's interpreter
    sys_path: list[str]
    tag: int
    children_folder: str


class AgentCall(NamedTuple):
    """The controller's request that an agent call a function, which acts on that agent's host."""

    function: Callable[..., object]
    args: tuple[Any, ...]
    wants_reply: bool = True


class AgentReply(NamedTuple):
    """The result of a request to an agent, or the text of its exception."""

    value: Any
    error: str | None
    clock_offset: float  # Adding this to a time on the agent's host gives the controller's time.


class Ending(NamedTuple):
    """How a remote rank has ended. Without an exit code it is lost, and ``reason`` says why.

    Attributes:
        at: When the agent saw the end, by the controller's clock.
        may_have_leaked: Whether any of the rank's descendants may still be alive.
    """

    exit_code: int | None
    at: float
    reason: str = ""
    may_have_leaked: bool = False
