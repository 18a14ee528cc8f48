"""Tells the story of a failed group: as text, and as the exception that ``join`` raises."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from .._util.grouping import group_by
from .._util.records import light_dataclass
from .._util.text import encodable, first_line, name_ranks, name_with_role
from .errors import (
    ExpectationFailed,
    ProcessException,
    ProcessExitedException,
    ProcessRaisedException,
    ProcessStartException,
    ProcessTimeoutException,
)
from .outcomes import RankRecord
from .verdicts import Failure

_MAX_LEAKS = 20


class Details(Exception):
    """The cause of an exception whose own message is fixed, so that a traceback shows the rest."""

    __module__ = "pytest_mpharness"

    def __init__(self, text: str) -> None:
        super().__init__(encodable(text))


@light_dataclass
class SimilarFailures:
    """Ranks that failed alike, and the first of their failures."""

    ranks: list[int]
    first: Failure

    @property
    def name(self) -> str:
        return name_with_role(self.ranks, self.first.record.role)


def _likeness(failure: Failure) -> Hashable:
    record = failure.record
    return (
        failure.summary,
        record.role,
        record.written_message,
        record.error and record.error.traceback,
        record.stacks,
        record.waits_in,
    )


class FailureSummary:
    def __init__(self, records: Sequence[RankRecord], failures: Sequence[Failure], timeout: float | None):
        """``failures`` come in order of time. With none, it has only ``similar_failures``."""
        self._records = records
        self._timeout = timeout
        self.similar_failures = [
            SimilarFailures([failure.record.rank for failure in group], group[0])
            for group in group_by(failures, _likeness).values()
        ]

    def headline(self) -> str:
        """``rank 1 of 3 failed first; ranks 0, 2 were stopped``."""
        lead, *rest = self.similar_failures
        size = len(self._records)
        later = {rank for similar in rest for rank in similar.ranks}
        if lead.first.record.kind == "timed_out":
            late = [record.rank for record in self._records if record.kind == "timed_out"]
            later.difference_update(late)
            parts = [f"{name_ranks(late)} of {size} did not end within the timeout of {self._timeout:g} s"]
        elif len(lead.ranks) > 1:
            parts = [f"{lead.name} of {size} failed alike, rank {lead.ranks[0]} first"]
        else:
            parts = [f"{lead.name} of {size} failed{' first' if size > 1 else ''}"]
        if later:
            parts.append(f"{name_ranks(later)} failed later")
        failed = {rank for similar in self.similar_failures for rank in similar.ranks}
        if stopped := [h.rank for h in self._records if h.kind == "stopped" and h.rank not in failed]:
            parts.append(f"{name_ranks(stopped)} {'were' if len(stopped) > 1 else 'was'} stopped")
        if folder := next(filter(None, (record.full_disk for record in self._records)), None):
            parts.append(f"the disk is full in {folder}, where output goes: free it, or set TMPDIR")
        return "; ".join(parts)

    def line(self, similar: SimilarFailures) -> str:
        """``rank 1: killed by SIGSEGV``."""
        summary = similar.first.summary
        if similar.first.record.kind == "timed_out":
            summary = summary.replace("timed out", f"timed out after {self._timeout:g} s", 1)
            if where := similar.first.record.waits_in:
                missing = [record.rank for record in self._records if not record.waits_in]
                summary += f" in {where}{f', waiting for {name_ranks(missing)}' if missing else ''}"
        return f"{similar.name}: {summary}"

    def evidence(self, similar: SimilarFailures) -> str:
        """The traceback of an exception, and the stacks of a crash or a timeout."""
        record = similar.first.record
        parts = []
        if record.stacks:
            parts.append(f"Python stack of {similar.name} (most recent call last):\n{record.stacks}")
        elif record.kind == "timed_out" and record.pid is not None and not record.is_command:
            parts.append(f"There is no Python stack of {similar.name} outside the harness.")
        if record.error:
            parts.append(record.error.traceback)
        if record.written_message not in (None, first_line(record.written_message or "")):
            parts.append(record.written_message or "")
        return "\n\n".join(parts)

    def text(self, similar: SimilarFailures) -> str:
        return _paragraphs(self.line(similar), self.evidence(similar))

    def exception(
        self, stderr_tail: str = "", log_note: str = "", *, alone: bool = False
    ) -> ProcessException:
        """``stderr_tail`` is the end of the first rank's stderr, for a death that left no traceback.

        ``alone`` is for a rank whose failure does not concern the others.
        """
        lead, *rest = self.similar_failures
        record = lead.first.record
        outcomes = [each.outcome() for each in self._records]
        outcome = record.outcome()
        headline = _paragraphs("" if alone else self.headline(), log_note)
        who = record.rank, record.pid
        later = [self.text(similar) for similar in rest]
        stderr = stderr_tail and not record.error and f"The stderr of rank {record.rank} ends:\n{stderr_tail}"
        whole = _paragraphs(self.line(lead), headline, self.evidence(lead), stderr or "", *later)

        error: ProcessException
        if outcome.kind == "timed_out":
            error = ProcessTimeoutException(whole, *who)
        elif outcome.kind == "start_failed":
            error = ProcessStartException(whole, *who)
        elif lead.first.is_miss:
            error = ExpectationFailed(whole, *who)
        elif (
            record.fault
            or outcome.exit_code is None
            or (record.is_command and (outcome.kind == "stopped" or not outcome.exit_code))
        ):
            error = ProcessException(whole, *who)
        elif outcome.kind == "raised":
            # Callers match the end of this message, so the other ranks' failures go in the cause.
            intro = f"process {record.rank} terminated with this error:"
            message = _paragraphs(self.line(lead), headline, f"{intro}\n{self.evidence(lead)}")
            error = ProcessRaisedException(message, *who)
            error.exception = outcome.exception
            if later:
                error.__cause__ = Details(_paragraphs("these ranks failed later", *later))
        else:
            how = f"signal {outcome.signal_name}" if outcome.signal_name else f"exit code {outcome.exit_code}"
            message = f"process {record.rank} terminated with {how}"
            if record.is_command:
                message += f"\n\n{whole}"
            error = ProcessExitedException(message, *who, outcome.exit_code, outcome.signal_name)
            error.__cause__ = None if record.is_command else Details(whole)
        error.outcomes = outcomes
        return error


def describe_leaks(leaks: Mapping[int, Sequence[str]]) -> str:
    """``leaks`` describes the processes of each rank."""
    lines = [f"  rank {rank}: {name}" for rank, names in leaks.items() for name in names]
    count = f"{len(lines)} processes" if len(lines) > 1 else "a process"
    if len(lines) > _MAX_LEAKS:
        lines[_MAX_LEAKS:] = [f"  and {len(lines) - _MAX_LEAKS} more"]
    advice = 'End each and wait for it in its rank or, if that is intended, set leaks="ignore".'
    return "\n".join([f"{name_ranks(leaks)} leaked {count}, which the harness has killed:", *lines, advice])


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
