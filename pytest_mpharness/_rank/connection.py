"""A rank's side of the talk with its controller."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, Protocol

from .. import _system as system
from .._protocol.channel import Channel
from .._protocol.messages import JobDone, JobResult, Reply, Request, Stage, StageChanged, StartJob, StopReply
from .._protocol.remote_errors import RemoteError
from .._system import children
from .._system.children import ChildFiles
from .._util.unpatched import _thread, os
from . import interpreter, unraisable
from .saved_state import SavedState

__tracebackhide__ = True

_FIRST_WAKE_INTERVAL, _MAX_WAKE_INTERVAL = 0.002, 0.1


class Job(Protocol):
    """What a rank is started to do. Functions, rank tests and templates differ only in this."""

    def run(self, connection: ControllerConnection) -> None:
        """Load the target, call ``link.enter``, run it and report. What it raises is reported for it."""


class Interrupted(SystemExit):
    """Unwinds a rank that the harness stops. Event loops let a SystemExit through."""


class ControllerConnection:
    def __init__(self, child_files: ChildFiles, *, is_forked: bool) -> None:
        self.is_forked = is_forked  # and so will exit without finalising the interpreter
        self.start_message: StartJob  # from ``listen`` on
        self.saved_state: SavedState
        self.stage: Stage = "load"
        self.result: JobResult | None = None
        self.interrupted = False
        self.when_loaded: list[Callable[[], object]] = []
        self.around_exit: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        self.channel = Channel(child_files.channel)
        self._stacks = child_files.stacks
        self._send_lock = _thread.allocate_lock()
        self._ask_lock = threading.Lock()
        self._outbox: deque[tuple[object, Sequence[int], bool]] = deque()
        self._senders: set[int] = set()  # threads
        self._stop_seen = False
        self._stop_due = False
        self._interruptible = False

    @property
    def rank(self) -> int:
        return self.start_message.rank

    @property
    def is_being_stopped(self) -> bool:
        return self._stop_seen

    @property
    def _stop_signal(self) -> int:
        return self.start_message.stop_signal

    def listen(self, start_message: StartJob) -> None:
        """Start to answer the controller's requests."""
        global current
        current = self
        self.start_message, self.saved_state = start_message, SavedState(start_message)
        system.signalling.set_controller(start_message.parent[1])
        system.signals.set_handler(system.signals.STOP_REQUEST, self._on_stop_request)
        system.signals.dump_stacks_on_request(self._stacks)
        faulthandler.enable(self._stacks)

    def close(self) -> None:
        """In a process that the rank forks: that one must not speak for the rank."""
        global current
        current = None
        system.signals.dump_stacks_on_request(None)
        faulthandler.enable(2)
        self._stacks.close()
        self.channel.close()

    def enter(self, stage: Stage) -> None:
        if self.stage == "load":
            faulthandler.enable(self._stacks)  # loading may have pointed it elsewhere, as pytest does
            self._ask_lock = threading.Lock()  # loading may have turned threads into greenlets
            self.saved_state.loaded()
            interpreter.remember_temporary_folder(self.start_message)
            for callback in self.when_loaded:
                callback()
        self.stage = stage
        self.send(StageChanged(stage, system.now()))

    def leave(self) -> None:
        # Python drops its handlers as it finalises, and the request's default is to kill.
        system.signals.set_handler(system.signals.STOP_REQUEST, system.signals.IGNORE)
        if self.stage not in ("load", "exit"):
            self.enter("exit")

    def wait_for_next_job(self) -> list[int]:
        """End this turn, and wait for the next. Returns the descriptors that come with it."""
        children.flush_streams()
        if self._stacks.closed:
            os._exit(0)  # a child of the user's os.fork() must not take the rank's next job
        with self._ask_lock:
            self._stop_seen, self._stop_due = True, False
            self.send(JobDone())
            self.start_message, fds = self._await(lambda message: isinstance(message, StartJob))
        self.stage, self.result, self.interrupted, self._stop_seen = "load", None, False, False
        return fds

    def send(self, message: object, fds: Sequence[int] = (), *, more: bool = False) -> None:
        """With ``more`` another message follows at once, and this one waits for it."""
        if self._stacks.closed:
            return  # a child of the user's os.fork() has returned into the harness
        self._outbox.append((message, fds, more))
        # A signal handler or a finalizer may send in the middle of a message. The outer call sends for it.
        while self._outbox and (thread := _thread.get_ident()) not in self._senders:
            self._senders.add(thread)
            try:
                with self._send_lock:
                    while self._outbox:
                        self.channel.send(*self._outbox.popleft())
            finally:
                self._senders.discard(thread)
        self._interrupt_if_due()

    def ask(
        self, request: Request, fds: Sequence[int] = (), *, wake_controller: bool = False
    ) -> tuple[Any, list[int]]:
        """The answer, and the descriptors that came with it. ``wake_controller`` calls a controller that is busy."""
        if self._stacks.closed:
            raise RuntimeError("only a rank can ask its controller, and this is a child of one")
        with self._ask_lock:
            self.send(request, fds)
            reply, received = self._await(
                lambda message: isinstance(message, Reply) and message.serial == request.serial,
                wake_controller=wake_controller and self.start_message.controller_listens,
            )
        return reply.value, received

    def _await(
        self, is_wanted: Callable[[object], bool], *, wake_controller: bool = False
    ) -> tuple[Any, list[int]]:
        pause = _FIRST_WAKE_INTERVAL
        while True:
            if (received := self.channel.receive(wait=not wake_controller)) is None:
                if not self.channel.pipe.has_news(pause):
                    system.signalling.send_signal(self.start_message.parent[1], system.signals.ALARM)
                    pause = min(2 * pause, _MAX_WAKE_INTERVAL)
            elif is_wanted(received[0]):
                return received
            else:  # the answer to a question that was given up
                for fd in received[1]:
                    os.close(fd)

    def returned(self, value: bytes | None = None, *, frees_peers: bool = False) -> None:
        self._finish(JobResult("returned", self.stage, system.now(), 0, True, value, frees_peers=frees_peers))

    def skipped(self) -> None:
        self._finish(JobResult("skipped", self.stage, system.now(), 0, True, frees_peers=True))

    def unwound(self, *errors: BaseException) -> None:
        """The stop has unwound the target, and ``errors`` are what came out of it."""
        failures = [error for error in errors if not _is_the_stop(error, self._stop_signal)]
        remote = RemoteError.capture(failures[0]) if failures else None
        self._send_result(
            JobResult("interrupted", self.stage, system.now(), -self._stop_signal, error=remote)
        )

    def failed(
        self,
        error: BaseException,
        *,
        at: float | None = None,
        stage: Stage | None = None,
        may_exit: bool = False,
    ) -> None:
        """The target raised. With ``may_exit``, ``sys.exit(0)`` is a success."""
        at, stage = at or system.now(), stage or self.stage
        if self.result is not None:
            return
        if self.interrupted:
            self.unwound(error)
        elif isinstance(error, SystemExit):
            self._finish(
                JobResult("exited", stage, at, _exit_code(error), may_exit and error.code in (0, None))
            )
        else:
            code = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1  # as Python itself ends
            self._finish(JobResult("raised", stage, at, code, error=RemoteError.capture(error)))

    def _finish(self, result: JobResult) -> None:
        if self.interrupted:  # and the target has swallowed that
            self.unwound()
        else:
            self._send_result(result)

    def _send_result(self, result: JobResult) -> None:
        if self.result is None:
            self.result = result
            try:
                self.send(result)
            except OSError:
                self.result = None  # there is no room for a large one, but there is for the news of that
                raise
            if not result.success and not self._stacks.closed:
                self._stacks.write(b"\n")  # takes this failure's place in line with the peers' crashes

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """A stop unwinds the code in this block, and no other: clean-up and reports run to their end."""
        self._interruptible = True
        try:
            self._interrupt_if_due()
            yield
        finally:
            self._interruptible = False

    def _on_stop_request(self, number: int, frame: FrameType | None) -> None:
        """The stop signal itself keeps its default effect, so that one from anyone else kills."""
        if self._stop_seen:
            if not unraisable.is_in_the_hook(frame):
                self._interrupt_if_due()
            return
        self._stop_seen = True
        handler = system.signals.handler_of(self._stop_signal)
        blocked = system.signals.is_blocked(self._stop_signal)
        wants_signal = blocked or handler not in (signal.SIG_DFL, signal.default_int_handler)
        self.send(StopReply(wants_signal))
        self._stop_due = not wants_signal
        self._interrupt_if_due()

    def _interrupt_if_due(self) -> None:
        if not (self._stop_due and self._interruptible):
            return
        if system.is_main_thread() and _thread.get_ident() not in self._senders:
            self._interruptible = False
            self.interrupted = True
            kind = KeyboardInterrupt if self._stop_signal == signal.SIGINT else Interrupted
            renew = functools.partial(self._renew_stop, self.start_message)
            raise unraisable.watched(kind(), self._take_back_stop, renew)

    def _take_back_stop(self) -> None:
        self._stop_due, self._interruptible, self.interrupted = False, True, False

    def _renew_stop(self, job: StartJob) -> bool:
        if is_open := self.start_message is job and self.result is None and not self.interrupted:
            self._stop_due = True
        return is_open


current: ControllerConnection | None = None  # in a rank


def rank_connection() -> ControllerConnection:
    """Return ``current``. Call this only where the process is known to be a rank."""
    assert current is not None
    return current


def _is_the_stop(error: BaseException, stop_signal: int) -> bool:
    if inner := getattr(error, "exceptions", None):  # task groups wrap it
        return all(_is_the_stop(each, stop_signal) for each in inner)
    if isinstance(error, SystemExit):
        return error.code in (None, 0, 128 + stop_signal)
    return isinstance(error, KeyboardInterrupt)


def _exit_code(error: SystemExit) -> int:
    if error.code is None or isinstance(error.code, int):
        return (error.code or 0) & 0xFF
    print(error.code, file=sys.stderr)
    return 1
