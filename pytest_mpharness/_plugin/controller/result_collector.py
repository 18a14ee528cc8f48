"""Takes in all that the ranks of a test send beside their verdicts, and hands it to pytest."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import TypeVar

import pytest

from ..._controller.groups import Group
from ..._controller.supervisor import Listener
from ..._protocol.coverage import Measured, current_meter
from ..._util.grouping import fold
from ..._util.text import name_ranks
from .. import compat, notes
from ..fixture_placement import Placement
from ..forwarding import path_check, properties, rank_data, report_attributes, setup_show, subtests
from ..forwarding import warnings as rank_warnings
from ..forwarding.logs import Logged, Logs
from ..forwarding.patches.tripwires import Tripped
from ..forwarding.phases import EarlyError, Phase, SessionExit, SessionStop
from .report_merger import Merger, Result

__tracebackhide__ = True

T = TypeVar("T")


class Gathering:
    group: Group  # once it has been launched

    def __init__(self, placement: Placement, suffix: str) -> None:
        """``suffix`` tells apart the sections of a test that runs several cases."""
        self._placement = placement
        self._item = item = placement.item
        self.suffix = suffix
        self.is_closed = False
        self.logs = Logs(item.config)
        is_exempt = item.get_closest_marker("no_cover") or "no_cover" in item.fixturenames  # pytest-cov's
        self.meter = None if is_exempt else current_meter()
        # Coverage waits for the end, so that it falls under the context of the test's body.
        self.listeners: dict[type, Listener] = {
            Logged: self.logs.take,
            Measured: lambda rank, measured: rank.notes.append(measured),
        }

    def all_set_up(self) -> bool:
        return all(phases and phases[0].outcome == "passed" for phases in self.group.notes(Phase).values())

    def merger(self) -> Merger:
        location = compat.location(self._item)
        return Merger(self.group.histories, self.group.notes(Phase), self.group.options.timeout, location)

    def verdict(self) -> Result | None:
        for note in self._from_all_ranks(SessionExit):
            pytest.exit(note.reason, note.returncode)
        verdict = self.merger().verdict(self.group.failures(), self._subtests())
        tripped = self._tripwires_used()
        return self.merger().tripwire(tripped, verdict) if tripped else verdict

    def has_only_timed_out(self) -> bool:
        """Whether a retry would hide no other failure."""
        subtest_phases = [phase for own in self._subtests().values() for phase in own]
        # A teardown that fails once the timeout has stopped its rank is a result of that.
        late = {history.rank for history in self.group.histories if history.stop_reason == "timeout"}
        phases = [
            phase
            for rank, own in self.group.notes(Phase).items()
            for phase in own
            if not (phase.raised and (phase.when != "teardown" or rank in late))
        ]
        has_failed = any(phase.outcome == "failed" for phase in (*subtest_phases, *phases))
        has_other_news = has_failed or self._from_all_ranks(EarlyError) or self._tripwires_used()
        return self.group.has_only_timed_out() and not has_other_news

    def _report_unfinished_phases(self) -> None:
        """Show the errors of ranks that hung or crashed before pytest could report them."""
        phases = self.group.notes(Phase)
        for rank, sent in self.group.notes(EarlyError).items():
            if sent and not any(phase.when == "teardown" for phase in phases[rank]):
                text = "\n\n".join(early.error.traceback for early in sent)
                self._item.add_report_section(f"rank {rank}{self.suffix}", "earlier errors of", text)

    def _from_all_ranks(self, kind: type[T]) -> list[T]:
        return [message for sent in self.group.notes(kind).values() for message in sent]

    def _tripwires_used(self) -> dict[int, list[str]]:
        by_rank = self.group.notes(Tripped).items()
        return {rank: [each.message for each in sent] for rank, sent in by_rank if sent}

    def _subtests(self) -> dict[int, list[Phase]]:
        by_rank = self.group.notes(subtests.Subtest)
        return {rank: [each.phase for each in sent] for rank, sent in by_rank.items()}

    def close(self) -> None:
        """All ranks have ended."""
        item, self.is_closed = self._item, True
        for rank, text in self.logs.close().items():
            item.add_report_section(f"rank {rank}{self.suffix}", "log", text)
        self._report_unfinished_phases()
        for measured in self._from_all_ranks(Measured):
            assert self.meter is not None
            self.meter.add(measured)
        for stop in self._from_all_ranks(SessionStop):
            setattr(item.session, stop.flag, stop.reason)
        for note in self._from_all_ranks(notes.Note):
            notes.add(item.config, note.text)
        rank_warnings.record(item, self.group.notes(rank_warnings.Warned))
        properties.record(item, self.group.notes(properties.Property))

    def report_set_up(self) -> None:
        setup_show.show_actions(self._item.config, self.group.notes(setup_show.FixtureAction), setup=True)

    def report_body(self, *, may_fail: bool) -> None:
        _replay_subtests(self._item, self.merger(), self.group.notes(subtests.Subtest))
        # A filter may make an error of a warning, and that must not hide the test's own failure.
        with contextlib.nullcontext() if may_fail else contextlib.suppress(Warning):
            path_check.warn_of_differing_paths(self._placement, self.group.notes(path_check.PathsGiven))

    def merge_rank_data(self) -> None:
        rank_data.merge(self._item, self.group.notes(rank_data.RankData), len(self.group.ranks))

    def report_teardown(self) -> None:
        setup_show.show_actions(self._item.config, self.group.notes(setup_show.FixtureAction), setup=False)

    def amend_report(self, report: pytest.TestReport) -> None:
        phases = self.group.notes(Phase)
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
        for (title, text), by_rank in fold(added, key=lambda section: section):
            report.sections.append((f"{title} {name_ranks(by_rank)}", text))


def _replay_subtests(
    item: pytest.Item, merger: Merger, sent: Mapping[int, Sequence[subtests.Subtest]]
) -> None:
    config = item.config
    for _, by_rank in fold(sent, key=lambda subtest: subtest.title):
        worst = min(
            by_rank.values(), key=lambda each: ("failed", "skipped", "passed").index(each.phase.outcome)
        )
        report = config.hook.pytest_report_from_serializable(config=config, data=dict(worst.report))
        failed = {rank: [each.phase] for rank, each in by_rank.items() if each.phase.outcome == "failed"}
        folded = merger.fold_failures(failed)
        report.longrepr = folded.longrepr if folded else worst.phase.longrepr
        if worst.context is not None:
            report.context = worst.context
        with compat.uncaptured(config):
            item.ihook.pytest_runtest_logreport(report=report)
