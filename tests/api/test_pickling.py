"""Tests for sending values to ranks and back, and for the errors when a value cannot be sent."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import pickle
import resource
import stat
import sys
import threading

import psutil
import pytest
from support import block

import pytest_mpharness as mph
from pytest_mpharness import _system as system
from pytest_mpharness._protocol.channel import Frame

pickling = pytest.mark.mp(start_method=["spawn", "forkserver"])
LOCK = threading.Lock()


def test_queues_locks_pipes_and_shared_values(mp_context):
    queue, lock, total = mp_context.Queue(), mp_context.Lock(), mp_context.Value("i", 0)
    ours, theirs = mp_context.Pipe()

    def work(rank, queue):
        with lock:
            total.value += rank + 1
            theirs.send(rank)
        queue.put(rank)

    mp_context.start_processes(work, (queue,))
    assert (total.value, {queue.get(), queue.get()}, {ours.recv(), ours.recv()}) == (3, {0, 1}, {0, 1})


def test_a_lock_outlives_the_controllers_last_reference(mp_context):
    group = mp_context.start_processes(lambda rank, lock: lock.acquire(), (mp_context.Lock(),), 1, join=False)
    assert group.join()


def test_a_managers_proxy(mp_context):
    with mp_context.Manager() as manager:
        seen = manager.list()
        mp_context.start_processes(lambda rank: seen.append(rank))
        assert sorted(seen) == [0, 1]


def test_a_local_class_keeps_its_identity_after_a_round_trip(mp_context):
    @dataclasses.dataclass
    class Point:
        x: int

    class Oops(Exception):
        def __init__(self, code):
            super().__init__(f"code {code}")

    def fail(rank):
        raise Oops(7)

    assert mp_context.start_processes(Point).results == [Point(0), Point(1)]
    (outcome,) = mp_context.start_processes(fail, nprocs=1, expect=mph.Raises(Oops)).outcomes
    assert (type(outcome.exception), str(outcome.exception)) == (Oops, "code 7")


def compare(rank):
    assert {"rank": rank, "same": 1} == {"rank": 0, "same": 1}


@pytest.mark.parametrize("fn", [compare, lambda rank: compare.__call__(rank)], ids=["by name", "by value"])
def test_asserts_show_values_and_diffs(mp_context, fn):
    with pytest.raises(mph.ProcessRaisedException, match=r"\{'rank': 1\} != \{'rank': 0\}"):
        mp_context.start_processes(fn)


@pytest.mark.mp(start_method="fork")
def test_under_fork_nothing_is_pickled(mp_context):
    assert mp_context.start_processes(lambda rank, lock: lock.locked(), (LOCK,)).results == [False, False]


def closure():
    held = {"db": threading.Lock()}
    return lambda rank: held


@pickling
@pytest.mark.parametrize(
    ("call", "says"),
    [
        (
            {"fn": max, "args": (1, LOCK)},
            r"args\[1\] cannot be sent to \w+ ranks: cannot pickle '_thread.lock'",
        ),
        ({"fn": max, "kwargs": {"key": [LOCK]}}, r"kwargs\['key'\] cannot .* in item 0"),
        ({"fn": lambda rank: LOCK}, "the function '<lambda>' cannot .* in the global 'LOCK'"),
        ({"fn": closure()}, "in item 'db' of the captured variable 'held'"),
        ({"fn": functools.partial(max, key=LOCK)}, "the function 'max' cannot .* in argument 'key'"),
        (
            {"fn": max, "args": (multiprocessing.get_context("fork").Queue(),)},
            "a lock of the fork start method",
        ),
    ],
)
def test_an_unpicklable_value_is_named_before_any_rank_starts(mp_context, call, says):
    before = psutil.Process().children()
    with pytest.raises(mph.ProcessStartException, match=says) as caught:
        mp_context.start_processes(**call)
    assert isinstance(caught.value, pickle.PicklingError)
    assert set(psutil.Process().children()) <= set(before)
    mp_context.start_processes(abs)


async def coroutine(rank):
    pass


def generator(rank):
    yield


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        ({"fn": None}, TypeError, "not callable"),
        ({"fn": coroutine}, TypeError, "would never run"),
        ({"fn": generator}, TypeError, "would never run"),
        ({"fn": max, "args": "ab"}, TypeError, r"Did you mean args=\('ab',\)"),
        ({"fn": abs, "nproc": 2}, TypeError, "start_processes: unknown option nproc=2"),
        ({"fn": abs, "cwd": "/no/such"}, ValueError, "there is no folder /no/such"),
        ({"fn": abs, "expect": {1: mph.Exits(1)}}, ValueError, "expect names rank 1"),
    ],
)
def test_invalid_launch_arguments_are_rejected(call, error, says):
    with pytest.raises(error, match=says):
        mph.start_processes(**call)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_returning_an_unawaited_coroutine_fails_the_rank(mp_context):
    with pytest.raises(mph.ProcessRaisedException, match="result, a coroutine, cannot be sent"):
        mp_context.start_processes(lambda rank: coroutine(rank), nprocs=1)


class Bomb:
    """Runs ``fn`` where it is unpickled."""

    def __init__(self, fn, *args):
        self.recipe = fn, args

    def __reduce__(self):
        return self.recipe


def test_a_result_that_cannot_be_pickled(mp_context):
    with pytest.raises(mph.ProcessRaisedException, match="result, a lock, cannot be sent to the controller"):
        mp_context.start_processes(lambda rank: threading.Lock())


def test_a_result_that_cannot_be_rebuilt(mp_context):
    with pytest.raises(mph.ProcessRaisedException, match="result cannot be rebuilt: ZeroDivisionError"):
        mp_context.start_processes(lambda rank: Bomb(divmod, 1, 0))


class NeedsTwo(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def test_an_unpicklable_exception_keeps_its_text_and_meets_expectations(mp_context):
    def work(rank):
        raise KeyError(threading.Lock())

    with pytest.raises(mph.ProcessRaisedException, match=r"KeyError: <.*>$") as caught:
        mp_context.start_processes(work)
    assert caught.value.exception is None
    assert mp_context.start_processes(work, expect=mph.Raises(KeyError)).state == "succeeded"


@pytest.mark.any_method
def test_an_exception_whose_init_takes_other_arguments_is_rebuilt(mp_context):
    def work(rank):
        raise NeedsTwo("a", "b")

    with pytest.raises(mph.ProcessRaisedException, match=r"NeedsTwo: a and b$") as caught:
        mp_context.start_processes(work)
    assert (type(caught.value.exception), caught.value.exception.args) == (NeedsTwo, ("a and b",))


def test_a_nested_failure_is_pickled_once_at_each_level(project):
    result = project.python("""
        class Counted(Exception):
            def __reduce__(self):
                note("pickled")
                return Counted, ()

        def nest(rank, depth):
            if depth == 0:
                raise Counted
            mph.start_processes(nest, (depth - 1,), start_method="fork")

        try:
            nest(0, 12)
        except mph.ProcessException as error:
            for _ in range(11):
                error = error.exception
            print(type(error.exception).__name__, error.exception is error.outcomes[0].exception)
    """)
    assert result.outlines == ["Counted True"]
    assert project.read("notes").count("pickled") == 12


def test_a_large_argument_is_not_copied_in_the_controller(project):
    result = project.python("""
        import psutil, resource

        def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

        mph.start_processes(abs)
        data, before, fds = b"x" * 10**8, peak(), psutil.Process().num_fds()
        print(mph.start_processes(lambda rank, data: len(data), (data,), nprocs=2).results)
        print(peak() - before < len(data) / 2, psutil.Process().num_fds() - fds)
    """)
    assert result.outlines == [str([10**8] * 2), "True 0"]


def test_an_exception_that_cannot_be_printed(mp_context):
    def work(rank):
        raise Unprintable

    with pytest.raises(mph.ProcessRaisedException, match="Unprintable"):
        mp_context.start_processes(work)


def test_a_10_mb_traceback(mp_context):
    def work(rank):
        raise ValueError("x" * 10_000_000 + "end")

    with pytest.raises(mph.ProcessRaisedException) as caught:
        mp_context.start_processes(work)
    assert str(caught.value).endswith("ValueError: " + "x" * 10_000_000 + "end")


def write_to_channel(data):
    from pytest_mpharness._system import private_fds

    (connection,) = [each for each in private_fds._private if hasattr(each, "channel")]
    assert stat.S_ISSOCK(os.fstat(connection.channel.fileno()).st_mode)
    os.write(connection.channel.fileno(), data)


def test_a_half_written_message(mp_context):
    def work(rank):
        write_to_channel(Frame(False, 0, b"x" * 100).encode()[:50])
        os._exit(0)

    with pytest.raises(mph.ProcessExitedException, match="exit code 0"):
        mp_context.start_processes(work)


def test_junk_on_the_channel(mp_context):
    with pytest.raises(mph.ProcessException, match="channel to the harness is broken"):
        mp_context.start_processes(
            lambda rank: (write_to_channel(b"junk" * 9), block()), expect=mph.Killed(9)
        )


@pickling
@pytest.mark.parametrize(
    ("bomb", "error", "says"),
    [
        (Bomb(divmod, 1, 0), mph.ProcessStartException, "could not start: ZeroDivisionError"),
        (Bomb(os._exit, 0), mph.ProcessStartException, "exited with code 0 before its target had loaded"),
        (Bomb(sys.exit, 0), mph.ProcessStartException, "exited with code 0 before its target had loaded"),
        (Bomb(os.abort), mph.ProcessExitedException, "signal SIGABRT"),
    ],
)
def test_a_rank_that_dies_before_its_target_loads(mp_context, bomb, error, says):
    with pytest.raises(error, match=says):
        mp_context.start_processes(max, (bomb,))


@pickling
def test_an_interpreter_that_cannot_start(mp_context):
    with pytest.raises(mph.ProcessStartException, match="encodings"):
        mp_context.start_processes(abs, env={"PYTHONHOME": "/no/such"})


def test_running_out_of_descriptors_half_way(mp_context):
    # This starts the fork server, if the start method needs one.
    mp_context.start_processes(block, nprocs=1, expect=mph.Stopped())
    me = psutil.Process()
    before = me.num_fds(), set(me.children(recursive=True))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (before[0] + 30, limits[1]))
        with pytest.raises(mph.ProcessStartException, match="ulimit -n"):
            mp_context.start_processes(block, nprocs=64)
    assert me.num_fds() <= before[0]
    assert set(me.children(recursive=True)) <= before[1]


def test_a_fork_rank_shares_its_controllers_resource_tracker(project):
    result = project.python("""
        from multiprocessing import resource_tracker
        from multiprocessing.shared_memory import SharedMemory

        def work(rank, name):
            SharedMemory(name).close()
            return os.fstat(resource_tracker.getfd()).st_ino

        memory = SharedMemory(create=True, size=1)
        group = mph.start_processes(work, (memory.name,), start_method="fork")
        print(group.results == [os.fstat(resource_tracker.getfd()).st_ino])
        memory.close()
        memory.unlink()
    """)
    assert (result.outlines, result.errlines) == (["True"], [])


def test_forking_with_a_running_thread_passes_under_werror(project):
    source = """
        @pytest.mark.mp(start_method="fork")
        def test_a(): pass

        threading.Thread(target=block, daemon=True).start()
    """
    project.run(source, "-Werror").assert_outcomes(passed=1)


@pytest.mark.mp(start_method="spawn", nprocs=1)
def test_a_launch_waits_for_loading_where_sockets_in_transit_can_be_lost(mp_context, monkeypatch):
    monkeypatch.setattr(system.pipes, "MAY_LOSE_SOCKETS", True)
    ours, theirs = mp_context.Pipe()
    with ours, theirs:
        group = mp_context.start_processes(lambda rank, pipe: pipe.send(1), (theirs,), join=False)
        assert group._group.all_loaded()
        assert ours.recv() == 1
