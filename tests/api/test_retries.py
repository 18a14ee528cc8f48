"""Tests for the ``retries`` option, which starts new ranks after a timeout and after no other failure."""

import pytest
from support import block

import pytest_mpharness as mph


def test_rank_tests_and_driver_tests_retry_only_timeouts(project):
    result = project.run("""
        pytestmark = pytest.mark.mp(start_method="fork", nprocs=1, timeout=1, retries=2, stop_signal="SIGINT")

        def attempt(name):
            note(name)
            return open("notes").read().split().count(name)

        @pytest.fixture
        def slow_once():
            attempt("fixture") > 1 or block()

        def test_second_time(slow_once): pass

        @pytest.mark.mp(retries=1)
        def test_never():
            try:
                print("try", attempt("never"))
                block()
            except KeyboardInterrupt:
                note("cleaned")

        def test_failure(): assert attempt("failure") > 1

        def test_driver(mp_context):
            assert mp_context.start_processes(lambda rank: attempt("driver") > 2 or block()).results == [True]
    """)
    result.assert_outcomes(passed=2, failed=2, warnings=4)
    notes = project.read("notes").split()
    assert [notes.count(name) for name in ("fixture", "never", "cleaned", "failure", "driver")] == [
        2,
        2,
        2,
        1,
        3,
    ]
    result.stdout.fnmatch_lines(
        [
            "*_ test_never _*",
            "*- attempt 1 of 2 timed out -*",
            "*in test_never",
            "try 1",
            "*Captured stdout rank 0 (attempt 2)*",
            "*attempt 1 of 3 timed out, so fresh ranks try again: rank 0: * while setting up*",
        ]
    )


def test_the_last_exception_shows_all_attempts():
    with (
        pytest.warns(pytest.PytestWarning, match="attempt 1 of 2"),
        mph.RankPool(1, start_method="fork", timeout=0.5, retries=1) as pool,
        pytest.raises(
            mph.ProcessTimeoutException, match=r"(?s)in block.*attempt 2 of 2.*attempt 1 of 2.*in block"
        ),
    ):
        pool.run(block)


def test_invalid_retries_are_rejected():
    with pytest.raises(ValueError, match="only a launch that blocks"):
        mph.start_processes(abs, join=False, retries=1)
    with pytest.raises(ValueError, match="retries=-1: give a whole number"):
        mph.start_processes(abs, retries=-1)


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_a_timeout_after_a_failed_subtest_is_not_retried(project):
    result = project.run("""
        @pytest.mark.mp(nprocs=1, start_method="fork", timeout=2, retries=1)
        def test_a(subtests, tmp_path):
            if not (tmp_path / "tried").exists():
                (tmp_path / "tried").touch()
                with subtests.test():
                    assert 0
                block()
    """)
    assert result.ret == 1
    result.stdout.no_fnmatch_line("*fresh ranks try again*")
