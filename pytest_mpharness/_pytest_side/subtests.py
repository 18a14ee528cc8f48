"""The ranks' subtests are reported by the controller: each once, with its worst outcome."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pytest

from .._core.records import record
from . import internals
from .folding import fold
from .merging import Merger
from .phases import Phase
from .plain_data import is_plain


@record
class Subtest:
    title: str | None
    phase: Phase
    report: dict[str, Any]  # serialised, less its failure
    context: object  # its message and parameters, which gain quotes each time that they are serialised

    @classmethod
    def of(cls, config: pytest.Config, report: pytest.TestReport) -> Subtest:
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        data.update(longrepr=None, user_properties=[])
        context = getattr(report, "context", None)
        return cls(
            report.head_line, Phase.of(report, raised=False), data, context if is_plain(context) else None
        )


def replay(item: pytest.Item, merger: Merger, sent: Mapping[int, Sequence[Subtest]]) -> None:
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
        with internals.uncaptured(config):
            item.ihook.pytest_runtest_logreport(report=report)
