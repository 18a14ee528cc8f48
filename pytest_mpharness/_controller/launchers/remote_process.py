"""``RemoteProcess``, the controller's handle on a rank that an agent runs.

The rank's pid means nothing on this machine. So whatever the controller would do with a pid, such as sending
a signal or looking for descendants, it asks the agent to do. Waiting for a reply cannot hang, because the
relay closes the channel when it loses the agent.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterable
from io import FileIO
from typing import Any, Protocol, TypeVar

from ... import _system as system
from ..._protocol.channel import BrokenChannel, Channel
from ..._protocol.launcher_messages import AgentCall, AgentInfo, AgentReply, Ending, StartRank
from ..._protocol.messages import RemoteHost
from ..._system import private_fds
from ..._system.children import Lost
from ..._system.resource_limits import Limits
from ..._util.unpatched import _thread
from .. import interrupts
from . import host_tasks
from .placement import Place

T = TypeVar("T")


class Job(Protocol):
    """The parts of a ``LauncherJob`` that the users of its processes need."""

    environ: dict[str, str]
    processes: list[RemoteProcess]

    def release(self, process: RemoteProcess) -> str | None: ...

    def report(self) -> str: ...

    def reserve_port(self) -> int: ...

    def master_port(self) -> int: ...


class AgentError(OSError):
    """An agent has gone, or the function that it was asked to call has raised."""


class RemoteProcess:
    """A ``Process`` on any host, together with the channel to its agent.

    Attributes:
        engine_variables: The variables that the launcher or the host has added or changed.
        clock_offset: Adding this to a time that the rank has sent gives the controller's time.
        ending: How the rank has ended, once ``poll`` has seen that.
        unseen_folder: The controller's folder for ``tmp_path``, if the rank's host cannot see it.
        limits: The resource limits of the agent.
    """

    def __init__(self, job: Job, agent: AgentInfo, place: Place) -> None:
        self.job = job
        self.agent = agent
        self.place = place
        self.engine_variables = dict(agent.environ.items() - job.environ.items())
        self.pid = 0
        self.tag = 0
        self.clock_offset = 0.0
        self.ending: Ending | None = None
        self.unseen_folder: str | None = None
        self.limits: Limits = {}
        self.sentinel: FileIO | None = None
        self._calls: Channel | None = None
        self._lock = _thread.RLock()  # type: ignore[attr-defined, unused-ignore]
        self._unread_replies = 0

    def open(self, stack: contextlib.ExitStack) -> list[int]:
        """Create the channel and the sentinel, and return the relay's ends, which close with ``stack``."""
        own_end, relay_end = private_fds.private_pair(system.pipes.DuplexPipe.pair)
        stack.callback(private_fds.close, relay_end)
        self._calls = Channel(own_end)
        self.sentinel, ending_pipe = private_fds.pipe()
        stack.callback(private_fds.close, ending_pipe)
        return [relay_end.fileno(), ending_pipe.fileno()]

    def describe_host(self) -> RemoteHost:
        return RemoteHost(self.place.host, self.agent.address, self.unseen_folder, self.engine_variables)

    def poll(self) -> int | None:
        if self.ending is None:
            assert self.sentinel is not None
            if not system.pipes.is_readable(self.sentinel):
                return None
            data = self.sentinel.read(1 << 16)
            self.ending = pickle.loads(data) if data else Ending(None, system.now(), "the relay has died")
        if self.ending.exit_code is None:
            raise Lost(self.ending.reason)
        return self.ending.exit_code

    def wake_reaper(self) -> None:
        """Do nothing. An agent that is suspended sends no heartbeats, and so counts as lost."""

    def close(self) -> None:
        private_fds.close(self.sentinel)

    def close_channel(self) -> None:
        with self._lock:
            private_fds.close(self.sentinel, self._calls)
            self._calls = None

    def is_lost(self) -> bool:
        return self.ending is not None and self.ending.exit_code is None

    @property
    def may_have_leaked(self) -> bool:
        return self.ending is not None and self.ending.may_have_leaked

    def signal(self, number: int) -> None:
        self._send(AgentCall(system.signalling.send_signal, (self.pid, number), wants_reply=False))

    def signal_group(self, number: int) -> None:
        self._send(AgentCall(host_tasks.signal_group, (self.pid, number), wants_reply=False))

    def descendants(self) -> dict[int, str]:
        """Return a description of each live descendant, by pid. If the agent has gone, it has killed them."""
        return call_for_trees(host_tasks.descendants, [self]).get(self, {})

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Have the agent call a function, and return the result. Raise AgentError."""
        with self._lock:
            self.request(AgentCall(function, args))
            result: T = self.result()
            return result

    def request(self, request: AgentCall | StartRank) -> None:
        """Send a request without waiting for it. ``result`` does that."""
        with interrupts.held(), self._lock:
            self._unread_replies += 1
            self._send(request)

    def result(self) -> Any:
        """Wait for the reply to the latest request, and return its value. Raise AgentError."""
        reply = None
        with self._lock, contextlib.suppress(EOFError, BrokenChannel):
            # Ctrl-C may have interrupted the wait for an earlier reply, which is skipped here.
            while self._calls is not None and self._unread_replies:
                reply = None
                self._calls.pipe.has_news(system.LONGEST_WAIT)
                with interrupts.held():
                    received = self._calls.receive(wait=False)
                    if received is not None:
                        reply = received[0]
                        self._unread_replies -= 1
        if not isinstance(reply, AgentReply):
            raise AgentError(f"the agent on {self.place.host} has gone")
        self.clock_offset = reply.clock_offset
        if reply.error is not None:
            raise AgentError(f"on {self.place.host}: {reply.error}")
        return reply.value

    def _send(self, request: AgentCall | StartRank) -> None:
        with self._lock, contextlib.suppress(ConnectionError):
            if self._calls is not None:
                self._calls.send(request)


def call_for_trees(
    function: Callable[[int, int], T], processes: Iterable[RemoteProcess]
) -> dict[RemoteProcess, T]:
    """Have each agent call the function with the pid and the tag of its rank."""
    return call_all((process, AgentCall(function, (process.pid, process.tag))) for process in processes)


def call_all(calls: Iterable[tuple[RemoteProcess, AgentCall]]) -> dict[RemoteProcess, Any]:
    """Have the agents work at the same time, and return their results. Those that fail are left out."""
    processes = []
    results = {}
    with contextlib.ExitStack() as stack:
        for process, call in calls:
            stack.enter_context(process._lock)
            process.request(call)
            processes.append(process)
        for process in processes:
            with contextlib.suppress(AgentError):
                results[process] = process.result()
    return results
