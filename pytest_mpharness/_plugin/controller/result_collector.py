"""Collects what the ranks of a rank test send, and passes it on to pytest in the controller.

Besides the reports of their phases, ranks send log records, warnings, properties, subtests, coverage data and
notes. Log records are handled as they arrive. The other messages wait in the group until the ranks have
ended, so that identical messages from several ranks can be shown once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

import pytest

from ..._controller.findings import warning_guard
from ..._controller.groups import Group
from ..._controller.supervisor import Listener
from ..._protocol.coverage import CoverageData, current_merger
from ..._util.grouping import group_across_ranks
from ..._util.text import name_ranks
from .. import compat, notes
from ..fixture_placement import FixturePlan
from ..forwarding import path_check, properties, rank_data, report_attributes, setup_show, subtests
from ..forwarding import warnings as rank_warnings
from ..forwarding.logs import LogReceiver, LogSent
from ..forwarding.patches import findings
from ..forwarding.patches.tripwires import Tripped
from ..forwarding.phases import EarlyError, PhaseReport, SessionExit, SessionStop
from .report_merger import MergedResult, ReportMerger

__tracebackhide__ = True

T = TypeVar("T")

_OUTCOMES_WORST_FIRST = ("failed", "skipped", "passed")


class ResultCollector:
    """Handles the messages of one attempt of a rank test."""

    group: Group  # The caller sets this after the launch.

    def __init__(self, plan: FixturePlan, suffix: str, *, is_isolated: bool) -> None:
        """Create the collector. ``suffix`` names the case or the attempt in the titles of report sections."""
        self._plan = plan
        self._item = item = plan.item
        self.suffix = suffix
        self._is_isolated = is_isolated
        self.is_closed = False
        self.logs = LogReceiver(item.config)
        # pytest-cov has both a marker and a fixture that turn coverage off for a test.
        is_exempt = item.get_closest_marker("no_cover") or "no_cover" in item.fixturenames
        self.coverage_merger = None if is_exempt else current_merger()
        # Coverage data is kept until `close`, so that it is recorded under the context of the test's body.
        self.listeners: dict[type, Listener] = {
            LogSent: self.logs.take,
            CoverageData: lambda rank, coverage_data: rank.messages.append(coverage_data),
        }

    def all_set_up(self) -> bool:
        """Return whether every rank has reported that its set-up has passed."""
        return all(
            phases and phases[0].outcome == "passed" for phases in self.group.messages(PhaseReport).values()
        )

    def merger(self) -> ReportMerger:
        """Return a ReportMerger for what the ranks have reported so far."""
        location = compat.location(self._item)
        return ReportMerger(
            self.group.records,
            self.group.messages(PhaseReport),
            self.group.options.timeout,
            location,
            self._is_isolated,
        )

    def verdict(self) -> MergedResult | None:
        """Return the merged result of the test, or None if it has simply passed.

        If a rank has called ``pytest.exit``, call it in the controller too.
        """
        for message in self._from_all_ranks(SessionExit):
            pytest.exit(message.reason, message.returncode)
        verdict = self.merger().verdict(self.group.failures(), self._subtests())
        tripped = self._tripwires_used()
        return self.merger().tripwire(tripped, verdict) if tripped else verdict

    def has_only_timed_out(self) -> bool:
        """Return whether a timeout is the only failure, so that a retry would hide nothing else."""
        phases: list[PhaseReport] = []
        for subtest_phases in self._subtests().values():
            phases += subtest_phases
        timed_out = {record.rank for record in self.group.records if record.stop_reason == "timeout"}
        for rank, rank_phases in self.group.messages(PhaseReport).items():
            for phase in rank_phases:
                # The group's own check covers an exception in the set-up or the body. An exception in the
                # teardown of a rank that the timeout has stopped is a consequence of that stop.
                is_accounted_for = phase.raised and (phase.when != "teardown" or rank in timed_out)
                if not is_accounted_for:
                    phases.append(phase)
        has_failed = any(phase.outcome == "failed" for phase in phases)
        has_other_failure = has_failed or self._from_all_ranks(EarlyError) or self._tripwires_used()
        return self.group.has_only_timed_out() and not has_other_failure

    def _report_unfinished_phases(self) -> None:
        """Show the errors of ranks that hung or crashed before pytest could report them."""
        phases = self.group.messages(PhaseReport)
        for rank, sent in self.group.messages(EarlyError).items():
            if sent and not any(phase.when == "teardown" for phase in phases[rank]):
                text = "\n\n".join(early.error.traceback for early in sent)
                self._item.add_report_section(f"rank {rank}{self.suffix}", "earlier errors of", text)

    def _from_all_ranks(self, kind: type[T]) -> list[T]:
        """Return the messages of one type from all ranks, in the order of the ranks."""
        messages: list[T] = []
        for sent in self.group.messages(kind).values():
            messages += sent
        return messages

    def _tripwires_used(self) -> dict[int, list[str]]:
        """Return the error messages of the tripwires that were used, by rank."""
        by_rank = self.group.messages(Tripped).items()
        return {rank: [each.message for each in sent] for rank, sent in by_rank if sent}

    def _subtests(self) -> dict[int, list[PhaseReport]]:
        """Return the reports of the subtests, by rank."""
        by_rank = self.group.messages(subtests.Subtest)
        return {rank: [each.phase for each in sent] for rank, sent in by_rank.items()}

    def close(self) -> None:
        """Pass the ranks' logs, coverage, notes, warnings and properties to pytest, after all have ended."""
        item = self._item
        self.is_closed = True
        for rank, text in self.logs.close().items():
            item.add_report_section(f"rank {rank}{self.suffix}", "log", text)
        self._report_unfinished_phases()
        for coverage_data in self._from_all_ranks(CoverageData):
            assert self.coverage_merger is not None
            self.coverage_merger.add(coverage_data)
        for stop in self._from_all_ranks(SessionStop):
            setattr(item.session, stop.flag, stop.reason)
        for message in self._from_all_ranks(notes.Note):
            notes.add(item.config, message.text)
        if self._from_all_ranks(findings.LaunchedInRank):
            findings.note_launch_without_patches(self._plan)
        rank_warnings.replay(item, self.group.messages(rank_warnings.WarningSent))
        properties.replay(item, self.group.messages(properties.Property))

    def report_set_up(self) -> None:
        """Print the ``--setup-show`` lines of the ranks' set-up."""
        setup_show.show_actions(self._item.config, self.group.messages(setup_show.FixtureAction), setup=True)

    def report_body(self, *, may_fail: bool) -> None:
        """Report the subtests, and warn about fixtures whose paths differ between ranks.

        Pass ``may_fail=False`` if the test already has a verdict. A filter may turn the warning into an
        error, which must not hide the test's own failure.
        """
        _replay_subtests(self._item, self.merger(), self.group.messages(subtests.Subtest))
        with warning_guard(may_fail):
            path_check.warn_of_differing_paths(self._plan, self.group.messages(path_check.PathsGiven))

    def merge_rank_data(self) -> None:
        """Pass the ranks' results of ``pytest_mp_collect_rank_data`` to ``pytest_mp_merge_rank_data``."""
        rank_data.merge(self._item, self.group.messages(rank_data.RankData), len(self.group.ranks))

    def report_teardown(self) -> None:
        """Print the ``--setup-show`` lines of everything that the ranks did after their set-up."""
        setup_show.show_actions(self._item.config, self.group.messages(setup_show.FixtureAction), setup=False)

    def amend_report(self, report: pytest.TestReport, *, corrects_duration: bool) -> None:
        """Correct the report's duration, and add the attributes and sections that plugins made in ranks."""
        phases = self.group.messages(PhaseReport)
        if report.when != "setup" and corrects_duration:
            # The controller's call phase lasts until the ranks have torn down, so move the time of their
            # teardown to the teardown report. The controller's phase may also begin later than theirs, so
            # never report less time than the slowest rank took.
            teardown_time = _longest_duration(phases, "teardown")
            shift = teardown_time if report.when == "teardown" else -teardown_time
            report.duration = max(report.duration + shift, _longest_duration(phases, report.when))
        same_phase: dict[int, PhaseReport] = {}
        for rank, rank_phases in phases.items():
            for phase in rank_phases:
                if phase.when == report.when:
                    same_phase[rank] = phase
        report_attributes.merge_attributes(
            report, {rank: phase.attributes for rank, phase in same_phase.items()}
        )
        # A section that a hook adds to a report is only on that report. A section that is added to the item
        # is on all later reports too. So combine the rank's report of this phase with its last report.
        sections_by_rank: dict[int, list[tuple[str, str]]] = {}
        for rank, rank_phases in phases.items():
            if not rank_phases:
                continue
            sections = list(same_phase[rank].sections) if rank in same_phase else []
            sections += rank_phases[-1].sections
            sections_by_rank[rank] = list(dict.fromkeys(sections))
        for (title, text), by_rank in group_across_ranks(sections_by_rank, key=lambda section: section):
            report.sections.append((f"{title} {name_ranks(by_rank)}", text))


def _longest_duration(phases: Mapping[int, Sequence[PhaseReport]], when: str) -> float:
    """Return the longest time that any rank spent in the phase ``when``, or 0 if no rank has reported it."""
    durations: list[float] = []
    for rank_phases in phases.values():
        durations += [phase.duration for phase in rank_phases if phase.when == when]
    return max(durations, default=0)


def _replay_subtests(
    item: pytest.Item, merger: ReportMerger, sent: Mapping[int, Sequence[subtests.Subtest]]
) -> None:
    """Log one report for each subtest, with the worst outcome that it had in any rank."""
    config = item.config
    for _, by_rank in group_across_ranks(sent, key=lambda subtest: subtest.title):
        worst = min(by_rank.values(), key=lambda subtest: _OUTCOMES_WORST_FIRST.index(subtest.phase.outcome))
        report = config.hook.pytest_report_from_serializable(config=config, data=dict(worst.report))
        failed = {rank: [each.phase] for rank, each in by_rank.items() if each.phase.outcome == "failed"}
        merged = merger.merge_failed_phases(failed)
        report.longrepr = merged.longrepr if merged else worst.phase.longrepr
        if worst.context is not None:
            report.context = worst.context
        with compat.uncaptured(config):
            item.ihook.pytest_runtest_logreport(report=report)
