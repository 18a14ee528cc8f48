"""Tests that leaked processes are found, reported and killed, and that no other process is touched."""

import multiprocessing
import os
import resource
import shlex
import signal
import subprocess
import sys
from multiprocessing import shared_memory

import pytest
from support import WAIT_TIMEOUT, block, is_alive, leak_child, leak_daemon

import pytest_mpharness as mph
from pytest_mpharness._system import process_tags, process_tree
from pytest_mpharness._util import unpatched

forked = pytest.mark.mp(start_method="fork", nprocs=1)


def leave_all_kinds(rank):
    def unmark():
        resource.setrlimit(10, (resource.RLIM_INFINITY,) * 2)

    return [
        leak_child(),
        leak_child(start_new_session=True, env={"PATH": os.defpath}),
        leak_child(preexec_fn=unmark),
        leak_daemon(),
    ]


def test_leaks_live_until_the_group_closes(mp_context):
    group = mp_context.start_processes(leave_all_kinds)
    assert [process.descendants() for process in group.processes] == list(map(sorted, group.results))
    pids = group.results[0] + group.results[1]
    assert all(map(is_alive, pids))
    with pytest.warns(pytest.PytestWarning, match="ranks 0-1 leaked 8 processes") as caught:
        group.cancel()
    assert not any(map(is_alive, pids))
    assert f"rank 1: pid {group.results[1][1]} (sleep 600)" in str(caught[0].message)
    assert group.state == "succeeded"


@forked
def test_the_ignore_and_fail_leak_policies(mp_context):
    def launch(leaks):
        return mp_context.start_processes(lambda rank: leak_daemon(), leaks=leaks)

    with launch("ignore") as ignored:
        pass
    with (
        pytest.raises(mph.ProcessException, match="rank 0 leaked a process") as caught,
        launch("fail") as failed,
    ):
        pass
    assert (caught.value.pid, failed.state) == (failed[0].pid, "failed")
    assert not any(map(is_alive, ignored.results + failed.results))
    with pytest.warns(pytest.PytestWarning, match="leaked"), pytest.raises(KeyError), launch("fail"):
        raise KeyError("is not hidden")
    with pytest.raises(ValueError, match="Did you mean 'warn'"):
        launch("wran")


def test_leaks_in_reports(project):
    project.pytester.makeini("[pytest]\nmp_leaks = ignore")
    result = project.run(
        """
        @pytest.mark.mp
        def test_rank(mp_rank):
            if mp_rank:
                leak_child(start_new_session=True)

        @pytest.mark.mp(leaks="warn", nprocs=1)
        def test_warned():
            leak_child()

        @pytest.mark.mp(nprocs=1)
        def test_own_failure_leads():
            leak_child()
            assert 1 == 2

        def test_driver(mp_context):
            mp_context.start_processes(lambda rank: leak_child())
        """,
        "--mp-leaks=fail",
        "--mp-start-methods=fork",
    )
    result.assert_outcomes(passed=2, failed=2, errors=1, warnings=2)
    result.stdout.fnmatch_lines(
        [
            "  rank 1: pid * (sleep 600)",
            "ERROR *test_driver* - *ranks 0-1 leaked 2 processes*",
            "FAILED *test_rank* - rank 1 leaked a process*",
            "FAILED *test_own_failure_leads* - rank 0: assert 1 == 2",
        ]
    )


def test_outside_pytest_a_blocking_launch_closes(project):
    result = project.python("print(is_alive(*mph.spawn(lambda rank: leak_daemon()).results))")
    assert result.outlines == ["False"]
    result.stderr.fnmatch_lines(["*UserWarning: rank 0 leaked a process*"])


def use_helpers(rank, die):
    memory = shared_memory.SharedMemory(create=True, size=1)
    child = multiprocessing.get_context("forkserver").Process(target=os.getpid)
    child.start()
    child.join()
    memory.unlink()
    mph.start_processes(abs, start_method="forkserver")
    if die:
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("die", [False, True])
@pytest.mark.mp(nprocs=1, leaks="fail", start_method="spawn")
def test_helper_processes_are_not_leaks(mp_context, die, short_tmpdir):
    with mp_context.start_processes(use_helpers, (die,), expect=mph.Killed(9) if die else None) as group:
        group.assert_no_orphans()


@forked
def test_what_the_standard_fork_server_has_forked_is_a_leak(mp_context, short_tmpdir):
    def work(rank):
        context = multiprocessing.get_context("forkserver")
        child, gone = context.Process(target=signal.pause), context.Process(target=leak_daemon)
        child.start()
        gone.start()
        gone.join()
        print(child.pid)
        os._exit(3)

    group = mp_context.start_processes(work, start_method="spawn", expect=mph.Exits(3))
    with pytest.warns(pytest.PytestWarning, match=f"(?s)leaked 2 processes.*pid {int(group[0].stdout)} "):
        group.cancel()


def test_a_fork_rank_starts_a_fork_server_of_its_own(project, short_tmpdir):
    result = project.python("""
        def work(rank):
            child = multiprocessing.get_context("forkserver").Process(target=os.getpid)
            child.start()
            child.join()
            return child.exitcode

        if __name__ == "__main__":
            print(work(0), mph.start_processes(work, start_method="fork").results)
    """)
    assert result.outlines == ["0 [0]"]


@forked
@pytest.mark.skipif(os.geteuid() != 0, reason="only root may change its group")
def test_a_leak_with_another_group_id_is_found(mp_context):
    group = mp_context.start_processes(lambda rank: leak_child(start_new_session=True, group=65534))
    with pytest.warns(pytest.PytestWarning, match=f"pid {group.results[0]} "):
        group.cancel()


@forked
def test_a_leak_that_keeps_forking_is_caught(mp_context):
    read, write = os.pipe()

    def work(rank):
        if os.fork() == 0:
            os.setsid()
            while True:  # This process restarts its child whenever the child is killed.
                subprocess.run(["sleep", "600"], pass_fds=[write])

    with mp_context.start_processes(work, leaks="ignore"):
        os.close(write)
    with open(read, "rb", buffering=0) as pipe:
        os.set_blocking(read, False)
        assert pipe.read(1) == b""


def test_the_children_of_the_contexts_own_processes_end_at_teardown(project):
    project.run_all("""
        def work(queue):
            queue.put(leak_daemon())

        pids = []

        def test_a(mp_context):
            queue = mp_context.Queue()
            mp_context.Process(target=work, args=(queue,)).start()
            pids.append(queue.get())
            assert is_alive(pids[-1])

        def test_b():
            assert len(pids) == 3 and not any(map(is_alive, pids))
    """).assert_outcomes(passed=4)


def parent(rank, tie):
    print("child", leak_child(preexec_fn=tie))
    block()


@pytest.mark.mp(nprocs=1, expect=mph.Killed("SIGKILL"))
class TestOrphans:
    def test_a_child_that_dies_with_its_parent_is_not_an_orphan(self, mp_context):
        group = mp_context.start_processes(parent, (mph.die_with_parent,), join=False)
        child = int(group.wait_for_output(r"child (\d+)")[1])
        assert group[0].descendants() == [child]
        with pytest.warns(pytest.PytestWarning, match="no rank has ended"):
            group.assert_no_orphans(within=0)
        group[0].kill()
        group.assert_no_orphans(within=WAIT_TIMEOUT)
        assert not is_alive(child)

    def test_a_surviving_child_is_an_orphan_before_and_after_the_clean_up(self, mp_context):
        group = mp_context.start_processes(parent, (None,), join=False, leaks="ignore")
        child = group.wait_for_output(r"child (\d+)")[1]
        group[0].kill()
        group.join()
        with pytest.raises(
            AssertionError, match=rf"rank 0: pid {child} \(sleep 600\) is still alive after 0.1 s"
        ):
            group.assert_no_orphans(within=0.1)
        group.cancel()
        with pytest.raises(
            AssertionError, match=rf"pid {child} \(sleep 600\) lived until the harness killed"
        ):
            group.assert_no_orphans()

    def test_nested_groups_end_without_die_with_parent(self, mp_context):
        def nest(rank, depth):
            if depth:
                mp_context.start_processes(nest, (depth - 1,))
            print("innermost", os.getpid(), leak_daemon())
            block()

        group = mp_context.start_processes(nest, (2,), join=False, leaks="fail")
        pids = list(map(int, group.wait_for_output(r"innermost (\d+) (\d+)").groups()))
        assert pids[0] in group[0].descendants()
        group[0].kill()
        group.cancel()
        assert not any(map(is_alive, pids))


@forked
def test_die_with_parent_takes_a_signal(mp_context):
    def work(rank):
        if os.fork() == 0:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            mph.die_with_parent("usr1")
            print("got", signal.sigwait([signal.SIGUSR1]).name)
            os._exit(0)

    # Load the function before the forks, so that it can detect a parent that has already died.
    tie = mph.die_with_parent
    assert mp_context.start_processes(work).wait_for_output("got (.*)")[1] == "SIGUSR1"
    with pytest.raises(ValueError, match="SIGKIL"):
        tie("SIGKIL")


def test_unrelated_processes_are_not_killed(mp_context):
    def work(rank):
        print("child", leak_daemon())
        block()

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as server:
        first, other = (mp_context.start_processes(work, nprocs=1, join=False, leaks="ignore") for _ in "ab")
        own, others = (int(group.wait_for_output(r"child (\d+)")[1]) for group in (first, other))
        first.cancel()
        assert [is_alive(pid) for pid in (own, others, other[0].pid, server.pid)] == [False, True, True, True]
        other.cancel()  # A forked rank holds the server's stdin open, so the server cannot end before it.


@pytest.fixture
def ours(mp_context):
    """Return a running group that does not belong to the inner pytest run.

    Request this fixture before ``project``. Otherwise the helper processes that a first launch starts would
    inherit the project's tag, and count as left behind by it.
    """
    return mp_context.start_processes(block, nprocs=1, join=False)


def test_the_rest_of_a_pipeline_and_another_run_outlive_a_killed_pytest(ours, project):
    project.write("""
        @pytest.mark.mp(nprocs=1, start_method="fork")
        def test_a():
            leak_daemon()
            os.kill(os.getppid(), signal.SIGKILL)
            block()
    """)
    pipeline = f"{shlex.quote(sys.executable)} -m pytest | {{ cat; echo the reader has seen the end; }}"
    assert project.bytes_from("sh", "-c", pipeline).endswith(b"the reader has seen the end\n")
    ours.cancel()
    assert ours.outcomes[0].kind == "stopped"
    project.assert_nothing_is_left()


@pytest.mark.parametrize(("age", "code"), [(0, -signal.SIGKILL), (3600, 0)], ids=["same", "reused"])
def test_a_process_that_has_reused_a_pid_is_not_signalled(monkeypatch, age, code):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as cat:
        # Pretend that the search has found a process with this pid that started `age` seconds earlier.
        with monkeypatch.context() as patch:
            platform_process = unpatched.psutil._psplatform.Process
            started = platform_process.create_time
            patch.setattr(platform_process, "create_time", lambda *a, **k: started(*a, **k) - age)
            process_tags.tag_process(cat.pid, mark := process_tags.new_range().start)
            finds = iter([{unpatched.psutil.Process(cat.pid): mark}, {}])
        process_tree.kill(lambda: next(finds))
    assert cat.returncode == code


def test_process_tags_use_a_resource_limit_on_this_system():
    assert process_tags.limit is not None


@pytest.mark.parametrize("limits", [[10], [10, 5], [10, 5, 15]], ids=["locks", "and-rss", "and-rttime"])
def test_a_hard_limit_on_file_locks(project, limits):
    limit = f"import resource; [resource.setrlimit(each, (1000, 1000)) for each in {limits}]"
    source = """
        from pytest_mpharness._system import process_tags

        @pytest.mark.mp(leaks="fail")
        def test_a():
            if process_tags.limit is not None:
                leak_daemon()
    """
    project.write(source)
    result = project.pytester.run(sys.executable, "-c", f"{limit}; import pytest; pytest.main([])")
    project.assert_nothing_is_left()
    has_room = len(limits) < 3
    result.assert_outcomes(failed=int(has_room), passed=int(not has_room))
    result.stdout.fnmatch_lines(
        ["*ranks 0-1 leaked 2 processes*" if has_room else "- Containment is weaker here.*"]
    )


def test_a_process_whose_environment_psutil_cannot_read_is_skipped(monkeypatch):
    """On macOS, psutil can raise SystemError when it reads the environment of a process."""

    def fail(process):
        raise SystemError("returned a result with an exception set")

    monkeypatch.setattr(process_tags, "limit", None)
    monkeypatch.setattr(unpatched.psutil.Process, "environ", fail)
    assert process_tags.in_use(process_tags.new_range()) == set()
