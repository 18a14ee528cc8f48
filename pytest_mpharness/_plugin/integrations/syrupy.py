"""syrupy: ranks compare with snapshots, and the controller writes them and counts them as used."""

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
    extension_class: Any
    result: Any  # syrupy's AssertionResult, without what is tied to the rank's process
    index: object  # under which the snapshot is to be written, or None


# In a rank: the extension class and the index of each snapshot to write, by its file and name.
_WRITES: pytest.StashKey[dict[tuple[str, str], tuple[Any, object]]] = pytest.StashKey()


def pytest_mp_fixture_side(fixturedef: pytest.FixtureDef[object]) -> str | None:
    return "both" if fixturedef.argname == "_syrupy_apply_ide_patches" else None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """In a rank, note what is to be written, and keep it from the disk, where the ranks would race."""
    if RANK not in item.config.stash:
        return
    session = _session(item)
    session._assertions.clear()  # those of earlier tests
    writes = item.stash[_WRITES] = {}

    def queue(extension: Any, test_location: Any, data: object, index: object) -> None:
        place = {"test_location": test_location, "index": index}
        writes[extension.get_location(**place), extension.get_snapshot_name(**place)] = type(extension), index
        type(session).queue_snapshot_write(session, extension, test_location, data, index)

    session.queue_snapshot_write = queue
    session._flush_snapshot_write_queue_key = lambda key: None


def pytest_mp_collect_rank_data(item: pytest.Item) -> dict[str, object]:
    comparisons = []
    for assertion in _session(item)._assertions:
        for result in assertion.executions.values():
            default = type(assertion.extension), None
            kind, index = item.stash[_WRITES].get((result.snapshot_location, result.snapshot_name), default)
            portable = dataclasses.replace(result, exception=None, test_location=None)
            comparisons.append(_Comparison(kind, portable, index))
    return {_NAME: comparisons}


def pytest_mp_merge_rank_data(
    item: pytest.Function, data: Mapping[str, Mapping[int, Any]], nprocs: int
) -> None:
    by_rank = data.get(_NAME, {})
    first: dict[tuple[str, str], tuple[int, _Comparison]] = {}
    disagreement = None
    for rank, comparisons in by_rank.items():
        for comparison in comparisons:
            result = comparison.result
            key = result.snapshot_location, result.snapshot_name
            other_rank, other = first.setdefault(key, (rank, comparison))
            is_written = comparison.index is not None or other.index is not None
            if is_written and rank != other_rank and result.asserted_data != other.result.asserted_data:
                disagreement = (
                    f"ranks {other_rank} and {rank} have different values for the snapshot "
                    f"{result.snapshot_name!r}, so nothing was written.\n"
                    'Give each rank its own, as in snapshot(name=f"rank{mp_rank}"), '
                    "or compare in one rank only."
                )
            elif not result.success:
                first[key] = rank, comparison
    for _, comparison in first.values():
        _record(item, comparison, may_write=disagreement is None)
    if disagreement is not None:
        reject(disagreement)
    if len(by_rank) < nprocs:
        # As if the test had been deselected, so that no snapshot of a crashed rank is deleted as unused.
        _session(item)._selected_items.pop(item.nodeid, None)
        if "snapshot" in item.fixturenames and not first and _session(item).update_snapshots:
            reject(
                "a rank ended before it could report its snapshots, so they cannot be updated.\n"
                "Compare them in a rank that runs to the end of the test."
            )


def _record(item: pytest.Function, comparison: _Comparison, *, may_write: bool) -> None:
    from syrupy.assertion import SnapshotAssertion
    from syrupy.location import PyTestLocation

    session, location = _session(item), PyTestLocation(item)
    assertion = SnapshotAssertion(  # which adds itself to the session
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


def _session(item: pytest.Item) -> Any:
    return vars(item.config)["_syrupy"]
