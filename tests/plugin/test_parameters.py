"""Tests that all ranks run with the controller's parameters, even if they have collected different ones."""

import collections
import dataclasses
import datetime
import enum
import pathlib
import threading
import uuid

import pytest

from pytest_mpharness._plugin.plain_data import is_plain


def test_ranks_get_the_controllers_random_ids_and_values(project):
    project.write("def pytest_runtest_logreport(report): note(report.head_line)", "conftest.py")
    project.run_all("""
        import random, uuid

        SENTINEL, LOCK, EMPTY = object(), threading.Lock(), []

        @pytest.mark.mp
        @pytest.mark.parametrize("own", [SENTINEL, LOCK, EMPTY], ids=["sentinel", "lock", "empty"])
        @pytest.mark.parametrize("number", [random.getrandbits(64)])
        def test_a(request, number, own):
            assert request.node.name.startswith(f"test_a[{number}-") and str(number) in request.node.nodeid
            assert any(own is each for each in (SENTINEL, LOCK, EMPTY))
            note(request.node.name)

        @mph.shared
        @pytest.fixture
        def controllers(value): return value

        @pytest.mark.mp
        @pytest.mark.parametrize("value", [{"key": [uuid.uuid4()]}])
        def test_b(value, controllers):
            assert value == controllers
    """).assert_outcomes(passed=12)
    seen = collections.Counter(name for name in project.read("notes").split() if "test_a" in name)
    assert list(seen.values()) == [5] * 9  # Each name is recorded by two ranks and by three reports.


def test_ranks_get_the_controllers_random_array(project):
    project.run(
        """
        import numpy

        @pytest.mark.mp
        @pytest.mark.parametrize("array", [numpy.random.rand(3)])
        def test_a(array): note(array.tolist())
    """,
        "--mp-start-methods=fork,spawn",
    ).assert_outcomes(passed=2)
    assert len(set(project.read("notes").splitlines())) == 1


def test_ranks_may_collect_parameters_in_another_order_or_number(project):
    project.run_all("""
        A, B = object(), object()
        pairs = [("a", A), ("b", B)]
        known = lambda n: pytest.param(n, marks=pytest.mark.xfail)

        @pytest.mark.mp
        @pytest.mark.parametrize("pair", pairs if in_controller() else pairs[::-1], ids=lambda pair: pair[0])
        def test_order(request, pair):
            assert request.node.name.startswith(f"test_order[{pair[0]}")

        @pytest.mark.mp
        @pytest.mark.parametrize("n", [1, 2, known(3)] if in_controller() else [known(8), 9])
        def test_number(n):
            assert n < 3
    """).assert_outcomes(passed=12, xfailed=3)


def test_values_of_a_reordered_parameter_row_stay_together(project):
    project.run_all("""
        import types

        NAMES = frozenset("abcdefgh")
        ORDER = "abc" if in_controller() else "cab"

        @pytest.mark.mp
        @pytest.mark.parametrize(("name", "backend"), [(x, types.SimpleNamespace(name=x)) for x in ORDER])
        def test_a(name, backend): assert backend.name == name

        @pytest.mark.mp
        @pytest.mark.parametrize("names", [NAMES])
        def test_identity(names): assert names is NAMES
    """).assert_outcomes(passed=12)


def test_a_test_that_a_rank_did_not_collect_fails(project):
    source = """
        @pytest.mark.mp(nprocs=1, start_method="spawn")
        @pytest.mark.parametrize("value", [object()] * (1 + in_controller()))
        def test_a(value): pass
    """
    result = project.run(source)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*the rank collected no test test_a[[]value1] in test_it.py. Define it*"])


@dataclasses.dataclass
class Point:
    x: object


@dataclasses.dataclass
class Missing:
    pass


Colour = enum.Enum("Colour", "RED")
Pair = collections.namedtuple("Pair", "a b")
LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    "value",
    [uuid.UUID(int=0), datetime.date.min, pathlib.Path(), Colour.RED, Pair(1, 2), [Point({1})], range(2)],
)
def test_values_of_the_standard_library_are_plain_but_not_builtin(value):
    assert (is_plain(value), is_plain(value, builtin=True)) == (True, False)


@pytest.mark.parametrize(
    "value", [object(), [threading.Lock()], {1: print}, Point(object()), Missing(), LOOP]
)
def test_values_whose_identity_matters_are_not_plain(value):
    assert not is_plain(value)
