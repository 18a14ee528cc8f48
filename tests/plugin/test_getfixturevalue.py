"""Tests for fixtures that a running rank requests with ``request.getfixturevalue``."""

import pytest


def test_getfixturevalue_respects_each_fixtures_placement(project):
    project.run_all("""
        @pytest.fixture(scope="module")
        def wide(): return in_controller()
        @pytest.fixture
        def narrow(): return in_controller()
        @mph.per_rank
        @pytest.fixture(scope="session")
        def own(): return in_controller()

        def test_plain(own): pass

        @pytest.mark.mp
        def test_a(request):
            assert list(map(request.getfixturevalue, ["wide", "narrow", "own"])) == [True, False, False]
            note(request.getfixturevalue("tmp_path").parent)
            note(request.getfixturevalue("tmp_path_factory").getbasetemp())
            with pytest.raises(pytest.FixtureLookupError):
                request.getfixturevalue("nosuch")
    """).assert_outcomes(passed=4)
    assert len(set(project.read("notes").split())) == 1


@pytest.mark.any_method
def test_getfixturevalue_forwards_a_pipe_a_skip_and_errors(project, method):
    source = """
        import multiprocessing

        @pytest.fixture(scope="module")
        def pipe():
            ours, theirs = multiprocessing.Pipe()
            yield theirs
            note(ours.recv())
        @pytest.fixture(scope="module")
        def absent(): pytest.skip("no database")
        @pytest.fixture(scope="module")
        def broken(): raise KeyError("no key")
        @pytest.fixture(scope="module")
        def lock(): return threading.Lock()

        @pytest.mark.mp(nprocs=1)
        @pytest.mark.parametrize("name", ["pipe", "absent", "broken", "lock"])
        def test_a(request, name):
            request.getfixturevalue(name).send("hello")
    """
    result = project.run(source, f"--mp-start-methods={method}")
    result.assert_outcomes(passed=1, skipped=1, failed=2)
    assert project.read("notes") == "hello\n"
    result.stdout.fnmatch_lines(
        [
            "* fixture 'broken' (module scope, test_it.py:*) failed in the controller",
            "*raise KeyError*",
            "fixture 'lock' * cannot be sent to ranks that already run: cannot pickle*",
            "Put @pytest_mpharness.per_rank above it*",
            "SKIPPED * no database",
        ]
    )


@pytest.mark.any_method
def test_getfixturevalue_gives_no_value_of_an_earlier_tests_parameter(project, method):
    source = """
        @pytest.fixture(scope="module")
        def mode(request): return getattr(request, "param", "default")
        @pytest.fixture(scope="module")
        def user(mode): return mode
        @pytest.fixture(scope="module")
        def needy(nosuch): pass

        @pytest.mark.parametrize("mode", ["special"], indirect=True)
        def test_plain(user): pass

        @pytest.mark.mp
        def test_a(request): assert request.getfixturevalue("user") == "default"

        @pytest.mark.mp
        def test_b(request): request.getfixturevalue("needy")
    """
    result = project.run(source, f"--mp-start-methods={method}")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["E * fixture 'nosuch' not found"])
