"""Takes in all that the ranks of a test send beside their verdicts, and hands it to pytest."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import TypeVar

import pytest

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
from ..forwarding.patches.tripwires import Tripped
from ..forwarding.phases import EarlyError, PhaseReport, SessionExit, SessionStop
from .report_merger import MergedResult, ReportMerger

__tracebackhide__ = True

T = TypeVar("T")


class ResultCollector:
    group: Group  # once it has been launched

    def __init__(self, plan: FixturePlan, suffix: str) -> None:
        """``suffix`` tells apart the sections of a test that runs several cases."""
        self._plan = plan
        self._item = item = plan.item
        self.suffix = suffix
        self.is_closed = False
        self.logs = LogReceiver(item.config)
        is_exempt = item.get_closest_marker("no_cover") or "no_cover" in item.fixturenames  # pytest-cov's
        self.coverage_merger = None if is_exempt else current_merger()
        # Coverage waits for the end, so that it falls under the context of the test's body.
        self.listeners: dict[type, Listener] = {
            LogSent: self.logs.take,
            CoverageData: lambda rank, coverage_data: rank.messages.append(coverage_data),
        }

    def all_set_up(self) -> bool:
        return all(
            phases and phases[0].outcome == "passed" for phases in self.group.messages(PhaseReport).values()
        )

    def merger(self) -> ReportMerger:
        location = compat.location(self._item)
        return ReportMerger(
            self.group.records, self.group.messages(PhaseReport), self.group.options.timeout, location
        )

    def verdict(self) -> MergedResult | None:
        for message in self._from_all_ranks(SessionExit):
            pytest.exit(message.reason, message.returncode)
        verdict = self.merger().verdict(self.group.failures(), self._subtests())
        tripped = self._tripwires_used()
        return self.merger().tripwire(tripped, verdict) if tripped else verdict

    def has_only_timed_out(self) -> bool:
        """Whether a retry would hide no other failure."""
        subtest_phases = [phase for own in self._subtests().values() for phase in own]
        # A teardown that fails once the timeout has stopped its rank is a result of that.
        late = {record.rank for record in self.group.records if record.stop_reason == "timeout"}
        phases = [
            phase
            for rank, own in self.group.messages(PhaseReport).items()
            for phase in own
            if not (phase.raised and (phase.when != "teardown" or rank in late))
        ]
        has_failed = any(phase.outcome == "failed" for phase in (*subtest_phases, *phases))
        has_other_news = has_failed or self._from_all_ranks(EarlyError) or self._tripwires_used()
        return self.group.has_only_timed_out() and not has_other_news

    def _report_unfinished_phases(self) -> None:
        """Show the errors of ranks that hung or crashed before pytest could report them."""
        phases = self.group.messages(PhaseReport)
        for rank, sent in self.group.messages(EarlyError).items():
            if sent and not any(phase.when == "teardown" for phase in phases[rank]):
                text = "\n\n".join(early.error.traceback for early in sent)
                self._item.add_report_section(f"rank {rank}{self.suffix}", "earlier errors of", text)

    def _from_all_ranks(self, kind: type[T]) -> list[T]:
        return [message for sent in self.group.messages(kind).values() for message in sent]

    def _tripwires_used(self) -> dict[int, list[str]]:
        by_rank = self.group.messages(Tripped).items()
        return {rank: [each.message for each in sent] for rank, sent in by_rank if sent}

    def _subtests(self) -> dict[int, list[PhaseReport]]:
        by_rank = self.group.messages(subtests.Subtest)
        return {rank: [each.phase for each in sent] for rank, sent in by_rank.items()}

    def close(self) -> None:
        """All ranks have ended."""
        item, self.is_closed = self._item, True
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
        rank_warnings.replay(item, self.group.messages(rank_warnings.WarningSent))
        properties.replay(item, self.group.messages(properties.Property))

    def report_set_up(self) -> None:
        setup_show.show_actions(self._item.config, self.group.messages(setup_show.FixtureAction), setup=True)

    def report_body(self, *, may_fail: bool) -> None:
        _replay_subtests(self._item, self.merger(), self.group.messages(subtests.Subtest))
        # A filter may make an error of a warning, and that must not hide the test's own failure.
        with contextlib.nullcontext() if may_fail else contextlib.suppress(Warning):
            path_check.warn_of_differing_paths(self._plan, self.group.messages(path_check.PathsGiven))

    def merge_rank_data(self) -> None:
        rank_data.merge(self._item, self.group.messages(rank_data.RankData), len(self.group.ranks))

    def report_teardown(self) -> None:
        setup_show.show_actions(self._item.config, self.group.messages(setup_show.FixtureAction), setup=False)

    def amend_report(self, report: pytest.TestReport) -> None:
        phases = self.group.messages(PhaseReport)
        if report.when != "setup":
            # The controller's call lasts until the ranks have torn down, and may begin after theirs.
            longest = {
                when: max((p.duration for own in phases.values() for p in own if p.when == when), default=0)
                for when in ("call", "teardown")
            }
            shift = longest["teardown"] if report.when == "teardown" else -longest["teardown"]
            report.duration = max(report.duration + shift, longest[report.when])
        same_phase = {
            rank: phase for rank, own in phases.items() for phase in own if phase.when == report.when
        }
        report_attributes.merge_attributes(
            report, {rank: phase.attributes for rank, phase in same_phase.items()}
        )
        # A hook's section is on one report only. One that was added to the item is on all later ones too.
        added = {
            rank: dict.fromkeys(
                [*(same_phase[rank].sections if rank in same_phase else ()), *own[-1].sections]
            )
            for rank, own in phases.items()
            if own
        }
        for (title, text), by_rank in group_across_ranks(added, key=lambda section: section):
            report.sections.append((f"{title} {name_ranks(by_rank)}", text))


def _replay_subtests(
    item: pytest.Item, merger: ReportMerger, sent: Mapping[int, Sequence[subtests.Subtest]]
) -> None:
    config = item.config
    for _, by_rank in group_across_ranks(sent, key=lambda subtest: subtest.title):
        worst = min(
            by_rank.values(), key=lambda each: ("failed", "skipped", "passed").index(each.phase.outcome)
        )
        report = config.hook.pytest_report_from_serializable(config=config, data=dict(worst.report))
        failed = {rank: [each.phase] for rank, each in by_rank.items() if each.phase.outcome == "failed"}
        folded = merger.merge_failed_phases(failed)
        report.longrepr = folded.longrepr if folded else worst.phase.longrepr
        if worst.context is not None:
            report.context = worst.context
        with compat.uncaptured(config):
            item.ihook.pytest_runtest_logreport(report=report)
