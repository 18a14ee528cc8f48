"""Merges what the ranks of a test said, and how they ended, into one result for each phase."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._core.accounts import Account, Fold
from .._core.errors import ProcessException
from .._core.outcomes import History
from .._core.verdicts import Failure
from .._core.wording import first_line, name_ranks
from . import internals
from .phases import Phase


@dataclass(frozen=True)
class Result:
    when: str
    outcome: Any
    longrepr: Any
    wasxfail: str | None = None
    # Set where no rank's pytest saw the failure, so that the controller's xfail marks must judge it.
    error: ProcessException | None = None


@dataclass(frozen=True)
class Merger:
    histories: Sequence[History]
    phases: Mapping[int, Sequence[Phase]]  # by rank
    timeout: float | None
    location: internals.Location

    def verdict(self, failures: Sequence[Failure]) -> Result | None:
        """None for a plain pass. A failure outranks an expected failure, and that outranks a skip."""
        if real := [failure for failure in failures if not self._is_xfail(failure)]:
            return self._failure(Account(self.histories, real, self.timeout))
        if quiet := self._folded(_failed_quietly):
            return quiet
        if failures:
            phase = self._raising_phase(failures[0].history)
            assert phase is not None
            return _as_it_stands(phase)
        for history in self.histories:
            if history.report and history.report.kind == "withdrew":
                return _as_it_stands(next(phase for phase in self.phases[history.rank] if phase.raised))
        if unfinished := [
            h.rank for h in self.histories if h.stop_reason == "withdrawal" and _was_cut_off(h)
        ]:
            message = (
                f"{name_ranks(unfinished)}: stopped before the body's end, since a peer's teardown failed"
            )
            return Result("call", "failed", message)
        xpasses = (phase for phases in self.phases.values() for phase in phases if _is_xpass(phase))
        return next(map(_as_it_stands, xpasses), None)

    def teardown_error(self) -> Result | None:
        # A stop that cuts a fixture's set-up short may well break its teardown.
        cut_short = {h.rank for h in self.histories if h.kind == "stopped" and h.failed_in == "setup"}
        return self._folded(lambda phase: phase.when == "teardown" and phase.outcome == "failed", cut_short)

    def _failure(self, account: Account) -> Result:
        lead, *later = account.folds
        history = lead.first.history
        phase = self._raising_phase(history)
        preface, message = account.headline(), account.summary(lead)
        longrepr = account.story(lead) if phase is None else phase.longrepr
        if phase is not None and lead.first.is_just_an_exception:
            message = f"{lead.name}: {internals.failure_message(longrepr) or lead.first.summary}"
        elif phase is not None:
            preface += f"\n\n{message}"
        sections = [(f"{fold.name} {_verb(fold)}", self._text(account, fold)) for fold in later]
        composed = internals.compose_failure(preface, longrepr, message, self.location, sections)
        in_a_fixture = history.failed_in == "setup" and history.kind != "timed_out"
        when = phase.when if phase else "setup" if in_a_fixture else "call"
        is_judged = phase is not None and history.kept_its_word and not lead.first.is_miss
        return Result(when, "failed", composed, error=None if is_judged else account.exception())

    def _text(self, account: Account, fold: Fold) -> str:
        phase = self._raising_phase(fold.first.history)
        if phase is None:
            return account.story(fold)
        return f"{account.summary(fold)}\n\n{phase.longrepr}"

    def _folded(self, wanted: Callable[[Phase], bool], except_ranks: Collection[int] = ()) -> Result | None:
        """The failed phases that the supervisor knows nothing of."""
        alike: dict[str, tuple[Phase, set[int]]] = {}
        for rank, phases in self.phases.items():
            for phase in filter(wanted, phases) if rank not in except_ranks else ():
                message = internals.failure_message(phase.longrepr) or first_line(str(phase.longrepr))
                alike.setdefault(message, (phase, set()))[1].add(rank)
        if not alike:
            return None
        (text, (lead, ranks)), *others = alike.items()
        where = " in teardown" if lead.when == "teardown" else ""
        preface = f"{name_ranks(ranks)} of {len(self.histories)} failed{where}"
        message = f"{name_ranks(ranks)}: {text}"
        sections = [(f"{name_ranks(who)} also failed", str(other.longrepr)) for _, (other, who) in others]
        composed = internals.compose_failure(preface, lead.longrepr, message, self.location, sections)
        return Result(lead.when, "failed", composed)

    def _raising_phase(self, history: History) -> Phase | None:
        """The phase whose exception ended the rank's test."""
        if history.kind not in ("raised", "exited") or not history.report or history.report.success:
            return None
        return next((p for p in self.phases[history.rank] if p.raised and p.when != "teardown"), None)

    def _is_xfail(self, failure: Failure) -> bool:
        phase = self._raising_phase(failure.history)
        return phase is not None and phase.wasxfail is not None and failure.history.kept_its_word


def _verb(fold: Fold) -> str:
    return "timed out" if fold.first.history.kind == "timed_out" else "failed later"


def _failed_quietly(phase: Phase) -> bool:
    is_failure = phase.outcome == "failed" and not phase.is_strict_xpass
    return is_failure and not phase.raised and phase.when != "teardown"


def _was_cut_off(history: History) -> bool:
    return history.kind == "stopped" and history.failed_in in ("load", "setup", "body")


def _is_xpass(phase: Phase) -> bool:
    return phase.is_strict_xpass or (phase.outcome == "passed" and phase.wasxfail is not None)


def _as_it_stands(phase: Phase) -> Result:
    return Result(phase.when, phase.outcome, phase.longrepr, phase.wasxfail)
