"""Tests for ``RankPool``, which runs several functions in the same ranks."""

import atexit
import os
import threading

import psutil
import pytest
from support import block, is_alive, leak_daemon, wait_for_exit_unsupervised

import pytest_mpharness as mph

STATE = {}


def remember(rank):
    STATE["rank"] = rank
    os.environ["FROM_INITIALIZER"] = "yes"


def pid(rank):
    return os.getpid()


def look(rank, word):
    print(word)
    return STATE["rank"], mph.current_world().all_reduce(rank)


def test_ranks_are_reused_until_a_failure(method, capsys):
    with mph.RankPool(2, remember, start_method=method) as pool:
        first = pool.run(pid)
        assert pool.run(look, word="once") == [(0, 1), (1, 1)]
        assert pool.run(pid) == first
        assert capsys.readouterr().out == "once\n" * 2
        with pytest.raises(mph.ProcessRaisedException, match="ZeroDivisionError"):
            pool.run(lambda rank: 1 / rank)
        assert not any(map(is_alive, first))
        second = pool.run(pid)
        assert pool.run(look, "again") == [(0, 1), (1, 1)]
    assert not any(map(is_alive, second))
    with pytest.raises(RuntimeError, match="closed"):
        pool.run(pid)


@pytest.fixture
def pool():
    return mph.RankPool(2, remember, start_method="fork", kill_after=0.1)


@pytest.mark.parametrize(
    "fault", [os.abort, lambda: os._exit(0), lambda: exit(3)], ids=["crash", "_exit", "exit"]
)
def test_a_death_stops_the_peer_and_the_next_run_has_all_ranks(pool, fault):
    with pytest.raises(mph.ProcessExitedException, match="process 1 terminated"):
        pool.run(lambda rank: fault() if rank else block())
    assert pool.run(abs) == [0, 1]


def test_a_rank_that_dies_between_runs_is_reported_and_replaced(pool):
    victim = pool.run(pid)[1]
    os.kill(victim, 9)
    wait_for_exit_unsupervised(victim)
    with pytest.raises(mph.ProcessExitedException) as caught:
        pool.run(abs)
    assert "rank 1: killed by SIGKILL while it waited for its next job" in str(caught.value.__cause__)
    assert pool.run(abs) == [0, 1]


def test_the_timeout_applies_to_each_run_separately():
    with mph.RankPool(1, start_method="fork", timeout=1) as pool:
        threading.Event().wait(1)
        assert pool.run(abs) == [0]
        with pytest.raises(mph.ProcessTimeoutException, match="in block"):
            pool.run(block)
        assert pool.run(abs) == [0]


def test_each_run_gets_the_controllers_environment_plus_the_initializers_changes(pool, monkeypatch, tmp_path):
    def look(rank):
        seen = [os.environ.get(name) for name in ("FROM_INITIALIZER", "FROM_TEST", "FROM_RUN")], os.getcwd()
        os.environ["FROM_RUN"] = "yes"
        os.chdir("/")
        return seen

    with monkeypatch.context() as patch:
        patch.setenv("FROM_TEST", "yes")
        patch.chdir(tmp_path)
        assert pool.run(look)[0] == (["yes", "yes", None], str(tmp_path))
    assert pool.run(look)[0] == (["yes", None, None], os.getcwd())


def test_bad_input_does_not_replace_the_ranks(pool):
    pids = pool.run(pid)
    with pytest.raises(mph.ProcessStartException, match=r"args\[0\] cannot be sent"):
        pool.run(print, threading.Lock())
    with pytest.raises(TypeError, match="not callable"):
        pool.run(5)
    assert pool.run(pid) == pids
    with pytest.raises(TypeError, match="Did you mean 'timeout'"):
        mph.RankPool(2, timout=3)


def test_a_failing_initializer_raises_at_once():
    children = set(psutil.Process().children())
    with pytest.raises(mph.ProcessRaisedException, match="KeyError"):
        mph.RankPool(2, lambda: {}[0], start_method="fork")
    assert set(psutil.Process().children()) <= children


def test_close_reports_leaks_and_a_crash_at_exit(pool):
    daemons = pool.run(lambda rank: (atexit.register(os.abort), leak_daemon())[1])
    pool.run(abs)
    assert all(map(is_alive, daemons))
    with pytest.warns(pytest.PytestWarning, match="leaked"), pytest.raises(mph.ProcessExitedException):
        pool.close()
    assert not any(map(is_alive, daemons))


def test_many_runs_leak_no_descriptors(project):
    result = project.python("""
        import psutil

        pool = mph.RankPool(2, start_method="fork", torchrun_env=True)
        counts = lambda: (psutil.Process().num_fds(), pool.run(lambda rank: psutil.Process().num_fds()))
        for _ in range(2):
            for _ in range(110):
                pool.run(lambda rank: mph.current_world().all_gather(bytes(10**5)) and None)
            print(counts())
        assert len({*(pool.run(lambda rank: os.environ["MASTER_PORT"])[0] for _ in "ab")}) == 1
        pool.run(lambda rank: atexit.register(note, "exited") and None)
    """)
    assert result.ret == 0
    assert result.outlines[0] == result.outlines[1]
    assert project.read("notes") == "exited\n" * 2


def test_each_run_is_reported_as_a_group_of_its_test(project):
    project.write("def pytest_mp_group_finished(group): note(group.results)", "conftest.py")
    source = """
        def stuck_in_here(rank): block()

        @pytest.mark.mp(timeout=2, driver=True, start_method="fork")
        def test_a():
            with mph.RankPool(2, start_method="fork") as pool:
                pool.run(abs)
                pool.run(stuck_in_here)
    """
    result = project.run(source, "--mp-durations=0")
    result.assert_outcomes(failed=1, warnings=0)
    result.stdout.fnmatch_lines(
        ["Python stack of ranks 0-1*", "*in stuck_in_here", "*fork, reused: 2 groups"]
    )
    assert project.read("notes").splitlines() == ["[None, None]", "[0, 1]", "[None, None]"]
