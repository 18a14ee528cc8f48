"""Tests with ranks on two hosts. Even ranks run on "near", beside pytest, and odd ones on "far"."""

from pathlib import Path

import pytest

import pytest_mpharness as mph

# The ranks of this test leave a daemon each, and then wait for something to go wrong.
WAITING = """
    from mpi4py import MPI

    @pytest.mark.mp(timeout=None)
    def test_it():
        leak_child(start_new_session=True)
        assert MPI.COMM_WORLD.allreduce(1) == 2
        announce()
        block()
"""


def test_one_world_and_one_report_across_hosts(hosts):
    result = hosts.run_pytest("""
        import socket
        from mpi4py import MPI

        @pytest.mark.mp(nprocs=3, torchrun_env=True)
        def test_world(mp_world, tmp_path):
            assert MPI.COMM_WORLD.allgather(socket.gethostname()) == ["near", "far", "near"]
            assert MPI.COMM_WORLD.allreduce(mp_world.rank) == mp_world.all_reduce(mp_world.rank) == 3
            assert len(mp_world.broadcast(bytes(20_000_000), root=1)) == 20_000_000
            names = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "MASTER_ADDR"
            assert mp_world.all_gather(" ".join(os.environ[name] for name in names)) == [
                "0 2 0 2 10.77.0.1", "0 1 1 2 10.77.0.1", "1 2 0 2 10.77.0.1"
            ]
            mp_world.assert_same(os.environ["MASTER_PORT"])

        # The clock of "far" is 5,000 s ahead, which must make it neither late nor second.
        @pytest.mark.mp(grace_period=30)
        def test_order(mp_world):
            if mp_world.rank == 1:
                raise KeyError("the cause")
            mp_world.barrier()

        @pytest.mark.mp(leaks="fail")
        def test_leak(mp_rank):
            if mp_rank == 1:
                leak_child(start_new_session=True)

        @pytest.mark.mp(timeout=8)
        def test_hang(mp_rank):
            if mp_rank == 1:
                subprocess.run(["sleep", "600"])
    """)
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(
        [
            "rank 1 (on far) of 2 failed first; rank 0 failed later",
            "  rank 1: pid * (sleep 600) on far",
            "ranks 0-1 (on far, near) of 2 did not end within the timeout of 8 s",
            "rank 1 (on far): timed out after 8 s",
            "* in test_hang",
            "  - sleep 600, pid *",
            "FAILED test_it.py::test_hang - rank 1 (on far): timed out after 8 s",
        ]
    )


def test_a_cut_link_fails_the_test_and_the_far_host_cleans_itself(hosts, project):
    with hosts.running_pytest(WAITING, announcements=2):
        hosts.run_on("far", "ip link set cable down")
    expected = "FAILED test_it.py::test_it - rank 1 (on far): lost: its agent has not answered for 8 s"
    assert expected in project.read("output")


@pytest.mark.parametrize(
    ("rank", "generation", "expected"),
    [
        (1, 0, "rank 1 (on far): lost: its agent has closed its connection"),
        (1, 1, "lost: the process that the launcher started was killed"),
        (0, 3, "which was killed by SIGKILL"),
        (0, 5, ""),
    ],
    ids=["agent", "parent-of-agent", "mpiexec", "pytest"],
)
def test_both_hosts_are_swept_after_a_kill(hosts, project, request, rank, generation, expected):
    with hosts.running_pytest(WAITING, announcements=2):
        victim = hosts.process_of_rank(rank).parents()[generation]
        sign = {"mpiexec": "mpiexec -launcher", "pytest": "-mpytest"}.get(
            request.node.callspec.id, "agent_script"
        )
        assert sign in " ".join(victim.cmdline())
        victim.kill()
    assert expected in project.read("output")
    assert "passed" not in project.read("output")


def test_a_tmp_path_that_a_host_cannot_see_is_refused(hosts, project):
    (project.path / "private").mkdir()
    hosts.run_on("far", f"mount -t tmpfs none {project.path}/private && mkdir {project.path}/private/temp")
    result = hosts.run_pytest(
        """
        pytestmark = pytest.mark.mp

        @pytest.fixture(scope="session")
        def only_in_controller(tmp_path_factory): return tmp_path_factory.mktemp("server").is_dir()

        def test_needs_none(only_in_controller): pass
        def test_fixture(tmp_path): pass
        def test_late(request): request.getfixturevalue("tmp_path")
        def test_argument(mp_context, tmp_path): mp_context.start_processes(print, ([str(tmp_path)],))
        """,
        "--basetemp=private/temp",
    )
    result.assert_outcomes(passed=1, failed=3)
    for name in ("fixture", "late", "argument"):
        result.stdout.fnmatch_lines([f"FAILED *::test_{name} - *the host far cannot see tmp_path*"])
    result.stdout.fnmatch_lines(["*Give --basetemp a folder that all hosts share."])


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "echo > old.txt && mount --bind old.txt test_it.py",
            "the host far has another version of */test_it.py",
        ),
        ("mount -t tmpfs none .", "the host far has no file */test_it.py"),
    ],
    ids=["older", "missing"],
)
def test_a_host_without_the_checkout_is_named(hosts, project, command, expected):
    project.write("")
    hosts.run_on("far", f"cd {project.path} && {command}")
    result = hosts.run_pytest("@pytest.mark.mp\ndef test_it(): pass")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [f"*{expected}. Every host needs the same checkout*", "The launcher was `mpiexec *"]
    )


def test_a_host_without_the_environment_is_named(hosts):
    hosts.run_on("far", f"mount -t tmpfs none {Path(mph.__file__).with_name('_protocol')}")
    result = hosts.run_pytest("@pytest.mark.mp\ndef test_it(): pass")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["mpharness: on far, Python * cannot load the agent:"])


def test_a_host_that_cannot_reach_the_controller_is_told_of_mp_listen(hosts):
    result = hosts.run_pytest("@pytest.mark.mp\ndef test_it(): pass", "--mp-listen=127.0.0.1")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["mpharness: on far, the controller at 127.0.0.1, * Set --mp-listen to *"])
