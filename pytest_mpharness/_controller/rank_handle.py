"""The controller's side of one rank: its process, its files and what it has said."""

from __future__ import annotations

import contextlib
import math
import pickle
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from io import FileIO

from .. import _system as system
from .._model.outcomes import RankRecord
from .._protocol.channel import BrokenChannel, Channel
from .._protocol.messages import (
    Finalizing,
    JobDone,
    JobResult,
    Reply,
    Request,
    StageChanged,
    StopReply,
    Unhandled,
)
from .._protocol.remote_errors import RemoteError
from .._protocol.stacks import format_stacks
from .._system import private_fds
from .._system.children import ChildFiles, Process
from .._system.signal_names import SIGKILL
from .._util.callbacks import noop
from .._util.unpatched import os
from .output import LiveOutput, Stream


class RankHandle:
    def __init__(self, index: int, live_output: LiveOutput) -> None:
        self.record = RankRecord(index, system.now())
        self.stdout = Stream("stdout", index, live_output)
        self.stderr = Stream("stderr", index, live_output)
        self.messages: list[object] = []  # messages for the supervisor's client that no listener takes
        self.tag = 0  # which its descendants wear too
        self.process_started_at = -math.inf  # just before its process, which may have served earlier turns
        self.leaks: list[str] = []  # the descendants that the harness has had to kill
        self.unhandled: list[Unhandled] = []  # until they have been reported
        self.was_signalled = False  # by the user
        self.is_job_done = False
        self.is_finalizing = False
        self.when_ended: Callable[[RankRecord], object] = noop
        self.process: Process | None = None
        self.channel: Channel | None = None
        self.hung_up_at = -math.inf
        self.stacks: FileIO | None = None
        self.stop_reply: StopReply | None = None
        # The next step of the stop routine, and its time.
        self.step: Callable[[RankHandle], None] | None = None
        self.due = math.inf
        self._parent_death_pipe: tuple[FileIO, ...] = ()
        self._theirs: list[private_fds.Closable] = []  # until its process has them
        self._dump = b""
        self._live_output = live_output

    @property
    def running(self) -> bool:
        return self.record.ended_at is None

    @property
    def holds_files(self) -> bool:
        """From its start for as long as it, or a descendant, may live."""
        return bool(self._parent_death_pipe)

    def open(self, tag: int) -> ChildFiles:
        """The first step of its start. If it gets no process, call ``abandon``."""
        self.record.started_at = self.process_started_at = system.now()
        self.tag = tag
        theirs = self._theirs
        ours, channel = private_fds.private_pair(system.pipes.DuplexPipe.pair)
        theirs.append(channel)
        self.channel = Channel(ours)
        self._parent_death_pipe = parent_death_pipe, _ = private_fds.pipe()
        self.stacks, stacks = private_fds.pipe()
        theirs.append(stacks)
        system.pipes.never_wait(self.stacks, stacks)  # a crash must not wait for a reader
        theirs.append(stdout := self.stdout.open())
        theirs.append(stderr := self.stderr.open())
        return ChildFiles(channel, parent_death_pipe, stacks, stdout, stderr)

    def attach_process(self) -> None:
        """The last step, once it has its ``process``."""
        assert self.process is not None
        assert self.channel is not None
        system.signalling.add_started(self.process.pid, leads_group=True)
        self.record.pid = self.channel.pipe.peer = self.process.pid
        self.record.ended_at = None
        system.processes.arm_parent_death_pipe(self._parent_death_pipe, self.process.pid)
        private_fds.close(*self._theirs)
        if self.record.is_command:  # which does not talk
            private_fds.close(self.channel)
            self.channel = None

    def adopt(self, process: Process) -> None:
        """Take a process that other code has started. Like a command, it has no channel."""
        self.process = process
        self.record.pid = process.pid
        self.record.is_command = True
        self.record.ended_at = None

    def abandon(self) -> None:
        private_fds.close(*self._theirs)
        self.end(None, system.now())
        self.release()

    def watched(self) -> list[Channel | FileIO]:
        """The files through which news of it arrives."""
        files = (self.channel, self.stacks, self.process.sentinel if self.process else None)
        return [file for file in files if file is not None]

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        """A rank that has died takes no message. Its death is the news, and arrives by itself."""
        if self.channel is not None:
            with contextlib.suppress(ConnectionError):
                self.channel.send(message, fds)

    def reply(self, request: Request, value: object, fds: Sequence[int] = ()) -> None:
        self.send(Reply(request.serial, value), fds)

    def signal(self, number: int) -> None:
        if self.running and self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                system.signalling.send_signal(self.process.pid, number)

    def send_request_signal(self, number: int) -> None:
        """A signal that it is to handle. Where there are none, ``signal`` could only end it."""
        if self.running and self.process is not None and self.holds_files:
            with contextlib.suppress(ProcessLookupError):
                system.signals.request(self.process.pid, self._parent_death_pipe[1], number)

    def read_messages(self, take_message: Callable[[RankHandle, object], None]) -> bool:
        """False once no more can come."""
        assert self.channel is not None
        try:
            while not self.is_job_done and (received := self.channel.receive(wait=False)):
                self._take(*received, take_message)
        except BrokenChannel as error:
            self.record.fault = f"its channel to the harness is broken ({error})"
            return False
        except EOFError:
            return False
        return True

    def _take(
        self, message: object, fds: list[int], take_message: Callable[[RankHandle, object], None]
    ) -> None:
        record = self.record
        if isinstance(message, StageChanged):
            record.enter(message.stage, message.at)
        elif isinstance(message, JobResult):
            record.result = replace(message, value=None)
            try:
                record.value = None if message.value is None else pickle.loads(message.value)
            except Exception as error:
                failure = pickle.UnpicklingError(f"the rank's result cannot be rebuilt: {error!r}")
                remote = RemoteError.capture(failure)
                record.result = JobResult("raised", "exit", message.at, message.exit_code, error=remote)
        elif isinstance(message, StopReply):
            self.stop_reply = message
        elif isinstance(message, Unhandled):
            self.unhandled.append(message)
        elif isinstance(message, Finalizing):
            self.is_finalizing = True
        elif isinstance(message, JobDone):
            self.is_job_done = True
        else:
            if isinstance(message, Request):
                message.files.extend(private_fds.adopt(FileIO(fd)) for fd in fds)
            take_message(self, message)

    def read_stacks(self) -> bool:
        """False once no more can come."""
        assert self.stacks is not None
        while data := self.stacks.read(1 << 16):
            if not self.record.is_command:
                self._dump += data
            elif data.startswith(b"?"):
                self.record.fault = f"after its prelude there is no program {os.fsdecode(data[1:])!r} to run"
            else:  # its prelude is through
                self.record.enter("body", system.now())
        return data is None

    def pass_to_next_job(self) -> RankHandle:
        """Of a rank that has rested: end it as its report says, and give its process to the next turn's."""
        assert self.record.result is not None
        successor = RankHandle(self.record.rank, self._live_output)
        successor.stdout.follow(self.stdout)
        successor.stderr.follow(self.stderr)
        successor.record.pid, successor.tag, successor.process_started_at = (
            self.record.pid,
            self.tag,
            self.process_started_at,
        )
        successor.process, successor.channel, successor.stacks = self.process, self.channel, self.stacks
        successor._parent_death_pipe, self._parent_death_pipe = self._parent_death_pipe, ()
        self.process = self.channel = self.stacks = None
        self.end(self.record.result.exit_code, system.now())
        self.release()
        return successor

    def has_died(self) -> bool:
        """Of one that rests, and so is not supervised."""
        assert self.process is not None
        sentinel = self.process.sentinel
        return (
            self.channel is None
            or self.channel.pipe.has_hung_up()
            or bool(sentinel and system.pipes.is_readable(sentinel))
        )

    def end(self, exit_code: int | None, at: float) -> None:
        if exit_code and exit_code == system.processes.ABORT_CODE and b"error: Aborted" in self._dump:
            exit_code = -signal.SIGABRT
        self.record.exit_code, self.record.ended_at = exit_code, at
        if self.process is not None:
            system.signalling.forget_started(self.process.pid)
        if self._dump:
            self.record.stacks = format_stacks(self._dump.decode("ascii", "replace"))
        if exit_code != 0 and self.stderr.is_on_a_full_disk():
            self.record.full_disk = (
                os.path.dirname(self.stderr.path) if self.stderr.path else system.temporary_folders.own()
            )
        self.when_ended(self.record)
        self.step, self.due = None, math.inf
        private_fds.close(self.channel, self.stacks, self.process)
        self.channel = self.stacks = None

    def release(self) -> None:
        """Of a rank that has ended: kill what is left of its process group, and give up its files."""
        if self._parent_death_pipe and self.record.pid is not None:
            if system.processes.release_group(self.record.pid):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    system.signalling.send_signal(self.record.pid, SIGKILL, to_group=True)
            system.signalling.forget_group(self.record.pid)
        private_fds.close(*self._parent_death_pipe)
        self._parent_death_pipe = ()
        self.stdout.release()
        self.stderr.release()
