"""Tests for the ``cpus`` option, which pins ranks to CPUs."""

import os

import pytest

import pytest_mpharness as mph
from pytest_mpharness._system import affinity
from pytest_mpharness._util import unpatched

USABLE = sorted(os.sched_getaffinity(0))


def test_functions_and_commands_are_pinned_and_the_controller_is_not(mp_context):
    group = mp_context.start_processes(lambda rank: os.sched_getaffinity(0), cpus=[str(USABLE[-1]), USABLE])
    assert group.results == [{USABLE[-1]}, set(USABLE)]
    group = mp_context.launch(
        mph.Role("a", ["grep", "Cpus_allowed_list", "/proc/self/status"], cpus=str(USABLE[-1]))
    )
    assert group.wait_for_output(r"\t(.*)\n")[1] == str(USABLE[-1])
    assert sorted(os.sched_getaffinity(0)) == USABLE


@pytest.mark.mp(cpus="auto", start_method="fork")
def test_cpus_auto_on_the_marker_gives_ranks_separate_cpus(mp_world):
    first, second = mp_world.all_gather(os.sched_getaffinity(0))
    assert first.isdisjoint(second) or len(first | second) == 1


@pytest.mark.parametrize(
    ("cpus", "count", "shares"),
    [
        ("auto", 2, [{2, 3}, {5, 6, 8}]),
        ("auto", 7, [{2}, {3}, {5}, {6}, {8}, {2}, {3}]),
        (["2-3, 8", 5, range(5, 7)], 3, [{2, 3, 8}, {5}, {5, 6}]),
    ],
)
def test_cpus_are_divided_among_ranks(monkeypatch, cpus, count, shares):
    monkeypatch.setattr(unpatched.os, "sched_getaffinity", lambda pid: {2, 3, 5, 6, 8})
    assert affinity.assign_cpus(affinity.parse(cpus), count) == shares


@pytest.mark.parametrize(
    ("cpus", "text"),
    [
        ("0-1", "one list of CPUs for each rank"),
        (["1-0"], "not a list"),
        (["0", "0"], "2 entries, and nprocs is 1"),
        (["9999"], "no CPU 9999"),
    ],
)
def test_invalid_cpus_are_rejected(cpus, text):
    with pytest.raises(ValueError, match=text):
        mph.start_processes(abs, cpus=cpus)
