"""Tells the story of a failed group: as text, and as the exception that ``join`` raises."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from .._util.records import record
from .._util.text import encodable, first_line, name_ranks, name_with_role
from .errors import (
    ExpectationFailed,
    ProcessException,
    ProcessExitedException,
    ProcessRaisedException,
    ProcessStartException,
    ProcessTimeoutException,
)
from .outcomes import History
from .verdicts import Failure

_MOST_LEAKS = 20


class Details(Exception):
    """The cause of an exception whose own message is fixed, so that a traceback shows the rest."""

    __module__ = "pytest_mpharness"

    def __init__(self, text: str) -> None:
        super().__init__(encodable(text))


@record
class Fold:
    """Ranks that failed alike, and the first of their failures."""

    ranks: list[int]
    first: Failure

    @property
    def name(self) -> str:
        return name_with_role(self.ranks, self.first.history.role)


def _likeness(failure: Failure) -> Hashable:
    history = failure.history
    return (
        failure.summary,
        history.role,
        history.written_message,
        history.error and history.error.traceback,
        history.stacks,
        history.waits_in,
    )


class Account:
    def __init__(self, histories: Sequence[History], failures: Sequence[Failure], timeout: float | None):
        """``failures`` come in order of time. With none, it has only ``folds``."""
        self._histories = histories
        self._timeout = timeout
        folds: dict[Hashable, Fold] = {}
        for failure in failures:
            folds.setdefault(_likeness(failure), Fold([], failure)).ranks.append(failure.history.rank)
        self.folds = list(folds.values())

    def headline(self) -> str:
        """``rank 1 of 3 failed first; ranks 0, 2 were stopped``."""
        lead, *rest = self.folds
        size = len(self._histories)
        later = {rank for fold in rest for rank in fold.ranks}
        if lead.first.history.kind == "timed_out":
            late = [history.rank for history in self._histories if history.kind == "timed_out"]
            later.difference_update(late)
            parts = [f"{name_ranks(late)} of {size} did not end within the timeout of {self._timeout:g} s"]
        elif len(lead.ranks) > 1:
            parts = [f"{lead.name} of {size} failed alike, rank {lead.ranks[0]} first"]
        else:
            parts = [f"{lead.name} of {size} failed{' first' if size > 1 else ''}"]
        if later:
            parts.append(f"{name_ranks(later)} failed later")
        failed = {rank for fold in self.folds for rank in fold.ranks}
        if stopped := [h.rank for h in self._histories if h.kind == "stopped" and h.rank not in failed]:
            parts.append(f"{name_ranks(stopped)} {'were' if len(stopped) > 1 else 'was'} stopped")
        if folder := next(filter(None, (history.full_disk for history in self._histories)), None):
            parts.append(f"the disk is full in {folder}, where output goes: free it, or set TMPDIR")
        return "; ".join(parts)

    def summary(self, fold: Fold) -> str:
        """``rank 1: killed by SIGSEGV``."""
        summary = fold.first.summary
        if fold.first.history.kind == "timed_out":
            summary = summary.replace("timed out", f"timed out after {self._timeout:g} s", 1)
            if where := fold.first.history.waits_in:
                missing = [history.rank for history in self._histories if not history.waits_in]
                summary += f" in {where}{f', waiting for {name_ranks(missing)}' if missing else ''}"
        return f"{fold.name}: {summary}"

    def evidence(self, fold: Fold) -> str:
        """The traceback of an exception, and the stacks of a crash or a timeout."""
        history = fold.first.history
        parts = []
        if history.stacks:
            parts.append(f"Python stack of {fold.name} (most recent call last):\n{history.stacks}")
        elif history.kind == "timed_out" and history.pid is not None and not history.is_command:
            parts.append(f"There is no Python stack of {fold.name} outside the harness.")
        if history.error:
            parts.append(history.error.traceback)
        if history.written_message not in (None, first_line(history.written_message or "")):
            parts.append(history.written_message or "")
        return "\n\n".join(parts)

    def story(self, fold: Fold) -> str:
        return _paragraphs(self.summary(fold), self.evidence(fold))

    def exception(self, last_words: str = "", log_note: str = "", *, alone: bool = False) -> ProcessException:
        """``last_words`` is the end of the first rank's stderr, for a death that left no traceback.

        ``alone`` is for a rank whose failure does not concern the others.
        """
        lead, *rest = self.folds
        history = lead.first.history
        outcomes = [each.outcome() for each in self._histories]
        outcome = history.outcome()
        headline = _paragraphs("" if alone else self.headline(), log_note)
        who = history.rank, history.pid
        later = [self.story(fold) for fold in rest]
        stderr = last_words and not history.error and f"The stderr of rank {history.rank} ends:\n{last_words}"
        whole = _paragraphs(self.summary(lead), headline, self.evidence(lead), stderr or "", *later)

        error: ProcessException
        if outcome.kind == "timed_out":
            error = ProcessTimeoutException(whole, *who)
        elif outcome.kind == "start_failed":
            error = ProcessStartException(whole, *who)
        elif lead.first.is_miss:
            error = ExpectationFailed(whole, *who)
        elif (
            history.fault
            or outcome.exit_code is None
            or (history.is_command and (outcome.kind == "stopped" or not outcome.exit_code))
        ):
            error = ProcessException(whole, *who)
        elif outcome.kind == "raised":
            # Callers match the end of this message, so the other ranks' failures go in the cause.
            intro = f"process {history.rank} terminated with this error:"
            message = _paragraphs(self.summary(lead), headline, f"{intro}\n{self.evidence(lead)}")
            error = ProcessRaisedException(message, *who)
            error.exception = outcome.exception
            if later:
                error.__cause__ = Details(_paragraphs("these ranks failed later", *later))
        else:
            how = f"signal {outcome.signal_name}" if outcome.signal_name else f"exit code {outcome.exit_code}"
            message = f"process {history.rank} terminated with {how}"
            if history.is_command:
                message += f"\n\n{whole}"
            error = ProcessExitedException(message, *who, outcome.exit_code, outcome.signal_name)
            error.__cause__ = None if history.is_command else Details(whole)
        error.outcomes = outcomes
        return error


def tell_of_leaks(leaks: Mapping[int, Sequence[str]]) -> str:
    """``leaks`` describes the processes of each rank."""
    lines = [f"  rank {rank}: {name}" for rank, names in leaks.items() for name in names]
    count = f"{len(lines)} processes" if len(lines) > 1 else "a process"
    if len(lines) > _MOST_LEAKS:
        lines[_MOST_LEAKS:] = [f"  and {len(lines) - _MOST_LEAKS} more"]
    advice = 'End each and wait for it in its rank or, if that is as it should be, set leaks="ignore".'
    return "\n".join([f"{name_ranks(leaks)} leaked {count}, which the harness has killed:", *lines, advice])


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
