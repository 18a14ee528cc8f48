"""Merges what the ranks of a test said, and how they ended, into one result for each phase."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pytest

from ..._model.errors import ProcessException
from ..._model.failure_summary import Account, Fold
from ..._model.outcomes import History
from ..._model.verdicts import Failure
from ..._protocol.remote_errors import RemoteError
from ..._util.grouping import fold
from ..._util.records import record
from ..._util.text import first_line, name_ranks
from .. import compat
from ..forwarding.phases import Phase, is_strict_xpass


@record
class Result:
    when: str
    outcome: Any
    longrepr: Any
    wasxfail: str | None = None
    # Set where no rank's pytest saw the failure, so that the controller's xfail marks must judge it.
    error: ProcessException | None = None
    raised: RemoteError | None = None

    def exception(self) -> BaseException | None:
        """What a test in one process would have raised. Plugins go by its type, as for reruns."""
        if self.error is not None:
            return self.error
        if self.outcome == "passed" or is_strict_xpass(self.longrepr):
            return None
        if self.wasxfail is not None:
            return pytest.xfail.Exception(self.wasxfail)
        if self.outcome == "skipped":
            return pytest.skip.Exception(str(self.longrepr))
        original = self.raised and self.raised.rebuild()
        if isinstance(original, Exception) and not isinstance(original, pytest.exit.Exception):
            return original
        return pytest.fail.Exception(str(self.longrepr), pytrace=False)


@record
class Merger:
    histories: Sequence[History]
    phases: Mapping[int, Sequence[Phase]]  # by rank
    timeout: float | None
    location: compat.Location

    def verdict(self, failures: Sequence[Failure], subtests: Mapping[int, Sequence[Phase]]) -> Result | None:
        """None for a plain pass. A failure outranks an expected failure, and that outranks a skip."""
        causes = [failure for failure in failures if not failure.has_lost_a_peer]
        has_withdrawn = any(h.report and h.report.kind == "withdrew" for h in self.histories)
        if has_withdrawn or any(map(self._is_xfail, causes)):
            failures = causes
        if real := [failure for failure in failures if not self._is_xfail(failure)]:
            return self._failure(Account(self.histories, real, self.timeout))
        if quiet := self.fold_failures(_chosen(self.phases, _failed_quietly)):
            return quiet
        if failed := _chosen(subtests, lambda phase: phase.outcome == "failed"):
            return self._failed_subtests(failed)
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
        if excused := _chosen(self.phases, _was_excused_quietly):
            return _as_it_stands(next(iter(excused.values()))[0])
        xpasses = (phase for phases in self.phases.values() for phase in phases if _is_xpass(phase))
        return next(map(_as_it_stands, xpasses), None)

    def teardown_error(self, *, has_failed: bool) -> Result | None:
        """After a failure or a skip, it is no news that a peer is lost."""
        # A stop that cuts a fixture's set-up short may well break its teardown.
        reports = {history.rank: history.report for history in self.histories if history.report}
        cut_short = {rank for rank, r in reports.items() if (r.kind, r.stage) == ("interrupted", "setup")}
        failed = _chosen(
            self.phases,
            lambda p: (
                p.when == "teardown" and p.outcome == "failed" and not (has_failed and p.has_lost_a_peer)
            ),
        )
        return self.fold_failures({rank: phases for rank, phases in failed.items() if rank not in cut_short})

    def interruption(self, reason: str) -> Result:
        """Another plugin's time limit has ended the test, and the ranks were stopped as at our own."""
        late = {h.rank: [h.stacks] for h in self.histories if h.kind == "timed_out"}
        stacks = [
            f"Python stack of {name_ranks(ranks)} (most recent call last):\n{text}"
            for text, ranks in fold(late, key=str)
            if text
        ]
        preface = f"{name_ranks(late)} of {len(self.histories)} still ran" if late else "all ranks had ended"
        composed = compat.compose_failure(preface, "\n\n".join([reason, *stacks]), reason, self.location, ())
        return Result("call", "failed", composed)

    def tripwire(self, used: Mapping[int, Sequence[str]], verdict: Result | None) -> Result:
        """Ranks have used tripwires. ``verdict`` stands if it is that failure, and else follows it."""
        (message, ranks), *_ = fold(used, key=str)
        summary = first_line(message)
        has_failed = verdict is not None and verdict.outcome == "failed"
        if verdict is not None and has_failed and summary[:100] in str(verdict.longrepr):
            return Result(verdict.when, "failed", verdict.longrepr)
        preface = f"{name_ranks(ranks)} of {len(self.histories)} used a patch that only the controller has"
        sections = [("a later failure", str(verdict.longrepr))] if verdict is not None and has_failed else []
        composed = compat.compose_failure(
            preface, message, f"{name_ranks(ranks)}: {summary}", self.location, sections
        )
        return Result("call", "failed", composed)

    def leak(self, error: ProcessException) -> Result:
        preface = 'the body passed, but leaks is set to "fail"'
        summary = first_line(str(error)).removesuffix(":")
        composed = compat.compose_failure(preface, str(error), summary, self.location, ())
        return Result("call", "failed", composed, error=error)

    def _failed_subtests(self, failed: Mapping[int, Sequence[Phase]]) -> Result:
        """Each has a report of its own."""
        count = max(map(len, failed.values()))
        message = f"{name_ranks(failed)}: contains {count} failed subtest{'s' if count > 1 else ''}"
        preface = f"{name_ranks(failed)} of {len(self.histories)} failed"
        return Result("call", "failed", compat.compose_failure(preface, message, message, self.location, ()))

    def _failure(self, account: Account) -> Result:
        lead, *later = account.folds
        history = lead.first.history
        phase = self._raising_phase(history)
        preface, message = account.headline(), account.summary(lead)
        longrepr = account.story(lead) if phase is None else phase.longrepr
        if phase is not None and lead.first.is_just_an_exception:
            message = f"{lead.name}: {compat.failure_message(longrepr) or lead.first.summary}"
        elif phase is not None:
            preface += f"\n\n{message}"
        sections = [(f"{each.name} {_verb(each)}", self._text(account, each)) for each in later]
        composed = compat.compose_failure(preface, longrepr, message, self.location, sections)
        in_a_fixture = history.failed_in == "setup" and history.kind != "timed_out"
        when = phase.when if phase else "setup" if in_a_fixture else "call"
        is_judged = phase is not None and history.kept_its_word and not lead.first.is_miss
        return Result(
            when, "failed", composed, error=None if is_judged else account.exception(), raised=history.error
        )

    def _text(self, account: Account, fold: Fold) -> str:
        phase = self._raising_phase(fold.first.history)
        if phase is None:
            return account.story(fold)
        return f"{account.summary(fold)}\n\n{phase.longrepr}"

    def fold_failures(self, failed: Mapping[int, Sequence[Phase]]) -> Result | None:
        """The failed phases that the supervisor knows nothing of."""
        alike: dict[str, tuple[Phase, set[int]]] = {}
        for rank, phases in failed.items():
            for phase in phases:
                message = compat.failure_message(phase.longrepr) or first_line(str(phase.longrepr))
                alike.setdefault(message, (phase, set()))[1].add(rank)
        if not alike:
            return None
        (text, (lead, ranks)), *others = alike.items()
        where = " in teardown" if lead.when == "teardown" else ""
        preface = f"{name_ranks(ranks)} of {len(self.histories)} failed{where}"
        message = f"{name_ranks(ranks)}: {text}"
        sections = [(f"{name_ranks(who)} also failed", str(other.longrepr)) for _, (other, who) in others]
        composed = compat.compose_failure(preface, lead.longrepr, message, self.location, sections)
        return Result(lead.when, "failed", composed)

    def _raising_phase(self, history: History) -> Phase | None:
        """The phase whose exception ended the rank's test."""
        if history.kind not in ("raised", "exited") or not history.report or history.report.success:
            return None
        return next((p for p in self.phases[history.rank] if p.raised and p.when != "teardown"), None)

    def _is_xfail(self, failure: Failure) -> bool:
        phase = self._raising_phase(failure.history)
        return phase is not None and phase.wasxfail is not None and failure.history.kept_its_word


def _chosen(phases: Mapping[int, Sequence[Phase]], wanted: Callable[[Phase], bool]) -> dict[int, list[Phase]]:
    return {rank: found for rank, own in phases.items() if (found := list(filter(wanted, own)))}


def _verb(fold: Fold) -> str:
    return "timed out" if fold.first.history.kind == "timed_out" else "failed later"


def _failed_quietly(phase: Phase) -> bool:
    is_failure = phase.outcome == "failed" and not is_strict_xpass(phase.longrepr)
    return is_failure and not phase.raised and phase.when != "teardown"


def _was_excused_quietly(phase: Phase) -> bool:
    """Return whether a plugin, such as pytest-check, has made a skip or an xfail of a phase that passed."""
    return phase.outcome == "skipped" and not phase.raised and phase.when != "teardown"


def _was_cut_off(history: History) -> bool:
    return history.kind == "stopped" and history.failed_in in ("load", "setup", "body")


def _is_xpass(phase: Phase) -> bool:
    return is_strict_xpass(phase.longrepr) or (phase.outcome == "passed" and phase.wasxfail is not None)


def _as_it_stands(phase: Phase) -> Result:
    return Result(phase.when, phase.outcome, phase.longrepr, phase.wasxfail)
