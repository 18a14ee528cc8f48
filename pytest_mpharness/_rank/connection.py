"""A rank's connection to its controller: it sends messages and results, and responds to a stop.

Each job tells the controller which stage it has reached, and then sends one ``JobResult``. A job can also
send a request and wait for the reply, as collectives do.

To stop a rank, the controller first sends ``STOP_REQUEST``, a signal that only the harness uses. The handler
here replies whether the user's code handles, blocks or ignores the real stop signal. If it does, the
controller sends that signal. Otherwise the rank raises an exception in its main thread, which unwinds the
user's code so that ``finally`` blocks run. The exception is raised only inside an ``interruptible`` block,
and never while the main thread is sending a message.
"""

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
from .._protocol.messages import (
    JobDone,
    JobResult,
    LikelyResult,
    Reply,
    Request,
    Stage,
    StageChanged,
    StartJob,
    StopReply,
    WrongMpiWorld,
)
from .._protocol.remote_errors import RemoteError
from .._system import children
from .._system.children import ChildFiles
from .._util.unpatched import _thread, os
from . import interpreter, mpi, unraisable
from .saved_state import SavedState

__tracebackhide__ = True

# The seconds that a rank waits for a reply before it signals a busy controller. The interval doubles each
# time.
_FIRST_WAKE_INTERVAL = 0.002
_MAX_WAKE_INTERVAL = 0.1


class Job(Protocol):
    """The work that a rank is started for: a launched function, a rank test or the loop of a fork server."""

    def run(self, connection: ControllerConnection) -> None:
        """Load the target, call ``connection.enter``, run the target and report its result.

        If this method raises an exception, the caller reports that as the result.
        """


class Interrupted(SystemExit):
    """Unwinds a rank that the harness is stopping. It is a SystemExit, which event loops let through."""


class ControllerConnection:
    """A rank's end of the channel to its controller, and the state of the job that the rank is running.

    Attributes:
        is_forked: Whether the rank was forked. A forked rank exits without finalising the interpreter.
        start_message: The message that started the current job. ``listen`` sets it and ``saved_state``.
        result: The result that the current job has sent, or None if it has sent none yet.
        interrupted: Whether the stop's exception has been raised in the current job.
        when_loaded: Functions to call each time a job has loaded its target.
        around_exit: Returns a context manager, inside which the rank joins threads and runs exit handlers.
    """

    def __init__(self, child_files: ChildFiles, *, is_forked: bool) -> None:
        self.is_forked = is_forked
        self.start_message: StartJob
        self.saved_state: SavedState
        self.stage: Stage = "load"
        self.result: JobResult | None = None
        self.interrupted = False
        self.when_loaded: list[Callable[[], object]] = []
        self.around_exit: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        self.channel = Channel(child_files.channel)
        # faulthandler writes stack dumps to this pipe. It is closed only in a process that the rank has
        # forked.
        self._stacks = child_files.stacks
        self._send_lock = _thread.allocate_lock()
        self._ask_lock = threading.Lock()  # Only one thread at a time may wait for a message.
        self._outbox: deque[tuple[object, Sequence[int], bool]] = deque()  # The arguments for `Channel.send`.
        self._sending_threads: set[int] = set()  # The ids of the threads that are inside `send`.
        self._stop_seen = False  # Whether a stop request has arrived, so that a further one needs no reply.
        self._stop_pending = False  # Whether to raise the stop's exception as soon as that is allowed.
        self._interruptible = False

    @property
    def rank(self) -> int:
        return self.start_message.rank

    @property
    def is_being_stopped(self) -> bool:
        """Whether the controller has asked this rank to stop, even if the job is not interrupted yet."""
        return self._stop_seen

    @property
    def _controller_pid(self) -> int:
        _name, pid = self.start_message.parent
        return pid

    @property
    def _stop_signal(self) -> int:
        return self.start_message.stop_signal

    def descriptors(self) -> tuple[int, int]:
        """Return the descriptors through which the rank writes to its controller."""
        return self.channel.fileno(), self._stacks.fileno()

    def listen(self, start_message: StartJob) -> None:
        """Make this the process's connection, and start to handle requests to stop and to dump the stacks."""
        global current
        current = self
        self.start_message = start_message
        self.saved_state = SavedState(start_message)
        system.signalling.set_controller(self._controller_pid)
        system.signals.set_handler(system.signals.STOP_REQUEST, self._on_stop_request)
        system.signals.dump_stacks_on_request(self._stacks)
        faulthandler.enable(self._stacks)
        if start_message.remote is not None:
            sys.meta_path.insert(0, mpi.ImportWatcher(self.check_mpi))

    def close(self) -> None:
        """Close the connection in a forked child of the rank, which must not send the rank's messages."""
        global current
        current = None
        system.signals.dump_stacks_on_request(None)
        faulthandler.enable(2)
        self._stacks.close()
        self.channel.close()

    def enter(self, stage: Stage) -> None:
        """Tell the controller that the job has reached ``stage``. A job's first call ends its loading."""
        if self.stage == "load":
            # Loading may have pointed faulthandler at another file, as pytest does.
            faulthandler.enable(self._stacks)
            # Loading may have replaced threads with greenlets, which need their own kind of lock.
            self._ask_lock = threading.Lock()
            self.saved_state.after_load()
            interpreter.remember_temporary_folder(self.start_message)
            for callback in self.when_loaded:
                callback()
        self.stage = stage
        self.send(StageChanged(stage, system.now()))

    def leave(self) -> None:
        """Stop handling stop requests, and tell the controller that the rank is about to exit."""
        # Python removes its signal handlers as it finalises, and this signal's default action is to kill.
        system.signals.set_handler(system.signals.STOP_REQUEST, system.signals.IGNORE)
        if self.stage not in ("load", "exit"):
            self.enter("exit")

    def wait_for_next_job(self) -> list[int]:
        """Report that this job is done, wait for the next one, and return the descriptors sent with it."""
        children.flush_streams()
        if self._stacks.closed:
            os._exit(0)  # This is a child that the user's code has forked. It must not take the next job.
        with self._ask_lock:
            # Ignore any stop request that arrives while the rank is idle.
            self._stop_seen = True
            self._stop_pending = False
            self.send(JobDone(has_finalized_mpi=mpi.is_finalized()))
            self.start_message, fds = self._wait_for_message(lambda message: isinstance(message, StartJob))
        self.stage = "load"
        self.result = None
        self.interrupted = False
        self._stop_seen = False
        return fds

    def send(self, message: object, fds: Sequence[int] = (), *, more: bool = False) -> None:
        """Send a message to the controller. Any thread, signal handler or finalizer may call this.

        Pass ``more=True`` if another message follows at once. The two may then be written together.
        """
        if self._stacks.closed:
            return  # This is a child that the user's code has forked, and that has returned into the harness.
        self._outbox.append((message, fds, more))
        # A signal handler or a finalizer may call this method while its thread is already sending. That inner
        # call only queues its message, and the outer call sends it.
        thread = _thread.get_ident()
        while self._outbox and thread not in self._sending_threads:
            self._sending_threads.add(thread)
            try:
                with self._send_lock:
                    while self._outbox:
                        self.channel.send(*self._outbox.popleft())
            finally:
                self._sending_threads.discard(thread)
        self._interrupt_if_pending()

    def ask(
        self, request: Request, fds: Sequence[int] = (), *, wake_controller: bool = False
    ) -> tuple[Any, list[int]]:
        """Send a request, wait for the reply, and return its value and the descriptors that came with it.

        With ``wake_controller``, the rank signals the controller until it replies. A controller that is busy
        with other code then handles the request in its signal handler.
        """
        if self._stacks.closed:
            raise RuntimeError("only a rank can ask its controller, and this is a child of one")
        with self._ask_lock:
            self.send(request, fds)
            reply, received = self._wait_for_message(
                lambda message: isinstance(message, Reply) and message.serial == request.serial,
                wake_controller=wake_controller and self.start_message.may_wake_controller,
            )
        return reply.value, received

    def _wait_for_message(
        self, is_wanted: Callable[[object], bool], *, wake_controller: bool = False
    ) -> tuple[Any, list[int]]:
        """Return the next message that ``is_wanted`` accepts, and its descriptors. Discard the others."""
        wake_interval = _FIRST_WAKE_INTERVAL
        while True:
            received = self.channel.receive(wait=not wake_controller)
            if received is None:
                if not self.channel.pipe.has_news(wake_interval):
                    system.signalling.send_signal(self._controller_pid, system.signals.ALARM)
                    wake_interval = min(2 * wake_interval, _MAX_WAKE_INTERVAL)
                continue
            message, fds = received
            if is_wanted(message):
                return message, fds
            # This is the reply to an earlier request, whose caller has stopped waiting.
            for fd in fds:
                os.close(fd)

    def returned(self, value: bytes | None = None, *, stops_peers: bool = False) -> None:
        """Report that the target has returned.

        Args:
            value: The pickled return value, if there is one.
            stops_peers: Whether the controller should stop the other ranks after a short time, because they
                may be waiting for something that this rank will never do.
        """
        self._finish(JobResult("returned", self.stage, system.now(), 0, True, value, stops_peers=stops_peers))

    def skipped(self) -> None:
        """Report that the test was skipped in this rank."""
        self._finish(JobResult("skipped", self.stage, system.now(), 0, True, stops_peers=True))

    def unwound(self, *errors: BaseException) -> None:
        """Report that the stop has unwound the target.

        ``errors`` are the exceptions that came out of the target. The first one that is not the stop itself
        is included in the result.
        """
        failures = [error for error in errors if not _is_clean_stop(error, self._stop_signal)]
        remote_error = RemoteError.capture(failures[0]) if failures else None
        result = JobResult("interrupted", self.stage, system.now(), -self._stop_signal, error=remote_error)
        self._send_result(result)

    def failed(
        self,
        error: BaseException,
        *,
        at: float | None = None,
        stage: Stage | None = None,
        may_exit: bool = False,
    ) -> None:
        """Report that the target has raised ``error``, unless the job has already sent its result.

        Args:
            at: The time of the failure. The default is the current time.
            stage: The stage in which it happened. The default is the current stage.
            may_exit: Whether ``sys.exit(0)`` counts as a success.
        """
        at = at or system.now()
        stage = stage or self.stage
        if self.result is not None:
            return
        if self.interrupted:
            self.unwound(error)
        elif isinstance(error, SystemExit):
            code = _exit_code(error)
            is_success = may_exit and error.code in (0, None)
            self._finish(JobResult("exited", stage, at, code, is_success))
        else:
            # End in the way that Python itself does after an uncaught exception.
            code = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
            self._finish(JobResult("raised", stage, at, code, error=RemoteError.capture(error)))

    def will_probably_fail(self, error: Exception) -> None:
        """Report that the body has raised ``error``, although the job's result is not decided yet."""
        self.send(
            LikelyResult(JobResult("raised", "body", system.now(), 1, error=RemoteError.capture(error)))
        )

    def _finish(self, result: JobResult) -> None:
        self.check_mpi()
        if self.interrupted:
            # The target has caught the stop's exception. It still counts as stopped.
            self.unwound()
        else:
            self._send_result(result)

    def check_mpi(self) -> None:
        """End a launcher's rank at once if MPI's world is not its group. No expectation can excuse that."""
        if current is self and self.start_message.remote is not None:
            problem = mpi.inspect_world(self.start_message)
            if problem is not None:
                self.send(WrongMpiWorld(problem))
                os._exit(1)

    def _send_result(self, result: JobResult) -> None:
        """Send the job's result, unless one has already been sent."""
        if self.result is None:
            self.result = result
            try:
                self.send(result)
            except OSError:
                # There may be no room for a large result. Allow a second, small one that reports this error.
                self.result = None
                raise
            if not result.success and not self._stacks.closed:
                # A crash carries no timestamp, so the controller orders failures by when each rank's stack
                # pipe became readable. Write a byte to ours, so that this failure can be ordered against
                # crashes in other ranks.
                self._stacks.write(b"\n")

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Allow a stop to raise its exception inside the block.

        Outside such a block the stop is deferred, so that clean-up and reporting always run to their end.
        """
        self._interruptible = True
        try:
            self._interrupt_if_pending()
            yield
        finally:
            self._interruptible = False

    def _on_stop_request(self, number: int, frame: FrameType | None) -> None:
        """Handle the ``STOP_REQUEST`` signal: reply to the first request, and interrupt the job if needed.

        The harness installs no handler for the real stop signal. That signal keeps its default action, so it
        still kills the rank if anything else sends it.
        """
        if self._stop_seen:
            if not unraisable.is_in_the_hook(frame):
                self._interrupt_if_pending()
            return
        self._stop_seen = True
        handler = system.signals.handler_of(self._stop_signal)
        blocked = system.signals.is_blocked(self._stop_signal)
        wants_signal = blocked or handler not in (signal.SIG_DFL, signal.default_int_handler)
        self.send(StopReply(wants_signal))
        self._stop_pending = not wants_signal
        self._interrupt_if_pending()

    def _interrupt_if_pending(self) -> None:
        """Raise the stop's exception, if a stop is pending and this is a safe place for it."""
        if not (self._stop_pending and self._interruptible):
            return
        if system.is_main_thread() and _thread.get_ident() not in self._sending_threads:
            self._interruptible = False
            self.interrupted = True
            exception_type = KeyboardInterrupt if self._stop_signal == signal.SIGINT else Interrupted
            renew = functools.partial(self._renew_stop, self.start_message)
            raise unraisable.repeat_if_lost(exception_type(), self._undo_interruption, renew)

    def _undo_interruption(self) -> None:
        """Record that the job was not interrupted after all, because Python has discarded the exception."""
        self._stop_pending = False
        self._interruptible = True
        self.interrupted = False

    def _renew_stop(self, job: StartJob) -> bool:
        """Make the stop pending again if ``job`` is still running uninterrupted, and return whether it is."""
        is_still_running = self.start_message is job and self.result is None and not self.interrupted
        if is_still_running:
            self._stop_pending = True
        return is_still_running


# The connection of this process. It is None in any process that is not a rank.
current: ControllerConnection | None = None


def rank_connection() -> ControllerConnection:
    """Return ``current``. Call this only where the process is known to be a rank."""
    assert current is not None
    return current


def _is_clean_stop(error: BaseException, stop_signal: int) -> bool:
    """Return whether the exception is a normal way to end after a stop, and so is not a failure."""
    # A task group wraps the stop's exception in an exception group.
    inner_errors = getattr(error, "exceptions", None)
    if inner_errors:
        return all(_is_clean_stop(inner, stop_signal) for inner in inner_errors)
    if isinstance(error, SystemExit):
        return error.code in (None, 0, 128 + stop_signal)
    return isinstance(error, KeyboardInterrupt)


def _exit_code(error: SystemExit) -> int:
    """Return the exit code for a ``SystemExit``. Like the interpreter, print a code that is not a number."""
    if error.code is None or isinstance(error.code, int):
        return (error.code or 0) & 0xFF
    print(error.code, file=sys.stderr)
    return 1
