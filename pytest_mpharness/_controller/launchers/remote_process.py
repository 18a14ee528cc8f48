"""``RemoteProcess``, the controller's handle on a rank that an agent runs.

The rank's pid means nothing on this machine. So whatever the controller would do with a pid, such as sending
a signal or looking for descendants, it asks the agent to do. Waiting for a reply cannot hang: the relay
closes the channel when it loses the agent, and a stuck agent counts as lost after ``_REPLY_TIMEOUT``.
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

_REPLY_TIMEOUT = 30.0
_POLL_INTERVAL = 0.05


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
        # An agent answers in order, so counting matches each reply to its request. Replies are stored by that
        # number, because a signal handler or another thread may read one before its caller does.
        self._request_count = 0
        self._reply_count = 0
        self._replies: dict[int, AgentReply] = {}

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
        """Check that the agent, which must report the rank's end, still answers. If not, the rank is lost."""
        with contextlib.suppress(AgentError):
            self.call(host_tasks.ping)

    def close(self) -> None:
        private_fds.close(self.sentinel)

    def close_all(self) -> None:
        """Close the sentinel and the channel to the agent. ``close`` keeps the channel, to look for leaks."""
        self.close()
        self._close_calls()

    def is_lost(self) -> bool:
        """Return whether the agent has gone, or has stopped answering."""
        return self._calls is None or (self.ending is not None and self.ending.exit_code is None)

    @property
    def may_have_leaked(self) -> bool:
        return self.ending is not None and self.ending.may_have_leaked

    def signal(self, number: int) -> None:
        self._send(AgentCall(system.signalling.send_signal, (self.pid, number), wants_reply=False))

    def signal_group(self, number: int) -> None:
        self._send(AgentCall(host_tasks.signal_group, (self.pid, number), wants_reply=False))

    def descendants(self) -> dict[int, str]:
        """Return a description of each live descendant, by pid. None are left if the agent has gone."""
        return call_for_trees(host_tasks.descendants, [self]).get(self, {})

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Have the agent call a function, and return the result. Raise AgentError."""
        result: T = self.result(self.request(AgentCall(function, args)))
        return result

    def request(self, request: AgentCall | StartRank) -> int:
        """Send a request without waiting for it, and return the number to pass to ``result``."""
        with interrupts.held(), self._lock:
            self._send(request)
            self._request_count += 1
            return self._request_count

    def result(self, number: int) -> Any:
        """Wait for the reply to a request, and return its value. Raise AgentError."""
        # Count the waits instead of reading the clock, so that time spent suspended by Ctrl-Z is left out.
        for _ in range(round(_REPLY_TIMEOUT / _POLL_INTERVAL)):
            self._read_replies()
            calls = self._calls
            if number in self._replies or calls is None:
                break
            with contextlib.suppress(ValueError):  # Another thread may have closed the channel.
                calls.pipe.has_news(_POLL_INTERVAL)
        if number not in self._replies:
            self._close_calls()  # This makes the relay report the rank as lost.
            raise AgentError(f"the agent on {self.place.host} has gone, or does not answer")
        reply = self._replies.pop(number)
        self.clock_offset = reply.clock_offset
        if reply.error is not None:
            raise AgentError(f"on {self.place.host}: {reply.error}")
        return reply.value

    def _read_replies(self) -> None:
        with interrupts.held(), self._lock:
            try:
                while self._calls is not None:
                    received = self._calls.receive(wait=False)
                    if received is None:
                        return
                    assert isinstance(received[0], AgentReply)
                    self._reply_count += 1
                    self._replies[self._reply_count] = received[0]
            except (EOFError, BrokenChannel):
                self._close_calls()

    def _close_calls(self) -> None:
        with self._lock:
            private_fds.close(self._calls)
            self._calls = None

    def _send(self, request: AgentCall | StartRank) -> None:
        with self._lock, contextlib.suppress(ConnectionError):
            if self._calls is not None:
                self._calls.send(request)


def call_for_trees(
    function: Callable[[int, int], T], processes: Iterable[RemoteProcess]
) -> dict[RemoteProcess, T]:
    """Have each agent call the function with the pid and the tag of its rank."""
    return call_all((process, AgentCall(function, (process.pid, process.tag))) for process in processes)


def call_on_each(
    processes: Iterable[RemoteProcess], function: Callable[..., object], *args: object
) -> dict[RemoteProcess, Any]:
    """Have each process's agent make the same call, and return the results. Raise AgentError if one fails."""
    numbers = {process: process.request(AgentCall(function, args)) for process in processes}
    return {process: process.result(number) for process, number in numbers.items()}


def call_all(calls: Iterable[tuple[RemoteProcess, AgentCall]]) -> dict[RemoteProcess, Any]:
    """Have the agents work at the same time, and return their results. Those that fail are left out."""
    numbers = {process: process.request(call) for process, call in calls}
    results = {}
    for process, number in numbers.items():
        with contextlib.suppress(AgentError):
            results[process] = process.result(number)
    return results
