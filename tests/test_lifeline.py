"""Ranks die with their launcher, and with nothing less."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait

import psutil
import pytest
from support import PATIENCE, tagged_processes

import pytest_mpharness as mph
from pytest_mpharness._core.system import exit_sentinel

# Takes away what only Linux has, in every process of the run.
PORTABLE = """
import fcntl, os, signal
for module, name in [(os, "memfd_create"), (fcntl, "F_SETSIG"), (signal, "SIGRTMIN")]:
    vars(module).pop(name, None)
os.pidfd_open = lambda pid: os.close(-1)  # an OSError, as from an old kernel
"""


@pytest.fixture
def portable(project, monkeypatch):
    folder = project.path / "portable"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(PORTABLE)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


NESTED = """
    def inner(rank):
        ignore_stops()
        subprocess.Popen(["sleep", "600"])
        announce()
        %s()

    @pytest.mark.mp(kill_after=0.1)
    def test_a(mp_rank, mp_context):
        if mp_rank:
            mp_context.start_processes(inner, nprocs=1)
        inner(0)
"""


def end_pytest(project, method, number):
    with project.running("-m", "pytest", f"--mp-start-methods={method}", announcements=2) as process:
        process.send_signal(number)
        code = process.wait(PATIENCE)
    project.assert_nothing_is_left()
    return code


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, pytest.ExitCode.INTERRUPTED)]
)
def test_ranks_nested_ranks_and_their_children_end_with_pytest(project, method, number, code):
    project.write(NESTED % "hold_the_gil")
    assert end_pytest(project, method, number) == code


def test_the_portable_lifeline(project, method, portable):
    project.write(NESTED % "block")
    assert end_pytest(project, method, signal.SIGKILL) == -9


def test_the_portable_supervisor(project, portable):
    result = project.run_all("""
        @pytest.mark.mp
        def test_pass():
            assert not hasattr(signal, "SIGRTMIN")

        @pytest.mark.mp
        def test_crash(mp_rank):
            os.abort() if mp_rank else block()

        def test_large(mp_context):
            assert mp_context.start_processes(lambda r, x: x, ("x" * 10**6,)).results == ["x" * 10**6] * 2
    """)
    result.assert_outcomes(passed=6, failed=3)
    result.stdout.fnmatch_lines(["rank 1 of 2 failed first; rank 0 was stopped"] * 3)


def test_a_python_without_pidfd_open_still_has_exit_sentinels(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as cat, exit_sentinel(cat.pid) as sentinel:
        assert not wait([sentinel], 0)
        cat.stdin.close()
        assert wait([sentinel], PATIENCE)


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
        mph.get_context().assert_dead(int(project.read("notes")), within=PATIENCE)


def test_the_child_of_an_ended_rank_dies_with_the_launcher(project, method):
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


def test_a_ranks_children_are_killed_when_the_group_closes_and_not_before(mp_context):
    def work(rank):
        child = subprocess.Popen(["sleep", "600"])
        child.returncode = 0  # leave it on purpose
        return child.pid

    with mp_context.start_processes(work) as group:
        assert all(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE for pid in group.results)
    mp_context.assert_dead(group.results, within=PATIENCE)
