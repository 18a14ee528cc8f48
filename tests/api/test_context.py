"""Tests for ``mp_context``: its multiprocessing API, the environment that ranks get, and how ranks start."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
from support import block

import pytest_mpharness as mph


def test_mp_context_is_a_multiprocessing_context(mp_context, mp_start_method):
    assert isinstance(mp_context, multiprocessing.context.BaseContext)
    assert mp_context.get_start_method() == mp_context.start_method == mp_start_method
    process = mp_context.Process(target=sys.exit, args=(3,))
    assert isinstance(process, multiprocessing.get_context(mp_start_method).Process)
    process.start()
    process.join()
    assert process.exitcode == 3
    with mp_context.Pool(2) as pool, ProcessPoolExecutor(1, mp_context=mp_context) as executor:
        assert pool.map(abs, [-1, -2]) == list(executor.map(abs, [-1, -2])) == [1, 2]


def test_processes_of_the_context_are_gone_after_the_test(project):
    project.run_all("""
        @pytest.fixture(autouse=True)
        def pids():
            pids = []
            yield pids
            assert len(pids) == 5
            mph.get_context().assert_dead(pids, within=0)

        def test_a(mp_context, pids):
            import multiprocessing

            pids += mp_context.start_processes(block, join=False).pids()
            mp_context.Process(target=block).start()
            test_a.pool = mp_context.Pool(2)
            pids += [child.pid for child in multiprocessing.active_children()]
    """).assert_outcomes(passed=3)


def test_a_process_that_outlives_the_test_gets_the_stop_signal(project):
    project.run_all("""
        def serve(ready):
            signal.signal(signal.SIGUSR1, lambda *_: (note("SIGUSR1"), sys.exit()))
            announce_and_block(0, ready)

        @pytest.mark.mp(stop_signal="SIGUSR1", kill_after=WAIT_TIMEOUT)
        def test_a(mp_context):
            ready = mp_context.Semaphore(0)
            mp_context.Process(target=serve, args=(ready,)).start()
            await_ranks(ready)
    """).assert_outcomes(passed=3)
    assert project.read("notes").split() == ["SIGUSR1"] * 3


def test_the_process_wide_start_method_is_left_alone(project, method):
    result = project.python(f"""
        import multiprocessing, multiprocessing.forkserver

        group = mph.start_processes(lambda r: multiprocessing.get_start_method(True), start_method="{method}")
        print(group.results, multiprocessing.get_start_method(True))
        print(multiprocessing.forkserver._forkserver._forkserver_pid)
    """)
    assert result.outlines == ["[None] None", "None"]


def test_ranks_get_the_environment_and_cwd_at_launch_time(mp_context, monkeypatch, tmp_path):
    def look(rank):
        names = ("KEPT", "GONE", "ADDED", "MP_RANK", "MP_WORLD_SIZE")
        return *map(os.environ.get, names), os.getcwd()

    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GONE", "here")
    for value in ("a", "b"):
        monkeypatch.setenv("KEPT", value)
        group = mp_context.start_processes(look, env={"GONE": None, "ADDED": "yes"}, cwd="sub")
        assert group.results == [(value, None, "yes", rank, "2", str(tmp_path / "sub")) for rank in "01"]
    assert "ADDED" not in os.environ


@pytest.mark.mp(start_method=["spawn", "forkserver"])
def test_env_is_in_force_before_the_interpreter_starts(mp_context):
    for level in ("0", "2"):
        group = mp_context.start_processes(lambda rank: sys.flags.optimize, env={"PYTHONOPTIMIZE": level})
        assert group.results == [int(level)] * 2


def test_pythonpath_in_env_applies_to_ranks(mp_context, tmp_path):
    (tmp_path / "only_in_ranks.py").write_text("ANSWER = 42")
    group = mp_context.start_processes(
        lambda r: __import__("only_in_ranks").ANSWER, env={"PYTHONPATH": tmp_path}
    )
    assert group.results == [42, 42]


def test_ranks_have_no_stdin(mp_context):
    assert mp_context.start_processes(lambda rank: sys.stdin.read()).results == ["", ""]


def test_ranks_are_known_to_multiprocessing_and_may_have_children(mp_context):
    def work(rank):
        child = mp_context.Process(target=sys.exit, args=(5,))
        child.start()
        child.join()
        nested = mp_context.start_processes(lambda inner: (rank, inner))
        return child.exitcode, nested.results, multiprocessing.parent_process().pid

    group = mp_context.start_processes(work)
    assert group.results == [(5, [(rank, 0), (rank, 1)], os.getpid()) for rank in (0, 1)]


def test_daemon_option_makes_ranks_daemon_processes(mp_context):
    group = mp_context.start_processes(lambda rank: multiprocessing.current_process().daemon, daemon=True)
    assert group.results == [True, True]


def test_assert_dead(mp_context):
    group = mp_context.start_processes(block, join=False, expect=mph.Killed("SIGKILL"))
    group[0].kill()
    mp_context.assert_dead([group[0].pid], within=60)
    with pytest.raises(AssertionError, match=rf"^still alive after 0.01 s: pid {group[1].pid} \(rank 1\)"):
        mp_context.assert_dead(group.pids(), within=0.01)
    group[1].kill()
    assert group.join()


def test_assert_dead_treats_a_zombie_as_dead():
    pid = os.posix_spawn(sys.executable, [sys.executable, "-c", ""], os.environ)
    mph.get_context().assert_dead(pid, within=60)
    assert os.waitpid(pid, 0) == (pid, 0)


LOADING = """
    import time

    def work(rank):
        pass

    if "MP_RANK" in os.environ:
        note("begin")
        if os.environ.get("MEET"):  # The FIFO blocks unless both ranks load at the same time.
            open("meet", "w" if os.environ["MP_RANK"] == "0" else "r").close()
        time.sleep(0.2)
        note("end")
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_serial_and_parallel_start(project, method):
    os.mkfifo(project.path / "meet")
    project.write(LOADING, "slow.py")
    source = """
        import slow

        def test_a(mp_context, monkeypatch):
            monkeypatch.setenv(mph.ENV_VAR_PARALLEL_START, "0")
            assert mp_context.start_processes(slow.work, preload=False).start_seconds >= 0.4
            monkeypatch.delenv(mph.ENV_VAR_PARALLEL_START)
            monkeypatch.setenv("MEET", "1")
            mp_context.start_processes(slow.work, preload=False)
    """
    project.run(source, f"--mp-start-methods={method}").assert_outcomes(passed=1)
    assert project.read("notes").split() == ["begin", "end", "begin", "end", "begin", "begin", "end", "end"]


def test_compare_start_times(project):
    project.write(LOADING, "slow.py")
    result = project.run("""
        import slow

        def test_a(mp_context):
            times = mp_context.compare_start_times(slow.work, nprocs=3, repeats=2)
            assert times.serial >= 0.6 and times.parallel >= 0.2
            assert times.speedup == times.serial / times.parallel
            print(times)
    """)
    result.assert_outcomes(passed=1)
    result.stdout.re_match_lines([r"serial +\d+\.\d+ s", r"parallel +\d+\.\d+ s", r"speedup +\d+\.\d+ x"])
    assert project.read("notes").count("begin") == 12


def test_a_failure_in_an_unjoined_group_fails_the_test(project):
    result = project.run_all("""
        def start(mp_context):
            group = mp_context.start_processes(lambda rank: os.abort() if rank else block(), join=False)
            wait_for_exit_unsupervised(group[1].pid)
            return group

        def test_forgot(mp_context):
            start(mp_context)

        def test_waited(mp_context):
            start(mp_context).wait()

        def test_cancelled(mp_context):
            start(mp_context).cancel()

        def test_symptom(mp_context):
            start(mp_context)
            assert False

        @pytest.fixture
        def server(mp_context):
            start(mp_context)

        def test_in_a_fixture(server):
            pass
    """)
    result.assert_outcomes(passed=9, failed=6, errors=3)
    result.stdout.fnmatch_lines(
        ["*Failure of a group that was not joined*", "*terminated with signal SIGABRT"]
    )
    result.stdout.fnmatch_lines(["FAILED *test_forgot*process 1 terminated with signal SIGABRT"] * 3)


def test_a_group_that_closes_before_its_ranks_have_loaded_causes_a_note(project):
    result = project.run("""
        class LoadsForever:
            def __reduce__(self): return block, ()

        def launch(context): return context.start_processes(print, (LoadsForever(),), join=False)

        def test_forgotten(mp_context): launch(mp_context)
        def test_cancelled(mp_context): launch(mp_context).cancel()
    """)
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["- *test_forgotten*: a group was closed before all its ranks had started *"])
    result.stdout.no_fnmatch_line("- *test_cancelled*")
