"""Tests that a hang ends at the timeout, and that the report shows where the code was stuck."""

import atexit
import os
import signal
import sys
import threading
from multiprocessing.connection import wait

import pytest
from support import WAIT_TIMEOUT, block, hold_the_gil, kinds

import pytest_mpharness as mph
from pytest_mpharness import _system as system
from pytest_mpharness._protocol.stacks import format_stacks


def expire(group):
    """Make the group time out at once, and return the error message.

    A test calls this when its ranks have reached the intended place, so it works however slow the machine is.
    """
    group._group.time_out(1)
    with pytest.raises(mph.ProcessTimeoutException) as caught:
        group.join()
    return str(caught.value)


def deaf():
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    print("here")
    block()


def suspended():
    os.system(f"kill -STOP {os.getpid()}; echo here")
    block()


def in_native_code():
    print("here")
    hold_the_gil()


def crowded():
    barrier = threading.Barrier(4)
    for _ in range(3):
        threading.Thread(target=barrier.wait).start()
    while barrier.n_waiting < 3:
        os.sched_yield()
    print("here")
    block()


def test_every_kind_of_hang_shows_its_stack(mp_context):
    hangs = [deaf, suspended, in_native_code, crowded]
    group = mp_context.start_processes(lambda rank: hangs[rank](), nprocs=4, join=False, kill_after=0.1)
    for process in group.processes:
        process.wait_for_output("here")
    message = expire(group)
    assert kinds(group) == ["timed_out"] * 4
    for outcome, hang in zip(group.outcomes, hangs, strict=True):
        assert f"in {hang.__name__}\n" in outcome.traceback
        assert outcome.traceback in message
    assert "main thread:" in message
    assert "pytest_mpharness" not in message
    assert "pluggy" not in message


def test_threads_with_identical_stacks_are_merged():
    def thread(function):
        return f'Thread 0x1 (most recent call first):\n  File "x.py", line 1 in {function}\n\n'

    text = format_stacks("".join(map(thread, ["work", "work", "poll", "work", "main"])))
    assert [line for line in text.splitlines() if line.endswith(":")] == [
        "main thread:",
        "threads 1, 3-4:",
        "thread 2:",
    ]
    assert "main thread:" not in format_stacks(thread("work") * 100 + "...\n")


@pytest.mark.mp(start_method="fork", kill_after=0.1)
def test_a_hang_in_the_body_is_reported_before_a_peers_hang_on_its_way_out(mp_context):
    def hang():
        print("here")
        block()

    def work(rank):
        if rank == 1:
            hang()
        atexit.register(hang)

    group = mp_context.start_processes(work, join=False)
    for process in group.processes:
        process.wait_for_output("here")
    assert expire(group).startswith("rank 1: timed out after 1 s\n")


@pytest.mark.mp(start_method="spawn", nprocs=1, kill_after=0.1)
def test_a_hang_in_the_interpreters_finalisation(mp_context):
    class Lingers:
        def __del__(self, write=os.write, read=os.read):
            read(write(1, b"here\n") and self.fds[0], 1)

    def work(rank):
        sys.modules["__main__"].last = Lingers()
        sys.modules["__main__"].last.fds = os.pipe()

    group = mp_context.start_processes(work, join=False)
    group.wait_for_output("here")
    message = expire(group)
    assert "on its way out" in message
    assert "in __del__" in message


@pytest.mark.mp(start_method="fork", nprocs=1)
def test_a_suspended_peer_is_woken_to_clean_up(mp_context):
    def work(rank):
        try:
            suspended()
        finally:
            print("cleaned up")

    group = mp_context.start_processes(work, join=False, kill_after=WAIT_TIMEOUT)
    group.wait_for_output("here")
    group.cancel()
    assert group.lines() == ["here", "cleaned up"]


@pytest.mark.mp(start_method="forkserver", nprocs=1, kill_after=0)
def test_a_suspended_fork_server_is_woken(mp_context):
    def work(rank):
        os.kill(os.getppid(), signal.SIGSTOP)
        in_native_code()

    group = mp_context.start_processes(work, join=False)
    group.wait_for_output("here")
    assert "in in_native_code" in expire(group)


@pytest.mark.mp(start_method="fork", nprocs=1)
def test_a_group_that_nobody_waits_for_is_stopped_at_its_timeout(mp_context):
    group = mp_context.start_processes(block, join=False, timeout=0.3)
    with system.processes.exit_sentinel(group[0].pid) as sentinel:
        assert wait([sentinel], WAIT_TIMEOUT)
    assert [outcome.kind for outcome in group.wait()] == ["timed_out"]


def test_a_hang_in_each_stage_fails_that_test_alone(project):
    project.write(
        """
        def stuck_importing(): block()
        if not in_controller():
            stuck_importing()

        @pytest.mark.mp(start_method=["forkserver", "spawn"], nprocs=1, timeout=4)
        def test_import(): pass
        """,
        "test_import.py",
    )
    result = project.run(
        """
        pytestmark = pytest.mark.mp(start_method="fork", timeout=1)

        @pytest.fixture
        def stuck_before(): block()

        @pytest.fixture
        def stuck_after():
            yield
            block()

        def test_fixture(stuck_before): pass
        def test_teardown(stuck_after): pass
        def test_exit(): threading.Thread(target=block).start()
        def test_next(): pass
        """
    )
    result.assert_outcomes(failed=5, passed=1)
    result.stdout.fnmatch_lines(
        [
            *["rank*: timed out after 4 s while loading", "*in stuck_importing"] * 2,
            *("ranks 0-1: timed out after 1 s while setting up fixtures", "*in stuck_before"),
            *("ranks 0-1: timed out after 1 s while tearing down fixtures", "*in stuck_after"),
            *("ranks 0-1: timed out after 1 s on its way out", "thread 1:", "*in block"),
        ]
    )


def test_a_blocked_driver_times_out_and_shows_the_cause(project):
    result = project.run(
        """
        pytestmark = pytest.mark.mp(start_method="fork", timeout=1, kill_after=0.1)

        def work(rank):
            block() if rank else 1 / 0

        def test_starved(mp_context):
            queue = mp_context.Queue()
            with mp_context.start_processes(work, join=False, timeout=None):
                queue.get()

        def test_swallowed(mp_context):
            process = mp_context.Process(target=os._exit, args=(3,), name="Writer")
            process.start()
            threading.Thread(target=block, name="Reader", daemon=True).start()
            for _ in range(2):
                try:
                    block()
                except BaseException:
                    pass

        def test_spinning(mp_context):
            for number in iter(int, 1):
                if number:
                    print(number)

        @pytest.fixture
        def ready(mp_context):
            mp_context.start_processes(work, join=False, nprocs=1)
            block()

        def test_fixture(mp_context, ready): pass

        @pytest.fixture(scope="module")
        def server():
            mph.start_processes(lambda rank: os._exit(4), join=False, start_method="fork")

        def test_wide_fixture(mp_context, server):
            mp_context.assert_dead(os.getpid(), within=600)

        def test_a_longer_launch(mp_context):
            mp_context.start_processes(block, timeout=600)

        class TestUnit(unittest.TestCase):
            @pytest.mark.mp(driver=True)
            def test_case(self):
                block()

        def test_the_launchs_own_timeout_comes_first(mp_context):
            with pytest.raises(mph.ProcessTimeoutException):
                mp_context.start_processes(block)

        @pytest.mark.xfail(raises=TimeoutError, strict=True)
        def test_expected(mp_context):
            block()
        """,
        "-p",
        "timeout",
        "--timeout=100",
        # One inner test leaves a thread running, and the later ones fork.
        "-Wignore:This process:DeprecationWarning",
    )
    result.assert_outcomes(failed=6, errors=1, passed=1, xfailed=1)
    result.stdout.fnmatch_lines(
        [
            "*_ ERROR at setup of test_fixture _*",
            "rank 0: ZeroDivisionError: division by zero",
            "the test's set-up did not end within the timeout of 1 s",
            "*_ test_starved _*",
            "rank 0: ZeroDivisionError: division by zero",
            "the test's body did not end within the timeout of 1 s",
            "> * queue.get()",
            "*- rank 1 timed out -*",
            "*in work",
            "*_ test_swallowed _*",
            "child Writer (_exit) exited with code 3",
            "*- the test's thread Reader -*",
            "*_ test_spinning _*",
            "> *number*",
            "*_ test_wide_fixture _*",
            "rank 0: exited with code 4",
            "*_ test_a_longer_launch _*",
            "ranks 0-1: timed out after 1 s",
            "FAILED *test_starved - rank 0: ZeroDivisionError: *; then the test's body timed out*",
            "FAILED *test_case - the test's body timed out after 1 s",
        ]
    )
    result.stdout.no_fnmatch_line("*pytest_mpharness/_*")
    result.stdout.no_fnmatch_line("*self = <*select*")


def test_a_broken_pool_and_an_unread_queue_do_not_hang_the_clean_up(project):
    project.run("""
        kept = []

        @pytest.mark.mp(start_method="fork", kill_after=0.1)
        def test_a(mp_context):
            kept.append(mp_context.Queue())
            kept[0].put(bytes(10**6))
            pool = mp_context.Pool(1, ignore_stops)
            os.kill(pool.apply(os.getpid), signal.SIGSTOP)
    """).assert_outcomes(passed=1)


def test_the_harness_leaves_sigusr_and_sigalrm_to_the_user(mp_context):
    theirs = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)

    def handlers(rank):
        return [*map(signal.getsignal, theirs), signal.getitimer(signal.ITIMER_REAL)]

    expected = [*[signal.SIG_DFL] * 3, (0, 0)]
    assert [handlers(0), *mp_context.start_processes(handlers, nprocs=1).results] == [expected] * 2


def test_a_blocked_driver_is_not_blamed_on_an_earlier_tests_ranks(project):
    result = project.run("""
        @pytest.mark.mp(nprocs=1, start_method="fork")
        def test_a(): os.abort()

        @pytest.mark.mp(timeout=0.1)
        def test_b(mp_context): block()
    """)
    result.stdout.fnmatch_lines(["FAILED *test_b* - the test's body timed out after 0.1 s"])


def test_a_mocked_platform_changes_nothing(project):
    result = project.run("""
        @pytest.mark.mp(timeout=None, start_method="fork")
        def test_a(mp_context, monkeypatch):
            monkeypatch.setattr(sys, "platform", "win32")
            group = mp_context.start_processes(lambda rank: os.getenv("a"), env={"a": "1"}, cpus="auto")
            assert group.results == ["1", "1"]

        @pytest.mark.mp(timeout=0.1)
        def test_b(mp_context): block()
    """)
    result.assert_outcomes(passed=1, failed=1)


def test_the_tests_limit_waits_for_a_timed_out_join_that_is_busy_between_its_waits(project):
    project.write("def pytest_mp_group_finished(): threading.Event().wait(0.3)", "conftest.py")
    result = project.run("""
        @pytest.mark.mp(timeout=1, start_method="fork", nprocs=1)
        def test_it(mp_context):
            with pytest.raises(mph.ProcessTimeoutException):
                mp_context.start_processes(block)
    """)
    result.assert_outcomes(passed=1)
