"""Makes syrupy's snapshots work in rank tests.

The ranks compare their values with the snapshots, but never write them, because they would race for the same
files. Each rank sends its comparisons to the controller instead. The controller records them in its own
syrupy session, which then writes the snapshots and counts them as used.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import pytest

from ..._util.records import light_dataclass
from ..common import RANK, reject

_NAME = "syrupy"


@light_dataclass
class _Comparison:
    """One comparison with a snapshot, as a rank sends it to the controller."""

    extension_class: Any
    result: Any  # This is syrupy's AssertionResult, without its exception and test location.
    index: object  # The snapshot is to be written under this index. None means that no write is needed.


# In a rank, this maps the file and name of each snapshot that needs writing to its extension class and index.
_WRITES: pytest.StashKey[dict[tuple[str, str], tuple[Any, object]]] = pytest.StashKey()


def pytest_mp_fixture_side(fixturedef: pytest.FixtureDef[object]) -> str | None:
    return "both" if fixturedef.argname == "_syrupy_apply_ide_patches" else None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """In a rank, patch syrupy's session so that it records each snapshot write without performing it."""
    if RANK not in item.config.stash:
        return
    session = _syrupy_session(item)
    session._assertions.clear()  # Forget the assertions of earlier tests.
    writes: dict[tuple[str, str], tuple[Any, object]] = {}
    item.stash[_WRITES] = writes

    def queue_write(extension: Any, test_location: Any, data: object, index: object) -> None:
        location = extension.get_location(test_location=test_location, index=index)
        name = extension.get_snapshot_name(test_location=test_location, index=index)
        writes[location, name] = (type(extension), index)
        type(session).queue_snapshot_write(session, extension, test_location, data, index)

    session.queue_snapshot_write = queue_write
    session._flush_snapshot_write_queue_key = lambda key: None


def pytest_mp_collect_rank_data(item: pytest.Item) -> dict[str, object]:
    """In a rank, return every comparison that the test has made."""
    comparisons = []
    for assertion in _syrupy_session(item)._assertions:
        for result in assertion.executions.values():
            key = (result.snapshot_location, result.snapshot_name)
            no_write = (type(assertion.extension), None)
            extension_class, index = item.stash[_WRITES].get(key, no_write)
            picklable_result = dataclasses.replace(result, exception=None, test_location=None)
            comparisons.append(_Comparison(extension_class, picklable_result, index))
    return {_NAME: comparisons}


def pytest_mp_merge_rank_data(
    item: pytest.Function, data: Mapping[str, Mapping[int, Any]], nprocs: int
) -> None:
    """In the controller, record one comparison for each snapshot that the ranks have used.

    If two ranks have different values for a snapshot that needs writing, write nothing and reject the test.
    """
    by_rank = data.get(_NAME, {})
    # This maps each snapshot's file and name to a rank and its comparison. The first comparison is kept,
    # unless a later one has failed.
    chosen: dict[tuple[str, str], tuple[int, _Comparison]] = {}
    disagreement = None
    for rank, comparisons in by_rank.items():
        for comparison in comparisons:
            result = comparison.result
            key = result.snapshot_location, result.snapshot_name
            other_rank, other = chosen.setdefault(key, (rank, comparison))
            is_written = comparison.index is not None or other.index is not None
            if is_written and rank != other_rank and result.asserted_data != other.result.asserted_data:
                disagreement = (
                    f"ranks {other_rank} and {rank} have different values for the snapshot "
                    f"{result.snapshot_name!r}, so nothing was written.\n"
                    'Give each rank its own, as in snapshot(name=f"rank{mp_rank}"), '
                    "or compare in one rank only."
                )
            elif not result.success:
                chosen[key] = rank, comparison
    for _, comparison in chosen.values():
        _record(item, comparison, may_write=disagreement is None)
    if disagreement is not None:
        reject(disagreement)
    if len(by_rank) < nprocs:
        # A rank has ended without reporting. Treat the test as deselected, so that syrupy does not delete
        # that rank's snapshots as unused.
        _syrupy_session(item)._selected_items.pop(item.nodeid, None)
        if "snapshot" in item.fixturenames and not chosen and _syrupy_session(item).update_snapshots:
            reject(
                "a rank ended before it could report its snapshots, so they cannot be updated.\n"
                "Compare them in a rank that runs to the end of the test."
            )


def _record(item: pytest.Function, comparison: _Comparison, *, may_write: bool) -> None:
    """Add a rank's comparison to the controller's session, and queue its write if it needs one.

    If a write is needed and ``may_write`` is false, record the comparison as failed instead.
    """
    from syrupy.assertion import SnapshotAssertion
    from syrupy.location import PyTestLocation

    session = _syrupy_session(item)
    location = PyTestLocation(item)
    # The constructor registers the assertion with the session.
    assertion = SnapshotAssertion(
        session=session,
        extension_class=comparison.extension_class,
        test_location=location,
        update_snapshots=session.update_snapshots,
    )
    result = dataclasses.replace(comparison.result, test_location=location)
    if comparison.index is not None and may_write:
        session.queue_snapshot_write(assertion.extension, location, result.asserted_data, comparison.index)
    elif comparison.index is not None:
        result = dataclasses.replace(result, created=False, updated=False, success=False)
    assertion.executions[0] = result


def _syrupy_session(item: pytest.Item) -> Any:
    return vars(item.config)["_syrupy"]
