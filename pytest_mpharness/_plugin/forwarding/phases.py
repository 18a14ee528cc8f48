"""What a rank tells the controller about each phase of its test."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

import pytest

from ..._model.errors import PeerLost
from ..._protocol.remote_errors import RemoteError
from ..._util.records import light_dataclass
from .. import compat
from . import report_attributes


@light_dataclass
class PhaseReport:
    when: str
    outcome: str
    longrepr: object
    wasxfail: str | None
    raised: bool  # False where a plugin or a subtest failed it with no exception in the test
    duration: float = 0
    sections: tuple[tuple[str, str], ...] = ()  # those that plugins have added
    has_lost_a_peer: bool = False
    attributes: Mapping[str, object] = field(default_factory=dict)  # those that plugins have added

    @classmethod
    def of(
        cls, report: pytest.TestReport, *, raised: bool, error: BaseException | None = None
    ) -> PhaseReport:
        sections = tuple(section for section in report.sections if not section[0].startswith("Captured log"))
        longrepr, wasxfail = compat.portable_failure(report.longrepr), getattr(report, "wasxfail", None)
        is_lost = _is_only_peer_lost(error)
        return cls(
            report.when,
            report.outcome,
            longrepr,
            wasxfail,
            raised,
            report.duration,
            sections,
            is_lost,
            report_attributes.added_attributes(report),
        )


@light_dataclass
class EarlyError:
    """An error of a finalizer or of a TestCase's method, sent ahead of the phase that will report it."""

    error: RemoteError


def _is_only_peer_lost(error: BaseException | None) -> bool:
    inner = getattr(error, "exceptions", None)  # the errors of several fixtures come as a group
    return all(map(_is_only_peer_lost, inner)) if isinstance(inner, tuple) else isinstance(error, PeerLost)


def is_strict_xpass(longrepr: object) -> bool:
    return isinstance(longrepr, str) and longrepr.startswith("[XPASS(strict)]")


@light_dataclass
class SessionExit:
    """The rank called ``pytest.exit``."""

    reason: str
    returncode: int | None


@light_dataclass
class SessionStop:
    """The rank has set ``session.shouldstop`` or ``session.shouldfail``."""

    flag: str
    reason: bool | str
