"""Tests that the controller uses few resources, and reports clearly when the machine runs out of one."""

import resource
import shutil
import subprocess
import sys

import pytest

import pytest_mpharness as mph


def test_a_gigabyte_of_output(project):
    result = project.run(
        """
        import resource

        def flood(rank):
            for _ in range(1024):
                os.write(2, (b"x" * 1023 + b"\\n") * 1024)
            os.write(2, b"the end\\n")
            os._exit(3)

        def test_a(mp_context):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            group = mp_context.start_processes(flood, nprocs=1, expect=mph.Exits(3, stderr="the end"))
            assert group.wait_for_output("the end")
            peaks.append(before)

        peaks = []

        def test_b():
            assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peaks[0] < 50 * 1024
            files = filter(os.path.exists, (f"/proc/self/fd/{fd}" for fd in range(100)))
            assert max(map(os.path.getsize, files)) < 10**8
    """,
        "--mp-start-methods=fork",
    )
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["*bytes cut from the middle*", "the end"])


def test_package_functions_truncate_output_that_pytest_captures(project):
    result = project.run("""
        def test_a():
            work = lambda rank: print("first", "x" * 10**7, "last", sep="\\n")
            mph.start_processes(work, start_method="fork")
    """)
    result.stdout.fnmatch_lines(["first", "[[]... 8,95* bytes cut from the middle ...]", "last"])
    assert len(result.stdout.str()) < 2 * 10**6


@pytest.mark.any_method
def test_running_out_of_descriptors_at_any_point(project, method):
    result = project.python(f"""
        import psutil, resource

        me = psutil.Process()
        launch = lambda: mph.start_processes(block, nprocs=3, join=False, start_method="{method}")
        launch().cancel()
        helpers, fds = set(me.children(recursive=True)), me.num_fds()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        for spare in range(100):
            resource.setrlimit(resource.RLIMIT_NOFILE, (fds + spare, limits[1]))
            try:
                launch().cancel()
                break
            except mph.ProcessStartException as error:
                print(error)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
                assert set(me.children(recursive=True)) == helpers
                assert me.num_fds() == fds
    """)
    assert result.ret == 0
    assert all("raise `ulimit -n`" in line for line in result.outlines)
    assert {line.split(":")[0] for line in result.outlines} == {"rank 0", "rank 1", "rank 2"}


def test_running_out_of_processes(project):
    """The process limit does not apply to root, so this test simulates the error from fork."""
    project.use_own_pid_namespace()
    result = project.run("""
        import errno
        from pytest_mpharness._util import unpatched

        def test_a(monkeypatch):
            started, fork = [], os.fork

            def fork_twice():
                if len(started) == 2:
                    raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
                started.append(fork())
                return started[-1]

            monkeypatch.setattr(unpatched.os, "fork", fork_twice)
            with pytest.raises(mph.ProcessStartException, match=r"rank 2: could not start: .*ulimit -u"):
                mph.start_processes(block, nprocs=3, start_method="fork")
            assert not any(map(is_alive, started))
    """)
    result.assert_outcomes(passed=1)


def test_a_full_disk(project, tmp_path):
    mount = 'mount -t tmpfs -o size=1m,nr_inodes=8 tmpfs "$0" && TMPDIR="$0" exec "$@"'
    on_a_small_disk = ["unshare", "-rm", "sh", "-c", mount, str(tmp_path)]
    if not shutil.which("unshare") or subprocess.run([*on_a_small_disk, "true"]).returncode:
        pytest.skip("no private mounts here")
    project.write(
        """
        def flood(rank):
            while True:
                print("x" * 999, file=sys.stderr)

        for work, nprocs in [(block, 8), (flood, 1)]:
            try:
                mph.start_processes(work, nprocs=nprocs, start_method="fork")
            except mph.ProcessException as error:
                print(type(error).__name__, error)
        """,
        "script.py",
    )
    result = project.pytester.run(*on_a_small_disk, sys.executable, "script.py")
    result.stdout.fnmatch_lines(
        [
            "ProcessStartException rank *: could not start: *No space left*free it, or set TMPDIR",
            "ProcessRaisedException rank 0: OSError: *No space left*",
            f"*the disk is full in {tmp_path}, where output goes*",
        ]
    )


@pytest.mark.mp(start_method="fork", nprocs=1)
def test_a_result_over_the_file_size_limit_fails_its_rank(mp_context):
    def work(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        return bytes(10**6)

    with pytest.raises(mph.ProcessRaisedException, match="File too large"):
        mp_context.start_processes(work)


@pytest.mark.thorough
def test_a_thousand_launches_leak_no_descriptor_thread_or_process(project):
    result = project.python("""
        import psutil

        def state():
            me = psutil.Process()
            return me.num_fds(), me.num_threads(), me.children(recursive=True)

        def launch(number):
            work, expect = [(abs, None), (lambda rank: os._exit(1), mph.Exits(1)), (block, None)][number % 3]
            method = "forkserver" if number % 2 else "fork"
            with mph.start_processes(work, join=work is not block, start_method=method, expect=expect):
                pass

        launch(1)
        before = state()
        for number in range(1000):
            launch(number)
        assert state() == before
    """)
    assert result.ret == 0
