"""Tests for how ranks are stopped, for timeouts, and for the expectations that involve either."""

import os
import signal
import sys
import threading

import pytest
from support import (
    WAIT_TIMEOUT,
    announce_and_block,
    await_ranks,
    block,
    hold_the_gil,
    ignore_stops,
    kinds,
    wait_for_exit_unsupervised,
)

import pytest_mpharness as mph
from pytest_mpharness import _system as system
from pytest_mpharness._protocol.messages import JobResult
from pytest_mpharness._rank import connection


def test_a_peer_that_ends_within_the_grace_period_is_left_alone(mp_context, caplog):
    go = mp_context.Semaphore(0)
    group = mp_context.start_processes(lambda rank: go.acquire() if rank else sys.exit(1), join=False)
    group[0].join()
    go.release()
    with pytest.raises(mph.ProcessExitedException):
        group.join(grace_period=WAIT_TIMEOUT)
    assert (kinds(group), caplog.records) == (["exited", "returned"], [])


def test_a_peer_that_outlasts_the_grace_period_is_stopped_and_logged(mp_context, caplog):
    group = mp_context.start_processes(lambda r: block() if r else 1 / 0, join=False, grace_period=0.05)
    group.wait()
    assert [(r.name, r.levelname, r.getMessage()) for r in caplog.records] == [
        ("pytest_mpharness", "WARNING", f"Terminating process {group[1].pid} via signal SIGTERM")
    ]
    assert (group.outcomes[1].kind, group.outcomes[1].signal_name) == ("stopped", "SIGTERM")


def stop_one(mp_context, work, **options):
    ready = mp_context.Semaphore(0)
    options.setdefault("kill_after", WAIT_TIMEOUT)
    group = mp_context.start_processes(work, (ready,), nprocs=1, join=False, **options)
    await_ranks(ready)
    group.cancel()
    return group


@pytest.mark.parametrize("stop_signal", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_stopped_rank_unwinds(mp_context, stop_signal):
    def work(rank, ready):
        try:
            announce_and_block(rank, ready)
        finally:
            print(isinstance(sys.exc_info()[1], KeyboardInterrupt))

    group = stop_one(mp_context, work, stop_signal=stop_signal)
    assert (kinds(group), group.outcomes[0].signal_name) == (["stopped"], stop_signal)
    assert group[0].stdout == f"{stop_signal == 'SIGINT'}\n"


def test_a_ranks_own_handler_gets_the_stop_signal_once(mp_context):
    def work(rank, ready):
        signal.signal(signal.SIGTERM, lambda *_: (print("handled"), sys.exit(143)))
        announce_and_block(rank, ready)

    group = stop_one(mp_context, work)
    assert (kinds(group), group[0].exitcode, group[0].stdout) == (["stopped"], 143, "handled\n")


def test_a_rank_that_cannot_run_python_gets_the_stop_signal(mp_context):
    def work(rank, ready):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTERM})
        ready.release()
        hold_the_gil()

    group = stop_one(mp_context, work)
    assert (kinds(group), group[0].exitcode) == (["stopped"], -signal.SIGTERM)


def test_a_stop_request_that_the_rank_missed_is_repeated(mp_context):
    def work(rank, ready):
        signal.pthread_sigmask(signal.SIG_BLOCK, [system.signals.STOP_REQUEST])
        ready.release()
        try:
            signal.sigwait([system.signals.STOP_REQUEST])
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [system.signals.STOP_REQUEST])
            block()
        finally:
            print("unwound")

    assert stop_one(mp_context, work)[0].stdout == "unwound\n"


ASKED_WHILE_FINALISING = f"""
import os, sys
class Late:
    def __del__(self, kill=os.kill, pid=os.getpid()):
        kill(pid, {int(system.signals.STOP_REQUEST)})
sys.late = Late()
sys.exit(3)
"""


@pytest.mark.mp(start_method="spawn", nprocs=1)
@pytest.mark.parametrize("when", ["loading", "running"])
def test_a_stop_request_does_not_kill_a_rank_that_is_exiting(mp_context, when):
    class RunsWhenLoaded:
        def __reduce__(self):
            return exec, (ASKED_WHILE_FINALISING, {})

    args = (RunsWhenLoaded(),) if when == "loading" else ()
    group = mp_context.start_processes(lambda *_: exec(ASKED_WHILE_FINALISING, {}), args, join=False)
    assert group.wait()[0].exit_code == 3


def test_a_signal_from_the_test_counts_as_a_kill_even_if_a_stop_follows_at_once(mp_context):
    with mp_context.start_processes(block, nprocs=1, join=False, expect=mph.Killed("SIGTERM")) as group:
        assert group.start_seconds > 0
        group[0].terminate()
    assert kinds(group) == ["killed"]


def stubborn(rank, ready):
    ignore_stops()
    announce_and_block(rank, ready)


def test_a_rank_that_ignores_the_stop_is_killed(mp_context):
    group = stop_one(mp_context, stubborn, kill_after=0.05)
    assert (kinds(group), group[0].exitcode) == (["stopped"], -signal.SIGKILL)


@pytest.mark.parametrize("when", ["at once", "in the body"])
def test_the_stop_signal_from_another_sender_counts_as_a_kill(mp_context, when):
    ready = mp_context.Semaphore(0)
    before = signal.signal(signal.SIGTERM, lambda *_: None)  # A forked rank must not keep this handler.
    try:
        group = mp_context.start_processes(announce_and_block, (ready,), nprocs=1, join=False)
    finally:
        signal.signal(signal.SIGTERM, before)
    if when == "in the body":
        await_ranks(ready)
    os.kill(group[0].pid, signal.SIGTERM)
    with pytest.raises(mph.ProcessExitedException, match=r"^process 0 terminated with signal SIGTERM$"):
        group.join()
    assert kinds(group) == ["killed"]


def test_a_failed_rank_that_cannot_exit_does_not_hang_its_group(mp_context):
    def work(rank):
        threading.Thread(target=block).start()
        raise ValueError("boom")

    with pytest.raises(mph.ProcessRaisedException, match=r"ValueError: boom$"):
        mp_context.start_processes(work, nprocs=1, kill_after=0.05, timeout=None)


@pytest.mark.thorough
def test_a_timeout_shows_each_ranks_stack(mp_context):
    with pytest.raises(mph.ProcessTimeoutException) as caught:
        mp_context.start_processes(lambda r: hold_the_gil() if r else block(), timeout=5, kill_after=0.05)
    text = str(caught.value)
    assert isinstance(caught.value, TimeoutError)
    assert "ranks 0-1 of 2 did not end within the timeout of 5 s" in text
    assert "in block" in text
    assert "in hold_the_gil" in text
    assert "pytest_mpharness" not in text
    assert "_pytest" not in text
    assert [outcome.kind for outcome in caught.value.outcomes] == ["timed_out"] * 2


def test_a_timeout_before_any_rank_starts(mp_context):
    with pytest.raises(mph.ProcessTimeoutException, match="while loading"):
        mp_context.start_processes(block, timeout=1e-9)


def test_a_rank_that_ends_late_times_out_even_if_nobody_was_waiting(mp_context):
    # This starts the fork server, if the start method needs one.
    mp_context.start_processes(abs, preload=False)
    overrun = lambda rank: threading.Event().wait(1)  # noqa: E731
    group = mp_context.start_processes(overrun, nprocs=1, join=False, timeout=1, preload=False)
    for pid in group.pids():
        wait_for_exit_unsupervised(pid)
    assert [outcome.kind for outcome in group.wait()] == ["timed_out"]


@pytest.mark.mp(start_method="fork")
def test_a_received_failure_is_reported_first_even_if_its_rank_stalls_afterwards(mp_context):
    go = mp_context.Semaphore(0)

    def work(rank):
        send = connection.current.send
        connection.current.send = lambda message: (
            send(message),
            isinstance(message, JobResult) and go.acquire(),
        )
        block() if rank else 1 / 0

    group = mp_context.start_processes(work, join=False)
    assert group._group.supervisor.run_until(group._group.failures)
    os.kill(group[1].pid, signal.SIGKILL)
    wait_for_exit_unsupervised(group[1].pid)
    go.release()
    wait_for_exit_unsupervised(group[0].pid)
    with pytest.raises(mph.ProcessRaisedException, match="ZeroDivisionError"):
        group.join()


def test_an_expected_death_lets_the_peers_go_on(mp_context):
    go = mp_context.Semaphore(0)
    expect = {0: mph.Killed("SIGKILL"), 1: mph.Raises(ArithmeticError, match="zero")}
    work = lambda rank: 1 / 0 if rank == 1 else go.acquire()  # noqa: E731
    group = mp_context.start_processes(work, nprocs=3, join=False, expect=expect)
    group[0].kill()
    group[0].join()
    group[1].join()
    assert group.join(timeout=0) is False
    go.release()
    assert group.join()
    assert kinds(group) == ["killed", "raised", "returned"]


def test_an_unmet_expectation_shows_the_expected_and_the_actual_outcome(mp_context):
    with pytest.raises(
        mph.ExpectationFailed, match=r"^rank 0: expected to be killed by SIGABRT, but it returned"
    ):
        mp_context.start_processes(abs, nprocs=1, expect=mph.Killed(6))


def test_an_expectation_on_stderr(mp_context):
    mp_context.start_processes(lambda rank: sys.exit("bad flag"), expect=mph.Exits(1, stderr="^bad"))
    with pytest.raises(mph.ExpectationFailed, match=r"(?s)stderr matching 'usage'.*bad flag"):
        mp_context.start_processes(lambda rank: sys.exit("bad flag"), expect=mph.Exits(1, stderr="usage"))


def test_a_stop_by_the_harness_does_not_meet_a_killed_expectation(mp_context):
    group = mp_context.start_processes(block, join=False, expect=mph.Killed("SIGTERM"))
    with pytest.raises(mph.ExpectationFailed, match="but it was stopped by the harness"), group:
        pass


def test_a_server_is_stopped_when_the_others_have_ended(mp_context, caplog):
    expect = {0: mph.Stopped(graceful=True)}
    group = mp_context.start_processes(lambda r: r or block(), expect=expect, kill_after=WAIT_TIMEOUT)
    assert (kinds(group), group.state, caplog.records) == (["stopped", "returned"], "succeeded", [])


def test_a_server_must_not_end_by_itself(mp_context):
    with pytest.raises(mph.ExpectationFailed, match="expected to run until stopped, but it returned"):
        mp_context.start_processes(lambda rank: rank and block(), expect={0: mph.Stopped()})


def test_a_graceful_server_must_not_need_sigkill(mp_context):
    ready = mp_context.Semaphore(0)
    options = {"expect": mph.Stopped(graceful=True), "kill_after": 0.05}
    group = mp_context.start_processes(stubborn, (ready,), nprocs=1, join=False, **options)
    await_ranks(ready)
    with pytest.raises(mph.ExpectationFailed, match=r"expected to stop gracefully, but .* needed SIGKILL"):
        group.join()


def test_a_server_that_fails_at_once_is_not_stopped_first(mp_context):
    with pytest.raises(mph.ExpectationFailed, match="but it raised ZeroDivisionError"):
        mp_context.start_processes(lambda rank: 1 / 0, nprocs=1, expect=mph.Stopped())


def test_a_server_must_not_raise_as_it_is_stopped(mp_context):
    def serve(rank, ready):
        try:
            announce_and_block(rank, ready)
        finally:
            raise OSError("flush")

    ready = mp_context.Semaphore(0)
    group = mp_context.start_processes(serve, (ready,), nprocs=1, join=False, expect=mph.Stopped())
    await_ranks(ready)
    with pytest.raises(mph.ExpectationFailed, match="but it raised OSError: flush as it was stopped"):
        group.join()


def test_a_stop_signal_that_does_not_kill(mp_context):
    assert kinds(stop_one(mp_context, announce_and_block, stop_signal="SIGWINCH")) == ["stopped"]


@pytest.mark.parametrize("stop_signal", ["SIGTERM", "SIGINT"])
def test_a_stop_that_lands_in_a_finalizer_is_not_lost(mp_context, stop_signal):
    class Slow:
        def __del__(self):
            print("ready")
            block()

    def work(rank):
        try:
            Slow()
            Slow()
            block()
        finally:
            print("unwound")

    options = {"stop_signal": stop_signal, "kill_after": WAIT_TIMEOUT, "expect": mph.Stopped(graceful=True)}
    with mp_context.start_processes(work, nprocs=1, join=False, **options) as group:
        group.wait_for_output("ready")
    assert (group.lines()[-1], group[0].stderr) == ("unwound", "")


def test_a_failed_rank_whose_interpreter_is_slow_to_end_is_not_killed(project):
    project.run("""
        import gc, time

        class Slow:
            def __del__(self): time.sleep(1.5)

        @pytest.mark.mp(start_method="spawn", nprocs=1, kill_after=1)
        @pytest.mark.xfail(strict=True)
        def test_a():
            gc.disable()
            slow = Slow()
            slow.cycle = slow
            del slow
            assert False
    """).assert_outcomes(xfailed=1)
