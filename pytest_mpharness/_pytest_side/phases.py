"""What a rank tells the controller about each phase of its test."""

from __future__ import annotations

from dataclasses import dataclass

import pytest

from . import internals


@dataclass(frozen=True)
class Phase:
    when: str
    outcome: str
    longrepr: object
    wasxfail: str | None
    raised: bool  # False where a plugin or a subtest failed it with no exception in the test
    logs: str

    @classmethod
    def of(cls, report: pytest.TestReport, *, raised: bool) -> Phase:
        logs = "\n".join(text for title, text in report.sections if title == f"Captured log {report.when}")
        longrepr = internals.portable_failure(report.longrepr)
        return cls(report.when, report.outcome, longrepr, getattr(report, "wasxfail", None), raised, logs)

    @property
    def is_strict_xpass(self) -> bool:
        return isinstance(self.longrepr, str) and self.longrepr.startswith("[XPASS(strict)]")


@dataclass(frozen=True)
class SessionExit:
    """The rank called ``pytest.exit``."""

    reason: str
    returncode: int | None
