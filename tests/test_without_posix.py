"""What Windows lacks is taken away from our code."""

from pathlib import Path

import pytest

PORTABLE = Path(__file__).with_name("portable")


@pytest.fixture(autouse=True)
def without_posix(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PORTABLE / "without_posix"))


def test_spawn_is_the_default_and_the_only_method(project):
    project.pytester.makepyfile("""
        import pytest
        from pytest_mpharness._core import system

        @pytest.mark.mp
        def test_default():
            assert system.signals.__name__.endswith("relayed_signals") and system.files.fcntl is None

        @pytest.mark.mp(start_method=["fork", "forkserver"])
        def test_forks(): pass
    """)
    result = project.run()
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines(["PASSED *test_default[[]spawn]", "SKIPPED *has no start method fork"])


@pytest.mark.parametrize("file", sorted(path.name for path in PORTABLE.glob("test_*.py")))
def test_the_portable_tests(project, file):
    result = project.run(None, PORTABLE / file, "-pno:cacheprovider")
    assert (result.ret, list(result.parseoutcomes())) == (0, ["passed"])
