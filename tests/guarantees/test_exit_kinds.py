"""Tests for every way in which a launched function or a rank test can end, under each start method."""

import atexit
import ctypes
import os
import signal
import sys
import threading

import pytest
from support import block, die_of

import pytest_mpharness as mph

SIGNALS = ["SIGABRT", "SIGBUS", "SIGFPE", "SIGHUP", "SIGILL", "SIGKILL", "SIGQUIT", "SIGSEGV", "SIGTERM"]
SIGNALS += ["SIGUSR1", "SIGUSR2", "SIGALRM"]


def throw(error):
    raise error


def abort_after_the_main_thread():
    threading.Thread(target=lambda: (threading.main_thread().join(), os.abort())).start()


# Each entry holds the function that the rank calls, the outcome's kind, its exit code, and the text in a rank
# test's summary line.
ENDINGS = {
    "raise": (lambda: throw(ValueError("boom")), "raised", 1, "ValueError: boom"),
    "interrupt": (lambda: throw(KeyboardInterrupt()), "raised", -signal.SIGINT, "KeyboardInterrupt"),
    "SIGINT": (lambda: die_of(signal.SIGINT), "raised", -signal.SIGINT, "KeyboardInterrupt"),
    "exit_12": (lambda: sys.exit(12), "exited", 12, "exited with code 12"),
    "exit_text": (lambda: sys.exit("bye"), "exited", 1, "exited with code 1"),
    "exit_256": (lambda: sys.exit(256), "exited", 0, "exited with code 0"),
    "os_exit_0": (lambda: os._exit(0), "exited", 0, "exited with code 0 before its target had returned"),
    "os_exit_3": (lambda: os._exit(3), "exited", 3, "exited with code 3"),
    "null_pointer": (lambda: ctypes.string_at(0), "killed", -signal.SIGSEGV, "killed by SIGSEGV"),
    "crash_at_exit": (lambda: atexit.register(os.abort), "killed", -6, "killed by SIGABRT on its way out"),
    "exit_at_exit": (lambda: atexit.register(os._exit, 4), "exited", 4, "exited with code 4 on its way out"),
    "crash_in_thread": (abort_after_the_main_thread, "killed", -6, "killed by SIGABRT on its way out"),
    **{
        name: (lambda n=signal.Signals[name]: die_of(n), "killed", -signal.Signals[name], f"killed by {name}")
        for name in SIGNALS
    },
}
EXCEPTIONS = {"raised": mph.ProcessRaisedException}


def end(rank, name):
    block() if rank == 0 else ENDINGS[name][0]()


@pytest.mark.parametrize("name", ENDINGS)
def test_a_function_that_ends_badly(mp_context, name):
    _, kind, code, _ = ENDINGS[name]
    with pytest.raises(EXCEPTIONS.get(kind, mph.ProcessExitedException)) as caught:
        mp_context.start_processes(end, (name,))
    peer, outcome = caught.value.outcomes
    assert (outcome.kind, outcome.exit_code, peer.kind) == (kind, code, "stopped")
    assert outcome.signal_name == (signal.Signals(-code).name if code < 0 else None)
    assert (caught.value.error_index, caught.value.error_pid) == (1, outcome.pid)
    mp_context.assert_dead([peer.pid, outcome.pid], within=0)


def test_a_function_that_returns(mp_context):
    group = mp_context.start_processes(
        lambda rank, base, *, step: base + rank * step, (5,), kwargs={"step": 2}
    )
    assert [(o.rank, o.kind, o.value, o.exit_code) for o in group.outcomes] == [
        (0, "returned", 5, 0),
        (1, "returned", 7, 0),
    ]
    assert (group.results, group.state) == ([5, 7], "succeeded")


@pytest.mark.parametrize("code", [0, None])
def test_a_function_may_exit_with_0(mp_context, code):
    assert mp_context.start_processes(lambda rank: sys.exit(code)).state == "succeeded"


@pytest.mark.thorough
def test_a_hang_at_exit_times_out(mp_context):
    with pytest.raises(mph.ProcessTimeoutException, match="timed out after 4 s on its way out"):
        mp_context.start_processes(lambda rank: threading.Thread(target=block).start(), nprocs=1, timeout=4)


def test_a_child_of_the_rank_cannot_report_for_it(mp_context):
    def work(rank):
        if os.fork():
            os.wait()
            os._exit(0)

    with pytest.raises(mph.ProcessExitedException, match="exit code 0"):
        mp_context.start_processes(work, nprocs=1)


@pytest.mark.parametrize("method", ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.thorough)])
def test_each_ending_is_reported_in_a_rank_test(project, method):
    result = project.run(
        """
        from guarantees.test_exit_kinds import ENDINGS, end

        @pytest.mark.mp
        @pytest.mark.parametrize("name", ENDINGS)
        def test_bad(mp_rank, name):
            end(mp_rank, name)

        @pytest.mark.mp
        def test_exit_0(mp_rank):
            sys.exit(0) if mp_rank else block()

        @pytest.mark.mp
        def test_good():
            pass
        """,
        f"--mp-start-methods={method}",
    )
    result.assert_outcomes(passed=1, failed=len(ENDINGS) + 1)
    for name, (*_, says) in ENDINGS.items():
        assert f"FAILED test_it.py::test_bad[{name}-{method}] - rank 1: {says}" in result.outlines
    assert f"FAILED test_it.py::test_exit_0[{method}] - rank 1: exited with code 0" in result.outlines


def test_a_signal_that_the_controller_ignores_ends_a_rank_that_is_still_starting(mp_context):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # nohup ignores this signal too.
    try:
        group = mp_context.start_processes(block, nprocs=1, join=False)
    finally:
        signal.signal(signal.SIGHUP, before)
    group[0].send_signal(signal.SIGHUP)
    assert [outcome.signal_name for outcome in group.wait()] == ["SIGHUP"]
