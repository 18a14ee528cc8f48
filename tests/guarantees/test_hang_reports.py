"""Tests that a timeout's report shows every process, and that asking for stacks harms none of them."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

HANGS = """
    def stuck_in_worker(ready): ready.release(), block()
    def stuck_in_nested_rank(rank, ready): ready.release(), block()

    def stuck_in_fork(ready):
        if os.fork() == 0:
            ready.release(), block()

    def replaced_by_a_program(ready):
        ready.release()
        os.execvp("sleep", ["sleep", "601"])

    def start_everything(context):
        ready = context.Semaphore(0)
        for target in (stuck_in_worker, stuck_in_worker, replaced_by_a_program):
            context.Process(target=target, args=(ready,), daemon=True).start()
        await_ranks(ready, 3)
        return ready
"""


def test_the_tree_of_a_rank(project, method):
    source = f"""{HANGS}
    def body(rank, started):
        ready = start_everything(multiprocessing.get_context("fork"))
        stuck_in_fork(ready)
        mph.start_processes(stuck_in_nested_rank, (ready,), join=False, start_method="fork")
        await_ranks(ready, 2)
        started.release()
        block()

    def test_a(mp_context):
        started = mp_context.Semaphore(0)
        group = mp_context.start_processes(body, (started,), nprocs=1, join=False)
        await_ranks(started)
        group._group.time_out(1)  # Let the timeout pass only now that every process is in place.
        group.join()
    """
    result = project.run(source, f"--mp-start-methods={method}", "-Wignore::DeprecationWarning")
    result.assert_outcomes(failed=1, warnings=0)
    result.stdout.fnmatch_lines(
        [
            "*Processes of rank 0:",
            "*- rank 0, pid *",
            "*  - ForkProcess-* (stuck_in_worker), pid *; ForkProcess-* (stuck_in_worker), pid *",
            "*in stuck_in_worker",
            "*  - sleep 601, pid *",
            "*  - forked in stuck_in_fork at test_it.py:*",
            "*  - nested rank 0, pid *",
            "*in stuck_in_nested_rank",
        ]
    )
    result.stdout.no_fnmatch_line("*gc.disable*")
    result.stdout.no_fnmatch_line("*_watchdog*")


def test_the_tree_of_a_driver_test(project):
    source = f"""{HANGS}
    @pytest.fixture
    def started(mp_context):
        start_everything(mp_context)
        with subprocess.Popen(["sleep", "600"]) as plain_child:
            yield
            plain_child.kill()

    @pytest.mark.mp(timeout=2, start_method="fork", driver=True)
    def test_a(started): block()
    """
    result = project.run(source)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["*- the test's processes -*", "*in stuck_in_worker", "- sleep 601, pid *; sleep 600, pid *"]
    )


def test_a_leak_is_named_by_its_function(project):
    source = """
        def forks(): os.fork() or block()

        @pytest.mark.mp(nprocs=1, leaks="fail")
        def test_a(): forks(), leak_daemon()
    """
    result = project.run_all(source)
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(
        ["*pid * (forked in forks at test_it.py:*)", "*pid * (a forked Python process)"] * 3
    )
    result.stdout.no_fnmatch_line("*gc.disable*")
    result.stdout.no_fnmatch_line("*pid *-mpytest*")


COMMAND = """
    def test_a(mp_context):
        code = "import time\\ndef stuck_in_command(): print('up'); time.sleep(600)\\nstuck_in_command()"
        group = mp_context.launch(mph.Role("s", [sys.executable, "-c", code], ready="up"))
        group._group.time_out(1)
        group.join()
"""


def test_py_spy_shows_a_python_command_and_native_frames(project):
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts"))
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True); input()"], stdin=-1, stdout=-1
    ) as python:
        python.stdout.readline()
        works = (
            program and subprocess.run([program, "dump", "--native", f"--pid={python.pid}"]).returncode == 0
        )
        python.communicate(b"\n")
    if not works:
        pytest.skip("py-spy cannot read this Python here")
    result = project.run(COMMAND)
    result.stdout.fnmatch_lines(["*, in stuck_in_command", "*Native frames:"])


@pytest.mark.parametrize(
    ("script", "advice"),
    [
        (None, "*install pytest-mpharness[[]stacks]."),
        ("echo 'Error: Permission Denied' >&2; exit 1", "*py-spy may not attach to processes here.*"),
        ("exec sleep 600", "*py-spy could not show every Python process: it took more than 3 s"),
    ],
    ids=["missing", "forbidden", "stuck"],
)
def test_without_a_working_py_spy_the_rest_is_shown_with_advice(project, script, advice):
    conftest = """
        from pytest_mpharness._controller import py_spy
        py_spy._find_program = lambda: os.path.abspath("py-spy") if os.path.exists("py-spy") else None
    """
    project.write(conftest, "conftest.py")
    if script:
        project.write(f"#!/bin/sh\n{script}", "py-spy")
        (project.path / "py-spy").chmod(0o755)
    project.run(COMMAND).stdout.fnmatch_lines(["*- *python* -c import time*, pid *", advice])
