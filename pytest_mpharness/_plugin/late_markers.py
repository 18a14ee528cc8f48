"""Rejects an ``mp`` marker that cannot act, so that a body does not run once where many ranks were meant."""

from __future__ import annotations

import pytest

from . import pytest_version
from .common import reject

__tracebackhide__ = True

_KNOWN: pytest.StashKey[int] = pytest.StashKey()  # on an item: how many markers have decided how it runs


def count(item: pytest.Item) -> int:
    """Return how many ``mp`` markers apply to the item."""
    found = 0
    node: pytest.Item | pytest.Collector | None = item
    while node is not None:  # iter_markers would take five times as long, in every plain test
        for mark in node.own_markers:
            if mark.name == "mp":
                found += 1
        node = node.parent
    return found


def accept_present(item: pytest.Item) -> None:
    """Call it when the item's markers have been read."""
    item.stash[_KNOWN] = count(item)


def check(item: pytest.Item) -> None:
    """Fail, once, if the item has a marker that was not accepted."""
    found = count(item)
    if not found or found <= item.stash.get(_KNOWN, 0):
        return
    accept_present(item)
    with pytest_version.checked():
        from .driver_run import amend_reports

    amend_reports(item.config)  # so that no xfail mark covers the error
    if isinstance(item, pytest.Function):
        reject(
            f"{item.name} was given an mp marker as it ran, which is too late to decide how it runs.\n"
            "Put the marker on the test, its class or its module, or add it in pytest_collection_modifyitems."
        )
    reject(
        f"{item.name} has an mp marker, but a {type(item).__name__} cannot run in ranks.\n"
        "Put the marker on test functions and classes only."
    )
