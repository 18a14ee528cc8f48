"""How one rank ended: the facts that the supervisor gathers, and the outcome that follows from them."""

from __future__ import annotations

import functools
import math
import signal
from dataclasses import dataclass, field
from typing import Any, Literal

from .._protocol.messages import JobResult, Stage
from .._protocol.remote_errors import RemoteError
from .._system.signal_names import signal_name

Kind = Literal["returned", "raised", "exited", "killed", "stopped", "timed_out", "start_failed"]

# Why the harness stopped a rank. "finished": the ranks that it served have ended.
StopReason = Literal["failure", "skip", "finished", "close", "cancel", "timeout"]


@dataclass(frozen=True)
class Outcome:
    """How one rank ended."""

    rank: int
    pid: int | None
    """None if the process was never created."""
    kind: Kind
    value: Any = None
    """What the function returned, or the command wrote to ``MP_RESULT_FILE``."""
    exception: BaseException | None = None
    """What it raised, where that can be rebuilt."""
    traceback: str | None = field(default=None, repr=False)
    """The traceback as text or, after a crash or a timeout, the Python stacks."""
    exit_code: int | None = None
    """Negative for a signal."""
    signal_name: str | None = None
    duration: float = 0
    """Seconds from the rank's start until its target ended, or else until its death was seen."""
    error: dict[str, Any] | None = None
    """What a command wrote to ``MP_ERROR_FILE``."""


@dataclass
class RankRecord:
    """All that is known of a rank."""

    rank: int
    started_at: float
    pid: int | None = None
    role: str | None = None
    replica: int = 0
    is_command: bool = False
    has_died_idle: bool = False  # between two turns
    stage: Stage = "load"  # for a command, its prelude
    entered_at: float = 0  # that stage
    loaded_at: float | None = None
    result: JobResult | None = None
    value: Any = None
    written_error: dict[str, Any] | None = None  # by a command
    written_at: float = math.inf
    bad_file: str | None = None  # what is wrong with one that a command has written
    stop_reason: StopReason | None = None
    stopped_at: float | None = None  # when the stop began
    stopped_in: Stage = "load"
    signalled_at: float | None = None  # when the first signal that can end it was sent
    signals: set[int] = field(default_factory=set)  # those that the harness sent
    fault: str | None = None  # why the harness lost track of it
    stacks: str = ""
    waits_in: str | None = None  # a collective and its line, up to the stop
    full_disk: str | None = None  # the folder of its output, if that had no room left at its end
    first_sign_at: float | None = None  # the first sign of its failure or death
    exit_code: int | None = None
    ended_at: float | None = None

    @property
    def kind(self) -> Kind:
        """Of a rank that has ended."""
        result, code = self.result, self.exit_code
        if self.stop_reason == "timeout" and not (self._failed_before_stop() and self.error):
            return "timed_out"
        if result and self._reported_failure():
            if result.stage == "load":
                return "start_failed"
            if result.kind == "raised":
                return "raised"
        if self._hung_after_exit():
            return "exited"
        if code is None:
            return "start_failed" if self.pid is None and self.fault else "stopped"
        if self._ended_by_harness(code):
            return "stopped"
        if code < 0:
            return "killed"
        if result and result.kind in ("returned", "skipped") and code == 0:
            return "returned"
        return "start_failed" if self.stage == "load" and not self.has_died_idle else "exited"

    @property
    def error(self) -> RemoteError | None:
        """What it raised: by itself, or as the stop unwound it."""
        result = self.result
        return result.error if result and (self._reported_failure() or result.kind == "interrupted") else None

    @property
    def exit_code_matches_result(self) -> bool:
        """False after a crash or a hang on the way out: the exit was not the one announced."""
        return self.result is None or self.exit_code == self.result.exit_code

    @property
    def error_code_at_stop(self) -> int | None:
        """The code of a stopped rank that has exited with an error. 128 plus our signal's number is none."""
        code = self.result.exit_code if self.result and self.result.kind == "exited" else self.exit_code
        return code if code is not None and code > 0 and code - 128 not in self.signals else None

    @property
    def has_only_timed_out(self) -> bool:
        """Whether it has timed out, and had not failed before that."""
        has_failed = self._failed_before_stop() or self.written_at < (self.stopped_at or 0)
        return self.kind == "timed_out" and not has_failed

    @functools.cached_property
    def _exception(self) -> BaseException | None:
        """One object for all outcomes, so that a pickle holds it once however deep groups are nested."""
        return self.error.rebuild() if self.error else None

    @property
    def failed_at(self) -> float:
        if self.result and self._reported_failure():
            return self.result.at
        if self.stop_reason == "timeout" and self.stopped_at is not None:
            return self.stopped_at
        return min(self.written_at, self.first_sign_at or self.ended_at or self.started_at)

    @property
    def failed_in(self) -> Stage:
        if self.kind in ("stopped", "timed_out"):
            return self.stopped_in
        return self.result.stage if self.result and self._reported_failure() else self.stage

    @property
    def done_at(self) -> float:
        """When its target ended or its stop began."""
        result = self.result
        return min(result.at if result else math.inf, self.stopped_at or math.inf, self.ended_at or math.inf)

    @property
    def written_message(self) -> str | None:
        return None if self.written_error is None else str(self.written_error["message"])

    def enter(self, stage: Stage, at: float) -> None:
        self.stage, self.entered_at, self.loaded_at = stage, at, self.loaded_at or at

    def record_stop(self, reason: StopReason, at: float, stage: Stage | None = None) -> None:
        """The first reason stands."""
        if self.stop_reason is None:
            self.stop_reason, self.stopped_at, self.stopped_in = reason, at, stage or self.stage

    def outcome(self) -> Outcome:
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
        """Whether the rank said that it failed, and was not just answering the harness's signal."""
        result = self.result
        if result is None or result.success or result.kind not in ("raised", "exited"):
            return False
        answers_a_signal = result.kind == "exited" or result.exit_code == -signal.SIGINT
        return not (answers_a_signal and self._reported_after_signal())

    def _failed_before_stop(self) -> bool:
        return self._reported_failure() and self.failed_at < (self.stopped_at or 0)

    def _reported_after_signal(self) -> bool:
        return bool(self.result and self.signalled_at is not None and self.result.at >= self.signalled_at)

    def _hung_after_exit(self) -> bool:
        """It called sys.exit(), which is what the user needs to hear, but it had to be ended."""
        exited = self.result is not None and self.result.kind == "exited" and self._reported_failure()
        return exited and self.stop_reason != "timeout" and -(self.exit_code or 0) in self.signals

    def _ended_by_harness(self, code: int) -> bool:
        if self.result and self.exit_code_matches_result:
            return self.result.kind == "interrupted" or self._reported_after_signal()
        if code < 0:
            return -code in self.signals
        return self.result.kind == "interrupted" if self.result else self.signalled_at is not None
