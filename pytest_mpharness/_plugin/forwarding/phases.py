"""Defines the messages in which a rank reports the set-up, call and teardown phases of its test.

The controller merges the messages of all ranks into one report for each phase.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

import pytest

from ..._model.errors import PeerLost
from ..._model.lost_connections import is_lost_connection
from ..._protocol.remote_errors import RemoteError, is_assertion
from ..._util.records import light_dataclass
from .. import compat
from . import report_attributes


@light_dataclass
class PhaseReport:
    """The parts of a rank's ``TestReport`` that the controller needs, in a form that can be pickled."""

    when: str
    outcome: str
    longrepr: object
    wasxfail: str | None
    # Whether the phase raised an exception. A plugin or a subtest can fail a phase that has raised none.
    raised: bool
    duration: float = 0
    sections: tuple[tuple[str, str], ...] = ()  # the report sections that plugins have added
    has_lost_a_peer: bool = False  # whether the phase raised only because a peer had gone
    is_assertion: bool = False  # whether its exception comes from an assert or `pytest.fail`
    attributes: Mapping[str, object] = field(default_factory=dict)  # the attributes that plugins have added

    @classmethod
    def of(
        cls, report: pytest.TestReport, *, raised: bool, error: BaseException | None = None
    ) -> PhaseReport:
        # Captured logs are left out, because the rank has already sent each record.
        sections = tuple(section for section in report.sections if not section[0].startswith("Captured log"))
        return cls(
            when=report.when,
            outcome=report.outcome,
            longrepr=compat.portable_failure(report.longrepr),
            wasxfail=getattr(report, "wasxfail", None),
            raised=raised,
            duration=report.duration,
            sections=sections,
            has_lost_a_peer=_is_only_peer_lost(error),
            is_assertion=error is not None and is_assertion(error),
            attributes=report_attributes.added_attributes(report),
        )


@light_dataclass
class EarlyError:
    """An error in a finalizer, a thread or a ``TestCase`` method, which a rank sends as soon as it happens.

    pytest reports such an error only at the end of the phase, and the rank may hang or crash before that.
    """

    error: RemoteError


def _is_only_peer_lost(error: BaseException | None) -> bool:
    """Return whether the error is a ``PeerLost`` or a lost connection, or a group of only such errors."""
    members = getattr(error, "exceptions", None)  # pytest raises the errors of several fixtures as a group.
    if isinstance(members, tuple):
        return all(_is_only_peer_lost(member) for member in members)
    if isinstance(error, PeerLost):
        return True
    return isinstance(error, RuntimeError) and is_lost_connection(RemoteError.capture(error))


def is_strict_xpass(longrepr: object) -> bool:
    """Return whether this is the failure that pytest reports when a test with a strict ``xfail`` passes."""
    return isinstance(longrepr, str) and longrepr.startswith("[XPASS(strict)]")


@light_dataclass
class SessionExit:
    """A rank's message that it has called ``pytest.exit``."""

    reason: str
    returncode: int | None


@light_dataclass
class SessionStop:
    """A rank's message that it has set ``session.shouldstop`` or ``session.shouldfail``."""

    flag: str  # "shouldstop" or "shouldfail"
    reason: bool | str
