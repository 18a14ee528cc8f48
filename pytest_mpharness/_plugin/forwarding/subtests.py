"""The ranks' subtests are reported by the controller: each once, with its worst outcome."""

from __future__ import annotations

from typing import Any

import pytest

from ..._util.records import light_dataclass
from ..plain_data import is_plain
from .phases import PhaseReport


@light_dataclass
class Subtest:
    title: str | None
    phase: PhaseReport
    report: dict[str, Any]  # serialised, less its failure
    context: object  # its message and parameters, which gain quotes each time that they are serialised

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
