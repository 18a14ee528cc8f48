"""Runs one job of a launcher: starts the relay, waits for the agents, and ends the job after its last rank.

The job belongs to its ranks and not to a group, so persistent ranks keep it from one group to the next.
"""

from __future__ import annotations

import _socket as socket  # Tests and plugins patch `socket`, but not the C module behind it.
import contextlib
import math
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence

from ... import _host as host
from ... import _system as system
from ..._model.options import Options
from ..._protocol.channel import Channel
from ..._protocol.launcher_messages import (
    SECRET_VARIABLES,
    STOP_MARK,
    AgentConnected,
    AgentInfo,
    AttachAgent,
    AttachRank,
    Finish,
    LauncherEnded,
    RunLauncher,
    StartRank,
)
from ..._system import checksums, environment, leftovers, private_fds, process_tags
from ..._system.children import Child, ChildFiles, Lost
from ..._system.signal_names import SIGKILL, describe_exit
from ..._util import unpatched
from ..._util.unpatched import os
from .. import interrupts, watchdog
from ..output import Search, Stream
from . import host_tasks, placement
from .host_checks import check_hosts
from .remote_process import AgentError, RemoteProcess

__tracebackhide__ = True

# This code starts the relay. It removes the working directory from sys.path, and adds the package's folder.
_RELAY_BOOT = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from pytest_mpharness._relay import main; main()"
)
_AGENT_SCRIPT = os.path.join(os.path.dirname(__file__), "agent_script.py")
_ANY_ADDRESS = ("0.0.0.0", "::")

# A launcher has this many seconds to exit by itself once its agents have been told to exit. It gets less if
# an agent is lost or missing, because it may then wait for that agent forever.
_EXIT_TIMEOUT = 10.0
_EXIT_TIMEOUT_WITHOUT_AN_AGENT = 1.0
_RELAY_EXIT_TIMEOUT = 3.0  # The relay needs this many more seconds to stop a launcher that has not exited.
_SECONDS_BEFORE_NOTE = 2.0  # If the agents take longer to connect, the terminal summary gets a note.
_SECONDS_BEFORE_MESSAGE = 10.0  # If they take even longer, a message is printed while the wait goes on.
_OUTPUT_POLL_INTERVAL = 0.2
_OUTPUT_LINES = 40  # A report shows this many lines of the launcher's output.


class LauncherJob:
    """A running launcher, its relay, and the processes of its ranks.

    Attributes:
        processes: The processes in the order of their ranks, once ``wait_for_agents`` has returned.
        environ: The variables with which the launcher was started, without the secret.
    """

    def __init__(self, options: Options, environ: Mapping[str, str], cwd: str) -> None:
        assert options.launcher is not None
        self.processes: list[RemoteProcess] = []
        self._tag = watchdog.current.new_tag()
        # Remove the variables of any job in which pytest itself runs, or the agents would inherit them.
        engine_variables = dict.fromkeys([*placement.RANK_VARIABLES, *placement.SIZE_VARIABLES.values()])
        self.environ = environment.updated(environ, engine_variables)
        self._command = [part.replace("${nprocs}", str(options.nprocs)) for part in options.launcher]
        self._program = _find_program(self._command[0], self.environ)
        self._options = options
        self._cwd = cwd
        self._secret = os.urandom(32).hex()
        self._output = Stream("stderr", 0, "off")
        self._agents: list[AgentInfo] = []  # in the order in which they have connected
        self._agent_numbers: dict[RemoteProcess, int] = {}  # the position of each agent in that list
        self._unreleased: set[RemoteProcess] = set()  # the started ranks for which `release` is still due
        self._ending: LauncherEnded | None = None
        self._has_started = False
        self._master_port = 0
        self._listener: socket.socket | None = None
        self._channel: Channel | None = None
        self._relay: Child | None = None

    def start(self) -> None:
        """Start the relay, which starts the launcher. Call ``close`` if this or a later step raises.

        This method and ``wait_for_agents`` raise ValueError with the text for the user, or OSError.
        """
        address = host.current.listen_address()
        with interrupts.held(), contextlib.ExitStack() as stack:
            listener = self._listener = private_fds.private(lambda: _listen(address))
            own_end, relay_end = private_fds.private_pair(system.pipes.DuplexPipe.pair)
            stack.callback(private_fds.close, relay_end)
            self._channel = Channel(own_end)
            output = self._output.open()
            stack.callback(private_fds.close, output)
            python, _ = system.processes.python()
            environ = {**environment.for_helpers(), **process_tags.variables(self._tag)}
            with private_fds.handing_over(relay_end, listener, output):
                pid = system.processes.start(
                    [python, "-S", "-c", _RELAY_BOOT, system.PACKAGE_PARENT],
                    fds=[relay_end.fileno(), listener.fileno()],
                    stdin=unpatched.subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=environ,
                )
            system.signalling.add_started(pid, leads_group=False)
            process_tags.tag_process(pid, self._tag)
            self._relay = Child(pid)

        bound_address, port, *_ = listener.getsockname()
        agent_command = [python, "-S", _AGENT_SCRIPT, _address_for_agents(bound_address), str(port)]
        argv = [self._program, *self._command[1:], *agent_command]
        secrets = dict.fromkeys(SECRET_VARIABLES, self._secret)
        environ = {**self.environ, **process_tags.variables(self._tag), **secrets}
        self._send(RunLauncher(argv, environ, self._cwd, self._options.nprocs, self._tag))
        self._has_started = True

    def wait_for_agents(self, source_files: Sequence[str]) -> None:
        """Wait until each rank has an agent, fill ``processes``, and check that the hosts have the files."""
        self._wait_for_connections()
        order = placement.in_rank_order(self._agents)
        agents = placement.with_public_addresses([self._agents[number] for number in order])
        for number, agent, place in zip(order, agents, placement.places(agents), strict=True):
            process = RemoteProcess(self, agent, place)
            self.processes.append(process)
            self._agent_numbers[process] = number
            with interrupts.held(), contextlib.ExitStack() as stack:
                self._send(AttachAgent(number), process.open(stack))
        try:
            check_hosts(self.processes, self._cwd, source_files)
        except AgentError as error:
            raise ValueError(f"the hosts cannot be checked: {error}") from None

    def _wait_for_connections(self) -> None:
        """Wait until all agents have connected, but no longer than the group's timeout."""
        nprocs, timeout = self._options.nprocs, self._options.timeout
        package_checksum = checksums.of_package()
        # An engine need not end its job when one process fails to start, so look for that in its output.
        python = re.escape(system.processes.python()[0])
        start_errors = (
            f"mpharness: on |can't open file .*agent_script|{python}(: not found|: No such| .No such)"
        )
        failed_agents = Search(self._output, re.compile(start_errors))
        started_at = system.now()
        give_up_at = started_at + (timeout or math.inf)
        tell_user_at = started_at + _SECONDS_BEFORE_MESSAGE
        while len(self._agents) < nprocs:
            message = self._receive(min(give_up_at, system.now() + _OUTPUT_POLL_INTERVAL))
            started = f"{len(self._agents) or 'none'} of {nprocs} processes"
            if isinstance(message, AgentConnected):
                placement.check_software(message.info, checksums.PYTHON, package_checksum)
                placement.check_size(message.info, nprocs)
            elif self._ending is not None and self._ending.error:
                raise ValueError(
                    f"the launcher {self._program!r} cannot be run: {self._ending.error}. "
                    "Install it, or give its full path."
                )
            elif failed_agents.find():
                raise ValueError(
                    "the launcher could not start one of its processes, and its output says why. Every host "
                    "needs the same Python and the same version of this package, at the same paths."
                )
            elif self._ending is not None:
                raise ValueError(
                    f"the launcher {describe_exit(self._ending.exit_code)} when {started} had reached the "
                    "controller. It must run the command that the harness appends, once for each rank, and "
                    "wait for it."
                )
            elif self._channel is None:
                raise ValueError("the relay, which runs the launcher, has died.")
            elif system.now() >= give_up_at:
                raise ValueError(
                    f"the launcher has started {started} within the timeout of {timeout:g} s. If it is "
                    "waiting in a scheduler's queue, raise the timeout, or run pytest inside an allocation."
                )
            elif system.now() >= tell_user_at:
                tell_user_at = math.inf
                self._tell_user_of_wait(started)
        if system.now() > started_at + _SECONDS_BEFORE_NOTE:
            host.current.note(
                f"{self._command[0]} has taken more than {_SECONDS_BEFORE_NOTE:g} s to start the "
                "processes of a launch, as it does in a scheduler's queue. That wait is not part of the "
                "ranks' timeout. --mp-durations shows it for each group."
            )

    def start_ranks(
        self, starts: Mapping[int, StartRank], all_files: Sequence[ChildFiles]
    ) -> Iterator[RemoteProcess]:
        """Have the agents start these ranks, and yield the processes."""
        requests = {}
        for (rank, start), files in zip(starts.items(), all_files, strict=False):
            process = self.processes[rank]
            self._send(AttachRank(self._agent_numbers[process]), files.fds())
            process.tag = start.tag
            requests[process] = process.request(start)
        for process, request in requests.items():
            process.pid = process.result(request)
            self._unreleased.add(process)
            yield process

    def reserve_port(self) -> int:
        """Reserve a port on the host of rank 0, where servers usually run. Raise OSError."""
        port: int = self.processes[0].call(host_tasks.reserve_port)
        return port

    def master_port(self) -> int:
        """Return the port for torchrun's ``MASTER_PORT``, which is the same throughout the job."""
        self._master_port = self._master_port or self.reserve_port()
        return self._master_port

    def release(self, process: RemoteProcess) -> str | None:
        """Forget a rank that has ended. After the last one, end the job and return its problem, if any."""
        self._unreleased.discard(process)
        if self._unreleased:
            return None
        have_succeeded = all(each.ending and each.ending.exit_code == 0 for each in self.processes)
        lost = [each for each in self.processes if each.is_lost()]
        self.close(_EXIT_TIMEOUT_WITHOUT_AN_AGENT if lost else _EXIT_TIMEOUT)
        ending = self._ending
        if len(self._agents) > self._options.nprocs:
            problem = placement.describe_wrong_size(len(self._agents), self._options.nprocs)
        elif have_succeeded and lost:
            problem = f"the agent on {lost[0].place.host} was lost before it had checked its rank's children."
        elif (
            have_succeeded
            and not self._options.expect
            and ending
            and ending.exit_code
            and not ending.was_stopped
        ):
            # An engine also fails if a rank has left MPI early, which an expectation may have asked for.
            problem = f"the launcher {describe_exit(ending.exit_code)} after all ranks had succeeded."
        else:
            return None
        return f"{problem}\n\n{self.report()}"

    def report(self) -> str:
        """Return the launcher's command, how it has ended and the end of its output."""
        ending = self._ending
        if not self._has_started or (ending and ending.error):
            return f"The launcher was `{shlex.join(self._command)}`, and has not run."
        how = f", which {describe_exit(ending.exit_code)}" if ending and not ending.was_stopped else ""
        output = self._last_lines(_OUTPUT_LINES)
        text = f"The launcher was `{shlex.join(self._command)}`{how}."
        return f"{text} Its output ends:\n{output}" if output else f"{text} It has printed nothing."

    def close_unless_ranks_run(self) -> None:
        """End a job whose start has failed. If some ranks did start, releasing the last of them does that."""
        if not self._unreleased:
            self.close(_EXIT_TIMEOUT_WITHOUT_AN_AGENT if self._agents else 0)

    def close(self, seconds: float) -> None:
        """Give the launcher ``seconds`` to exit, stop it, and kill what it has left on this machine."""
        try:
            if not interrupts.must_force_kill():
                self._send(Finish(seconds))
                give_up_at = system.now() + seconds + _RELAY_EXIT_TIMEOUT
                while self._channel is not None and system.now() < give_up_at:
                    self._receive(give_up_at)
        finally:
            for process in self.processes:
                process.close_all()
            private_fds.close(self._channel, self._listener)
            self._channel = self._listener = None
            self._kill_relay()
            self._output.shrink()

    def _kill_relay(self) -> None:
        relay, self._relay = self._relay, None
        if relay is None:
            return
        with contextlib.suppress(Lost, ProcessLookupError):
            if relay.poll() is None:
                system.signalling.send_signal(relay.pid, SIGKILL)
                while relay.poll() is None:
                    system.processes.await_exit(relay.pid, system.TICK)
        system.signalling.forget_started(relay.pid)
        relay.close()
        # The ranks' tags are included, in case both processes of an agent on this machine have been killed.
        leftovers.kill_tagged({self._tag, *(process.tag for process in self.processes if process.tag)})

    def _send(self, message: object, fds: Sequence[int] = ()) -> None:
        if self._channel is not None:
            with contextlib.suppress(ConnectionError):
                self._channel.send(message, fds)

    def _receive(self, until: float) -> object:
        """Record and return the relay's next message, or None if ``until`` passes or the relay is gone."""
        while self._channel is not None:
            try:
                received = self._channel.receive(wait=False)
            except EOFError:
                private_fds.close(self._channel)
                self._channel = None
                break
            if received is not None:
                message, _ = received
                if isinstance(message, AgentConnected):
                    self._agents.append(message.info)
                elif isinstance(message, LauncherEnded):
                    self._ending = message
                return message
            if system.now() >= until:
                break
            self._channel.pipe.has_news(max(0, min(until - system.now(), system.LONGEST_WAIT)))
        return None

    def _last_lines(self, count: int) -> str:
        """Return the last lines that the launcher has printed before the harness stopped it."""
        # Hide the secret, because an engine in verbose mode prints its environment.
        text = self._output.excerpt().replace(self._secret, "<secret>").partition(STOP_MARK)[0]
        return "\n".join(text.strip("\n").splitlines()[-count:])

    def _tell_user_of_wait(self, started: str) -> None:
        last_line = self._last_lines(1)
        quote = f" It says: {last_line}" if last_line else ""
        text = f"{self._command[0]} has started {started} so far, and may be waiting in a queue.{quote}"
        with host.current.own_streams():
            print(f"\nmpharness: {text}", file=sys.stderr)


def _listen(address: str) -> socket.socket:
    """Return a socket that listens on a free port at the address. Raise ValueError if that fails."""
    listener = None
    try:
        candidates = socket.getaddrinfo(address, 0, 0, socket.SOCK_STREAM)
        # Prefer IPv4, if the name has addresses of both families.
        family, _, _, _, socket_address = min(candidates, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.socket(family)
        listener.bind(socket_address)
        listener.listen(socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        private_fds.close(listener)
        raise ValueError(
            f"--mp-listen={address}: pytest cannot listen there: {getattr(error, 'strerror', error)}. "
            "Give an address of this machine."
        ) from None
    return listener


def _address_for_agents(address: str) -> str:
    """Return the name by which agents reach a socket that is bound to this address."""
    return socket.gethostname() if address in _ANY_ADDRESS else address


def _find_program(program: str, environ: Mapping[str, str]) -> str:
    """Return the path of the launcher's program.

    A relative path is resolved from the project's folder, since a test may have changed the working
    directory. A bare name is looked up on the PATH, and then beside Python, where pip installs an engine.
    """
    if os.sep in program:
        return os.path.abspath(os.path.join(host.current.project_root(), program))
    folders = [environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]
    return unpatched.shutil.which(program, path=os.pathsep.join(folders)) or program
