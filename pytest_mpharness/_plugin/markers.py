"""Reads ``@pytest.mark.mp``: the options of a test, and what kind of test it is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pytest

from .._model.options import check_option, check_options
from . import compat
from .common import RANK_FIXTURES
from .fixture_options import PLACEMENTS, FixtureLists, check_lists, overridden, parse_names
from .settings import parse_methods

_FLAGS = ("driver", "reuse")


@dataclass
class Markers:
    """All the markers of a test, merged so that the closest wins."""

    present: bool = False
    driver: bool | None = None
    reuse: bool | None = None
    methods: tuple[str, ...] | None = None
    nprocs: int | tuple[int, ...] | None = None
    fixtures: FixtureLists = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def read_markers(node: pytest.Item, closer: Iterable[pytest.Mark] = ()) -> Markers:
    """Raises TypeError or ValueError for a wrong option."""
    merged = Markers()
    for place, mark in _farthest_first(node, closer):
        source = f"@pytest.mark.mp on {place}"
        if mark.args:
            raise TypeError(f"{source}: options go by name. Did you mean nprocs={mark.args[0]!r}?")
        merged.present = True
        given = dict(mark.kwargs)
        for name in _FLAGS:
            if (flag := given.pop(name, None)) is not None:
                if not isinstance(flag, bool):
                    raise TypeError(f"{source}: {name}={flag!r}: give True or False.")
                setattr(merged, name, flag)
        if (methods := given.pop("start_method", None)) is not None:
            merged.methods = parse_methods(methods, f"{source}: start_method={methods!r}")
        if (nprocs := given.pop("nprocs", None)) is not None:
            merged.nprocs = _parse_nprocs(nprocs, f"{source}: nprocs={nprocs!r}")
        listed = {
            placement: names for placement in PLACEMENTS if (names := given.pop(placement, None)) is not None
        }
        lists = {
            placement: parse_names(names, f"{source}: {placement}={names!r}")
            for placement, names in listed.items()
        }
        check_lists(lists, source)
        merged.fixtures = overridden(merged.fixtures, lists)
        merged.options.update(check_options(given, source, also=[*_FLAGS, *PLACEMENTS]))
    return merged


def is_rank_test(item: pytest.Function, markers: Markers) -> bool:
    """Raises TypeError where the test does not say, or contradicts itself."""
    rank_fixture = next((name for name in RANK_FIXTURES if name in item.fixturenames), None)
    if rank_fixture and not markers.present:
        raise TypeError(needs_a_rank(rank_fixture))
    if rank_fixture and markers.driver:
        raise TypeError(
            f"{item.name} is marked driver=True, so its body runs once and has no {rank_fixture}. "
            f"Remove driver=True, or do not use {rank_fixture}."
        )
    if markers.driver is not None:
        return not markers.driver
    if rank_fixture or not markers.present or "mp_context" not in item.fixturenames:
        return markers.present
    if "mp_context" in compat.own_arguments(item):
        return False
    raise TypeError(
        f"{item.name} gets mp_context only through a fixture, so it is unclear where its body should run.\n"
        "Mark it @pytest.mark.mp(driver=True) to run it once, or driver=False to run it in every rank."
    )


def needs_a_rank(fixture: str) -> str:
    return (
        f"fixture {fixture!r} exists only in the ranks of a rank test.\n"
        "Put @pytest.mark.mp(nprocs=2) above the test to run its body in every rank. "
        f"A fixture that asks for {fixture} through getfixturevalue also needs @pytest_mpharness.per_rank."
    )


def _farthest_first(node: pytest.Item, closer: Iterable[pytest.Mark]) -> Iterator[tuple[str, pytest.Mark]]:
    for parent in node.listchain():
        yield from ((parent.name, mark) for mark in parent.own_markers if mark.name == "mp")
    yield from ((node.name, mark) for mark in closer if mark.name == "mp")


def _parse_nprocs(value: object, origin: str) -> int | tuple[int, ...]:
    if not isinstance(value, list | tuple | range):
        size: int = check_option("nprocs", value, origin)
        return size
    if not value:
        raise ValueError(f"{origin}: list at least one number of ranks.")
    return tuple(dict.fromkeys(check_option("nprocs", each, origin) for each in value))
