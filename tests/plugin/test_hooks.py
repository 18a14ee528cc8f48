"""Tests for the hooks ``pytest_mp_rank_start`` and ``pytest_mp_group_finished``."""

import pytest


def test_rank_start_is_called_in_each_rank_before_its_fixtures(project):
    project.write(
        "def pytest_mp_rank_start(rank, nprocs): os.environ['SEEN'] = f'{rank}/{nprocs}'", "conftest.py"
    )
    project.run_all("""
        @mph.per_rank
        @pytest.fixture(scope="session")
        def seen(): return os.environ["SEEN"]

        @pytest.mark.mp(nprocs=3)
        def test_a(mp_rank, seen): assert seen == f"{mp_rank}/3"

        def test_driver(mp_context):
            assert mp_context.start_processes(lambda rank: os.environ.get("SEEN")).results == [None, None]
    """).assert_outcomes(passed=6)


def test_an_error_in_rank_start_is_an_error_of_that_rank(project):
    project.write("def pytest_mp_rank_start(rank): assert rank == 0, 'no device'", "conftest.py")
    result = project.run_all("@pytest.mark.mp\ndef test_a(): block()")
    result.assert_outcomes(errors=3)
    result.stdout.fnmatch_lines(["ERROR * - rank 1: AssertionError: no device"] * 3)


@pytest.mark.any_method
def test_group_finished_is_called_once_for_each_group(project, method):
    conftest = """
        def pytest_mp_group_finished(item, group):
            assert isinstance(group, mph.ProcessGroup)
            note(f"{in_controller()} {item.originalname} {group.state} {' '.join(kinds(group))}")
    """
    project.write(conftest, "conftest.py")
    source = """
        @pytest.mark.mp
        def test_passes(mp_rank, mp_context): mp_context.start_processes(abs)

        @pytest.mark.mp
        def test_crashes(mp_rank): os.abort() if mp_rank else block()

        def test_driver(mp_context):
            mp_context.start_processes(abs, nprocs=1).join()
            mph.spawn(abs)
            mp_context.start_processes(block, nprocs=1, join=False, expect=mph.Stopped())
    """
    project.run(source, f"--mp-start-methods={method}").assert_outcomes(passed=2, failed=1)
    assert project.read("notes").splitlines() == [
        "True test_passes succeeded returned returned",
        "True test_crashes failed stopped killed",
        *["True test_driver succeeded returned"] * 2,
        "True test_driver succeeded stopped",
    ]


def test_group_finished_neither_hides_a_failure_nor_breaks_the_run(project):
    project.write("def pytest_mp_group_finished(group): assert not group.wait(), 'objection'", "conftest.py")
    result = project.run("""
        def launch(context):
            context.start_processes(lambda rank: 1 / 0, nprocs=1, join=False)[0].join()

        def test_never_joined(mp_context): launch(mp_context)

        def test_fails_itself(mp_context):
            launch(mp_context)
            assert False

        def test_next(): pass
    """)
    result.assert_outcomes(failed=2, errors=2, passed=1)
    result.stdout.fnmatch_lines(
        ["ERROR * - AssertionError: objection", "FAILED *never_joined*ZeroDivisionError*"]
    )
