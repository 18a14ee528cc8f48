"""The main loop of an agent, the process that a launcher starts for each rank.

The agent connects to the relay, starts the real rank as its child, and passes on the rank's messages, output
and stacks. The controller therefore learns each rank's exit status, where an engine reports only one for the
whole job. The agent stays until the whole group has ended, because an engine kills the other processes of a
job as soon as one has gone.

The process that the launcher has started forks the agent at once, and then only waits for it. Each of the two
kills the rank and its descendants if the other dies, and the agent also does so if it loses the relay.

Runs in: an agent.
May import: ``_util``, ``_system`` and ``_protocol``. The controller's calls load more on demand.
"""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import contextlib
import json
import os
import pickle
import select
import signal
import socket
import threading
import time
import traceback
from io import FileIO
from multiprocessing import AuthenticationError
from typing import NoReturn

from . import _system as system
from ._protocol import tunnel
from ._protocol.channel import Channel
from ._protocol.launcher_messages import SECRET_VARIABLES, AgentCall, AgentInfo, AgentReply, Ending, StartRank
from ._protocol.network import SILENCE_LIMIT, NetworkConnection, NetworkError
from ._protocol.tunnel import Kind
from ._system import checksums, children, leftovers, mpi_memory, process_tags
from ._system.children import Child, ChildFiles
from ._system.signal_names import SIGKILL, describe_exit
from ._util import unpatched

_CONNECT_TIMEOUT = 60  # An agent tries again for this many seconds if a busy relay drops its connection.
_REPORT_TIMEOUT = 2.0  # A killed rank's output has this many seconds to reach the relay.
_EXIT_TIMEOUT = 7.0  # An agent that has lost the relay has this many seconds to clean up.


def main(address: str, port: int) -> NoReturn:
    """Fork the agent, which connects to the relay at this address. The parent only waits for it."""
    children.reset_signals()
    # The variables hold the same secret, but the launcher may not have handed all of them on. Remove them
    # all, so that the rank does not inherit one, and keep a value that is not empty.
    secret = max([os.environ.pop(name, "") for name in SECRET_VARIABLES])
    if not secret:
        _give_up(
            f"the variable {SECRET_VARIABLES[0]} is not set. Make the launcher hand it on to its processes."
        )

    parent_end, agent_end = system.pipes.DuplexPipe.pair()
    pid = os.fork()
    if pid != 0:
        agent_end.close()
        _wait_for_agent(pid, Channel(parent_end))
    parent_end.close()
    os.setsid()  # An engine kills a whole process group, and the agent must survive that to clean up.
    _Agent(_connect(address, port, secret.encode()), Channel(agent_end)).run()


def _give_up(reason: str) -> NoReturn:
    print(f"mpharness: on {socket.gethostname()}, {reason}", file=sys.stderr, flush=True)
    os._exit(1)


def _wait_for_agent(pid: int, channel: Channel) -> NoReturn:
    """Wait until the agent has ended, clean up if it could not, and exit with its exit code."""
    start = None
    with contextlib.suppress(EOFError):
        while True:
            received = channel.receive(wait=True)
            assert received is not None
            start, _ = received
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code != 0 and isinstance(start, StartRank):
        sys.path += start.sys_path
        _clean_up(start)
    if code < 0:
        _give_up(f"the agent {describe_exit(code)}.")
    os._exit(code)


def _clean_up(start: StartRank) -> None:
    """Kill the rank and its descendants, and remove their files."""
    leftovers.kill_tagged({start.tag})
    mpi_memory.remove_listed(start.children_folder + mpi_memory.SUFFIX)
    if os.path.isdir(start.children_folder):
        unpatched.shutil.rmtree(start.children_folder, ignore_errors=True)


def _has_descendants(pid: int, tag: int) -> bool:
    """Return whether an ended rank has left a process, other than a helper that ends by itself."""
    has_group = system.processes.group_has_members(pid)
    if not (has_group or process_tags.in_use({tag})):
        return False
    from ._system import process_tree

    return not all(map(process_tree.is_helper, process_tree.members({tag}, {pid: tag} if has_group else {})))


def _connect(address: str, port: int, secret: bytes) -> NetworkConnection:
    """Return a connection that the relay has admitted, or exit with a message."""
    where = f"the controller at {address}, port {port}"
    give_up_at = system.now() + _CONNECT_TIMEOUT
    while True:
        try:
            connection = NetworkConnection(socket.create_connection((address, port), SILENCE_LIMIT))
            connection.authenticate(secret, is_relay=False)
            connection.send(Kind.HELLO, json.dumps(_own_info(connection)._asdict()).encode())
            connection.receive()
            return connection
        except AuthenticationError:
            _give_up(
                f"{where} has another secret. Make the launcher hand on {SECRET_VARIABLES[0]} unchanged."
            )
        except (NetworkError, ConnectionResetError) as error:
            if system.now() > give_up_at:
                _give_up(f"{where} does not admit the agent: {error}.")
        except OSError as error:
            _give_up(
                f"{where} cannot be reached: {error.strerror or error}. "
                "Set --mp-listen to an address of pytest's machine that this host can reach."
            )


def _own_info(connection: NetworkConnection) -> AgentInfo:
    return AgentInfo(
        socket.gethostname(),
        connection.own_address,
        connection.peer_address,
        os.getpid(),
        checksums.PYTHON,
        checksums.of_package(),
        system.temporary_folders.own(),
        dict(os.environ),
    )


class _Agent:
    """Runs the controller's requests and watches the rank. Two more threads run the tunnel."""

    def __init__(self, connection: NetworkConnection, parent: Channel) -> None:
        self._connection = connection
        self._parent = parent
        self._start: StartRank | None = None
        self._rank: Child | None = None  # This is None unless the rank is running.
        self._has_disconnected = threading.Event()
        self._disconnect_reason = ""  # the text of the NetworkError, once the connection has ended
        self._calls, tunnel_calls = map(Channel, system.pipes.DuplexPipe.pair())
        own_end, rank_end = system.pipes.DuplexPipe.pair()
        messages = Channel(own_end)
        self._pipes: dict[Kind, FileIO] = {}  # the write ends
        # The order of the sources is the order in which their data must arrive.
        self._sources: dict[Kind, Channel | FileIO] = {
            Kind.STDOUT: self._open_pipe(Kind.STDOUT),
            Kind.STDERR: self._open_pipe(Kind.STDERR),
            Kind.STACKS: self._open_pipe(Kind.STACKS),
            Kind.MESSAGES: messages,
            Kind.WAKE: self._open_pipe(Kind.WAKE),
            Kind.ENDING: self._open_pipe(Kind.ENDING),
            Kind.CALLS: tunnel_calls,
        }
        system.pipes.never_wait(self._pipes[Kind.STACKS], self._pipes[Kind.WAKE])
        system.pipes.widen(self._pipes[Kind.STACKS])
        self._parent_death_pipe = system.pipes.pipe()
        rank_pipes = (self._pipes[kind] for kind in (Kind.STACKS, Kind.STDOUT, Kind.STDERR))
        self._child_files = ChildFiles(rank_end, self._parent_death_pipe[0], *rank_pipes)
        self._sinks: dict[int, tunnel.Sink] = {
            Kind.CALLS: tunnel.channel_sink(tunnel_calls),
            Kind.MESSAGES: tunnel.channel_sink(messages),
        }

    def _open_pipe(self, kind: Kind) -> FileIO:
        """Create a pipe, store its write end in ``_pipes``, and return its read end for the tunnel."""
        read_end, self._pipes[kind] = system.pipes.pipe()
        system.pipes.never_wait(read_end)
        return read_end

    def run(self) -> NoReturn:
        """Serve the controller, and then kill whatever is left of the rank and exit."""
        # A rank signals its parent when it needs an answer from the controller. Pass that signal on.
        signal.signal(system.signals.ALARM, lambda *_: self._pipes[Kind.WAKE].write(b"!"))
        with system.signals.blocked(system.signals.ALL):
            threading.Thread(target=self._receive, daemon=True).start()
            threading.Thread(
                target=tunnel.send_from, args=(self._connection, self._sources), daemon=True
            ).start()
        try:
            has_lost_parent = self._serve()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        was_running = self._rank is not None
        if self._rank is not None:
            with contextlib.suppress(ProcessLookupError):
                system.signalling.send_signal(self._rank.pid, SIGKILL, to_group=True)
        if self._start is not None:
            _clean_up(self._start)
        if has_lost_parent:
            self._report(
                Ending(None, self._controller_time(), "the process that the launcher started was killed")
            )
            self._has_disconnected.wait(_REPORT_TIMEOUT)
        elif was_running:
            _give_up(f"the agent has killed its rank, because the controller {self._disconnect_reason}.")
        os._exit(0)

    def _receive(self) -> None:
        """Deliver what the relay sends. When the connection ends, make sure that the agent exits."""
        try:
            tunnel.receive_into(self._connection, self._sinks)
        except NetworkError as error:
            self._disconnect_reason = str(error)
        finally:
            self._sinks[Kind.CALLS](b"", [])
            self._has_disconnected.set()
            # The main thread now cleans up and exits. If it is stuck, leave that to the parent.
            time.sleep(_EXIT_TIMEOUT)
            os._exit(1)

    def _serve(self) -> bool:
        """Serve until the connection ends or the parent dies, and return whether the parent has died."""
        while True:
            poller = select.poll()
            sentinel = self._rank.sentinel if self._rank else None
            for file in (self._calls, self._parent, sentinel):
                if file is not None:
                    poller.register(file, select.POLLIN)
            poller.poll(1000 * system.TICK if self._rank and sentinel is None else None)
            self._reap_rank()
            if self._parent.pipe.has_news(0):
                return True
            try:
                while True:
                    received = self._calls.receive(wait=False)
                    if received is None:
                        break
                    self._handle(received[0])
            except EOFError:
                return False

    def _handle(self, request: object) -> None:
        """Carry out a ``StartRank`` or an ``AgentCall``, and send the reply if one is wanted."""
        value: object = None
        error_text = None
        try:
            if isinstance(request, StartRank):
                value = self._start_rank(request)
            else:
                assert isinstance(request, AgentCall)
                value = request.function(*request.args)
        except Exception as error:
            error_text = f"{type(error).__name__}: {error}"
        if getattr(request, "wants_reply", True):
            self._calls.send(AgentReply(value, error_text, self._connection.clock_offset))

    def _start_rank(self, start: StartRank) -> int:
        self._start = start
        self._parent.send(start)
        # The agent runs without site-packages, but looking for leaks or stacks needs psutil.
        sys.path += start.sys_path
        # MPI reaches its engine through this descriptor. The agent keeps its own copy open, so that the
        # engine does not see the rank's death and kill the other ranks.
        engine_fds = [int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else []
        open_fds = [fd for fd in engine_fds if system.exists(f"/dev/fd/{fd}") and os.get_inheritable(fd)]
        rank = self._rank = children.spawn(self._child_files, start.environ, start.cwd, start.flags, open_fds)
        system.signalling.add_started(rank.pid, leads_group=True)
        system.processes.arm_parent_death_pipe(self._parent_death_pipe, rank.pid)
        for file in self._child_files:
            if file not in self._parent_death_pipe:
                file.close()
        return rank.pid

    def _reap_rank(self) -> None:
        """If the rank has just ended, report how."""
        rank = self._rank
        code = None if rank is None else rank.poll()
        if rank is None or code is None:
            return
        assert self._start is not None
        ended_at = self._controller_time()
        self._rank = None
        system.signalling.forget_started(rank.pid)
        self._report(Ending(code, ended_at, may_have_leaked=_has_descendants(rank.pid, self._start.tag)))

    def _report(self, ending: Ending) -> None:
        self._pipes[Kind.ENDING].write(pickle.dumps(ending))

    def _controller_time(self) -> float:
        return system.now() + self._connection.clock_offset
