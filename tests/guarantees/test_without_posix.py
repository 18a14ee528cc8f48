"""Tests that simulate Windows by hiding from the harness the POSIX features that Windows lacks."""

from pathlib import Path

import pytest

PORTABLE = Path(__file__).parents[1] / "portable"


@pytest.fixture(autouse=True)
def without_posix(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PORTABLE / "without_posix"))


def test_spawn_is_the_default_and_the_only_method(project):
    project.pytester.makepyfile("""
        import pytest
        from pytest_mpharness import _system as system

        @pytest.mark.mp
        def test_default():
            assert system.signals.__name__.endswith("emulated_signals") and system.files.fcntl is None

        @pytest.mark.mp(start_method=["fork", "forkserver"])
        def test_forks(): pass
    """)
    result = project.run()
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines(["PASSED *test_default[[]spawn]", "SKIPPED *has no start method fork"])


def test_ranks_follow_the_controllers_default_method(project, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    project.pytester.makepyfile("import pytest\n@pytest.mark.mp\ndef test_a(): pass")
    hider = PORTABLE / "without_posix" / "sitecustomize.py"
    code = f"exec(open({str(hider)!r}).read()); import pytest; pytest.main(['-v'])"
    project.pytester.runpython_c(code).stdout.fnmatch_lines(["*test_a[[]spawn] PASSED*"])


@pytest.mark.parametrize("file", sorted(path.name for path in PORTABLE.glob("test_*.py")))
def test_the_portable_tests(project, file):
    result = project.run(None, PORTABLE / file, "-pno:cacheprovider")
    assert (result.ret, list(result.parseoutcomes())) == (0, ["passed"])
