"""Tests for launching ranks that use nothing specific to Linux, and so also run on macOS and Windows."""

import contextlib
import faulthandler
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

import pytest_mpharness as mph

SLEEPER = [sys.executable, "-c", "import time; print('asleep', flush=True); time.sleep(600)"]


def sleep(*_):
    """Sleep in short steps, because a signal that arrives just before a step is handled only after it."""
    while True:
        time.sleep(1)


def test_large_values_and_output_are_transferred(mp_context):
    def work(rank, text, name):
        print("rank", rank)
        return multiprocessing.parent_process().is_alive(), text, os.getenv(name)

    group = mp_context.start_processes(work, ("x" * 10**6, "Name"), env={"Name": "1"})
    assert group.results == [(True, "x" * 10**6, "1")] * 2
    assert group.lines() == ["rank 0", "rank 1"]


def test_queues_locks_values_and_pipes_reach_every_rank(mp_context):
    queue, total, (read, write) = mp_context.Queue(), mp_context.Value("i"), mp_context.Pipe(duplex=False)

    def work(rank):
        queue.put(rank)
        with total.get_lock():
            total.value += 1
            write.send(rank)

    with read, write:
        mp_context.start_processes(work)
        assert {queue.get(), queue.get()} == {read.recv(), read.recv()} == {0, 1}
    assert total.value == 2


def test_each_way_to_end(mp_context):
    def work(rank):
        [lambda: os._exit(0), lambda: sys.exit(12), lambda: 1 / 0, faulthandler._sigsegv, sleep][rank]()

    expect = {0: mph.Exits(0), 1: mph.Exits(12), 2: mph.Raises(ZeroDivisionError), 4: mph.Killed("SIGKILL")}
    group = mp_context.start_processes(work, nprocs=5, join=False, expect=expect, grace_period=60)
    group[4].kill()
    with pytest.raises(mph.ProcessExitedException, match="process 3 terminated"):
        group.join()
    assert [group.outcomes[rank].exit_code for rank in (0, 1, 2, 4)] == [0, 12, 1, -9]
    assert "in work" in group.outcomes[3].traceback


@pytest.mark.mp(nprocs=1, expect=mph.Killed("SIGABRT"))
def test_an_abort_is_reported_as_sigabrt():
    os.abort()


@pytest.mark.mp(nprocs=1, kill_after=60)
def test_a_stop_unwinds_a_rank(mp_context):
    def work(rank):
        try:
            print("ready")
            sleep()
        finally:
            print("unwound")

    with mp_context.start_processes(work, join=False, expect=mph.Stopped(graceful=True)) as group:
        group.wait_for_output("ready")
    assert group.lines() == ["ready", "unwound"]
    assert group.outcomes[0].signal_name == "SIGTERM"


@pytest.mark.mp(nprocs=1, kill_after=60)
def test_a_rank_that_handles_the_stop_signal_gets_it(mp_context):
    def work(rank):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("handled")))
        print("ready")
        sleep()

    with mp_context.start_processes(work, join=False, expect=mph.Stopped(graceful=True)) as group:
        group.wait_for_output("ready")
    assert group.lines() == ["ready", "handled"]


@pytest.mark.mp(nprocs=1, kill_after=0.2)
def test_a_rank_that_holds_the_gil_is_killed(mp_context):
    with mp_context.start_processes(lambda r: print("ready") or sum(range(10**15)), join=False) as group:
        group.wait_for_output("ready")
    assert group.outcomes[0].kind == "stopped"


def test_a_timeout_shows_the_stack(mp_context):
    # An executor is used because its job_timeout does not count the worker's start-up.
    with mp_context.executor(1, job_timeout=1) as executor:
        error = executor.submit(lambda: [time.sleep(600)]).exception()
    assert isinstance(error, mph.ProcessTimeoutException)
    assert "[time.sleep(600)]" in str(error)


def leak_child(rank, options):
    child = subprocess.Popen(SLEEPER, stdout=subprocess.PIPE, **options)
    with child.stdout:
        child.stdout.readline()
    child.returncode = 0  # The child is leaked on purpose, so Popen must not warn.
    return child.pid


DETACHED = {"start_new_session": True}
WIPED = {"env": {name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ}}


@pytest.mark.parametrize("options", [DETACHED, WIPED], ids=["detached", "wiped"])
def test_a_leak_is_named_and_killed(mp_context, options):
    group = mp_context.start_processes(leak_child, (options,), nprocs=1, leaks="fail")
    with pytest.raises(mph.ProcessException, match=f"pid {group.results[0]} .*asleep"):
        group.cancel()
    mp_context.assert_dead(group.results)


def test_nested_ranks_and_their_children_die_with_a_killed_controller(mp_context):
    def inner(rank):
        print("pids", os.getpid(), leak_child(rank, DETACHED))
        sleep()

    script = mp_context.start_processes(lambda r: mph.spawn(inner), nprocs=1, join=False, leaks="ignore")
    pids = script.wait_for_output(r"pids (\d+) (\d+)").groups()
    script[0].kill()
    mp_context.assert_dead(map(int, pids), within=60)
    script.cancel()


def test_a_command_beside_a_function_with_logs(mp_context, tmp_path):
    writer = "import os; open(os.environ['MP_RESULT_FILE'], 'w').write('[${rank}]')"
    group = mp_context.launch(
        mph.Role("server", SLEEPER, ready="^asleep$", expect=mph.Stopped()),
        mph.Role("writer", [sys.executable, "-c", writer]),
        mph.Role("client", lambda rank: rank),
        log_dir=tmp_path,
    )
    assert group.join()
    assert group.results == [None, [1], 2]
    manifest = json.loads((group.log_dir / "manifest.json").read_text())
    assert manifest["state"] == "succeeded"
    assert (group.log_dir / manifest["ranks"][0]["files"]["stdout"]).read_text() == "asleep\n"


def test_a_search_of_a_commands_lines_resumes_after_its_match(mp_context):
    group = mp_context.launch(mph.Role("it", [sys.executable, "-c", "print('a1\\nb1\\na2\\nb2')"]))
    assert [group.wait_for_output(r"^a(.)\nb.$")[1] for _ in range(2)] == ["1", "2"]
    assert group.wait_for_output(r"[\s\S]+")[0] == "\n"


def test_a_missing_program_is_named(mp_context):
    with pytest.raises(mph.ProcessStartException, match="'no-such-program': there is no such program"):
        mp_context.launch(mph.Role("it", ["no-such-program"]))


def test_a_pool_keeps_its_ranks(mp_context):
    lock = mp_context.Lock()
    with mph.RankPool(2) as pool:
        assert pool.run(lambda rank: os.getpid()) == pool.run(lambda rank: os.getpid())
        assert sorted(pool.run(lambda rank: lock.acquire(False))) == [False, True]


def test_an_executor_survives_a_crash(mp_context):
    with mp_context.executor(1) as executor:
        crash, next_one = executor.submit(os._exit, 7), executor.submit(abs, -1)
    assert (crash.exception().exit_code, next_one.result()) == (7, 1)


def test_the_standard_librarys_process(mp_context):
    with contextlib.closing(mp_context.SimpleQueue()) as queue:
        process = mp_context.Process(target=queue.put, args=("hello",))
        process.start()
        assert queue.get() == "hello"
        process.join()
