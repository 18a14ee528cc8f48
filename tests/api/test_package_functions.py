"""Tests for the package-level functions, called as code written for ``torch.multiprocessing`` calls them."""

import os
import pickle
import signal
import sys
import threading
import unittest

import pytest
from support import WAIT_TIMEOUT, block

import pytest_mpharness as mp


def report_rank(rank, queue):
    queue.put(rank)


def refuse(rank, which):
    if rank == which:
        raise ValueError(f"rank {rank} refuses")
    block()


def leave_or_block(rank):
    sys.exit(42) if rank == 0 else block()


def launch_and_vanish(rank, queue, method):
    inner = mp.start_processes(block, nprocs=2, join=False, start_method=method)
    queue.put(inner.pids())
    os.kill(os.getpid(), signal.SIGTERM)


class Cases:
    def test_every_rank_runs(self):
        queue = mp.get_context(self.method).SimpleQueue()
        mp.start_processes(report_rank, args=(queue,), nprocs=2, start_method=self.method)
        assert {queue.get(), queue.get()} == {0, 1}

    def test_the_message_ends_with_the_exception(self):
        with pytest.raises(mp.ProcessRaisedException, match=r"\nValueError: rank 1 refuses$"):
            mp.start_processes(refuse, args=(1,), nprocs=2, start_method=self.method)

    def test_polling_join_raises_the_failure_and_logs_the_stop(self):
        group = mp.start_processes(leave_or_block, nprocs=2, join=False, start_method=self.method)
        with self.assertLogs(level="WARNING") as logs, pytest.raises(mp.ProcessExitedException) as caught:  # noqa: PT012
            while not group.join(timeout=0.01, grace_period=None):
                pass
        assert (str(caught.value), caught.value.exit_code) == ("process 0 terminated with exit code 42", 42)
        assert f"Terminating process {group.processes[1].pid} via signal" in logs.output[0]
        assert not any(process.is_alive() for process in group.processes)

    def test_nested_groups_die_with_their_unjoined_parent(self):
        context = mp.get_context(self.method)
        queue = context.SimpleQueue()
        mp.start_processes(launch_and_vanish, (queue, self.method), join=False, start_method=self.method)
        context.assert_dead(queue.get(), within=WAIT_TIMEOUT)


class TestFork(Cases, unittest.TestCase):
    method = "fork"


class TestSpawn(Cases, unittest.TestCase):
    method = "spawn"


class TestForkserver(Cases, unittest.TestCase):
    method = "forkserver"


@pytest.mark.mp(driver=True, nprocs=3, start_method="fork", expect=mp.Exits(3))
def test_the_packages_defaults_ignore_markers():
    assert mp.get_context().get_start_method() == mp.get_context(None).get_start_method() == "spawn"
    assert mp.spawn(lambda rank: sys.orig_argv, start_method=None).results != [sys.orig_argv]
    assert mp.start_processes(abs).results == [0]


@pytest.mark.parametrize(
    "error",
    [
        mp.ProcessException("no", 1, 2),
        mp.ProcessRaisedException("no", 1, 2),
        mp.ProcessExitedException("no", 1, 2, -6, "SIGABRT"),
        mp.ProcessTimeoutException("no", 1, 2),
        mp.ProcessStartException("no", 1, 2),
        mp.ExpectationFailed("no", 1, 2),
    ],
    ids=lambda error: type(error).__name__,
)
def test_exceptions_pickle(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), "no", vars(error))
    assert (copy.error_index, copy.pid, copy.error_pid) == (1, 2, 2)


def test_a_launch_exception_can_be_pickled_even_with_local_classes_and_results():
    class Local(Exception):
        pass

    def work(rank):
        if rank:
            raise Local
        return threading.Thread, lambda: None

    with pytest.raises(mp.ProcessRaisedException) as caught:
        mp.start_processes(work, nprocs=2, start_method="fork", grace_period=WAIT_TIMEOUT)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), [o.kind for o in copy.outcomes]) == (str(caught.value), ["returned", "raised"])


def test_a_script_with_no_main_guard(project, method):
    result = project.python(f"""
        print("main ran", flush=True)

        class Box:
            pass

        def work(rank):
            print("hello", end="")
            print("oh", file=sys.stderr)
            return Box()

        assert type(mph.start_processes(work, start_method="{method}").results[0]) is Box
        mph.start_processes(block, join=False, start_method="{method}")
    """)
    assert (result.ret, result.outlines, result.errlines) == (0, ["main ran", "hello"], ["oh"])


def test_a_scripts_class_goes_through_a_queue(project, method):
    result = project.python(f"""
        class Result:
            pass

        queue = mph.get_context("{method}").SimpleQueue()
        mph.spawn(lambda rank: queue.put(Result()), start_method="{method}")
        print(type(queue.get()) is Result)
    """)
    assert result.outlines == ["True"]


def test_groups_live_as_long_as_the_fixture_or_test_that_launched_them(project):
    project.run("""
        @pytest.fixture(scope="module")
        def server():
            group = mph.start_processes(block, join=False)
            yield group
            assert group[0].is_alive()

        def test_a(server):
            test_a.group = mph.start_processes(block, join=False)

        def test_b(server):
            assert server[0].is_alive() and not test_a.group[0].is_alive()
    """).assert_outcomes(passed=2)
