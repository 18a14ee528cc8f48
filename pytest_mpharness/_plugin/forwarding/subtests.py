"""Defines the message in which a rank sends the report of a subtest.

The controller reports each subtest once, with the worst outcome that it had in any rank.
"""

from __future__ import annotations

from typing import Any

import pytest

from ..._util.records import light_dataclass
from ..plain_data import is_plain
from .phases import PhaseReport


@light_dataclass
class Subtest:
    """The result of one subtest in one rank."""

    title: str | None  # The controller matches the subtests of different ranks by this.
    phase: PhaseReport
    report: dict[str, Any]  # the serialised report, without its failure, which is in `phase`
    # The subtest's message and parameters are also sent directly, because pytest adds another pair of quotes
    # to the parameters each time that it serialises and rebuilds a report.
    context: object

    @classmethod
    def of(cls, config: pytest.Config, report: pytest.TestReport) -> Subtest:
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        data.update(longrepr=None, user_properties=[])
        context = getattr(report, "context", None)
        return cls(
            report.head_line,
            PhaseReport.of(report, raised=False),
            data,
            context if is_plain(context) else None,
        )
