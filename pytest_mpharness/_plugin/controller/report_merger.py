"""Merges the results of a rank test's ranks into one result for the controller to report.

There are two sources. Each rank's pytest sends a ``PhaseReport`` for the set-up, the body and the teardown.
The supervisor keeps a ``RankRecord`` of how each process ended, which also covers crashes and timeouts that
pytest could not report. The merged result shows the first failure in full, and mentions identical failures
only once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pytest

from ..._model.child_verdicts import problem_texts
from ..._model.errors import ProcessException, ProcessStartException
from ..._model.failure_summary import (
    FailureSummary,
    SimilarFailures,
    describe_stopped_teardown,
    name_with_hosts,
)
from ..._model.outcomes import RankRecord
from ..._model.verdicts import Failure
from ..._protocol.remote_errors import RemoteError
from ..._util.grouping import group_across_ranks, group_by
from ..._util.records import light_dataclass
from ..._util.text import first_line
from .. import compat
from ..forwarding.phases import PhaseReport, is_strict_xpass


@light_dataclass
class MergedResult:
    """The result of all ranks together. The first four fields are those of ``pytest.TestReport``."""

    when: str
    outcome: Any
    longrepr: Any
    wasxfail: str | None = None
    # This is set if pytest did not see the failure in any rank, as with a crash or a timeout. The xfail
    # markers must then be applied to it in the controller.
    error: ProcessException | None = None
    raised: RemoteError | None = None  # The exception of the rank that failed first.

    def exception(self) -> BaseException | None:
        """Return the exception that the test would have raised in a single process, or None if it would not.

        Other plugins look at the exception's type, for example to decide whether to rerun the test.
        """
        if self.error is not None:
            return self.error
        if self.outcome == "passed" or is_strict_xpass(self.longrepr):
            return None
        if self.wasxfail is not None:
            return pytest.xfail.Exception(self.wasxfail)
        if self.outcome == "skipped":
            return pytest.skip.Exception(str(self.longrepr))
        original = None if self.raised is None else self.raised.rebuild()
        if isinstance(original, Exception) and not isinstance(original, pytest.exit.Exception):
            return original
        return pytest.fail.Exception(str(self.longrepr), pytrace=False)


@light_dataclass
class ReportMerger:
    """Builds merged results from the records and the phase reports of one group."""

    records: Sequence[RankRecord]
    phases: Mapping[int, Sequence[PhaseReport]]  # The keys are the ranks.
    timeout: float | None
    location: compat.Location  # The test's location, for a failure that has none of its own.
    is_isolated: bool = False  # Under --mp-isolate, an ordinary failure is reported without naming its rank.

    def verdict(
        self, failures: Sequence[Failure], subtests: Mapping[int, Sequence[PhaseReport]]
    ) -> MergedResult | None:
        """Return the result of the test's set-up and body, or None if the test has simply passed.

        A failure takes precedence over an expected failure, which takes precedence over a skip.

        Args:
            failures: The group's failures, with the root cause first.
            subtests: The reports of the subtests, by rank.
        """
        # A rank that skips or xfails may leave its peers in a collective. Their lost-peer errors then do not
        # count.
        causes = [failure for failure in failures if not failure.has_lost_a_peer]
        has_skipped = any(record.result and record.result.kind == "skipped" for record in self.records)
        if has_skipped or any(map(self._is_xfail, causes)):
            failures = causes

        unexpected = [failure for failure in failures if not self._is_xfail(failure)]
        if unexpected:
            return self._failure(FailureSummary(self.records, unexpected, self.timeout))
        without_exception = self.merge_failed_phases(_filter_phases(self.phases, _failed_without_raising))
        if without_exception is not None:
            return without_exception
        failed_subtests = _filter_phases(subtests, lambda phase: phase.outcome == "failed")
        if failed_subtests:
            return self._failed_subtests(failed_subtests)

        if failures:  # Only expected failures are left.
            phase = self._phase_of(failures[0])
            assert phase is not None
            return _result_from_phase(phase)
        for record in self.records:
            if record.result and record.result.kind == "skipped":
                return _result_from_phase(next(phase for phase in self.phases[record.rank] if phase.raised))

        # The stop reason "skip" is also used after a failed teardown. No rank has skipped, so that is the
        # cause.
        unfinished = [
            record.rank
            for record in self.records
            if record.stop_reason == "skip" and _was_stopped_early(record)
        ]
        if unfinished:
            message = (
                f"{self._name(unfinished)}: stopped during the test, because another rank's teardown failed"
            )
            return MergedResult("call", "failed", message)

        for is_wanted in (_was_skipped_by_plugin, _is_xpass):
            phase = self._first_phase(is_wanted)
            if phase is not None:
                return _result_from_phase(phase)
        return None

    def _first_phase(self, is_wanted: Callable[[PhaseReport], bool]) -> PhaseReport | None:
        """Return the first matching phase of the lowest rank that has one."""
        for rank_phases in self.phases.values():
            for phase in rank_phases:
                if is_wanted(phase):
                    return phase
        return None

    def teardown_error(self, *, has_failed: bool) -> MergedResult | None:
        """Return the merged error of the ranks' teardown, or None if there was none.

        Pass ``has_failed=True`` if the test has failed or was skipped. A lost peer is then to be expected, so
        that error is ignored.
        """

        def is_error(phase: PhaseReport) -> bool:
            if has_failed and phase.has_lost_a_peer:
                return False
            return phase.when == "teardown" and phase.outcome == "failed"

        failed = _filter_phases(self.phases, is_error)
        # Ignore a rank that was stopped during set-up. Interrupting a fixture can easily break its teardown.
        for record in self.records:
            result = record.result
            if result and result.kind == "interrupted" and result.stage == "setup":
                failed.pop(record.rank, None)
            # A rank whose disk a search has filled may raise anything but a failed assert.
            if record.injected_fault and not any(phase.is_assertion for phase in failed.get(record.rank, ())):
                failed.pop(record.rank, None)
        return self.merge_failed_phases(failed)

    def interruption(self, reason: str) -> MergedResult:
        """Return the result of a test that another plugin's time limit has ended.

        The ranks have been stopped as for the harness's own timeout, so the result includes their stacks.
        """
        stacks_by_rank = {
            record.rank: [record.stacks] for record in self.records if record.kind == "timed_out"
        }
        stacks = [
            f"Python stack of {self._name(ranks)} (most recent call last):\n{text}"
            for text, ranks in group_across_ranks(stacks_by_rank, key=str)
            if text
        ]
        if stacks_by_rank:
            preface = f"{self._name(stacks_by_rank)} of {len(self.records)} still ran"
        else:
            preface = "all ranks had ended"
        composed = compat.compose_failure(preface, "\n\n".join([reason, *stacks]), reason, self.location, ())
        return MergedResult("call", "failed", composed)

    def tripwire(self, used: Mapping[int, Sequence[str]], verdict: MergedResult | None) -> MergedResult:
        """Return the failure of a test whose ranks have used tripwires.

        ``used`` holds the tripwires' messages by rank. If ``verdict`` already shows the tripwire's error, its
        text is kept. If it is another failure, it is shown after the tripwire.
        """
        message, ranks = group_across_ranks(used, key=str)[0]
        summary = first_line(message)
        has_failed = verdict is not None and verdict.outcome == "failed"
        if verdict is not None and has_failed and summary[:100] in str(verdict.longrepr):
            return MergedResult(verdict.when, "failed", verdict.longrepr)
        preface = f"{self._name(ranks)} of {len(self.records)} used a patch that only the controller has"
        sections = [("a later failure", str(verdict.longrepr))] if verdict is not None and has_failed else []
        composed = compat.compose_failure(
            preface, message, f"{self._name(ranks)}: {summary}", self.location, sections
        )
        return MergedResult("call", "failed", composed)

    def finding(self, error: ProcessException) -> MergedResult:
        """Return the failure of a test whose ranks have passed, but whose launcher or leaks fail it."""
        is_leak = not isinstance(error, ProcessStartException)
        preface = 'the body passed, but leaks is set to "fail"' if is_leak else "the launcher has failed"
        summary = first_line(str(error)).removesuffix(":")
        composed = compat.compose_failure(preface, str(error), summary, self.location, ())
        return MergedResult("call", "failed", composed, error=error)

    def _name(self, ranks: Iterable[int]) -> str:
        return name_with_hosts([self.records[rank] for rank in ranks])

    def _failed_subtests(self, failed: Mapping[int, Sequence[PhaseReport]]) -> MergedResult:
        """Return a failure that only counts the failed subtests, since each has a report of its own."""
        count = max(map(len, failed.values()))
        message = f"{self._name(failed)}: contains {count} failed subtest{'s' if count > 1 else ''}"
        preface = f"{self._name(failed)} of {len(self.records)} failed"
        return MergedResult(
            "call", "failed", compat.compose_failure(preface, message, message, self.location, ())
        )

    def _failure(self, summary: FailureSummary) -> MergedResult:
        """Return a result that shows the first failure in full, and each different later one in a section."""
        lead, *later = summary.similar_failures
        record = lead.first.record
        phase = self._phase_of(lead.first)
        is_ordinary = lead.first.is_explained_by_traceback and not record.child_problems
        if self.is_isolated and is_ordinary and phase is not None:
            return MergedResult(phase.when, "failed", phase.longrepr, raised=record.error)
        preface, message = summary.headline(), summary.line(lead)
        longrepr = summary.text(lead) if phase is None else phase.longrepr
        if phase is not None and lead.first.is_explained_by_traceback:
            message = f"{lead.name}: {compat.failure_message(longrepr) or lead.first.summary}"
        elif phase is not None:
            preface += f"\n\n{message}"
        sections = [(each.title, self._section_text(summary, each)) for each in later]
        if phase is not None:
            sections[:0] = [
                (f"a child of {lead.name}", text) for text in problem_texts(record.child_problems)
            ]
        cut_short = [each for each in self.records if each.stop_reason == "teardown"]
        sections += [(f"teardown of rank {each.rank}", describe_stopped_teardown(each)) for each in cut_short]
        composed = compat.compose_failure(preface, longrepr, message, self.location, sections)
        if phase is not None:
            when = phase.when
        elif record.failed_in == "setup" and record.kind != "timed_out":
            when = "setup"
        else:
            when = "call"
        # The rank's own report is final, unless the rank then crashed or hung, or missed its expectation.
        was_judged_in_rank = (
            phase is not None and record.exit_code_matches_result and not lead.first.is_unmet_expectation
        )
        error = None if was_judged_in_rank else summary.exception()
        return MergedResult(when, "failed", composed, error=error, raised=record.error)

    def _section_text(self, summary: FailureSummary, similar: SimilarFailures) -> str:
        """Return the text of a later failure, with pytest's traceback if the rank has sent one."""
        phase = self._phase_of(similar.first)
        if phase is None or summary.is_folded(similar.first):
            return summary.text(similar)
        child_texts = problem_texts(similar.first.record.child_problems)
        return "\n\n".join([summary.line(similar), str(phase.longrepr), *child_texts])

    def merge_failed_phases(self, failed: Mapping[int, Sequence[PhaseReport]]) -> MergedResult | None:
        """Merge failed phases, given by rank, into one result. Return None if there are none.

        This is for failures that the supervisor does not know about, such as those of a subtest or a
        teardown. Phases that have the same message are shown once.
        """
        pairs: list[tuple[int, PhaseReport]] = []
        for rank, phases in failed.items():
            pairs += [(rank, phase) for phase in phases]
        if not pairs:
            return None
        distinct = []  # Each entry holds a message, the first phase that has it, and all ranks that have it.
        for text, same_message in group_by(pairs, key=lambda pair: _message_of(pair[1])).items():
            _, first_phase = same_message[0]
            distinct.append((text, first_phase, {rank for rank, _ in same_message}))
        text, lead, ranks = distinct[0]
        where = " in teardown" if lead.when == "teardown" else ""
        preface = f"{self._name(ranks)} of {len(self.records)} failed{where}"
        message = f"{self._name(ranks)}: {text}"
        sections = [
            (f"{self._name(other_ranks)} also failed", str(other.longrepr))
            for _, other, other_ranks in distinct[1:]
        ]
        composed = compat.compose_failure(preface, lead.longrepr, message, self.location, sections)
        return MergedResult(lead.when, "failed", composed)

    def _phase_of(self, failure: Failure) -> PhaseReport | None:
        """Return the set-up or call phase whose exception is the rank's failure, if there is one."""
        record = failure.record
        if failure.child is not None:
            return None
        if record.kind not in ("raised", "exited") or not record.result or record.result.success:
            return None
        for phase in self.phases[record.rank]:
            if phase.raised and phase.when != "teardown":
                return phase
        return None

    def _is_xfail(self, failure: Failure) -> bool:
        """Return whether the rank's pytest expected this failure, and the rank then exited normally."""
        phase = self._phase_of(failure)
        return phase is not None and phase.wasxfail is not None and failure.record.exit_code_matches_result


def _filter_phases(
    phases: Mapping[int, Sequence[PhaseReport]], is_wanted: Callable[[PhaseReport], bool]
) -> dict[int, list[PhaseReport]]:
    """Return the matching phases by rank. Ranks that have none are left out."""
    by_rank = {}
    for rank, rank_phases in phases.items():
        matching = [phase for phase in rank_phases if is_wanted(phase)]
        if matching:
            by_rank[rank] = matching
    return by_rank


def _message_of(phase: PhaseReport) -> str:
    return compat.failure_message(phase.longrepr) or first_line(str(phase.longrepr))


def _failed_without_raising(phase: PhaseReport) -> bool:
    """Return whether a plugin or a subtest has failed a set-up or a body that raised no exception."""
    is_failure = phase.outcome == "failed" and not is_strict_xpass(phase.longrepr)
    return is_failure and not phase.raised and phase.when != "teardown"


def _was_skipped_by_plugin(phase: PhaseReport) -> bool:
    """Return whether a plugin, such as pytest-check, has turned a passing phase into a skip or an xfail."""
    return phase.outcome == "skipped" and not phase.raised and phase.when != "teardown"


def _was_stopped_early(record: RankRecord) -> bool:
    """Return whether the harness stopped the rank before the end of the test's body."""
    return record.kind == "stopped" and record.failed_in in ("load", "setup", "body")


def _is_xpass(phase: PhaseReport) -> bool:
    return is_strict_xpass(phase.longrepr) or (phase.outcome == "passed" and phase.wasxfail is not None)


def _result_from_phase(phase: PhaseReport) -> MergedResult:
    return MergedResult(phase.when, phase.outcome, phase.longrepr, phase.wasxfail)
