"""The controller's handle on one rank: its process, its files and the messages that it has sent.

The controller holds these files for each rank:

- the channel, which carries messages in both directions;
- the parent-death pipe, whose closing kills the rank's process group;
- the stack pipe, to which faulthandler writes the rank's stacks after a crash or on request;
- the files that hold the rank's stdout and stderr.

If a launcher has started the rank, the relay holds the other ends of these files, and the rank's agent sends
its signals.

The supervisor takes a handle through ``open``, ``attach_process``, ``end`` and ``release``, in that order.
The last step may come much later than ``end``, because the rank's descendants can outlive it.

Runs in the controller.
"""

from __future__ import annotations

import contextlib
import math
import pickle
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from io import FileIO
from typing import TYPE_CHECKING

from .. import _system as system
from .._model.outcomes import STUCK_REASONS, RankRecord
from .._protocol.channel import BrokenChannel, Channel
from .._protocol.messages import (
    Finalizing,
    FinalizingMpi,
    JobDone,
    JobResult,
    LikelyResult,
    Reply,
    Request,
    StageChanged,
    StopReply,
    Unhandled,
    WrongMpiWorld,
)
from .._protocol.remote_errors import RemoteError
from .._protocol.stacks import format_stacks
from .._system import private_fds
from .._system.children import ChildFiles, Process
from .._system.signal_names import SIGKILL
from .._util.callbacks import noop
from .._util.unpatched import os
from .child_monitor import ChildMonitor
from .output import LiveOutput, Stream

if TYPE_CHECKING:
    from .launchers.remote_process import RemoteProcess

# The wait for a killed rank ends after this many seconds, because SIGKILL does not end a process that is
# stuck in a device driver.
_EXIT_TIMEOUT = 5.0


class RankHandle:
    """One rank, for the duration of one job. A persistent rank gets a new handle for each job."""

    def __init__(self, index: int, live_output: LiveOutput) -> None:
        self.record = RankRecord(index, system.now())
        self.stdout = Stream("stdout", index, live_output)
        self.stderr = Stream("stderr", index, live_output)
        self.messages: list[object] = []  # the messages for which the supervisor has no listener
        self.tag = 0  # the process tag, which the rank's descendants carry too
        # This is the time just before the process was created. For a persistent rank, that may be long before
        # the job in `record` started.
        self.process_started_at = -math.inf
        self.leaks: list[str] = []  # descriptions of the descendants that the harness has had to kill
        self.unhandled: list[Unhandled] = []  # the exceptions that have not been reported yet
        self.children: ChildMonitor | None = None  # A command has none.
        self.was_signalled = False  # The user has sent the rank a signal.
        self.is_job_done = False  # The rank has sent JobDone.
        self.is_finalizing = False  # The rank has sent Finalizing.
        self.is_finalizing_mpi = False  # The rank has sent FinalizingMpi.
        self.remote: RemoteProcess | None = None  # This is the same as `process` for a launcher's rank.
        self.launcher_problem: str | None = None  # what the launcher did wrong, if this was its last rank
        self.when_ended: Callable[[RankRecord], object] = noop  # `end` calls this with the record.
        self.process: Process | None = None
        self.channel: Channel | None = None
        self.hung_up_at = -math.inf  # when the controller saw the channel close
        self.stacks: FileIO | None = None  # the read end of the stack pipe
        self.likely_result: JobResult | None = None  # The result from a `LikelyResult` message.
        self.stop_reply: StopReply | None = None
        # The supervisor calls this next step of the stop routine at the time `stop_step_at`.
        self.stop_step: Callable[[RankHandle], None] | None = None
        self.stop_step_at = math.inf
        self._parent_death_pipe: tuple[FileIO, ...] = ()  # the read end and the write end
        # The controller closes its copies of the rank's files as soon as the process has them.
        self._child_ends: list[private_fds.Closable] = []
        self._stack_dump = b""  # everything that has arrived on the stack pipe
        self._live_output = live_output

    @property
    def running(self) -> bool:
        return self.record.ended_at is None

    @property
    def holds_files(self) -> bool:
        """Whether the handle has been opened and not released, so the rank or a descendant may be alive."""
        return bool(self._parent_death_pipe)

    def open(self, tag: int) -> ChildFiles:
        """Create the rank's files, and return the ends that its process needs.

        This is the first step of starting a rank. Call ``attach_process`` next, or ``abandon`` if the process
        cannot be created.
        """
        self.record.started_at = self.process_started_at = system.now()
        self.tag = tag
        # Each file is stored as soon as it exists, so that `abandon` can close it if a later one fails.
        controller_end, channel = private_fds.private_pair(system.pipes.DuplexPipe.pair)
        self._child_ends.append(channel)
        self.channel = Channel(controller_end)
        self._parent_death_pipe = private_fds.pipe()
        parent_death_pipe = self._parent_death_pipe[0]
        self.stacks, stacks = private_fds.pipe()
        self._child_ends.append(stacks)
        # A crashing rank must not block on a full pipe while it writes its stacks.
        system.pipes.never_wait(self.stacks, stacks)
        stdout = self.stdout.open()
        self._child_ends.append(stdout)
        stderr = self.stderr.open()
        self._child_ends.append(stderr)
        return ChildFiles(channel, parent_death_pipe, stacks, stdout, stderr)

    def attach_process(self) -> None:
        """Finish starting the rank, once ``process`` has been set. From here on it counts as running."""
        assert self.process is not None
        assert self.channel is not None
        self.record.pid = self.channel.pipe.peer = self.process.pid
        self.record.ended_at = None
        if self.remote is None:
            system.signalling.add_started(self.process.pid, leads_group=True)
            system.processes.arm_parent_death_pipe(self._parent_death_pipe, self.process.pid)
        private_fds.close(*self._child_ends)
        if self.record.is_command:  # A command sends no messages.
            private_fds.close(self.channel)
            self.channel = None

    def set_remote(self, remote: RemoteProcess) -> None:
        """Record that the rank runs under an agent. Its pid must then never be used on this machine."""
        self.remote = remote
        self.record.host = remote.place.host
        self.record.launcher_report = remote.job.report

    def adopt(self, process: Process) -> None:
        """Take a process that other code has started. Like a command, it has no channel."""
        self.process = process
        self.record.pid = process.pid
        self.record.is_command = True
        self.record.ended_at = None

    def abandon(self) -> None:
        """Close the files of a rank whose process could not be created, and record it as ended."""
        private_fds.close(*self._child_ends)
        self.end(None, system.now())
        self.release()

    def watched_files(self) -> list[Channel | FileIO]:
        """Return the files that the supervisor must wait on for this rank."""
        files = (self.channel, self.stacks, self.process.sentinel if self.process else None)
        return [file for file in files if file is not None]

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        """Send a message to the rank. If it has died, do nothing: the supervisor notices that by itself."""
        if self.channel is not None:
            with contextlib.suppress(ConnectionError):
                self.channel.send(message, fds)

    def reply(self, request: Request, value: object, fds: Sequence[int] = ()) -> None:
        self.send(Reply(request.serial, value), fds)

    def signal(self, number: int) -> None:
        """Send a signal to the rank's process, if it is running."""
        if self.running and self.remote is not None:
            self.remote.signal(number)
        elif self.running and self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                system.signalling.send_signal(self.process.pid, number)

    def signal_process_group(self, number: int) -> None:
        """Send a signal to every process that is left in the rank's process group."""
        pid = self.record.pid
        if pid is None or not self.holds_files:
            return
        if self.running or self.remote is not None or system.processes.group_has_members(pid):
            if self.children is not None:
                self.children.record_signal_to_all()
            if self.remote is not None:
                self.remote.signal_group(number)
                return
            with contextlib.suppress(ProcessLookupError):
                system.signalling.send_signal(pid, number, to_group=True)

    def send_request_signal(self, number: int) -> None:
        """Send a signal that the rank is meant to handle.

        On a system without signals, this delivers the request through the parent-death pipe. ``signal`` could
        only terminate the process there.
        """
        if self.remote is not None:
            self.signal(number)
        elif self.running and self.process is not None and self.holds_files:
            with contextlib.suppress(ProcessLookupError):
                system.signals.request(self.process.pid, self._parent_death_pipe[1], number)

    def read_messages(self, take_message: Callable[[RankHandle, object], None]) -> bool:
        """Read the messages that have arrived. Return False if the channel has closed or is broken.

        The handle deals with messages about the rank's progress, and passes the others to ``take_message``.
        Reading stops at ``JobDone``, because anything after it belongs to the next job.
        """
        assert self.channel is not None
        try:
            while not self.is_job_done:
                received = self.channel.receive(wait=False)
                if received is None:
                    break
                message, fds = received
                self._handle_message(message, fds, take_message)
        except BrokenChannel as error:
            self.record.fault = f"its channel to the harness is broken ({error})"
            return False
        except EOFError:
            return False
        return True

    def _handle_message(
        self, message: object, fds: list[int], take_message: Callable[[RankHandle, object], None]
    ) -> None:
        record = self.record
        clock_offset = 0 if self.remote is None else self.remote.clock_offset
        if isinstance(message, StageChanged):
            record.enter(message.stage, message.at + clock_offset)
        elif isinstance(message, LikelyResult):
            self.likely_result = replace(message.result, at=message.result.at + clock_offset)
        elif isinstance(message, JobResult):
            self.likely_result = None
            if record.result is not None and message.kind in ("returned", "interrupted"):
                # The likely result stays, because it has stopped the peers. An interrupted rank now dies of
                # the stop signal, as if the harness had sent that.
                if message.kind == "interrupted":
                    record.signals.add(-message.exit_code)
                return
            record.result = replace(message, value=None, at=message.at + clock_offset)
            try:
                record.value = None if message.value is None else pickle.loads(message.value)
            except Exception as error:
                failure = pickle.UnpicklingError(f"the rank's result cannot be rebuilt: {error!r}")
                remote = RemoteError.capture(failure)
                record.result = JobResult("raised", "exit", record.result.at, message.exit_code, error=remote)
        elif isinstance(message, StopReply):
            self.stop_reply = message
        elif isinstance(message, Unhandled):
            self.unhandled.append(message)
        elif isinstance(message, Finalizing):
            self.is_finalizing = True
        elif isinstance(message, FinalizingMpi):
            self.is_finalizing_mpi = True
        elif isinstance(message, JobDone):
            self.is_job_done = True
            record.has_finalized_mpi = message.has_finalized_mpi
        elif isinstance(message, WrongMpiWorld):
            record.fault = message.text
            record.is_in_wrong_mpi_world = True
        else:
            if isinstance(message, Request):
                message.files.extend(private_fds.adopt(FileIO(fd)) for fd in fds)
            take_message(self, message)

    def read_stacks(self) -> bool:
        """Read what has arrived on the stack pipe. Return False if the pipe has closed.

        A command has no Python stacks. Its prelude script reports its progress on this pipe instead.
        """
        assert self.stacks is not None
        while data := self.stacks.read(1 << 16):
            if not self.record.is_command:
                self._stack_dump += data
            elif data.startswith(b"?"):
                self.record.fault = f"after its prelude there is no program {os.fsdecode(data[1:])!r} to run"
            else:  # The prelude has finished, and the program is about to run.
                self.record.enter("body", system.now())
        # The pipe does not block: a read gives None if it is empty, and b"" if it has closed.
        return data is None

    def pass_to_next_job(self) -> RankHandle:
        """End this handle, and return a new one that owns the process. Call this after ``JobDone``.

        The rank is recorded as if it had exited with the code in its result. Timeouts, verdicts and reports
        therefore work in the same way for persistent ranks as for others.
        """
        assert self.record.result is not None
        successor = RankHandle(self.record.rank, self._live_output)
        successor.stdout.follow(self.stdout)
        successor.stderr.follow(self.stderr)
        successor.record.pid = self.record.pid
        successor.tag = self.tag
        successor.process_started_at = self.process_started_at
        successor.process = self.process
        successor.channel = self.channel
        successor.stacks = self.stacks
        successor.children = self.children
        successor._parent_death_pipe = self._parent_death_pipe
        if self.remote is not None:
            successor.set_remote(self.remote)
        # Drop these references first, or `end` and `release` would close the files and kill the process.
        self._parent_death_pipe = ()
        self.process = self.channel = self.stacks = self.children = None
        self.end(self.record.result.exit_code, system.now())
        self.release()
        return successor

    def has_died(self) -> bool:
        """Return whether an idle rank has died. No supervisor watches it, so its record does not say."""
        assert self.process is not None
        sentinel = self.process.sentinel
        if self.channel is None or self.channel.pipe.has_hung_up():
            return True
        return sentinel is not None and system.pipes.is_readable(sentinel)

    def end(self, exit_code: int | None, at: float) -> None:
        """Record that the rank has ended, and close its channel, its stack pipe and its process handle.

        ``exit_code`` is None if the rank was lost or never had a process.
        """
        # On Windows, abort() gives an ordinary exit code. Only faulthandler's dump shows that it was an
        # abort.
        if exit_code and exit_code == system.processes.ABORT_CODE and b"error: Aborted" in self._stack_dump:
            exit_code = -signal.SIGABRT
        record = self.record
        # MPI_Finalize waits for all ranks, so the harness kills a finished rank whose peer will never call
        # it. Such a rank keeps the exit code that it has announced.
        was_waiting_for_peers = self.is_finalizing_mpi and record.stop_reason not in STUCK_REASONS
        was_killed_by_harness = exit_code is not None and -exit_code in record.signals
        if was_waiting_for_peers and was_killed_by_harness and record.result is not None:
            exit_code = record.result.exit_code
        if self.remote is not None and record.fault and "called MPI_Abort" in self.stderr.tail():
            # The engine has ended all ranks at once, so only this message shows which of them is the cause.
            record.fault = f"it called MPI_Abort, and {record.fault}"
            record.first_sign_at = record.entered_at
        record.exit_code, record.ended_at = exit_code, at
        if self.process is not None and self.remote is None:
            system.signalling.forget_started(self.process.pid)
        if self._stack_dump:
            self.record.stacks = format_stacks(self._stack_dump.decode("ascii", "replace"))
        if exit_code != 0 and self.stderr.is_on_a_full_disk():
            self.record.full_disk_folder = (
                os.path.dirname(self.stderr.path) if self.stderr.path else system.temporary_folders.own()
            )
        self.when_ended(self.record)
        self.stop_step = None
        self.stop_step_at = math.inf
        private_fds.close(self.channel, self.stacks, self.process)
        self.channel = self.stacks = None

    def kill_through_parent_death_pipe(self) -> None:
        """Kill a local rank, and wait for it. Unlike a signal, this is safe if its pid has been reused."""
        if self.holds_files and self.remote is None and self.record.pid is not None:
            private_fds.close(self._parent_death_pipe[1])
            system.processes.await_exit(self.record.pid, _EXIT_TIMEOUT)

    def release(self) -> None:
        """Kill what is left of an ended rank's process group, and close its remaining files."""
        had_process = self.holds_files and self.record.pid is not None
        if had_process and self.remote is None:
            assert self.record.pid is not None
            # Closing the parent-death pipe kills the group. Send a signal only where that does not work.
            if system.processes.release_group(self.record.pid):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    system.signalling.send_signal(self.record.pid, SIGKILL, to_group=True)
            system.signalling.forget_group(self.record.pid)
        private_fds.close(*self._parent_death_pipe)
        self._parent_death_pipe = ()
        if self.children is not None:
            self.children.remove_folder()
            self.children = None
        self.stdout.release()
        self.stderr.release()
        if had_process and self.remote is not None:
            self.launcher_problem = self.remote.job.release(self.remote)
