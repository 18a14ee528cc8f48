"""Property tests of the pure parts of a search: strategies, shrinking, tokens, fairness and the table.

A *program* stands in for real ranks. It gives the number of steps of each rank, all of which touch one file.
"""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mpharness._explore.choosers import FollowTurns, PartialOrderSampling
from pytest_mpharness._explore.fairness import Fairness
from pytest_mpharness._explore.search import RunResult, Search
from pytest_mpharness._explore.shrinking import simpler_orders, turn_count
from pytest_mpharness._explore.steps import Actor, Fault, Point, Step, Turn, checksum, things_in_common
from pytest_mpharness._explore.table import format_table
from pytest_mpharness._explore.tokens import Token

quick = settings(max_examples=50, deadline=None, database=None)
programs = st.lists(st.integers(1, 3), min_size=1, max_size=3).filter(lambda counts: sum(counts) <= 7)
actors = st.builds(Actor, st.integers(0, 2), st.integers(0, 1))
turn_lists = st.lists(st.builds(Turn, actors, st.integers(1, 5)), max_size=8)
WRITE = Point("write", "file", ("/file",), changes=True)


def run(program, chooser):
    left = {Actor(rank): count for rank, count in enumerate(program)}
    steps = []
    while any(left.values()):
        waiting = {actor: WRITE for actor, count in left.items() if count}
        actor = chooser.choose(waiting)
        left[actor] -= 1
        steps.append(Step(actor, WRITE, tuple(waiting)))
    return steps


def order_of(steps):
    return "".join(str(step.actor.rank) for step in steps)


def run_search(program, *, mode="orders", max_runs=1000, seed=0, fails=lambda order: False):
    """Return the finished search, and the order and the fault of each run."""
    search = Search(mode, len(program), max_runs, seed)
    runs = []
    while search.plan is not None:
        steps = run(program, search.plan.chooser)
        steps[0].fault = mode if search.plan.fault else ""
        runs.append((order_of(steps), search.plan.fault))
        search.record(RunResult(steps, "failure" if fails(order_of(steps)) else None))
    return search, runs


@quick
@given(programs)
def test_a_complete_search_has_tried_every_order(program):
    search, runs = run_search(program)
    assert search.strategy.is_complete()
    assert len(set(runs)) == math.factorial(sum(program)) // math.prod(map(math.factorial, program))


def test_a_search_that_is_cut_short_is_not_complete():
    search, runs = run_search([3, 3], max_runs=10)
    assert (len(runs), search.strategy.is_complete()) == (10, False)


def test_the_seed_alone_decides_the_runs():
    first, again, other = (run_search([5, 5], max_runs=20, seed=seed)[1] for seed in (1, 1, 2))
    assert first == again != other


@quick
@given(programs)
def test_a_sweep_tries_each_point_once_with_its_rank_first(program):
    search, runs = run_search(program, mode="kills")
    expected = [
        Fault("kills", rank, position) for rank, count in enumerate(program) for position in range(count)
    ]
    assert sorted(fault for _, fault in runs if fault) == expected
    assert all(order[0] == str(fault.rank) for order, fault in runs if fault)
    assert search.strategy.is_complete()


@quick
@given(programs, turn_lists)
def test_any_turns_give_a_whole_run(program, turns):
    assert len(run(program, FollowTurns(turns))) == sum(program)


@quick
@given(programs, st.text())
def test_a_token_repeats_its_run(program, seed):
    steps = run(program, PartialOrderSampling(seed))
    token = Token.parse(str(Token.of_run("orders", None, steps)))
    again = run(program, token.plan().chooser)
    assert order_of(again) == order_of(steps)
    assert token.matches(again)
    assert not token.matches(again[:-1])
    assert not token.matches([Step(step.actor, WRITE._replace(verb="read")) for step in again])


@quick
@given(turn_lists, st.integers(0, 9), st.integers(0, 2**32 - 1))
def test_a_token_survives_as_text(turns, position, number):
    token = Token("pauses", Fault("pauses", 1, position), tuple(turns), position, number)
    assert Token.parse(f" '{token}'\n") == token


def test_the_format_and_checksum_of_version_1():
    steps = run([2, 2], FollowTurns([Turn(Actor(1), 1), Turn(Actor(0), 1)]))
    assert str(Token.of_run("errors", Fault("errors", 1, 0), steps)) == "v1:errors.1.0:1x1-0x1:4:21bb84d2"


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "not a replay token"),
        ("1x4-0x16", "not a replay token"),
        ("v1:orders:1x4:35:9f3c", "not a replay token"),
        ("v1:orders.0.1:1x4:35:9f3c01aa", "not a replay token"),
        ("v2:anything", "has version 2"),
    ],
)
def test_a_malformed_token(text, says):
    with pytest.raises(ValueError, match=says):
        Token.parse(text)


def test_the_checksum_ignores_names_but_not_which_are_equal():
    def of(*names):
        return checksum([Step(Actor(0), Point("open", name, (name,))) for name in names])

    assert of("/a1", "/b1", "/a1") == of("/a2", "/b2", "/a2") != of("/a1", "/b1", "/b1")


@quick
@given(turn_lists)
def test_simpler_orders_have_fewer_turns(turns):
    assert all(len(simpler) < len(turns) for simpler in simpler_orders(turns))


@quick
@given(st.integers(0, 1000))
def test_a_failure_is_shrunk_and_confirmed(seed):
    search, _ = run_search([8, 8], seed=seed, fails=lambda order: "010" in order or "0110" in order)
    finding = search.finding
    assert turn_count(finding.result.steps) <= min(4, finding.original_turn_count)
    assert (finding.failed_replays, finding.replays) == (3, 3)


def test_a_failure_that_does_not_come_back_is_still_reported():
    outcomes = iter([False, True])
    search, _ = run_search([2, 2], fails=lambda order: next(outcomes, False))
    assert (search.finding.run_number, search.finding.failed_replays, search.finding.replays) == (2, 0, 3)


@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [("/d/a", "/d/a", True), ("/d/a", "/d", True), ("/d/a", "/d/b", False), ("lock:1", "lock:2", False)],
)
def test_what_counts_as_sharing(first, second, is_shared):
    points = [Point("write", things=(first,), changes=True), Point("open", things=(second,))]
    assert (
        bool(things_in_common([Step(Actor(rank), point) for rank, point in enumerate(points)])) == is_shared
    )
    assert points[0].conflicts_with(points[1]) == points[1].conflicts_with(points[0]) == is_shared


@pytest.mark.parametrize("interval", [0, 0.001, 0.05, 1])
@pytest.mark.parametrize("has_new_names", [False, True])
def test_a_poller_is_put_aside_before_its_timeout(interval, has_new_names):
    fairness = Fairness()
    poller = Actor(0)
    waited = 0
    for number in range(1000):
        look = Point("stat", things=(f"/lock{number}" if has_new_names else "/lock",))
        point = Point("sleep", seconds=interval) if number % 2 else look
        if not fairness.offered({poller: point}):
            break
        waited += fairness.record(poller, point, was_chosen=True) + (point.seconds or 0)
    assert number <= 200
    assert waited < 3 * interval + 0.6


def test_a_table_folds_polls_and_is_cut_in_the_middle():
    poll = [Step(Actor(1), Point("stat", "lock")), Step(Actor(1), Point("sleep", "1 s"))]
    assert format_table(poll * 500, 2, {0: "waits"}).splitlines() == [
        "  rank 0                rank 1",
        "                        stat lock",
        "                        sleep 1 s",
        "                        ... those 2 rows repeat 499 times",
        "  waits",
    ]
    many = [Step(Actor(7), Point("unlink", str(number))) for number in range(1000)]
    many[500].fault = "kills"
    lines = format_table(many, 8, {}).splitlines()
    assert len(lines) < 110
    assert {"  rank 7: unlink 0", "  rank 7: KILLED before: unlink 500", "  rank 7: unlink 999"} < set(lines)
