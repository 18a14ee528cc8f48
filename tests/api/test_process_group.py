"""Tests for ``ProcessGroup`` and for the process objects that it holds."""

import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import announce_and_block, await_ranks, block, kinds, wait_for_exit_unsupervised

import pytest_mpharness as mph


def test_join_with_a_timeout_stops_nothing(mp_context):
    go = mp_context.Semaphore(0)
    group = mp_context.start_processes(lambda rank: go.acquire(), join=False)
    assert group.join(timeout=0.01) is False
    with pytest.raises(TimeoutError, match="ranks 0-1 still ran"):
        group.wait(timeout=0)
    assert (group.state, group.outcomes) == ("running", [None, None])
    assert [(process.is_alive(), process.exitcode) for process in group.processes] == [(True, None)] * 2
    go.release()
    go.release()
    assert group.join()
    assert group.join()
    assert [(process.is_alive(), process.exitcode) for process in group.processes] == [(False, 0)] * 2


def test_wait_does_not_raise(mp_context):
    group = mp_context.start_processes(lambda rank: 1 / 0 if rank else block(), join=False)
    stopped, raised = group.wait()
    assert (stopped.kind, raised.kind, group.state) == ("stopped", "raised", "failed")
    assert isinstance(raised.exception, ZeroDivisionError)
    assert "1 / 0 if rank else block()" in raised.traceback
    assert "pytest_mpharness" not in raised.traceback


def test_peers_are_stopped_only_inside_join(mp_context):
    group = mp_context.start_processes(lambda rank: sys.exit(3) if rank else block(), join=False)
    group[1].join()
    assert (group[1].exitcode, group[0].is_alive(), group.state) == (3, True, "running")
    with pytest.raises(mph.ProcessExitedException, match=r"^process 1 terminated with exit code 3$"):
        group.join()
    assert not group[0].is_alive()


@pytest.mark.parametrize("order", [("crash", "raise"), ("raise", "crash"), ("crash", "crash")])
@pytest.mark.parametrize("first", [0, 1])
def test_the_earliest_failure_is_reported_even_if_both_precede_the_join(mp_context, order, first):
    turns = [mp_context.Semaphore(0) for _ in range(2)]

    def work(rank):
        turns[rank].acquire()
        os.abort() if order[rank != first] == "crash" else 1 / 0

    group = mp_context.start_processes(work, join=False)
    for rank in (first, 1 - first):
        turns[rank].release()
        wait_for_exit_unsupervised(group.pids()[rank])
    with pytest.raises(mph.ProcessException) as caught:
        group.join()
    assert caught.value.error_index == first


def test_a_failure_is_reported_before_a_later_crash_even_if_its_rank_still_runs(mp_context):
    turn = mp_context.Semaphore(0)

    def work(rank):
        if rank == 1:
            turn.acquire()
            os._exit(3)
        threading.Thread(target=lambda: (threading.main_thread().join(), turn.release(), block())).start()
        raise ValueError

    group = mp_context.start_processes(work, join=False, kill_after=0.05)
    wait_for_exit_unsupervised(group.pids()[1])
    with pytest.raises(mph.ProcessRaisedException):
        group.join()


def test_mocks_of_os_do_not_reach_the_harness(mp_context, monkeypatch):
    def work(rank):
        os.getpid = lambda: 4242
        block() if rank else 1 / 0

    with monkeypatch.context() as patch:
        patch.setattr(os, "kill", lambda *args: None)
        assert [o.kind for o in mp_context.start_processes(work, join=False).wait()] == ["raised", "stopped"]


def test_cancel(mp_context):
    group = mp_context.start_processes(block, join=False)
    group.cancel()
    assert (group.state, kinds(group)) == ("cancelled", ["stopped", "stopped"])
    with pytest.raises(mph.ProcessException, match="cancelled while ranks 0-1 still ran"):
        group.join()


def test_cancel_from_another_thread_ends_a_join(mp_context):
    ready = mp_context.Semaphore(0)
    group = mp_context.start_processes(announce_and_block, (ready,), join=False)
    with ThreadPoolExecutor(2) as threads:
        waits = [threads.submit(group.wait) for _ in range(2)]
        await_ranks(ready, 2)
        group.cancel()
    assert [[outcome.kind for outcome in wait.result()] for wait in waits] == [["stopped"] * 2] * 2


def test_a_with_block_stops_what_still_runs(mp_context):
    with mp_context.start_processes(block, join=False) as group:
        pids = group.pids()
    assert not any(map(psutil.pid_exists, pids))


def test_leaving_a_with_block_raises_an_unreported_failure(mp_context):
    group = mp_context.start_processes(lambda rank: 1 / 0, nprocs=1, join=False)
    with pytest.raises(mph.ProcessRaisedException), group:
        group[0].join()


def test_a_signal_reaches_one_process(mp_context):
    def work(rank, ready):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])
        ready.release()
        return signal.sigwait([signal.SIGUSR1, signal.SIGUSR2])

    ready = mp_context.Semaphore(0)
    group = mp_context.start_processes(work, (ready,), join=False)
    await_ranks(ready, 2)
    group[0].send_signal("usr2")
    group[1].send_signal(signal.SIGUSR1)
    assert group.join()
    assert group.results == [signal.SIGUSR2, signal.SIGUSR1]
    group[0].kill()  # The rank has ended, so this does nothing.


def test_output_is_kept_by_rank_and_after_a_crash(mp_context):
    def work(rank):
        print("out", rank, end="")
        os.write(2, b"err \xff")
        os.abort()

    group = mp_context.start_processes(work, expect=mph.Killed("SIGABRT"))
    assert [(p.stdout, p.stderr) for p in group.processes] == [(f"out {n}", "err \ufffd") for n in (0, 1)]
    assert "os.abort()" in group.outcomes[0].traceback


def test_large_results_and_output_do_not_block_a_rank(mp_context):
    def work(rank, blob):
        print(blob)
        return blob

    blob = "x" * 3_000_000
    group = mp_context.start_processes(work, (blob,), join=False)
    for pid in group.pids():
        wait_for_exit_unsupervised(pid)
    assert group.join()
    assert group.results == [blob, blob]
    assert group[1].stdout == blob + "\n"


def test_launches_leave_no_descriptor_thread_or_zombie(mp_context):
    def census():
        gc.collect()
        me = psutil.Process()
        return me.num_fds(), threading.active_count(), len(me.children(recursive=True))

    mp_context.start_processes(abs)
    before = census()
    groups = [mp_context.start_processes(abs) for _ in range(3)]
    assert census() == before
    assert len({group.id for group in groups}) == 3


def test_a_rank_cannot_wait_for_its_controllers_group(mp_context):
    group = mp_context.start_processes(block, nprocs=1, join=False)
    with pytest.raises(mph.ProcessRaisedException, match="only the process that launched a group"):
        mp_context.start_processes(lambda rank: group.join(), start_method="fork")
