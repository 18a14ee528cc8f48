"""Tests mpi4py under a real ``mpiexec``, on one host."""

import os
import re
import sys

import pytest
from project import manual
from support import WAIT_TIMEOUT

# Each module starts MPI in the controller too, as it is imported.
HEADER = """
        from mpi4py import MPI

        pytestmark = pytest.mark.mp(launcher="mpiexec", timeout=30)
        world = MPI.COMM_WORLD
"""


@pytest.fixture(autouse=True)
def own_network(project):
    project.use_own_network()


def test_the_true_cause_is_reported(project):
    result = project.run(f"""{HEADER}
        def test_assert(mp_rank):
            assert [mp_rank] == [0]
            world.barrier()

        def test_crash(mp_rank):
            die_of(signal.SIGSEGV) if mp_rank else world.barrier()

        @pytest.mark.mp(nprocs=1)
        def test_crash_alone():
            note(Path("/proc/self/maps").read_text())
            die_of(signal.SIGKILL)

        def test_abort(mp_rank):
            world.barrier()
            world.Abort(3) if mp_rank else block()
    """)
    result.assert_outcomes(failed=4)
    result.stdout.re_match_lines(
        [
            r"FAILED .*test_assert - rank 1 \(on .*\): assert \[1\] == \[0\]",
            r"FAILED .*test_crash - rank 1 \(on .*\): killed by SIGSEGV",
            r"FAILED .*test_abort - rank 1 \(on .*\): (lost: it called MPI_Abort|exited with code 3)",
        ]
    )
    shared_memory = re.findall(r"/dev/shm/mpich\w+", project.read("notes"))
    assert shared_memory
    assert not any(map(os.path.exists, shared_memory))


def test_nothing_excuses_a_launcher_of_another_library(project):
    result = project.run("""
        pytestmark = pytest.mark.mp(launcher=["sh", "-c", '"$@" & "$@" & wait', "sh"])

        def start_by_hand():
            import mpi4py
            mpi4py.rc.initialize = False
            from mpi4py import MPI
            MPI.Init()
            return MPI

        @pytest.mark.mp(expect=mph.Exits(1))
        def test_import():
            from mpi4py import MPI
            sys.exit(1)

        def test_finalize(): start_by_hand().Finalize()
        def test_skip(): pytest.skip(f"the size is {start_by_hand().COMM_WORLD.size}")

        def test_probe_before_the_import():
            import importlib.util, mpi4py
            assert importlib.util.find_spec("mpi4py.MPI")
            start_by_hand().Finalize()
    """)
    result.assert_outcomes(failed=4)
    result.stdout.re_match_lines(
        [r"FAILED .* in the wrong MPI world: to MPI it is rank 0 of 1, and not \d of 2"] * 4
    )


def test_a_child_that_imports_mpi4py_is_a_world_of_its_own(project):
    result = project.run(f"""{HEADER}
        def size(): return world.size

        def test_it():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.apply(size) == 1
                pool.close()
                pool.join()
    """)
    result.assert_outcomes(passed=1)


def test_no_rank_waits_in_finalize_for_a_peer_that_will_not_come(project):
    result = project.run(f"""{HEADER}
        @pytest.mark.mp(expect={{1: mph.Killed("SIGKILL")}})
        def test_killed(mp_world):
            if mp_world.rank == 1:
                die_of(signal.SIGKILL)
            assert mp_world.survivors().size == 1

        @pytest.mark.mp(expect={{1: mph.Stopped()}})
        def test_server(mp_rank):
            if mp_rank == 1:
                block()

        @pytest.mark.mp(expect={{1: mph.Raises(KeyError)}})
        def test_raises(mp_rank):
            if mp_rank == 1:
                raise KeyError

        def test_skip(mp_rank):
            pytest.skip("only here") if mp_rank else world.barrier()

        @pytest.mark.xfail(strict=True)
        def test_xfail(mp_rank):
            assert mp_rank == 0
            world.barrier()
    """)
    result.assert_outcomes(passed=3, skipped=1, xfailed=1)


def test_reuse_keeps_the_job_until_a_rank_dies(project):
    result = project.run(f"""{HEADER}
        @pytest.mark.mp(reuse=True)
        @pytest.mark.parametrize("number", range(5))
        def test_it(mp_rank, number):
            assert world.allreduce(number) == 2 * number
            if mp_rank == 1:
                note(os.getpid())
            if (mp_rank, number) == (1, 2):
                die_of(signal.SIGSEGV)
    """)
    result.assert_outcomes(passed=4, failed=1)
    pids = project.read("notes").split()
    assert pids[0] == pids[1] != pids[-2] == pids[-1]


def test_ranks_that_have_finalised_mpi_are_not_reused(project):
    result = project.run(f"""{HEADER}
        @pytest.mark.mp(reuse=True)
        @pytest.mark.parametrize("number", range(2))
        def test_it(number):
            assert world.allreduce(1) == 2
            MPI.Finalize()
    """)
    result.assert_outcomes(passed=2)


def test_mpi_without_a_launcher_gets_a_note(project):
    result = project.run("""
        @pytest.mark.mp
        def test_it():
            from mpi4py import MPI
    """)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["- The ranks of test_it.py have loaded mpi4py.MPI, but have no launcher*"])


def test_under_an_outer_mpiexec_each_copy_of_pytest_has_a_world_of_its_own(project):
    project.write(f"""{HEADER}
        def test_it(mp_rank):
            assert world.allgather(mp_rank) == [0, 1]
    """)
    command = [
        *project.namespace_command,
        "mpiexec",
        "-n",
        "2",
        sys.executable,
        "-mpytest",
        "-pno:cacheprovider",
    ]
    output = project.pytester.run(*command, timeout=3 * WAIT_TIMEOUT).stdout.str()
    assert output.count("1 passed") == 2
    assert "mpiexec has started pytest 2 times" in output


@pytest.mark.parametrize("page", manual.pages(extra="mpi4py"))
def test_manual_page_examples(page, project):
    manual.check(page, project)
