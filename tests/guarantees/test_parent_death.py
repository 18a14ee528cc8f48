"""Tests that ranks die when their controller dies, and not when only the thread that launched them ends."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait

import psutil
import pytest
from support import WAIT_TIMEOUT, tagged_processes

import pytest_mpharness as mph
from pytest_mpharness import _system as system
from pytest_mpharness._util import unpatched

NESTED = """
    def inner(rank):
        ignore_stops()
        leak_child()
        leak_child(start_new_session=True)
        if hasattr(signal, "SIGRTMIN"):  # The fallback finds a daemon only if it has called exec.
            leak_daemon()
        announce()
        %s()

    @pytest.mark.mp(kill_after=0.1)
    def test_a(mp_rank, mp_context):
        if mp_rank:
            mp_context.start_processes(inner, nprocs=1)
        inner(0)
"""


@pytest.fixture(autouse=True)
def empty_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    yield
    assert list(tmp_path.iterdir()) == []


def end_pytest(project, method, number, *args, announcements=2):
    arguments = ("-m", "pytest", f"--mp-start-methods={method}", *args)
    with project.running(*arguments, announcements=announcements) as process:
        process.send_signal(number)
        code = process.wait(WAIT_TIMEOUT)
    project.assert_nothing_is_left()
    return code


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, pytest.ExitCode.INTERRUPTED)]
)
def test_ranks_nested_ranks_and_their_children_end_with_pytest(project, method, number, code):
    project.write(NESTED % "hold_the_gil")
    assert end_pytest(project, method, number) == code


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_sigterm_and_sighup_still_end_pytest(project, number):
    project.write(NESTED % "block")
    assert end_pytest(project, "fork", number) == -number


def test_the_contexts_own_processes_and_their_children_end_with_pytest(project, method, short_tmpdir):
    project.write("""
        def work():
            leak_daemon()
            announce()
            block()

        def test_a(mp_context):
            mp_context.Process(target=work).start()
            mp_context.Pool(1).apply(work)
    """)
    assert end_pytest(project, method, signal.SIGKILL) == -9


def test_a_second_ctrl_c_kills_every_group_at_once(project):
    project.write("""
        def stubborn(rank):
            signal.signal(signal.SIGTERM, lambda *_: note("stopping") or announce())
            leak_daemon()
            announce()
            block()

        @pytest.mark.mp(kill_after=600, nprocs=1, start_method="fork")
        def test_a(mp_context):
            for _ in range(2):
                mp_context.start_processes(stubborn, join=False)
            block()
    """)
    with project.running("-m", "pytest", announcements=2) as process:
        process.send_signal(signal.SIGINT)
        with open(project.path / "announcements", "rb", buffering=0) as fifo:
            assert wait([fifo], WAIT_TIMEOUT)
        process.send_signal(signal.SIGINT)
        assert process.wait(WAIT_TIMEOUT) != 0
    project.assert_nothing_is_left()
    assert project.read("notes") == "stopping\n"


def test_a_second_ctrl_c_before_the_stop_has_begun(project):
    project.write(
        """
        @pytest.hookimpl(trylast=True)
        def pytest_keyboard_interrupt():
            signal.raise_signal(signal.SIGINT)
        """,
        "conftest.py",
    )
    result = project.run("""
        @pytest.mark.mp(kill_after=600, nprocs=1, start_method="fork")
        def test_a(mp_context):
            signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore SIGINT.
            group = mp_context.start_processes(lambda _: (ignore_stops(), print("up"), block()), join=False)
            group.wait_for_output("up")
            signal.raise_signal(signal.SIGINT)  # An outside signal could hit the launch and begin the stop.
    """)
    assert result.ret != 0
    result.stderr.fnmatch_lines(["*conftest.py*in pytest_keyboard_interrupt", "KeyboardInterrupt"])


def test_ranks_end_with_pytest_even_if_its_xdist_worker_survives(project):
    project.write("""
        @pytest.mark.mp(nprocs=1, start_method="fork")
        def test_a():
            note(os.getppid())
            note(leak_daemon())
            note(os.getpid())
            announce()
            block()
    """)
    with project.running("-m", "pytest", "-p", "xdist", "-n1", announcements=1) as process:
        worker, *others = map(int, project.read("notes").split())
        held = psutil.Process(worker)
        held.suspend()  # Suspend the worker, so that it cannot be the process that cleans up.
        process.kill()
        mph.get_context().assert_dead(others, within=WAIT_TIMEOUT)
        held.kill()
    project.assert_nothing_is_left()


def test_a_blocked_xdist_worker_is_interrupted_at_pytests_death(project):
    project.write("""
        def test_a(mp_context):
            mp_context.start_processes(abs, start_method="fork")
            gateway = sys.modules["execnet.gateway_base"].WorkerGateway  # execnet would interrupt it later.
            gateway._terminate_execution = lambda self: self._execpool.trigger_shutdown()
            announce()
            block()
    """)
    assert end_pytest(project, "fork", signal.SIGKILL, "-pxdist", "-n1", announcements=1) == -9


def test_no_process_survives_a_killed_xdist_worker_or_an_exit_by_pytest_timeout(project):
    source = """
        @pytest.mark.mp(nprocs=1, start_method="fork")
        def test_a():
            leak_daemon()
            note("up")
            %s
            block()
    """
    project.run(source % "os.kill(os.getppid(), signal.SIGKILL)", "-p", "xdist", "-n1").assert_outcomes(
        failed=1
    )
    result = project.run(source % "", "-p", "timeout", "--timeout=2", "--timeout-method=thread")
    result.stdout.fnmatch_lines(["*+ Timeout +*"])
    assert project.read("notes") == "up\n" * 2


def test_a_killed_watchdog_is_replaced_at_the_next_launch(project):
    project.write(
        """
        def work(rank):
            leak_daemon()
            announce()
            block()

        mph.start_processes(abs, start_method="fork")
        (watchdog,) = [p for p in tagged_processes(os.environ["MPH_TEST_TAG"]) if p.pid != os.getpid()]
        watchdog.kill()
        mph.get_context().assert_dead(watchdog.pid, within=WAIT_TIMEOUT)
        mph.start_processes(work, start_method="fork")
        """,
        "script.py",
    )
    with project.running("script.py", announcements=1) as process:
        process.kill()
    project.assert_nothing_is_left()


def test_the_parent_death_pipe_works_without_linux_features(project, method, portable):
    project.write(NESTED % "block")
    assert end_pytest(project, method, signal.SIGKILL) == -9


def test_the_supervisor_works_without_linux_features(project, portable):
    result = project.run_all("""
        @pytest.mark.mp
        def test_pass():
            assert not hasattr(signal, "SIGRTMIN")

        @pytest.mark.mp
        def test_crash(mp_rank):
            os.abort() if mp_rank else block()

        def test_large(mp_context):
            assert mp_context.start_processes(lambda r, x: x, ("x" * 10**6,)).results == ["x" * 10**6] * 2

        def test_leak(mp_context):
            group = mp_context.start_processes(lambda r: leak_child(start_new_session=True), leaks="fail")
            with pytest.raises(mph.ProcessException, match="leaked 2 processes"), group:
                assert group[0].descendants() == group.results[:1]
            assert not any(map(is_alive, group.results))

        @pytest.mark.mp(timeout=1, start_method="fork")
        def test_hang(mp_context):
            mp_context.start_processes(lambda rank: hold_the_gil(), join=False, kill_after=0)
            block()
    """)
    result.assert_outcomes(passed=9, failed=4)
    result.stdout.fnmatch_lines(["*in hold_the_gil"])
    result.stdout.fnmatch_lines(["rank 1 of 2 failed first; rank 0 was stopped"] * 3)


def test_a_python_without_pidfd_open_still_has_exit_sentinels(monkeypatch):
    monkeypatch.delattr(unpatched.os, "pidfd_open", raising=False)
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as cat,
        system.processes.exit_sentinel(cat.pid) as sentinel,
    ):
        assert not wait([sentinel], 0)
        cat.stdin.close()
        assert wait([sentinel], WAIT_TIMEOUT)


def test_a_forked_bystander_does_not_keep_ranks_alive(project, method):
    project.write(
        f"""
        group = mph.start_processes(block, join=False, start_method="{method}")
        group.start_seconds
        if os.fork() == 0:
            note(group[0].pid)
            announce()
        block()
        """,
        "script.py",
    )
    with project.running("script.py", announcements=1) as process:
        process.kill()
        mph.get_context().assert_dead(int(project.read("notes")), within=WAIT_TIMEOUT)


def test_the_child_of_an_ended_rank_dies_with_the_controller(project, method):
    project.write(
        f"""
        def work(rank):
            subprocess.Popen(["sleep", "600"]).returncode = 0

        mph.start_processes(work, join=False, start_method="{method}").join()
        announce()
        block()
        """,
        "script.py",
    )
    with project.running("script.py", announcements=1) as process:
        assert "sleep" in [each.name() for each in tagged_processes(project.tag)]
        process.kill()
    project.assert_nothing_is_left()


def test_ranks_outlive_the_thread_that_launched_them(mp_context):
    go = mp_context.Semaphore(0)
    with ThreadPoolExecutor(1) as threads:
        group = threads.submit(mp_context.start_processes, lambda r: go.acquire(), (), 1, False).result()
    go.release()
    assert group.join()


SANDBOXES = {
    "refuses an owner": "if command == fcntl.F_SETOWN: raise PermissionError",
    "signals at once": "if command == fcntl.F_SETFL and value == os.O_ASYNC and file.writable(): "
    "real(file, command, value); os.kill(os.getpid(), signal.SIGURG)",
    "never signals": "if command == fcntl.F_SETFL and value == os.O_ASYNC: return 0",
}


@pytest.mark.parametrize("sandbox", SANDBOXES)
def test_a_thread_watches_the_parent_death_pipe_if_the_kernel_cannot_arm_it(project, sandbox):
    result = project.python(f"""
        import psutil
        from pytest_mpharness import _system as system
        from pytest_mpharness._util.unpatched import fcntl

        def fake(file, command, value=0, real=fcntl.fcntl):
            {SANDBOXES[sandbox]}
            return real(file, command, value)

        fcntl.fcntl = fake
        work = lambda rank: [psutil.Process(pid).num_threads() for pid in (os.getpid(), os.getppid())]
        group = mph.start_processes(work, start_method="forkserver")
        print(system.processes.can_arm_parent_death_pipe(), group.results)
    """)
    # The rank watches the pipe with a second thread. Its fork server has only its main thread.
    assert result.outlines == ["False [[2, 1]]"]


def test_this_kernel_can_arm_parent_death_pipe():
    assert system.processes.can_arm_parent_death_pipe()


def test_a_killed_watchdog_causes_a_note(project):
    result = project.run("""
        def test_it():
            mph.start_processes(abs, start_method="fork")
            tagged = tagged_processes(os.environ["MPH_TEST_TAG"])
            (watchdog,) = [process for process in tagged if process.pid != os.getpid()]
            watchdog.kill()
            mph.get_context().assert_dead(watchdog.pid, within=WAIT_TIMEOUT)
            mph.start_processes(abs, start_method="fork")
    """)
    result.stdout.fnmatch_lines(["- The harness's watchdog process has died *"])
