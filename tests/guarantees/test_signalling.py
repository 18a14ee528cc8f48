"""Tests that the harness signals only its own processes.

The inner pytest runs use a pid namespace, so that a bug cannot signal other processes on the machine.
"""

import ast
from pathlib import Path

import pytest

import pytest_mpharness as mph

BYSTANDER = """
    from unittest import mock

    @pytest.fixture
    def bystander():
        with subprocess.Popen(["sleep", "600"], start_new_session=True) as process:
            yield process.pid
            ended = process.poll()
            process.kill()
        assert ended is None
"""


@pytest.fixture(autouse=True)
def in_a_namespace(project):
    project.use_own_pid_namespace()
    project.write(BYSTANDER, "conftest.py")


def test_send_signal_rejects_all_but_our_own_processes(project):
    result = project.run("""
        from unittest import mock
        from pytest_mpharness._system.signalling import NotOurProcess, add_started, send_signal

        @pytest.mark.parametrize("to_group", [False, True])
        def test_strangers(mp_context, bystander, to_group):
            with mp_context.start_processes(block, join=False) as group:
                ours = group[0].pid
                for pid in (bystander, os.getppid(), 1, 0, -1, -ours, True, float(ours), mock.MagicMock()):
                    with pytest.raises(NotOurProcess):
                        send_signal(pid, signal.SIGKILL, to_group=to_group)

        @pytest.mark.parametrize("pid", [1, 0, -1, True, "7", mock.MagicMock()], ids=type)
        def test_what_is_no_pid_is_not_recorded(pid):
            with pytest.raises(NotOurProcess):
                add_started(pid, leads_group=True)

        def test_a_rank_and_its_descendant(mp_context):
            def work(rank):
                print(leak_child(start_new_session=True))
                block()

            group = mp_context.start_processes(work, nprocs=1, join=False)
            pids = [int(group.wait_for_output(r"\\d+")[0]), group[0].pid]
            for pid in pids:
                send_signal(pid, signal.SIGKILL)
            mp_context.assert_dead(pids)
            group.wait()
            with pytest.raises((NotOurProcess, ProcessLookupError)):
                send_signal(group[0].pid, signal.SIGKILL)
    """)
    result.assert_outcomes(passed=9)


@pytest.mark.parametrize("first_use", ["mp_context", "mph.get_context(mp_start_method)"])
def test_launches_ignore_a_mocked_fork_and_popen(project, first_use, method):
    fixture = "mp_context" if first_use == "mp_context" else "mp_start_method"
    source = f"""
        from unittest import mock

        @pytest.mark.parametrize("kind", ["bystander", "bare"])
        def test_a({fixture}, bystander, kind):
            pid = bystander if kind == "bystander" else mock.MagicMock()
            with (
                mock.patch("os.fork", return_value=pid) as fork,
                mock.patch("subprocess.Popen", return_value=mock.Mock(pid=pid)) as popen,
            ):
                context = {first_use}
                assert context.start_processes(abs, nprocs=2).results == [0, 1]
                context.launch(mph.Role("command", ["true"])).join()
            assert not fork.called and not popen.called
    """
    project.run(source, f"--mp-start-methods={method}").assert_outcomes(passed=2)


def test_a_process_of_the_context_rejects_a_mocked_pid(project):
    result = project.run("""
        from unittest import mock

        @pytest.mark.mp(start_method="fork")
        @pytest.mark.parametrize("start", [lambda c: c.Process(daemon=True).start(), lambda c: c.Pool(1)])
        @pytest.mark.parametrize("kind", ["bystander", "bare"])
        def test_a(mp_context, bystander, start, kind):
            pid = bystander if kind == "bystander" else mock.MagicMock()
            with mock.patch("os.fork", return_value=pid):
                with pytest.raises(RuntimeError, match="has started no such process. Do not mock os.fork"):
                    start(mp_context)
    """)
    result.assert_outcomes(passed=4)


def test_a_controller_that_is_pid_1_is_still_woken(project):
    project.use_own_pid_namespace(as_pid_1=True)
    result = project.run("""
        @pytest.mark.mp(timeout=1)
        def test_blocked_driver(mp_context):
            assert os.getpid() == 1
            mp_context.Process(target=block).start()
            block()
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*the test's body timed out after 1 s"])


def test_one_function_sends_all_signals():
    package = Path(mph.__file__).parent
    senders = {"kill", "killpg", "terminate", "pidfd_send_signal", "pthread_kill"}
    calls = {
        (file.relative_to(package).as_posix(), ast.unparse(node.func))
        for file in package.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in senders
    }
    assert {
        call for call in calls if not call[1].endswith(("process_tree.kill", "leaks.kill", "routine.kill"))
    } == {
        ("_system/signalling.py", "processes.kill"),
        ("_system/unix/processes.py", "os.kill"),
        ("_system/windows/processes.py", "os.kill"),
        # This call kills by handle, not by pid. It ends a new process that could not be put in its job.
        ("_system/windows/processes.py", "popen.kill"),
    }
