"""Examples of driver tests. The body of a driver test runs once, and launches ranks with ``mp_context``."""

import os
import subprocess
import sys
import threading

import pytest

import pytest_mpharness as mph


def test_a_lock_keeps_a_counter_whole(mp_context):
    counter = mp_context.Value("i", 0)

    def count(rank):
        for _ in range(1000):
            with counter.get_lock():
                counter.value += 1

    mp_context.start_processes(count, nprocs=4)
    assert counter.value == 4000


def test_results_come_back_by_rank(mp_context):
    group = mp_context.start_processes(lambda rank, base: base**rank, args=(3,), nprocs=3)
    assert group.results == [1, 3, 9]


def test_a_crash_stops_the_peers(mp_context):
    def work(rank):
        if rank == 1:
            os.abort()
        else:
            threading.Event().wait()  # Rank 0 blocks until the harness stops it.

    with pytest.raises(
        mph.ProcessExitedException, match="process 1 terminated with signal SIGABRT"
    ) as caught:
        mp_context.start_processes(work)
    assert [outcome.kind for outcome in caught.value.outcomes] == ["stopped", "killed"]


def test_the_others_finish_when_one_is_killed(mp_context):
    go = mp_context.Semaphore(0)
    group = mp_context.start_processes(
        lambda rank: go.acquire(), join=False, expect={0: mph.Killed("SIGKILL")}
    )
    group[0].kill()
    mp_context.assert_dead([group[0].pid])
    go.release()  # Rank 0 is dead, so only rank 1 can acquire the semaphore.
    assert group.join()
    assert group.results == [None, True]


@pytest.mark.skipif(sys.platform != "linux", reason="die_with_parent needs Linux")
@pytest.mark.mp(nprocs=1, expect=mph.Killed("SIGKILL"))
def test_a_servers_worker_dies_with_it(mp_context):
    def serve(rank):
        worker = subprocess.Popen(["sleep", "600"], preexec_fn=mph.die_with_parent)
        print("started worker", worker.pid)
        worker.wait()

    group = mp_context.start_processes(serve, join=False)
    match = group.wait_for_output(r"started worker (\d+)")
    worker_pid = int(match[1])
    assert group[0].descendants() == [worker_pid]
    group[0].kill()
    group.assert_no_orphans()
