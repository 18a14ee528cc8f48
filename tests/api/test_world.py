"""Tests for the collectives of ``World``. They must return the right values, and fail instead of hanging."""

import dataclasses
import math
import operator
import pickle
import signal
import sys
import threading
import types
from collections import OrderedDict

import numpy as np
import pytest
from support import WAIT_TIMEOUT, await_ranks, block, die_of, kinds

import pytest_mpharness as mph
from pytest_mpharness._rank.world_ops.comparison import describe_differences

forked = pytest.mark.mp(start_method="fork")


@pytest.mark.mp(nprocs=3)
def test_collectives_return_the_right_values(mp_rank, mp_world):
    @dataclasses.dataclass
    class Local:
        number: int

    assert (mp_world.rank, mp_world.size, mp_world.is_main) == (mp_rank, 3, mp_rank == 0)
    assert mph.current_world() is mp_world
    assert mp_world.barrier("named") is None
    assert mp_world.broadcast(threading.Lock() if mp_rank != 2 else Local(2), root=2).number == 2
    assert mp_world.gather(mp_rank or None, root=1) == ([None, 1, 2] if mp_rank == 1 else None)
    assert mp_world.all_gather("x" * 10**5 * mp_rank) == ["", "x" * 10**5, "x" * 2 * 10**5]
    ops = ["sum", "mean", "min", "max", operator.mul, lambda a, b: 10 * a + b, max, sorted, math.prod]
    assert [mp_world.all_reduce(mp_rank + 1, op) for op in ops] == [6, 2, 1, 3, 6, 123, 3, [1, 2, 3], 6]
    array = np.array([mp_rank, -mp_rank])
    results = [mp_world.all_reduce(array, op).tolist() for op in ("sum", "mean", "min", "max", np.maximum)]
    assert results == [[3, -3], [1, -1], [0, -2], [2, 0], [2, 0]]
    assert mp_world.all_reduce(array, operator.iadd).tolist() == [3, -3]
    assert array.tolist() == [mp_rank, -mp_rank]
    assert mp_world.all_reduce({"a": [mp_rank, np.True_], "b": True}) == {"a": [3, 3], "b": 3}
    assert mp_world.all_reduce([np.uint8(200), np.float16(40000)], "mean") == [200, 40000]
    assert math.isnan(mp_world.all_reduce(math.nan if mp_rank else 1, "max"))
    with pytest.raises(ValueError, match=r"rank 0 has the shape \(1,\), but rank 1 has the shape \(2,\)"):
        mp_world.all_reduce(np.ones(mp_rank + 1))


@pytest.mark.mp(nprocs=1, start_method="fork")
def test_collectives_work_with_one_rank(mp_world):
    mp_world.barrier()
    mp_world.assert_same(object())
    results = (
        mp_world.broadcast(1),
        mp_world.gather(2),
        mp_world.all_gather(3),
        mp_world.all_reduce(4, "mean"),
    )
    assert results == (1, [2], [3], 4)


def test_large_values_do_not_use_the_controllers_memory(project):
    result = project.python("""
        import psutil, resource

        def work(rank):
            fds = psutil.Process().num_fds()
            sizes = list(map(len, mph.current_world().all_gather(bytes(10**8 + rank))))
            return sizes, psutil.Process().num_fds() - fds

        def state():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 50_000, psutil.Process().num_fds()

        mph.start_processes(abs, start_method="fork")
        memory, fds = state()
        group = mph.start_processes(work, nprocs=2, start_method="fork")
        assert group.results == [([10**8, 10**8 + 1], 0)] * 2
        assert state() in [(memory, fds), (memory + 1, fds)]
    """)
    assert result.ret == 0


def test_collectives_work_while_the_driver_is_blocked(mp_context):
    def work(rank, queue):
        queue.put(sum(mph.current_world().all_reduce(rank) for _ in range(20)))

    queue = mp_context.SimpleQueue()
    group = mp_context.start_processes(work, (queue,), nprocs=2, join=False, parallel_start=False)
    assert [queue.get(), queue.get()] == [20, 20]
    assert group.join()


@forked
@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda world, rank: world.barrier("ab"[rank]), "barrier('b')"),
        (lambda world, rank: world.all_gather(1) if rank else world.barrier(), "all_gather()"),
        (lambda world, rank: world.broadcast(1, root=rank), "broadcast(root=1)"),
        (lambda world, rank: world.all_reduce(1, ["sum", "max"][rank]), "all_reduce(op='max')"),
        (lambda world, rank: world.all_reduce(1, [min, max][rank]), "all_reduce(op=max)"),
    ],
    ids=["name", "kind", "root", "op", "function"],
)
def test_a_mismatch_fails_at_once_and_also_in_a_rank_that_comes_late(mp_context, call, text):
    failed = mp_context.Semaphore(0)

    def work(rank):
        world = mph.current_world()
        if rank == 2:
            await_ranks(failed, 2)
        with pytest.raises(RuntimeError) as caught:
            call(world, rank % 2)
        failed.release()
        world.barrier("in step again")
        return str(caught.value)

    [message] = set(mp_context.start_processes(work, nprocs=3).results)
    assert f"  rank 1: {text} at test_world.py:{call.__code__.co_firstlineno}\n" in message
    assert "  rank 0: " in message
    assert "  rank 2: not there yet" in message


@forked
@pytest.mark.parametrize(
    ("bad", "error", "text"),
    [
        ({"value": 1, "root": 2}, ValueError, "the ranks are numbered 0 to 1"),
        ({"value": 1, "root": "0"}, TypeError, "give the number of a rank"),
        ({"value": threading.Lock()}, pickle.PicklingError, "the value, a lock, cannot be pickled"),
    ],
    ids=["range", "type", "pickle"],
)
def test_bad_input_raises_in_the_caller_and_frees_its_peers(mp_rank, mp_world, bad, error, text):
    with pytest.raises(RuntimeError if mp_rank else error, match=text):
        mp_world.broadcast(**({"value": 1} if mp_rank else bad))
    assert mp_world.broadcast(mp_rank) == 0


@forked
def test_ranks_stay_synchronised_after_bad_input(mp_rank, mp_world):
    with pytest.raises(ValueError, match="Did you mean 'sum'"):
        mp_world.all_reduce(1, "summ")
    assert mp_world.all_reduce(1) == 2
    if mp_rank:
        with pytest.raises(TypeError, match="or a function"):
            mp_world.all_reduce(1, 5)
    mp_world.barrier()
    assert mp_world.all_reduce(1) == 2


@forked
def test_the_rank_with_bad_input_is_reported_even_if_its_peer_fails_first(mp_context):
    def work(rank):
        try:
            mph.current_world().gather(rank, root=5 * rank)
        finally:
            if rank:
                with pytest.raises(mph.PeerLost):
                    mph.current_world().barrier()

    with pytest.raises(mph.ProcessRaisedException, match=r"^rank 1: ValueError"):
        mp_context.start_processes(work, grace_period=WAIT_TIMEOUT)


def test_rank_only_functions_raise_outside_a_rank():
    with pytest.raises(RuntimeError, match="only in a rank"):
        mph.current_world()
    with pytest.raises(RuntimeError, match=r"torch_process_group\(\) works only in a rank"):
        mph.torch_process_group().__enter__()


@forked
@pytest.mark.parametrize(
    ("end", "expect", "text"),
    [
        (int, None, "rank 1 returned"),
        (lambda: die_of(signal.SIGKILL), mph.Killed(9), "rank 1 was killed by SIGKILL"),
        (lambda: 1 / 0, mph.Raises(ZeroDivisionError), "rank 1 raised ZeroDivisionError"),
        (lambda: sys.exit(3), mph.Exits(3), "rank 1 exited"),
    ],
    ids=["return", "kill", "raise", "exit"],
)
def test_surviving_ranks_get_peer_lost_and_continue(mp_context, end, expect, text):
    survivors = mp_context.Barrier(2)

    def work(rank):
        if rank == 1:
            return end()
        with pytest.raises(mph.PeerLost, match=rf"barrier\(\) cannot complete: {text}") as caught:
            mph.current_world().barrier()
        survivors.wait()
        return pickle.loads(pickle.dumps(caught.value)).ranks

    results = mp_context.start_processes(work, nprocs=3, expect={1: expect} if expect else None).results
    assert results[::2] == [[1], [1]]


@forked
@pytest.mark.parametrize(("grace", "peer"), [(0, "stopped"), (WAIT_TIMEOUT, "raised")])
def test_an_unexpected_death_is_reported_first(mp_context, grace, peer):
    def work(rank):
        die_of(signal.SIGKILL) if rank else mph.current_world().barrier()

    group = mp_context.start_processes(work, join=False, grace_period=grace)
    with pytest.raises(mph.ProcessExitedException, match="process 1 terminated with signal SIGKILL"):
        group.join()
    # Rank 0 may have woken the controller before join() was called. It then raises PeerLost even with no
    # grace period.
    assert kinds(group) in ([peer, "killed"], ["raised", "killed"])


@forked
def test_a_rank_that_dies_in_a_collective_does_not_complete_it(mp_context):
    go = mp_context.Semaphore(0)

    def work(rank):
        rank or go.acquire()
        mph.current_world().barrier()

    group = mp_context.start_processes(
        work, join=False, expect={0: mph.Raises(mph.PeerLost), 1: mph.Killed(9)}
    )
    assert group._group.supervisor.run_until(lambda: group._group.records[1].waits_in)
    group[1].kill()
    group[1].join()
    go.release()
    assert group.join()


@forked
def test_a_timeout_says_who_waits_and_who_is_missing(mp_context):
    def work(rank):
        block() if rank == 1 else mph.current_world().barrier("saved")

    group = mp_context.start_processes(work, nprocs=3, join=False)
    records = group._group.records
    assert group._group.supervisor.run_until(lambda: records[0].waits_in and records[2].waits_in)
    group._group.time_out(1)
    where = rf"barrier\('saved'\) at test_world.py:{work.__code__.co_firstlineno + 1}"
    with pytest.raises(mph.ProcessTimeoutException, match=rf"ranks 0, 2: .* in {where}, waiting for rank 1"):
        group.join()


def test_collectives_in_rank_tests_that_fail_crash_or_skip(project):
    result = project.run("""
        pytestmark = pytest.mark.mp(start_method="fork")

        @pytest.fixture(scope="module", autouse=True)
        def synchronised(mp_world):
            yield
            mp_world.barrier("clean-up")
            note("cleaned up")

        def test_failure(mp_rank, mp_world):
            assert mp_rank == 0
            mp_world.barrier("clean-up")
            note("went on")

        def test_crash(mp_rank, mp_world):
            os.abort() if mp_rank else mp_world.barrier()

        def test_skip(mp_rank, mp_world):
            pytest.skip("no GPU") if mp_rank else mp_world.barrier()

        @pytest.mark.xfail(raises=KeyError, strict=True)
        def test_xfail(mp_rank, mp_world):
            {}[0] if mp_rank else mp_world.barrier()

        @pytest.mark.mp(nprocs=3, grace_period=60)
        def test_same(mp_rank, mp_world):
            mp_world.assert_same({"lr": 0.1, "step": mp_rank // 2})
    """)
    result.assert_outcomes(failed=3, skipped=1, xfailed=1)
    assert project.read("notes") == "cleaned up\n" * 9
    result.stdout.fnmatch_lines(
        [
            "rank 1 of 2 failed first; rank 0 was stopped",
            "rank 1: killed by SIGABRT",
            "E * AssertionError: rank 2 differs from ranks 0-1",
            "E * {'step': 1} != {'step': 0}",
        ]
    )
    result.stdout.no_fnmatch_line("*pytest_mpharness/_*")


def test_mp_world_needs_the_marker_and_mp_torch_needs_torch(project):
    result = project.run("""
        sys.modules["torch"] = None

        def test_a(mp_world): pass

        @pytest.mark.mp(start_method="fork", nprocs=1)
        def test_b(mp_torch): pass
    """)
    result.assert_outcomes(errors=2)
    result.stdout.fnmatch_lines(["fixture 'mp_world' exists only in the ranks*", "E *pip install torch*"])


@dataclasses.dataclass
class Layer:
    weights: object


@pytest.mark.parametrize(
    ("left", "right", "text"),
    [
        ([float("nan"), np.array([np.nan, 1])], [float("nan"), np.array([np.nan, 1])], None),
        (Layer(np.ones(2)), Layer(np.ones(2)), None),
        (np.float32(1), 1.0, None),
        (types.SimpleNamespace(w=np.ones(2)), types.SimpleNamespace(w=np.ones(2)), None),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2]), "1 of 2 elements differs"),
        ({"w": np.ones(2), "step": 1}, {"w": np.ones(2), "step": 2}, "value['step']: 2 != 1"),
        ({"w": np.ones(2)}, {"v": np.ones(2)}, "the keys ['v'] != the keys ['w']"),
        ({"w": np.eye(2)}, {"w": np.ones((2, 2))}, "['w']: 2 of 4 elements differ, the first at [0, 1]"),
        (Layer(np.ones(1)), Layer(np.ones((1, 1))), "value.weights: shape (1, 1) of float64 != shape (1,)"),
        (np.array(1), np.array(2), "1 of 1 elements differs"),
        (np.ones(1), 1, "1 != shape (1,) of float64"),
        (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), "differs"),
        (OrderedDict(a=1, b=2), {"b": 2, "a": 1}, None),
        (np.array([(np.nan, 1)], "f4,i4"), np.array([(np.nan, 2)], "f4,i4"), "1 of 1 elements differs"),
        (np.array([(np.nan, 1)], "f4,i4"), np.array([(np.nan, 1)], "f4,i4"), None),
        ([1], (1,), "(1,) == [1]"),
        ("a\nb", "a\nc", "+ c"),
    ],
)  # fmt: skip
def test_what_counts_as_the_same(left, right, text):
    message = describe_differences([left, right])
    assert message is None if text is None else text in message


def test_a_launched_function_gets_pytests_diff_too(mp_context):
    with pytest.raises(mph.ProcessRaisedException, match="At index 1 diff: 1 != 0"):
        mp_context.start_processes(lambda rank: mph.current_world().assert_same([5, rank]))
