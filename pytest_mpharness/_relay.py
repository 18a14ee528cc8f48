"""The main loop of the relay, which a controller starts for each group that has the option ``launcher``.

The relay runs the launcher, accepts the connections of the agents that the launcher starts, and joins each
agent to the files that the controller has opened for its rank. To the supervisor, a remote rank therefore
looks like a local one.

It is a process of its own because the controller has no threads, and may be busy or suspended for any length
of time. The relay keeps answering the agents meanwhile. It also deals with any other client that connects to
its port, so that such a client costs the controller nothing.

Runs in: the relay.
May import: ``_util``, ``_system`` and ``_protocol``.
"""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import contextlib
import errno
import json
import os
import pickle
import resource
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from io import FileIO
from multiprocessing import AuthenticationError
from queue import SimpleQueue
from typing import NoReturn

from . import _system as system
from ._protocol import tunnel
from ._protocol.channel import Channel
from ._protocol.launcher_messages import (
    SECRET_VARIABLES,
    STOP_MARK,
    AgentConnected,
    AgentInfo,
    AttachAgent,
    AttachRank,
    Ending,
    Finish,
    LauncherEnded,
    RunLauncher,
)
from ._protocol.network import NetworkConnection, NetworkError
from ._protocol.tunnel import Kind, Sink
from ._system import children, process_tags
from ._system.children import ChildFiles
from ._system.signal_names import describe_exit

# Besides one for each agent, this many connections may be authenticating at once. Beyond that the oldest is
# dropped, so that clients which connect and stay silent cannot keep an agent out.
_SPARE_HANDSHAKES = 200
# After the launcher's end, agents have this many seconds to send their ranks' output, which may give the
# cause.
_LAST_OUTPUT_TIMEOUT = 2.0
_STOP_TIMEOUT = 2.0  # A launcher has this many seconds to exit after SIGTERM.


def main() -> NoReturn:
    """Serve the controller until it sends ``Finish`` or dies. The arguments are two of its descriptors."""
    channel_fd, listener_fd = (system.processes.inherit(int(number)) for number in sys.argv[2:])
    children.reset_signals()
    system.signalling.set_controller(os.getppid())
    channel = Channel(system.pipes.DuplexPipe(channel_fd))
    with contextlib.suppress(EOFError):
        received = channel.receive(wait=True)
        assert received is not None
        assert isinstance(received[0], RunLauncher)
        _Relay(channel, received[0]).run(socket.socket(fileno=listener_fd))
    os._exit(0)


def _start_thread(function: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


class _Relay:
    """Runs the launcher, and admits its agents."""

    def __init__(self, channel: Channel, launch: RunLauncher) -> None:
        self._channel = channel
        self._launch = launch
        self._lock = threading.RLock()  # This guards the channel and the attributes below.
        self._handshakes: list[NetworkConnection] = []
        self._agents: list[_AgentConnection] = []
        self._is_finishing = False
        self._has_stopped_launcher = False

    def run(self, listener: socket.socket) -> None:
        """Start the launcher, serve until the launch is over, and stop the launcher if it does not exit."""
        # The controller has also tagged this process, to cover its start-up. But setting another process's
        # resource limit can fail, and the launcher must inherit the tag in any case.
        process_tags.tag_self(self._launch.tag)
        try:
            launcher = subprocess.Popen(
                self._launch.argv, env=self._launch.environ, cwd=self._launch.cwd, preexec_fn=os.setpgrp
            )
        except OSError as error:
            self._send_to_controller(LauncherEnded(127, error=error.strerror or str(error)))
            return
        system.signalling.add_started(launcher.pid, leads_group=True)
        # Each rank takes seven descriptors, so raise the limit. Do that only now, so that the launcher keeps
        # the user's limit.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        waiter = _start_thread(self._wait_for_launcher, launcher)
        _start_thread(self._accept, listener)
        seconds = self._serve_controller()
        with self._lock:
            self._is_finishing = True
            for agent in self._agents:
                agent.disconnect("the launch is over")
                agent.has_rank_ended.set()
        waiter.join(seconds)
        if waiter.is_alive():
            # SIGTERM lets an engine cancel its job. The controller kills whatever is left afterwards.
            self._has_stopped_launcher = True
            print(STOP_MARK, file=sys.stderr, flush=True)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                system.signalling.send_signal(launcher.pid, signal.SIGTERM, to_group=True)
            waiter.join(_STOP_TIMEOUT)

    def _serve_controller(self) -> float:
        """Attach agents until the launch is over, and return the seconds that the launcher has to exit."""
        with contextlib.suppress(EOFError):
            while True:
                received = self._channel.receive(wait=True)
                assert received is not None
                message, fds = received
                if isinstance(message, Finish):
                    return message.seconds
                if isinstance(message, AttachAgent):
                    self._agents[message.number].attach(fds)
                elif isinstance(message, AttachRank):
                    self._agents[message.number].attach_rank(ChildFiles.from_fds(fds))
        return 0

    def _send_to_controller(self, message: object) -> None:
        with self._lock, contextlib.suppress(ConnectionError):
            self._channel.send(message)

    def _wait_for_launcher(self, launcher: subprocess.Popen[bytes]) -> None:
        """Report the launcher's exit to the controller, and then disconnect the agents."""
        code = launcher.wait()
        with self._lock:
            agents = [] if self._is_finishing else list(self._agents)
            for agent in agents:
                agent.reason = agent.reason or f"the launcher {describe_exit(code)}"
            self._is_finishing = True
            self._send_to_controller(LauncherEnded(code, self._has_stopped_launcher))
        give_up_at = system.now() + _LAST_OUTPUT_TIMEOUT
        for agent in agents:
            agent.has_rank_ended.wait(max(0, give_up_at - system.now()))
            agent.disconnect("")

    def _accept(self, listener: socket.socket) -> None:
        """Accept connections forever, and authenticate each in a thread of its own."""
        listener.setblocking(True)
        while True:
            try:
                sock, _ = listener.accept()
                with sock:  # The connection takes the descriptor over, unless the client has already gone.
                    connection = NetworkConnection(sock)
                with self._lock:
                    self._handshakes.append(connection)
                    is_full = len(self._handshakes) > self._launch.nprocs + _SPARE_HANDSHAKES
                _start_thread(self._admit, connection)
            except (OSError, RuntimeError) as error:
                if getattr(error, "errno", None) in (errno.ENOTCONN, errno.ECONNABORTED, errno.EINVAL):
                    continue
                is_full = True  # A flood has used up the descriptors or the threads.
                time.sleep(system.TICK)
            with self._lock:
                if is_full and self._handshakes:
                    self._handshakes.pop(0).shut_down()

    def _admit(self, connection: NetworkConnection) -> None:
        """Serve the connection if it comes from an agent, and otherwise drop it."""
        try:
            connection.authenticate(self._launch.environ[SECRET_VARIABLES[0]].encode(), is_relay=True)
            _, hello = connection.receive()
        except (AuthenticationError, NetworkError):
            connection.shut_down()
            hello = b""
        with self._lock:
            if connection not in self._handshakes:
                return  # `_accept` has dropped it as the oldest. An agent then connects again.
            self._handshakes.remove(connection)
            if not hello:
                return
            connection.send(Kind.HELLO)
            fields = json.loads(hello)  # Another version of the harness may send other fields.
            agent = _AgentConnection(connection)
            self._agents.append(agent)
            self._send_to_controller(AgentConnected(AgentInfo(*map(fields.get, AgentInfo._fields))))
            if self._is_finishing:
                agent.disconnect("the launcher has ended")
        agent.receive()


class _AgentConnection:
    """Joins one agent to the controller's files for its rank."""

    def __init__(self, connection: NetworkConnection) -> None:
        self._connection = connection
        self.reason = ""  # why the relay disconnects the agent
        self.has_rank_ended = threading.Event()
        self._sinks: dict[int, Sink] = {}
        self._is_attached = threading.Event()
        self._rank_sinks: dict[int, Sink] = {}
        self._has_rank = threading.Event()
        for kind in (Kind.STDOUT, Kind.STDERR, Kind.STACKS, Kind.MESSAGES):
            self._sinks[kind] = partial(self._deliver_for_rank, kind)
        # Writing to the rank's channel blocks while the controller is not reading it, for example because it
        # is waiting for the agent's reply to a call. So those writes, and what must follow them, are queued.
        self._queue: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._ending_pipe: FileIO

    def attach(self, fds: Sequence[int]) -> None:
        """Take the descriptors of ``AttachAgent``, and start to pass on the controller's calls."""
        calls = Channel(system.pipes.DuplexPipe(fds[0]))
        self._ending_pipe = FileIO(fds[1], "w")
        self._sinks[Kind.CALLS] = tunnel.channel_sink(calls)
        self._sinks[Kind.ENDING] = self._queued(lambda data, _: self._report_ending(data))
        self._sinks[Kind.WAKE] = _wake_controller
        _start_thread(self._send_calls, calls)
        _start_thread(self._run_queue)
        self._is_attached.set()

    def attach_rank(self, files: ChildFiles) -> None:
        """Take the files of ``AttachRank``, and start to pass on the rank's messages and output."""
        files.parent_death_pipe.close()  # The agent has a pipe of its own for the rank.
        messages = Channel(files.channel)
        self._rank_sinks[Kind.STDOUT] = tunnel.file_sink(files.stdout)
        self._rank_sinks[Kind.STDERR] = tunnel.file_sink(files.stderr)
        self._rank_sinks[Kind.STACKS] = tunnel.file_sink(files.stacks)
        self._rank_sinks[Kind.MESSAGES] = self._queued(tunnel.channel_sink(messages))
        self._has_rank.set()
        _start_thread(tunnel.send_from, self._connection, {Kind.MESSAGES: messages})

    def receive(self) -> None:
        """Deliver what the agent sends. When the connection ends, report its rank as lost."""
        try:
            tunnel.receive_into(self._connection, self._sinks)
        except NetworkError as error:
            reason = f"its agent {error}"
        except Exception as error:
            reason = f"the relay has failed: {error!r}"
        self._connection.shut_down()
        # Record the reason now. Closing the channel below makes `_send_calls` offer a misleading one.
        self.reason = self.reason or reason
        ending = Ending(None, system.now(), self.reason)
        self.has_rank_ended.set()
        self._is_attached.wait()
        self._sinks[Kind.CALLS](b"", [])
        self._sinks[Kind.ENDING](pickle.dumps(ending), [])

    def disconnect(self, reason: str) -> None:
        """Close the connection, which makes the agent kill what is left of its rank, and exit."""
        self.reason = self.reason or reason
        self._connection.shut_down()

    def _send_calls(self, calls: Channel) -> None:
        """Pass on the controller's calls. It closes their channel when it stops waiting for a reply."""
        tunnel.send_from(self._connection, {Kind.CALLS: calls})
        self.disconnect("its agent is stuck, for example on a network file system")

    def _deliver_for_rank(self, kind: Kind, data: bytes, files: list[FileIO]) -> None:
        self._has_rank.wait()  # The controller's `StartRank` may have overtaken its `AttachRank`.
        self._rank_sinks[kind](data, files)

    def _report_ending(self, data: bytes) -> None:
        """Pass on the rank's first ending. The controller takes a readable pipe for the end of the rank."""
        if not self._ending_pipe.closed:
            ending = pickle.loads(data)
            with contextlib.suppress(BrokenPipeError), self._ending_pipe:
                self._ending_pipe.write(pickle.dumps(ending._replace(reason=self.reason or ending.reason)))
            self.has_rank_ended.set()

    def _queued(self, sink: Sink) -> Sink:
        return lambda data, files: self._queue.put(partial(sink, data, files))

    def _run_queue(self) -> None:
        while True:
            write = self._queue.get()
            write()


def _wake_controller(data: bytes, _: object) -> None:
    if data:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            system.signalling.send_signal(os.getppid(), system.signals.ALARM)
