"""Rejects an ``mp`` marker that can have no effect.

A marker has no effect if it is added after the test's set-up has begun, or if it is on an item that is not a
test function. Ignoring it would run the body once, where the user meant it to run in many ranks. So the
harness records how many markers it has read, and fails the test if it finds more later.

The check runs for every test, in the controller and in ranks, so it must be fast.
"""

from __future__ import annotations

import pytest

from . import pytest_version
from .common import reject

__tracebackhide__ = True

# This key of `item.stash` holds the number of markers that were read to decide how the item runs.
_ACCEPTED_COUNT: pytest.StashKey[int] = pytest.StashKey()


def count(item: pytest.Item) -> int:
    """Return how many ``mp`` markers apply to the item."""
    found = 0
    node: pytest.Item | pytest.Collector | None = item
    # `item.iter_markers` would take five times as long, and this runs even for tests without the marker.
    while node is not None:
        for mark in node.own_markers:
            if mark.name == "mp":
                found += 1
        node = node.parent
    return found


def accept_current_markers(item: pytest.Item) -> None:
    """Record that the item's current markers have been read, so that ``check`` accepts them."""
    item.stash[_ACCEPTED_COUNT] = count(item)


def check(item: pytest.Item) -> None:
    """Fail the test if it has a marker that was not accepted. Each such marker causes only one failure."""
    found = count(item)
    if not found or found <= item.stash.get(_ACCEPTED_COUNT, 0):
        return
    accept_current_markers(item)
    with pytest_version.checked():
        from .driver_run import amend_reports

    amend_reports(item.config)  # This keeps an xfail marker from hiding the error.
    if isinstance(item, pytest.Function):
        reject(
            f"{item.name} was given an mp marker while it ran, which is too late to decide how it runs.\n"
            "Put the marker on the test, its class or its module, or add it in pytest_collection_modifyitems."
        )
    reject(
        f"{item.name} has an mp marker, but a {type(item).__name__} cannot run in ranks.\n"
        "Put the marker on test functions and classes only."
    )
