"""Tests for ``Executor``. A crash must fail only one future, and no future may be left pending."""

import asyncio
import atexit
import concurrent.futures as cf
import os
import pickle
import signal
import sys
import threading

import pytest
from support import (
    WAIT_TIMEOUT,
    await_ranks,
    block,
    die_of,
    is_alive,
    leak_daemon,
    wait_for_exit_unsupervised,
)

import pytest_mpharness as mph

forked = pytest.mark.mp(start_method="fork")
STATE = {}


def keep(**values):
    STATE.update(values)


def keep_gate(gate):
    keep(gate=gate)


def pass_gate():
    return STATE["gate"].acquire()


def check(number):
    assert number == 1


class Picky(Exception):
    def __init__(self, code, total):
        super().__init__(f"{code} of {total}")
        self.code = code


def test_jobs_deliver_their_results_and_exceptions(mp_context):
    offset = 10
    with mp_context.executor(2, keep_gate, [mp_context.Semaphore(1)]) as pool:
        assert isinstance(pool, cf.Executor)
        assert pool.submit(pass_gate).result() is True
        assert list(pool.map(lambda a, b: a + b + offset, [1, 2], [3, 4], chunksize=2)) == [14, 16]
        assert len(pool.submit(bytes.upper, bytes(10**7)).result()) == 10**7
        error = pool.submit(check, number=2).exception()
        assert (type(error), str(error)) == (AssertionError, "assert 2 == 1")
        assert "in check" in str(error.__cause__)
        error = pool.submit(lambda: exec("raise Picky(1, 2)", {"Picky": Picky})).exception()
        assert (type(error), str(error), error.code) == (Picky, "1 of 2", 1)
        assert pool.submit(sys.exit, 3).exception().code == 3
        assert (pool.submit(os.getppid).result() == os.getpid()) == (mp_context.start_method != "forkserver")
        pid = pool.submit(os.getpid).result()
    assert not is_alive(pid)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@forked
@pytest.mark.parametrize(
    ("job", "error", "text"),
    [
        (lambda: die_of(signal.SIGKILL), mph.ProcessExitedException, "signal SIGKILL"),
        (lambda: os._exit(0), mph.ProcessExitedException, "exit code 0"),
        (block, mph.ProcessTimeoutException, "(?s)timed out after 1 s.*in block"),
        (threading.Lock, pickle.PicklingError, "the job's result, a lock, cannot be sent back"),
        (Unloadable, pickle.UnpicklingError, "cannot be rebuilt"),
    ],
    ids=["kill", "exit", "timeout", "dumps", "loads"],
)
def test_a_bad_job_fails_alone_and_its_worker_is_replaced(mp_context, job, error, text):
    with mp_context.executor(1, job_timeout=1 if job is block else None) as pool:
        before, bad, after = pool.submit(os.getpid), pool.submit(job), pool.submit(os.getpid)
        with pytest.raises(error, match=text):
            bad.result()
        assert before.result() != after.result()


@forked
def test_executor_survives_an_unpicklable_job_and_the_death_of_an_idle_worker(mp_context):
    with mp_context.executor(1, timeout=1, job_timeout=1) as pool:
        pid = pool.submit(os.getpid).result()
        with pytest.raises(pickle.PicklingError, match="the job cannot be sent"):
            pool.submit(print, threading.Lock()).result()
        threading.Event().wait(1.1)  # Neither timeout runs while the worker is idle.
        assert pool.submit(os.getpid).result() == pid
        os.kill(pid, signal.SIGSTOP)
        future = pool.submit(os.getpid)
        os.kill(pid, signal.SIGKILL)
        assert future.result() != pid


@forked
@pytest.mark.thorough
def test_ten_thousand_jobs_from_many_threads_with_crashes(mp_context):
    def job(number):
        return number if number % 100 else os._exit(1)

    with mp_context.executor(3) as pool, cf.ThreadPoolExecutor(8) as threads:
        futures = list(threads.map(lambda number: pool.submit(job, number), range(10_000)))
    assert [f.exception(0).exit_code for f in futures[::100]] == [1] * 100
    assert [f.result(0) for f in futures if not f.exception()] == [n for n in range(10_000) if n % 100]


@forked
def test_cancel_wait_and_shutdown(mp_context):
    gate, started = mp_context.Semaphore(0), mp_context.Semaphore(0)
    pool = mp_context.executor(1, lambda: keep(gate=gate, started=started))
    running, cancelled, queued = pool.submit(signal_and_pass), pool.submit(abs, 1), pool.submit(abs, 2)
    await_ranks(started)
    assert (running.cancel(), cancelled.cancel()) == (False, True)
    pool.shutdown(wait=False, cancel_futures=True)
    assert not cf.wait([cancelled, queued], WAIT_TIMEOUT).not_done
    gate.release()
    pool.shutdown()
    assert (running.result(0), queued.cancelled()) == (True, True)


def signal_and_pass():
    STATE["started"].release()
    return pass_gate()


@forked
def test_asyncio_and_a_callback_that_submits(mp_context):
    async def main():
        return await asyncio.get_running_loop().run_in_executor(pool, pow, 2, 3)

    with mp_context.executor() as pool:
        assert asyncio.run(main()) == 8
        second = cf.Future()
        pool.submit(abs, -1).add_done_callback(lambda f: second.set_result(pool.submit(pow, f.result(), 2)))
        assert [future.result() for future in cf.as_completed([second.result(WAIT_TIMEOUT)])] == [1]


@forked
def test_a_slow_failing_callback_does_not_affect_other_jobs(mp_context):
    gates = mp_context.Semaphore(0), mp_context.Semaphore(0)

    def dawdle(future):
        gates[1].release()
        threading.Event().wait(2)
        pytest.fail("in a callback")

    with mp_context.executor(2, keep_gate, [gates], job_timeout=2) as pool:
        first, second = pool.submit(pass_one, 0), pool.submit(pass_one, 1)
        first.add_done_callback(dawdle)
        while not second.running():
            os.sched_yield()
        gates[0].release()
        assert second.result() is True


def pass_one(index):
    return STATE["gate"][index].acquire()


class Tagging:
    def dumps(self, value):
        return b"tag" + pickle.dumps("seen" if value == 1 else value)

    def loads(self, data):
        assert data.startswith(b"tag")
        return pickle.loads(data[3:])


@pytest.mark.parametrize(("pickler", "result"), [(Tagging(), "seen"), (pickle, 1)], ids=["object", "module"])
def test_a_custom_pickler(pickler, result):
    with mph.Executor(1, pickler=pickler, start_method="forkserver") as pool:
        assert pool.submit(abs, -1).result() == result
        assert pool.submit(lambda: 1).exception() is not None


@forked
@pytest.mark.parametrize(
    "initializer", [lambda: {}["salt"], lambda: os._exit(1), block], ids=["raise", "exit", "hang"]
)
def test_a_failing_initializer_breaks_the_executor(mp_context, initializer):
    with mp_context.executor(2, initializer, timeout=0.5) as pool:
        with pytest.raises(cf.BrokenExecutor, match="initializer") as caught:
            pool.submit(abs, 1).result()
        assert isinstance(caught.value.__cause__, mph.ProcessException)
        with pytest.raises(cf.BrokenExecutor):
            pool.submit(abs, 1)


@forked
def test_shutdown_reports_leaks_and_a_crash_at_exit(mp_context):
    pool = mp_context.executor(1)
    daemon = pool.submit(lambda: (atexit.register(os._exit, 7), leak_daemon())[1]).result()
    with pytest.warns(pytest.PytestWarning, match="leaked"), pytest.raises(mph.ProcessExitedException):
        pool.shutdown()
    wait_for_exit_unsupervised(daemon)


def test_no_future_stays_pending_after_a_test_ends_or_times_out(project):
    result = project.run("""
        import concurrent.futures as cf

        pytestmark = pytest.mark.mp(start_method="fork", timeout=1)
        futures = []

        def test_left_running(mp_context):
            pool = mp_context.executor(1)
            futures.extend(pool.submit(block) for _ in range(2))

        def test_blocked(mp_context):
            with mp_context.executor(1) as pool:
                futures.append(pool.submit(hold_the_gil))
                futures[-1].result()

        @pytest.mark.mp(driver=False)
        def test_none_is_pending():
            assert [future.done() for future in futures] == [True] * 3
    """)
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*_ test_blocked _*", "*in hold_the_gil"])


def test_a_program_waits_for_its_jobs_at_exit(project):
    project.python("mph.Executor(1, start_method='fork').submit(note, 'ran')")
    assert project.read("notes") == "ran\n"


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ({"max_workers": 0}, "max_workers=0"),
        ({"pickler": os}, "dumps and loads"),
        ({"job_timeout": -1}, "job_timeout=-1"),
    ],
)
def test_invalid_arguments_are_rejected(given, text):
    with pytest.raises((TypeError, ValueError), match=text):
        mph.Executor(**given)
