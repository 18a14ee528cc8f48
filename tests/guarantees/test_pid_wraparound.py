"""Tests that processes keep their order when the kernel runs out of pids and starts again from a low one."""

import os
import re

import pytest

pytestmark = pytest.mark.skipif(
    not os.path.exists("/proc/sys/kernel/ns_last_pid"), reason="the kernel's pid counter cannot be set here"
)


@pytest.fixture
def project(project):
    """Run the project in a pid namespace, whose pid counter it may set without affecting anyone else."""
    project.use_own_pid_namespace()
    project.write(
        """
        def use_next_pid(pid):
            Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))

        def highest_pid():
            return int(Path("/proc/sys/kernel/pid_max").read_text()) - 1

        def start_across_the_limit():
            use_next_pid(highest_pid() - 100)
            older = subprocess.Popen(["sleep", "601"])
            use_next_pid(highest_pid() + 1)
            younger = subprocess.Popen(["sleep", "602"])
            assert younger.pid < older.pid
            older.returncode = younger.returncode = 0  # They are leaked on purpose, so Popen must not warn.
        """,
        "pids.py",
    )
    return project


def test_a_timeout_lists_processes_from_the_oldest(project):
    source = """
        import pids

        def body(rank, started):
            pids.start_across_the_limit()
            announce_and_block(rank, started)

        def test_a(mp_context):
            started = mp_context.Semaphore(0)
            group = mp_context.start_processes(body, (started,), nprocs=1, join=False)
            await_ranks(started)
            group._group.time_out(1)
            group.join()
    """
    project.run(source).stdout.fnmatch_lines(["*- sleep 601, pid *; sleep 602, pid *"])


def test_leaks_are_listed_from_the_oldest(project):
    source = """
        import pids

        @pytest.mark.mp(nprocs=1, leaks="fail")
        def test_a(): pids.start_across_the_limit()
    """
    result = project.run(source)
    result.assert_outcomes(failed=1)
    assert re.findall(r"\(sleep (\d+)\)", result.stdout.str())[:2] == ["601", "602"]


def test_a_search_numbers_children_from_the_oldest(project):
    """A replay depends on these numbers being the same in every run."""
    source = """
        import pids

        def fork(name):
            pid = os.fork()
            if pid == 0:
                mph.point(name)
                os._exit(0)
            return pid

        def body(rank):
            pids.use_next_pid(pids.highest_pid())
            children = [fork("older"), fork("younger")]
            for pid in children:
                os.waitpid(pid, 0)
            assert children[0] < children[1]

        @pytest.mark.mp(explore="orders", start_method="fork")
        def test_a(mp_context): mp_context.start_processes(body, nprocs=1)
    """
    result = project.run(source)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines_random(["*child 1*older*", "*child 2*younger*"])
