"""Tests for the report of a rank test: what it shows, and how the ranks' results are merged into one."""

import re

import pytest

TOTALS = """
    def shard(rank):
        return [2 * rank, 2 * rank + 1]

    @pytest.mark.mp(nprocs=3)
    def test_totals(mp_rank):
        if mp_rank != 1:
            block()
        print("loaded 2 rows")
        assert shard(mp_rank) == [0, 1]
"""


@pytest.mark.parametrize("args", [[], ["-pxdist", "-n1"]], ids=["plain", "xdist"])
def test_a_failure_reads_like_pytests_own(project, method, args):
    result = project.run(TOTALS, f"--mp-start-methods={method}", "-Wignore::DeprecationWarning", *args)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            "rank 1 of 3 failed first; ranks 0, 2 were stopped",
            "",
            "mp_rank = 1",
            "",
            "    @pytest.mark.mp(nprocs=3)",
            "    def test_totals(mp_rank):",
            *["*"] * 3,
            ">       assert shard(mp_rank) == [[]0, 1]",
            "E       assert [[]2, 3] == [[]0, 1]",
            *["E*"] * 3,
            "",
            "test_it.py:*: AssertionError",
            "*- Captured stdout rank 1 -*",
            "loaded 2 rows",
        ],
        consecutive=True,
    )
    assert f"FAILED test_it.py::test_totals[{method}] - rank 1: assert [2, 3] == [0, 1]" in result.outlines
    assert "pytest_mpharness" not in result.stdout.str()


def test_identical_failures_are_merged_and_later_ones_follow(project):
    result = project.run("""
        @pytest.mark.mp(nprocs=4, grace_period=WAIT_TIMEOUT)
        def test_alike():
            assert 1 == 2

        @pytest.fixture
        def fifo(mp_rank):
            if mp_rank == 0:
                open("fifo").close()
            yield
            if mp_rank == 1:
                open("fifo", "w").close()

        @pytest.mark.mp(grace_period=WAIT_TIMEOUT)
        def test_chain(mp_rank, fifo):
            raise ValueError("cause") if mp_rank else ConnectionError("effect")

        os.path.exists("fifo") or os.mkfifo("fifo")
    """)
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(
        [
            "ranks 0-3 of 4 failed alike, rank ? first",
            "rank 1 of 2 failed first; rank 0 failed later",
            "E * ValueError: cause",
            "*- rank 0 failed later -*",
            "E * ConnectionError: effect",
            "FAILED *test_alike* - ranks 0-3: assert 1 == 2",
            "FAILED *test_chain* - rank 1: ValueError: cause",
        ]
    )
    assert result.stdout.str().count("E       assert 1 == 2") == 1


def test_a_crash_shows_its_stack_and_output_and_no_other_frames(project, method):
    source = """
        def crash():
            os.abort()

        @pytest.mark.mp(nprocs=1)
        def test_a():
            print("last words", end="")
            crash()
    """
    result = project.run(source, f"--mp-start-methods={method}")
    assert re.findall(r'File ".*/(.*)", line \d+, in (\w+)', result.stdout.str()) == [
        ("test_it.py", "test_a"),
        ("test_it.py", "crash"),
    ]
    result.stdout.fnmatch_lines(["rank 0: killed by SIGABRT", "*Captured stdout rank 0*", "last words"])


def test_long_output_is_cut_in_the_middle(project):
    result = project.run("""
        @pytest.mark.mp(nprocs=1)
        def test_a():
            print("head", *["." * 1023] * 3072, "tail", sep="\\n")
            assert False
    """)
    result.stdout.fnmatch_lines(["head", "[[]... 2,097,162 bytes cut from the middle ...]", "tail"])
    assert len(result.stdout.str()) < 1_100_000


def test_a_driver_shows_its_ranks_output(project):
    source = """
        def test_a(mp_context):
            mp_context.start_processes(lambda rank: print("said", rank))
            assert False
    """
    project.run(source).stdout.fnmatch_lines(["*Captured stdout rank 0*", "said 0", "*rank 1*", "said 1"])
    project.run(source, "-s").stdout.fnmatch_lines_random(["*[[]rank 0] said 0", "*[[]rank 1] said 1"])


def test_skips_and_expected_failures(project):
    result = project.run_all("""
        pytestmark = pytest.mark.mp

        def test_skip(mp_rank):
            pytest.skip("no second device") if mp_rank else block()

        @pytest.mark.skip(reason="marked")
        def test_marked(): note("ran")

        def test_failure_outranks_skip(mp_rank):
            assert mp_rank or pytest.skip("not here")
            assert False

        @pytest.mark.xfail
        def test_crash():
            os.abort()

        @pytest.mark.xfail(raises=KeyError, strict=True)
        def test_one_rank_raises(mp_rank):
            assert mp_rank == 0 or {}[1]

        @pytest.mark.xfail(raises=KeyError)
        def test_wrong_exception():
            1 / 0

        @pytest.mark.xfail(strict=True)
        def test_strict(): pass

        @pytest.mark.xfail
        def test_lenient(): pass
    """)
    result.assert_outcomes(skipped=6, failed=9, xfailed=6, xpassed=3)
    result.stdout.fnmatch_lines(["SKIPPED [[]3] test_it.py:*: no second device"])
    assert not (project.path / "notes").exists()


def test_a_timeout_fails_that_test_alone_and_xfail_covers_it(project):
    source = """
        @pytest.mark.mp(timeout=2)
        def test_hang(): block()

        @pytest.mark.xfail
        @pytest.mark.mp(timeout=0.1)
        def test_known(): block()

        @pytest.mark.mp
        def test_next(): pass
    """
    result = project.run(source, "--mp-start-methods=fork")
    result.assert_outcomes(failed=1, xfailed=1, passed=1)
    result.stdout.fnmatch_lines(["*in test_hang", "FAILED * - ranks 0-1: timed out after 2 s"])


@pytest.mark.thorough
def test_a_10_mb_failure(project):
    result = project.run_all('@pytest.mark.mp\ndef test_a(): raise ValueError("x" * 10**7)', "--tb=no")
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(["FAILED * - rank*: ValueError: xxx*"])


def test_a_module_that_fails_only_in_ranks(project):
    source = """
        assert in_controller(), "not in a rank"

        @pytest.mark.mp
        def test_a(): pass
    """
    result = project.run(source, "--mp-start-methods=spawn,forkserver")
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(
        ["*could not start: ImportError: the rank cannot collect*", "E *not in a rank"] * 2
    )


def test_pytest_exit_in_a_rank_ends_the_session(project):
    result = project.run("""
        @pytest.mark.mp
        def test_a(): pytest.exit("enough", returncode=7)
        def test_b(): note("ran")
    """)
    assert (result.ret, (project.path / "notes").exists()) == (7, False)


@pytest.mark.parametrize("flag", ["shouldstop", "shouldfail"])
def test_a_rank_can_ask_the_session_to_stop(project, method, flag):
    source = f"""
        @pytest.mark.mp
        def test_a(request, mp_rank):
            request.session.{flag} = mp_rank and "enough"
        def test_b(): pass
    """
    result = project.run(source, f"--mp-start-methods={method}")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["!* enough !*"])


def test_an_expectation_does_not_hide_the_failure_of_an_unjoined_nested_group(project):
    result = project.run("""
        @pytest.mark.mp(nprocs=1, start_method="fork", expect=mph.Raises(ValueError))
        def test_a(mp_rank, mp_context):
            mp_context.start_processes(lambda rank: 1 / 0, join=False)[0].join()
            raise ValueError
    """)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*ERROR at teardown*", "*ZeroDivisionError*"])


def test_reporters_act_in_the_controller_alone(project):
    project.write("def pytest_runtest_logreport(report): note(report.when)", "conftest.py")
    source = """
        import logging

        def test_before(tmp_path):
            logging.warning("kept")
            (tmp_path / "kept").touch()

        @pytest.mark.mp
        def test_a(tmp_path_factory):
            assert list(tmp_path_factory.getbasetemp().glob("*/kept"))
    """
    args = ["--junitxml=out.xml", "--log-file=out.log", "-o", "faulthandler_timeout=100", "-Werror"]
    result = project.run_all(source, *args)
    result.assert_outcomes(passed=4)
    assert project.read("notes").split() == ["setup", "call", "teardown"] * 4
    assert project.read("out.xml").count("<testcase") == 4
    assert "kept" in project.read("out.log")
    assert "Captured stdout rank" not in result.stdout.str()
    assert "Captured stderr rank" not in result.stdout.str()
