"""Tests that the ranks of a launcher behave like local ones. A shell script stands in for the engine."""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
from multiprocessing import shared_memory

import psutil
import pytest
from support import SHELL_LAUNCHER, WAIT_TIMEOUT, block, die_of, is_alive, kinds, leak_daemon

import pytest_mpharness as mph
from pytest_mpharness._controller.launchers import remote_process

HOST = socket.gethostname()
launched = pytest.mark.mp(launcher=SHELL_LAUNCHER)


@launched
def test_values_of_any_size_cross_in_both_directions(mp_context):
    def exchange(rank, data):
        world = mph.current_world()
        assert os.environ["PMI_RANK"] == str(rank)
        assert world.all_gather(data[: 3_000_000 + rank]) == [data[:3_000_000], data[:3_000_001]]
        return data[::-1]

    data = os.urandom(5_000_000)
    assert mp_context.start_processes(exchange, (data,)).results == [data[::-1]] * 2


@launched
def test_ranks_are_served_while_the_test_is_busy(mp_context, tmp_path):
    def report(rank):
        total = mph.current_world().all_reduce(1)
        print("total", total)
        if rank == 0:
            (tmp_path / "fifo").write_text(str(total))
        block()

    os.mkfifo(tmp_path / "fifo")
    group = mp_context.start_processes(report, join=False, expect=mph.Killed("SIGUSR1"))
    assert (tmp_path / "fifo").read_text() == "2"
    for process in group.processes:
        process.wait_for_output("total 2")
    with pytest.raises(AssertionError, match=rf"still alive after 0 s: pid \d+ \(rank 0\) on {HOST}"):
        mp_context.assert_dead(group.pids(), within=0)
    group[0].send_signal("SIGUSR1")
    group[1].send_signal("SIGUSR1", process_group=True)
    assert group.join()
    mp_context.assert_dead(group.pids())


@launched
def test_a_crash_is_named_with_its_host_and_stops_the_peers(mp_context, tmp_path):
    def crash(rank):
        return die_of(signal.SIGSEGV) if rank else block()

    group = mp_context.start_processes(crash, join=False, log_dir=tmp_path)
    with pytest.raises(mph.ProcessExitedException, match="SIGSEGV") as raised:
        group.join()
    assert f"rank 1 (on {HOST}): killed by SIGSEGV" in str(raised.value.__cause__)
    assert "in crash" in group.outcomes[1].traceback
    assert kinds(group) == ["stopped", "killed"]
    manifest = json.loads((group.log_dir / "manifest.json").read_text())
    assert [rank["host"] for rank in manifest["ranks"]] == [HOST, HOST]


@pytest.mark.mp(launcher=SHELL_LAUNCHER, nprocs=1)
def test_the_agent_finds_and_kills_a_leak(mp_context):
    group = mp_context.start_processes(lambda rank: leak_daemon(), leaks="fail")
    [daemon] = group.results
    assert group[0].descendants() == [daemon]
    with pytest.raises(AssertionError, match=f"pid {daemon} .* is still alive"):
        group.assert_no_orphans(within=0)
    with pytest.raises(mph.ProcessException, match=f"leaked a process(.|\n)*pid {daemon} .* on {HOST}"):
        group.cancel()
    mp_context.assert_dead(daemon)


@pytest.mark.mp(launcher=SHELL_LAUNCHER, nprocs=1)
@pytest.mark.parametrize(
    ("generation", "reason"),
    [
        (0, "its agent has closed its connection"),
        (1, "the process that the launcher started was killed|the launcher exited"),
        (2, "the launcher was killed by SIGKILL"),
        (3, "the relay has died"),
    ],
    ids=["agent", "parent-of-agent", "launcher", "relay"],
)
def test_a_killed_helper_is_named_and_leaves_nothing(mp_context, generation, reason):
    def leak(rank):
        print("daemon", leak_daemon())
        block()

    group = mp_context.start_processes(leak, join=False)
    daemon = int(group.wait_for_output(r"daemon (\d+)\n")[1])
    helpers = psutil.Process(group[0].pid).parents()[:4]
    assert helpers[-1].ppid() == os.getpid()
    helpers[generation].kill()
    with pytest.raises(mph.ProcessException, match=rf"rank 0 \(on {HOST}\): lost: ({reason})"):
        group.join()
    mp_context.assert_dead([daemon, *(helper.pid for helper in helpers)])
    assert not any(map(is_alive, group.pids()))


@pytest.mark.mp(launcher=SHELL_LAUNCHER, nprocs=1)
def test_an_agent_that_is_stuck_does_not_hang_the_test(mp_context, tmp_path, monkeypatch):
    group = mp_context.start_processes(block, join=False)
    monkeypatch.setattr(remote_process, "_REPLY_TIMEOUT", 0.2)
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(OSError, match="does not answer"):
        group._group.ranks[0].remote.call(os.open, tmp_path / "fifo", os.O_RDONLY)
    with pytest.raises(mph.ProcessException, match="lost: its agent is stuck"):
        group.join()
    assert not any(map(is_alive, group.pids()))


def test_a_pool_keeps_its_job():
    with mph.RankPool(2, launcher=SHELL_LAUNCHER, timeout=WAIT_TIMEOUT) as pool:
        assert pool.run(lambda rank: os.getpid()) == pool.run(lambda rank: os.getpid())


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda context: context.Lock(), "a multiprocessing.Lock"),
        (lambda context: {"jobs": context.Queue()}, "a multiprocessing.Queue.*, in item 'jobs'"),
        (lambda context: context.Pipe()[0], "a multiprocessing.Connection"),
        (lambda context: context.Value("i"), "a multiprocessing.Synchronized"),
        (lambda context: context.RawArray("i", 3), "c_int_Array_3 works only within one machine"),
        (lambda context: shared_memory.SharedMemory.__new__(shared_memory.SharedMemory), "SharedMemory"),
    ],
)
def test_what_cannot_cross_machines_is_refused_by_name(make, name):
    value = make(multiprocessing.get_context("spawn"))
    with pytest.raises(TypeError, match=f"args\\[0\\] cannot be sent to remote ranks: .*{name}"):
        mph.start_processes(print, (value,), launcher=SHELL_LAUNCHER)


def test_a_rank_test_runs_once_and_is_reported_as_usual(project):
    project.write("def pick(rank):\n    if rank:\n        return 1\n    return 0\n", "picker.py")
    result = project.run(
        """
        from picker import pick

        pytestmark = pytest.mark.mp(launcher=SHELL_LAUNCHER, reuse=True)

        @pytest.fixture(scope="session")
        def controller(): return os.getpid()

        @pytest.mark.parametrize("text", ["a b; $(touch injected) 'c'"])
        def test_first(mp_world, controller, tmp_path, text):
            mp_world.assert_same([controller, tmp_path, mp_world.free_port()])
            assert not [name for name in os.environ if "LAUNCH_SECRET" in name]
            note(os.getpid())

        def test_second(mp_world):
            note(os.getpid())
            print("said by", mp_world.rank)
            picked = pick(mp_world.rank)
            mp_world.barrier()
            assert [picked] == [0]

        @pytest.mark.mp(timeout=8, nprocs=1, reuse=False)
        def test_hang():
            child = multiprocessing.get_context("fork").Process(target=block)
            child.start()
            child.join()

        @pytest.mark.mp(nprocs=1, reuse=False)
        def test_child():
            def check(): assert os.getpid() == 0
            child = multiprocessing.get_context("fork").Process(target=check)
            child.start()
            child.join()
        """,
        *("--mp-start-methods=all", "--mp-durations=0", "-ppytest_cov.plugin", "--cov=picker"),
    )
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.re_match_lines(
        [
            rf"rank 1 \(on {HOST}\) of 2 failed first",
            r"E +assert \[1\] == \[0\]",
            "said by 1",
            rf"rank 0 \(on {HOST}\): timed out after",
            ".* in test_hang",
            r" +- ForkProcess-1:1 \(block\), pid",
            r".*child ForkProcess-1:1 \(.*check\) failed: assert",
        ]
    )
    result.stdout.re_match_lines(
        [r".*test_first.* \(sh, 2 ranks, after [\d.]+s for the launcher and its queue\)"]
    )
    result.stdout.re_match_lines([r"picker.py .* 100%"])
    pids = project.read("notes").split()
    assert (len(pids), len(set(pids))) == (4, 2)
    assert not (project.path / "injected").exists()


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests are new in pytest 9")
def test_the_count_of_failed_subtests_names_the_host(project):
    result = project.run("""
        @pytest.mark.mp(launcher=SHELL_LAUNCHER)
        def test_it(subtests, mp_rank):
            with subtests.test():
                assert mp_rank == 0
    """)
    result.stdout.fnmatch_lines([f"FAILED * - rank 1 (on {HOST}): contains 1 failed subtest"])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["SIGKILL", "SIGINT"])
def test_nothing_outlives_pytest(project, number):
    project.write("""
        @pytest.mark.mp(launcher=SHELL_LAUNCHER)
        def test_it():
            leak_child(start_new_session=True)
            announce()
            block()
    """)
    with project.running("-mpytest", announcements=2) as process:
        process.send_signal(number)
        process.wait(WAIT_TIMEOUT)
    project.assert_nothing_is_left()


@pytest.mark.mp(nprocs=1, launcher=SHELL_LAUNCHER, env={"FIRST": "option"})
def test_variables_come_from_the_test_then_the_launcher_then_pytest(mp_context, monkeypatch):
    def variables(rank):
        nested = mph.start_processes(lambda rank: os.environ.get("PMI_RANK"), start_method="fork").results
        return [os.environ.get(name) for name in ("FIRST", "SECOND", "THIRD", "OMP_NUM_THREADS")], nested

    monkeypatch.setenv("THIRD", "test")
    launcher = [
        "env",
        "-u",
        "THIRD",
        "FIRST=launcher",
        "SECOND=launcher",
        "OMP_NUM_THREADS=4",
        *SHELL_LAUNCHER,
    ]
    group = mp_context.start_processes(variables, launcher=launcher, threads=1)
    assert group.results == [(["option", "launcher", "test", "4"], [None])]


@pytest.mark.thorough
def test_xdist_workers_on_other_hosts_run_rank_tests(project):
    project.write("""
        @pytest.mark.mp(nprocs=2)
        @pytest.mark.parametrize("wanted", [2, 3])
        def test_it(mp_world, wanted):
            assert mp_world.all_reduce(1) == wanted
    """)
    # execnet's socket server stands for another machine, which has its checkout at another path.
    project.path.joinpath("elsewhere").mkdir()
    shutil.copy(project.path / "test_it.py", project.path / "elsewhere")
    server = """
        from execnet.script import socketserver
        from execnet.gateway_base import get_execmodel

        listener = socketserver.bind_and_listen("127.0.0.1:0", get_execmodel("main_thread_only"))
        note(listener.getsockname()[1])
        socketserver.execmodel = get_execmodel("main_thread_only")
        announce()
        socketserver.startserver(listener, loop=False)
    """
    project.write(server, "server.py")
    with project.running("server.py", announcements=1) as process:
        worker = f"socket=127.0.0.1:{project.read('notes').strip()}//chdir={project.path / 'elsewhere'}"
        command = [sys.executable, "-mpytest", "-pxdist.plugin", "-d", "--tx", worker, "--ignore=elsewhere"]
        result = project.pytester.run(*command, timeout=WAIT_TIMEOUT)
        process.wait(WAIT_TIMEOUT)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.re_match_lines([r"FAILED test_it.py::test_it\[.*3.*\] - ranks? .*assert 2 == 3"])
    project.assert_nothing_is_left()
