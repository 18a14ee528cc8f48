"""Copies the attributes that plugins add to a rank's test report to the controller's report.

pytest-html's ``extras`` are an example. The attributes are sent as part of a ``PhaseReport``.
"""

from __future__ import annotations

from collections.abc import Mapping

import pytest

from ..plain_data import is_plain

# These are pytest's own attributes of a report. The controller sets them itself.
_STANDARD_ATTRIBUTES = {
    "nodeid",
    "location",
    "keywords",
    "outcome",
    "longrepr",
    "when",
    "sections",
    "duration",
    "start",
    "stop",
    "user_properties",
    "wasxfail",
    "context",
}


def added_attributes(report: pytest.TestReport) -> dict[str, object]:
    """Return the attributes that other plugins have added to a rank's report, if they hold plain data."""
    added = {}
    for name, value in vars(report).items():
        # Names that start with "mp_" are the harness's own.
        if name in _STANDARD_ATTRIBUTES or name.startswith(("_", "mp_")):
            continue
        if is_plain(value, builtin=True):
            added[name] = value
    return added


def merge_attributes(report: pytest.TestReport, by_rank: Mapping[int, Mapping[str, object]]) -> None:
    """Set the ranks' attributes on the controller's report.

    A rank's list adds the entries that the report's list lacks. For any other value, the first rank wins.
    """
    seen_names = set()
    for attributes in by_rank.values():
        for name, value in attributes.items():
            current = getattr(report, name, None)
            if isinstance(value, list) and isinstance(current, list):
                new_entries = [entry for entry in value if entry not in current]
                setattr(report, name, [*current, *new_entries])
            elif name not in seen_names:
                setattr(report, name, value)
            seen_names.add(name)
