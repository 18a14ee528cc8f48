"""Merges what the ranks of a test said, and how they ended, into one result for each phase."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pytest

from ..._model.errors import ProcessException
from ..._model.failure_summary import FailureSummary, SimilarFailures
from ..._model.outcomes import RankRecord
from ..._model.verdicts import Failure
from ..._protocol.remote_errors import RemoteError
from ..._util.grouping import group_across_ranks, group_by
from ..._util.records import light_dataclass
from ..._util.text import first_line, name_ranks
from .. import compat
from ..forwarding.phases import PhaseReport, is_strict_xpass


@light_dataclass
class MergedResult:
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


@light_dataclass
class ReportMerger:
    records: Sequence[RankRecord]
    phases: Mapping[int, Sequence[PhaseReport]]  # by rank
    timeout: float | None
    location: compat.Location

    def verdict(
        self, failures: Sequence[Failure], subtests: Mapping[int, Sequence[PhaseReport]]
    ) -> MergedResult | None:
        """None for a plain pass. A failure outranks an expected failure, and that outranks a skip."""
        causes = [failure for failure in failures if not failure.has_lost_a_peer]
        has_skipped = any(h.result and h.result.kind == "skipped" for h in self.records)
        if has_skipped or any(map(self._is_xfail, causes)):
            failures = causes
        if real := [failure for failure in failures if not self._is_xfail(failure)]:
            return self._failure(FailureSummary(self.records, real, self.timeout))
        if quiet := self.merge_failed_phases(_chosen(self.phases, _failed_quietly)):
            return quiet
        if failed := _chosen(subtests, lambda phase: phase.outcome == "failed"):
            return self._failed_subtests(failed)
        if failures:
            phase = self._raising_phase(failures[0].record)
            assert phase is not None
            return _as_it_stands(phase)
        for record in self.records:
            if record.result and record.result.kind == "skipped":
                return _as_it_stands(next(phase for phase in self.phases[record.rank] if phase.raised))
        if unfinished := [h.rank for h in self.records if h.stop_reason == "skip" and _was_cut_off(h)]:
            message = (
                f"{name_ranks(unfinished)}: stopped before the body's end, since a peer's teardown failed"
            )
            return MergedResult("call", "failed", message)
        if skipped := _chosen(self.phases, _was_skipped_by_plugin):
            return _as_it_stands(next(iter(skipped.values()))[0])
        xpasses = (phase for phases in self.phases.values() for phase in phases if _is_xpass(phase))
        return next(map(_as_it_stands, xpasses), None)

    def teardown_error(self, *, has_failed: bool) -> MergedResult | None:
        """After a failure or a skip, it is no news that a peer is lost."""
        # A stop that cuts a fixture's set-up short may well break its teardown.
        results = {record.rank: record.result for record in self.records if record.result}
        cut_short = {rank for rank, r in results.items() if (r.kind, r.stage) == ("interrupted", "setup")}
        failed = _chosen(
            self.phases,
            lambda p: (
                p.when == "teardown" and p.outcome == "failed" and not (has_failed and p.has_lost_a_peer)
            ),
        )
        return self.merge_failed_phases(
            {rank: phases for rank, phases in failed.items() if rank not in cut_short}
        )

    def interruption(self, reason: str) -> MergedResult:
        """Another plugin's time limit has ended the test, and the ranks were stopped as at our own."""
        late = {h.rank: [h.stacks] for h in self.records if h.kind == "timed_out"}
        stacks = [
            f"Python stack of {name_ranks(ranks)} (most recent call last):\n{text}"
            for text, ranks in group_across_ranks(late, key=str)
            if text
        ]
        preface = f"{name_ranks(late)} of {len(self.records)} still ran" if late else "all ranks had ended"
        composed = compat.compose_failure(preface, "\n\n".join([reason, *stacks]), reason, self.location, ())
        return MergedResult("call", "failed", composed)

    def tripwire(self, used: Mapping[int, Sequence[str]], verdict: MergedResult | None) -> MergedResult:
        """Ranks have used tripwires. ``verdict`` stands if it is that failure, and else follows it."""
        (message, ranks), *_ = group_across_ranks(used, key=str)
        summary = first_line(message)
        has_failed = verdict is not None and verdict.outcome == "failed"
        if verdict is not None and has_failed and summary[:100] in str(verdict.longrepr):
            return MergedResult(verdict.when, "failed", verdict.longrepr)
        preface = f"{name_ranks(ranks)} of {len(self.records)} used a patch that only the controller has"
        sections = [("a later failure", str(verdict.longrepr))] if verdict is not None and has_failed else []
        composed = compat.compose_failure(
            preface, message, f"{name_ranks(ranks)}: {summary}", self.location, sections
        )
        return MergedResult("call", "failed", composed)

    def leak(self, error: ProcessException) -> MergedResult:
        preface = 'the body passed, but leaks is set to "fail"'
        summary = first_line(str(error)).removesuffix(":")
        composed = compat.compose_failure(preface, str(error), summary, self.location, ())
        return MergedResult("call", "failed", composed, error=error)

    def _failed_subtests(self, failed: Mapping[int, Sequence[PhaseReport]]) -> MergedResult:
        """Each has a report of its own."""
        count = max(map(len, failed.values()))
        message = f"{name_ranks(failed)}: contains {count} failed subtest{'s' if count > 1 else ''}"
        preface = f"{name_ranks(failed)} of {len(self.records)} failed"
        return MergedResult(
            "call", "failed", compat.compose_failure(preface, message, message, self.location, ())
        )

    def _failure(self, summary: FailureSummary) -> MergedResult:
        lead, *later = summary.similar_failures
        record = lead.first.record
        phase = self._raising_phase(record)
        preface, message = summary.headline(), summary.line(lead)
        longrepr = summary.text(lead) if phase is None else phase.longrepr
        if phase is not None and lead.first.is_just_an_exception:
            message = f"{lead.name}: {compat.failure_message(longrepr) or lead.first.summary}"
        elif phase is not None:
            preface += f"\n\n{message}"
        sections = [(f"{each.name} {_verb(each)}", self._text(summary, each)) for each in later]
        composed = compat.compose_failure(preface, longrepr, message, self.location, sections)
        in_a_fixture = record.failed_in == "setup" and record.kind != "timed_out"
        when = phase.when if phase else "setup" if in_a_fixture else "call"
        is_judged = phase is not None and record.exit_code_matches_result and not lead.first.is_miss
        return MergedResult(
            when, "failed", composed, error=None if is_judged else summary.exception(), raised=record.error
        )

    def _text(self, summary: FailureSummary, similar: SimilarFailures) -> str:
        phase = self._raising_phase(similar.first.record)
        if phase is None:
            return summary.text(similar)
        return f"{summary.line(similar)}\n\n{phase.longrepr}"

    def merge_failed_phases(self, failed: Mapping[int, Sequence[PhaseReport]]) -> MergedResult | None:
        """The failed phases that the supervisor knows nothing of."""
        pairs = [(rank, phase) for rank, phases in failed.items() for phase in phases]
        if not pairs:
            return None
        (text, lead, ranks), *others = [
            (message, group[0][1], {rank for rank, _ in group})
            for message, group in group_by(pairs, key=lambda pair: _message_of(pair[1])).items()
        ]
        where = " in teardown" if lead.when == "teardown" else ""
        preface = f"{name_ranks(ranks)} of {len(self.records)} failed{where}"
        message = f"{name_ranks(ranks)}: {text}"
        sections = [(f"{name_ranks(who)} also failed", str(other.longrepr)) for _, other, who in others]
        composed = compat.compose_failure(preface, lead.longrepr, message, self.location, sections)
        return MergedResult(lead.when, "failed", composed)

    def _raising_phase(self, record: RankRecord) -> PhaseReport | None:
        """The phase whose exception ended the rank's test."""
        if record.kind not in ("raised", "exited") or not record.result or record.result.success:
            return None
        return next((p for p in self.phases[record.rank] if p.raised and p.when != "teardown"), None)

    def _is_xfail(self, failure: Failure) -> bool:
        phase = self._raising_phase(failure.record)
        return phase is not None and phase.wasxfail is not None and failure.record.exit_code_matches_result


def _chosen(
    phases: Mapping[int, Sequence[PhaseReport]], wanted: Callable[[PhaseReport], bool]
) -> dict[int, list[PhaseReport]]:
    return {rank: found for rank, own in phases.items() if (found := list(filter(wanted, own)))}


def _message_of(phase: PhaseReport) -> str:
    return compat.failure_message(phase.longrepr) or first_line(str(phase.longrepr))


def _verb(similar: SimilarFailures) -> str:
    return "timed out" if similar.first.record.kind == "timed_out" else "failed later"


def _failed_quietly(phase: PhaseReport) -> bool:
    is_failure = phase.outcome == "failed" and not is_strict_xpass(phase.longrepr)
    return is_failure and not phase.raised and phase.when != "teardown"


def _was_skipped_by_plugin(phase: PhaseReport) -> bool:
    """Return whether a plugin, such as pytest-check, has made a skip or an xfail of a phase that passed."""
    return phase.outcome == "skipped" and not phase.raised and phase.when != "teardown"


def _was_cut_off(record: RankRecord) -> bool:
    return record.kind == "stopped" and record.failed_in in ("load", "setup", "body")


def _is_xpass(phase: PhaseReport) -> bool:
    return is_strict_xpass(phase.longrepr) or (phase.outcome == "passed" and phase.wasxfail is not None)


def _as_it_stands(phase: PhaseReport) -> MergedResult:
    return MergedResult(phase.when, phase.outcome, phase.longrepr, phase.wasxfail)
