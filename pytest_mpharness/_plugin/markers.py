"""Reads ``@pytest.mark.mp``, which gives a test its options and decides whether it is a rank test.

The marker can be on a module, a class, a function or a ``pytest.param``. For each option, the marker that is
closest to the test wins.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import pytest

from .._model.options import check_option, check_options
from . import compat
from .common import RANK_FIXTURES
from .fixture_options import PLACEMENTS, FixtureLists, check_lists, merge_lists, parse_names
from .settings import parse_methods, settings_of

_BOOLEAN_OPTIONS = ("driver", "reuse")


@dataclass
class Markers:
    """The merged options of all ``mp`` markers of a test. None means that no marker gives the option."""

    present: bool = False  # Whether the test has any `mp` marker.
    driver: bool | None = None
    reuse: bool | None = None
    methods: tuple[str, ...] | None = None  # The option `start_method`.
    nprocs: int | tuple[int, ...] | None = None  # With a tuple, the test runs once for each number.
    fixtures: FixtureLists = field(default_factory=dict)  # The options `shared` and `per_rank`.
    options: dict[str, Any] = field(default_factory=dict)  # All other options, already validated.


def read_markers(node: pytest.Item | pytest.Module, parameter_marks: Iterable[pytest.Mark] = ()) -> Markers:
    """Validate and merge the ``mp`` markers of a test. Raise TypeError or ValueError for an invalid option.

    ``parameter_marks`` are the marks of one ``pytest.param``, for a test whose items do not exist yet.
    """
    merged = Markers()
    for place, mark in _outermost_first(node, parameter_marks):
        source = f"@pytest.mark.mp on {place}"
        if mark.args:
            raise TypeError(
                f"{source}: options must be keyword arguments. Did you mean nprocs={mark.args[0]!r}?"
            )
        merged.present = True
        given = dict(mark.kwargs)
        for name in _BOOLEAN_OPTIONS:
            flag = given.pop(name, None)
            if flag is not None:
                if not isinstance(flag, bool):
                    raise TypeError(f"{source}: {name}={flag!r}: give True or False.")
                setattr(merged, name, flag)
        methods = given.pop("start_method", None)
        if methods is not None:
            merged.methods = parse_methods(methods, f"{source}: start_method={methods!r}")
        nprocs = given.pop("nprocs", None)
        if nprocs is not None:
            merged.nprocs = _parse_nprocs(nprocs, f"{source}: nprocs={nprocs!r}")
        lists = {}
        for placement in PLACEMENTS:
            names = given.pop(placement, None)
            if names is not None:
                lists[placement] = parse_names(names, f"{source}: {placement}={names!r}")
        if lists:
            check_lists(lists, source)
            merged.fixtures = merge_lists(merged.fixtures, lists)
        merged.options.update(check_options(given, source, also=[*_BOOLEAN_OPTIONS, *PLACEMENTS]))
    return merged


def is_rank_test(item: pytest.Function, markers: Markers) -> bool:
    """Return whether the test's body runs in every rank, rather than once in the controller.

    Raise TypeError if the test's markers and fixtures leave that unclear, or contradict each other.
    """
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
    if "mp_context" in compat.argument_names(item):
        return False
    raise TypeError(
        f"{item.name} gets mp_context only through a fixture, so it is unclear where its body should run.\n"
        "Mark it @pytest.mark.mp(driver=True) to run it once, or driver=False to run it in every rank."
    )


def mark_gpu_tests(items: Iterable[pytest.Item]) -> None:
    """Add the marker ``mp_gpus`` to each test whose options need GPUs, so that ``-m`` can select it."""
    for item in items:
        # The test's set-up reports an invalid option.
        with contextlib.suppress(TypeError, ValueError):
            options = replace(settings_of(item.config).defaults, **read_markers(item).options)
            uses_backend = "mp_torch" in getattr(item, "fixturenames", ())
            if options.requires_gpus() or (uses_backend and "nccl" in options.torch_backend):
                item.add_marker("mp_gpus")


def needs_a_rank(fixture: str) -> str:
    """Return the error message for a test that requests ``fixture`` outside a rank."""
    return (
        f"fixture {fixture!r} exists only in the ranks of a rank test.\n"
        "Put @pytest.mark.mp(nprocs=2) above the test to run its body in every rank. "
        f"A fixture that asks for {fixture} through getfixturevalue also needs @pytest_mpharness.per_rank."
    )


def _outermost_first(
    node: pytest.Item | pytest.Module, parameter_marks: Iterable[pytest.Mark]
) -> Iterator[tuple[str, pytest.Mark]]:
    """Yield each ``mp`` marker with the name of the node that has it. The closest marker comes last."""
    for parent in node.listchain():
        for mark in parent.own_markers:
            if mark.name == "mp":
                yield parent.name, mark
    for mark in parameter_marks:
        if mark.name == "mp":
            yield node.name, mark


def _parse_nprocs(value: object, origin: str) -> int | tuple[int, ...]:
    """Validate a number of ranks, or a sequence of such numbers, from which duplicates are removed."""
    if not isinstance(value, list | tuple | range):
        size: int = check_option("nprocs", value, origin)
        return size
    if not value:
        raise ValueError(f"{origin}: list at least one number of ranks.")
    return tuple(dict.fromkeys(check_option("nprocs", each, origin) for each in value))
