"""Carries the attributes that plugins put on a rank's report to the controller's."""

from __future__ import annotations

from collections.abc import Mapping

import pytest

from ..plain_data import is_plain

# pytest's own attributes of a report, which the controller sets.
_STANDARD = {
    *("nodeid", "location", "keywords", "outcome", "longrepr", "when", "sections", "duration"),
    *("start", "stop", "user_properties", "wasxfail", "context"),
}


def added_attributes(report: pytest.TestReport) -> dict[str, object]:
    """In a rank: return the plain data that hooks have put on the report, such as pytest-html's extras."""
    added = ((name, x) for name, x in vars(report).items() if name not in _STANDARD and name[0] != "_")
    return {
        name: value for name, value in added if not name.startswith("mp_") and is_plain(value, builtin=True)
    }


def merge_attributes(report: pytest.TestReport, by_rank: Mapping[int, Mapping[str, object]]) -> None:
    """Lists are joined without repeats. Of other values the first rank's is kept."""
    is_set = set()
    for attributes in by_rank.values():
        for name, value in attributes.items():
            own = getattr(report, name, None)
            if isinstance(value, list) and isinstance(own, list):
                setattr(report, name, [*own, *(entry for entry in value if entry not in own)])
            elif name not in is_set:
                setattr(report, name, value)
            is_set.add(name)
