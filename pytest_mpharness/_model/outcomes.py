"""Records what happens to a rank, and works out from that record how the rank ended.

An exit code alone is not enough. A rank may report an exception and then crash, or may exit with an error
only because the harness has sent it a signal. So the supervisor writes the raw facts to a ``RankRecord``: the
result that the rank reported, the harness's attempts to stop it, and its exit. The record's properties
interpret those facts, and ``Outcome`` is the public form of the answer. Whether that ending counts as a
failure is decided in ``verdicts``.

Runs in the controller.
"""

from __future__ import annotations

import functools
import math
import signal
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .._protocol.messages import JobResult, Stage
from .._protocol.remote_errors import RemoteError
from .._system.signal_names import signal_name
from .child_verdicts import ChildProblem, first_failure
from .process_snapshots import ProcessSnapshot
from .timeline import MAX_COLLECTIVE_EVENTS, Event

Kind = Literal["returned", "raised", "exited", "killed", "stopped", "timed_out", "start_failed"]

# The harness stops a rank for one of these reasons:
# - "failure": a rank of the group has failed.
# - "skip": a peer has skipped the test or failed in its teardown, and this rank has not ended soon after.
# - "finished": the rank has the expectation `Stopped`, and the ranks that it served have ended.
# - "close": the group was closed in the normal way while the rank still ran.
# - "cancel": the rank's work is no longer wanted, for example after Ctrl-C.
# - "timeout": a time limit has passed.
# - "child": a multiprocessing child of the rank has failed, and the rank has not ended soon after.
# - "teardown": the rank has failed or skipped, and its teardown has not ended soon after a peer was stopped.
StopReason = Literal["failure", "skip", "finished", "close", "cancel", "timeout", "child", "teardown"]

# A rank that is stopped for one of these reasons is taken to be stuck, so the report shows its stacks.
STUCK_REASONS = ("timeout", "child", "teardown")
# These are the module and the name of the exceptions with which pytest and unittest skip a test.
_SKIP_CLASSES = {("builtins", "Skipped"), ("unittest.case", "SkipTest")}


class StuckBecause(NamedTuple):
    """Why a search has stopped a rank as if it had timed out."""

    reason: str  # such as "deadlock"
    activity: str  # what the rank was doing, such as "waits to acquire lock 2"


@dataclass(frozen=True)
class Outcome:
    """Describes how one rank ended.

    Attributes:
        rank: The rank's number.
        pid: The rank's process id, or None if its process was never created.
        kind: How the rank ended: ``"returned"``, ``"raised"``, ``"exited"``, ``"killed"`` (by a signal that
            the harness did not send), ``"stopped"`` (by the harness), ``"timed_out"`` or ``"start_failed"``.
        value: The value that the function returned, or that a command wrote to ``MP_RESULT_FILE``.
        exception: The exception that the rank raised, if it can be rebuilt in this process.
        traceback: The traceback as text. After a crash or a timeout, it holds the Python stacks.
        exit_code: The exit code. If a signal killed the rank, it is the negative of the signal's number. It
            is None if the process was never created, or if the harness lost track of it.
        signal_name: The name of the signal that killed the rank, such as ``"SIGSEGV"``.
        duration: The seconds from the rank's start until its target ended. After a crash or a hang, it runs
            until the controller saw the rank's death.
        error: The JSON object that a command wrote to ``MP_ERROR_FILE``.
    """

    rank: int
    pid: int | None
    kind: Kind
    value: Any = None
    exception: BaseException | None = None
    traceback: str | None = field(default=None, repr=False)
    exit_code: int | None = None
    signal_name: str | None = None
    duration: float = 0
    error: dict[str, Any] | None = None


@dataclass
class RankRecord:
    """Holds everything that the controller knows about one job of one rank.

    All times are values of the monotonic clock ``system.now``.

    Attributes:
        replica: The rank's number within its role.
        host: The name of the rank's host, if a launcher has started it.
        launcher_report: Returns that launcher's command and output.
        has_died_idle: Whether this is a persistent rank that died while it waited for this job.
        stage: The latest stage that the rank has reached. For a command, "load" is its prelude.
        entered_at: When the rank reached that stage.
        loaded_at: When the rank finished loading its target.
        result: The rank's own report of how its target ended. A command sends none, nor does a rank that
            crashes in its target.
        value: The unpickled return value, or the content of a command's result file.
        written_error: The content of a command's error file.
        written_at: When the command wrote its error file, or infinity if it has written none.
        file_problem: A phrase that says what is wrong with a command's result file or error file.
        stop_reason: Why the harness began to stop the rank, or None if it has not.
        stopped_at: When that stop began.
        stopped_in: The rank's stage at that time.
        signalled_at: When the harness first sent a signal that can end the rank. A stop request is not such
            a signal.
        signals: All signals of that kind that the harness has sent.
        fault: Why the harness could not start the rank, or has lost track of it.
        is_in_wrong_mpi_world: Whether the reason for ``fault`` is that MPI's world is not the rank's group.
        has_finalized_mpi: Whether this is a persistent rank that has finalised MPI.
        stacks: The Python stacks that the rank dumped at a crash or a timeout.
        processes: The state of the rank and its descendants at a timeout.
        stack_advice: A line that says how to get more stacks than ``processes`` has.
        child_problems: The multiprocessing children that have ended badly. They are recorded when the rank
            ends, or when it is stopped because of one of them.
        waits_in: The collective in which the rank is waiting, with the line that called it. It is not updated
            once a stop has begun.
        stage_events: When the rank reached each stage.
        collective_events: When the rank entered and left its latest collectives.
        step_events: The rank's steps, if a search reports this run and a timeline is wanted.
        injected_fault: What a search has done to the rank.
        stuck_because: Why a search has stopped the rank, if it has.
        full_disk_folder: The folder that holds the rank's output, if its disk was full when the rank ended.
        first_sign_at: The estimated time of the first sign that the rank had failed or died. It is used to
            order crashes, which carry no timestamp.
        exit_code: The real exit code, which may differ from the one in ``result``. It is None while the rank
            runs, and if the rank was lost or never had a process.
        ended_at: When the controller saw the rank end, or None while it runs.
    """

    rank: int
    started_at: float
    pid: int | None = None
    role: str | None = None
    replica: int = 0
    is_command: bool = False
    host: str | None = None
    launcher_report: Callable[[], str] | None = None
    has_died_idle: bool = False
    stage: Stage = "load"
    entered_at: float = 0
    loaded_at: float | None = None
    result: JobResult | None = None
    value: Any = None
    written_error: dict[str, Any] | None = None
    written_at: float = math.inf
    file_problem: str | None = None
    stop_reason: StopReason | None = None
    stopped_at: float | None = None
    stopped_in: Stage = "load"
    signalled_at: float | None = None
    signals: set[int] = field(default_factory=set)
    fault: str | None = None
    is_in_wrong_mpi_world: bool = False
    has_finalized_mpi: bool = False
    stacks: str = ""
    processes: Sequence[ProcessSnapshot] = ()
    stack_advice: str = ""
    child_problems: Sequence[ChildProblem] = ()
    waits_in: str | None = None
    stage_events: list[Event] = field(default_factory=list)
    collective_events: deque[Event] = field(default_factory=lambda: deque(maxlen=MAX_COLLECTIVE_EVENTS))
    step_events: list[Event] = field(default_factory=list)
    injected_fault: Literal["kill", "full disk"] | None = None
    stuck_because: StuckBecause | None = None
    full_disk_folder: str | None = None
    first_sign_at: float | None = None
    exit_code: int | None = None
    ended_at: float | None = None

    @property
    def kind(self) -> Kind:
        """How the rank ended. This is meaningful only once it has ended."""
        result, code = self.result, self.exit_code
        # An exception that came before the timeout takes priority, even if the rank then hung.
        if self.stop_reason == "timeout" and not (self._failed_before_stop() and self.error):
            return "timed_out"
        if result and self._reported_failure():
            if result.stage == "load":
                return "start_failed"
            if result.kind == "raised":
                return "raised"
        if self._hung_after_exit():
            return "exited"
        if self._was_killed_in_teardown():
            return "stopped"
        if code is None:
            # The rank never had a process, or the harness has lost track of it.
            return "start_failed" if self.pid is None and self.fault else "stopped"
        if self._ended_by_harness(code):
            return "stopped"
        if code < 0:
            return "killed"
        if result and result.kind in ("returned", "skipped") and code == 0:
            return "returned"
        # A persistent rank that died while idle is in the stage "load" too, but it did start earlier.
        return "start_failed" if self.stage == "load" and not self.has_died_idle else "exited"

    @property
    def error(self) -> RemoteError | None:
        """The exception that the rank raised, either by itself or while a stop was unwinding it."""
        result = self.result
        return result.error if result and (self._reported_failure() or result.kind == "interrupted") else None

    @property
    def exit_code_matches_result(self) -> bool:
        """Whether the rank exited with the code that its result announced, or has sent no result.

        This is false if the rank crashed after it had sent its result, or hung and had to be killed. A
        teardown that has waited for a stopped peer is not to blame, so ending it leaves the result valid.
        """
        return (
            self.result is None or self.exit_code == self.result.exit_code or self._was_killed_in_teardown()
        )

    @property
    def has_skipped(self) -> bool:
        """Whether the rank has reported a skipped test, or its function has raised a skip exception."""
        result = self.result
        if result is None:
            return False
        if (result.kind, result.stage) == ("raised", "body") and result.error is not None:
            return not result.error.class_names.isdisjoint(_SKIP_CLASSES)
        return result.kind == "skipped"

    @property
    def was_killed_by_harness(self) -> bool:
        """Whether the rank has died of a signal that the harness had sent it."""
        return -(self.exit_code or 0) in self.signals

    @property
    def has_left_its_peers(self) -> bool:
        """Whether the rank has ended through a stop or a crash, so that a peer may wait for it in vain."""
        is_abrupt = self.kind == "stopped" or self.result is None or not self.exit_code_matches_result
        return self.ended_at is not None and is_abrupt

    @property
    def error_code_at_stop(self) -> int | None:
        """The error code with which a stopped rank exited, or None if it exited without an error.

        By convention, a program that handles a signal exits with 128 plus the signal's number. That is not an
        error if the harness sent the signal.
        """
        code = self.result.exit_code if self.result and self.result.kind == "exited" else self.exit_code
        if code is not None and code > 0 and code - 128 not in self.signals:
            return code
        return None

    @property
    def has_only_timed_out(self) -> bool:
        """Whether the rank has timed out, and had not failed before that."""
        has_failed = self._failed_before_stop() or self.written_at < (self.stopped_at or 0)
        return self.kind == "timed_out" and not has_failed and self.failed_child is None

    @property
    def failed_child(self) -> ChildProblem | None:
        """The first of the rank's children whose end fails the rank, or None."""
        return first_failure(self.child_problems) if self.child_problems else None

    @functools.cached_property
    def _exception(self) -> BaseException | None:
        """The rank's exception, rebuilt in this process, or None.

        It is cached so that all outcomes of this rank share one object. A pickle then holds the exception
        only once, however deeply groups are nested.
        """
        return self.error.rebuild() if self.error else None

    @property
    def failed_at(self) -> float:
        """The best estimate of when the rank failed. The failures of a group are sorted by it."""
        if self.result and self._reported_failure():
            return self.result.at
        if self.stop_reason == "timeout" and self.stopped_at is not None:
            return self.stopped_at
        return min(self.written_at, self.first_sign_at or self.ended_at or self.started_at)

    @property
    def failed_in(self) -> Stage:
        """The stage in which the rank failed, or in which the harness began to stop it."""
        if self.kind in ("stopped", "timed_out"):
            return self.stopped_in
        return self.result.stage if self.result and self._reported_failure() else self.stage

    @property
    def done_at(self) -> float:
        """When the rank's target ended, its stop began or its process ended, whichever came first."""
        result = self.result
        return min(result.at if result else math.inf, self.stopped_at or math.inf, self.ended_at or math.inf)

    @property
    def written_message(self) -> str | None:
        """The message in a command's error file, or None if it has written no error."""
        return None if self.written_error is None else str(self.written_error["message"])

    def enter(self, stage: Stage, at: float) -> None:
        """Record that the rank has reached ``stage``. The first call marks the end of its loading."""
        self.stage = stage
        self.entered_at = at
        self.stage_events.append(Event(at, stage))
        self.loaded_at = self.loaded_at or at

    def record_stop(self, reason: StopReason, at: float, stage: Stage | None = None) -> None:
        """Record that the harness has begun to stop the rank. Only the first call has an effect.

        ``stage`` is the stage to blame in the report. The default is the current stage.
        """
        if self.stop_reason is None:
            self.stop_reason = reason
            self.stopped_at = at
            self.stopped_in = stage or self.stage

    def outcome(self) -> Outcome:
        """Return the public description of how the rank ended. The rank must have ended."""
        assert self.ended_at is not None
        code = self.result.exit_code if self.result and self._hung_after_exit() else self.exit_code
        end = self.result.at if self.result and self.exit_code_matches_result else self.ended_at
        return Outcome(
            rank=self.rank,
            pid=self.pid,
            kind=self.kind,
            value=self.value,
            exception=self._exception,
            traceback=self.error.traceback if self.error else self.stacks or None,
            exit_code=code,
            signal_name=signal_name(-code) if code is not None and code < 0 else None,
            duration=max(0, end - self.started_at),
            error=self.written_error,
        )

    def _reported_failure(self) -> bool:
        """Return whether the rank has reported a failure of its own, and not a reaction to being stopped."""
        result = self.result
        if result is None or result.success or result.kind not in ("raised", "exited"):
            return False
        # A signal handler often calls `sys.exit`, and SIGINT raises KeyboardInterrupt. Any other exception
        # is a failure even after a signal.
        may_be_due_to_signal = result.kind == "exited" or result.exit_code == -signal.SIGINT
        return not (may_be_due_to_signal and self._reported_after_signal())

    def _failed_before_stop(self) -> bool:
        """Return whether the rank reported a failure, and the harness began to stop it only later."""
        return self._reported_failure() and self.failed_at < (self.stopped_at or 0)

    def _reported_after_signal(self) -> bool:
        """Return whether the rank's result is dated after the harness's first signal to it."""
        return bool(self.result and self.signalled_at is not None and self.result.at >= self.signalled_at)

    def _was_killed_in_teardown(self) -> bool:
        return self.stop_reason == "teardown" and self.was_killed_by_harness

    def _hung_after_exit(self) -> bool:
        """Return whether the rank failed by calling ``sys.exit``, but then hung until the harness killed it.

        The outcome then shows that call and its code, because they tell the user more than the signal does.
        """
        exited = self.result is not None and self.result.kind == "exited" and self._reported_failure()
        return exited and self.stop_reason != "timeout" and self.was_killed_by_harness

    def _ended_by_harness(self, code: int) -> bool:
        """Return whether the exit with this code was caused by the harness's attempt to stop the rank."""
        if self.result and self.exit_code_matches_result:
            return self.result.kind == "interrupted" or self._reported_after_signal()
        if code < 0:
            # A signal that the harness did not send is a crash, even in the middle of a stop.
            return -code in self.signals
        if self.result:
            return self.result.kind == "interrupted"
        return self.signalled_at is not None
