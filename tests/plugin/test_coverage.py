"""Tests that coverage.py counts the lines that run only in ranks, with no extra configuration."""

import json
import sys

import pytest

LIBRARY = """\
def in_a_rank_test(rank):
    if rank:
        return "b"
    return "a"

def launched(rank):
    return rank

def nested(rank):
    return rank

def until_stopped(rank, ready, wait):
    try:
        ready.release(); wait()
    finally:
        rank += 1

def in_a_thread():
    return 1

def never():
    return "never"
"""

SUITE = """
    import library

    @pytest.mark.mp
    def test_ranks(mp_rank, mp_context, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        library.in_a_rank_test(mp_rank)
        mp_context.start_processes(library.nested, nprocs=1)
        thread = threading.Thread(target=library.in_a_thread)
        thread.start()
        thread.join()

    def test_driver(mp_context, tmp_path):
        mp_context.start_processes(library.launched, cwd=tmp_path)
        ready = mp_context.Semaphore(0)
        args = ready, block
        group = mp_context.start_processes(
            library.until_stopped, args, 1, join=False, kill_after=WAIT_TIMEOUT
        )
        await_ranks(ready)
        group.cancel()
"""
NEVER = LIBRARY.count("\n")


@pytest.fixture
def project(project):
    (project.path / "library.py").write_text(LIBRARY)
    return project


def measured(project, name="library.py"):
    return json.loads(project.read("coverage.json"))["files"][name]


def coverage(project, *args):
    result = project.pytester.run(sys.executable, "-m", "coverage", *args)
    assert (result.ret, result.errlines) == (0, [])


@pytest.mark.parametrize("args", [["--cov-branch"], ["-pxdist", "-n1"]], ids=["branches", "xdist"])
def test_pytest_cov(project, method, args):
    args = ["-ppytest_cov", "--cov=library", "--cov-report=json", f"--mp-start-methods={method}", *args]
    project.run(SUITE, *args).assert_outcomes(passed=2)
    assert measured(project)["missing_lines"] == [NEVER]
    assert measured(project).get("missing_branches", []) == []
    assert [path.name for path in project.path.glob(".coverage*")] == [".coverage"]


@pytest.mark.parametrize(
    "settings",
    ["", "source = .\nrelative_files = true", "patch = subprocess, _exit\nsigterm = true"],
    ids=["none", "relative", "its own support"],
)
@pytest.mark.any_method
def test_coverage_run(project, method, settings):
    project.write(SUITE)
    project.write(f"[run]\n{settings}", ".coveragerc")
    coverage(project, "run", "-m", "pytest", f"--mp-start-methods={method}")
    if "subprocess" in settings:
        coverage(project, "combine", "-q")
    coverage(project, "json", "-q")
    assert measured(project)["missing_lines"] == [NEVER]


def test_a_script_with_no_pytest(project):
    project.write("import library\nmph.spawn(library.launched)", "script.py")
    coverage(project, "run", "script.py")
    coverage(project, "json", "-q")
    assert 7 in measured(project)["executed_lines"]


@pytest.mark.any_method
def test_a_failed_rank_and_its_stopped_peer(project, method):
    source = """
        import library

        @mph.shared
        @pytest.fixture
        def ready(mp_context): return mp_context.Semaphore(0)

        @pytest.mark.mp(kill_after=WAIT_TIMEOUT)
        def test_a(mp_rank, ready):
            mp_rank or library.until_stopped(0, ready, block)
            await_ranks(ready)
            assert not library.never()
    """
    args = ["-ppytest_cov", "--cov=library", "--cov-report=json", f"--mp-start-methods={method}"]
    project.run(source, *args).assert_outcomes(failed=1)
    assert {14, 16, NEVER} <= set(measured(project)["executed_lines"])


@pytest.mark.any_method
def test_contexts_and_no_cover(project, method):
    source = """
        import library

        @pytest.mark.mp
        def test_a(): library.launched(0)

        @pytest.mark.no_cover
        @pytest.mark.mp
        def test_b(): library.never()
    """
    project.write("[json]\nshow_contexts = true\n[run]\ncore = ctrace", ".coveragerc")
    args = ["-ppytest_cov", "--cov=library", "--cov-report=json", "--cov-context=test"]
    project.run(source, *args, f"--mp-start-methods={method}").assert_outcomes(passed=2)
    assert measured(project)["contexts"]["7"] == [f"test_it.py::test_a[{method}]|run"]
    assert NEVER in measured(project)["missing_lines"]


def test_a_package_that_only_ranks_import(project):
    for name in ("__init__", "unused"):
        project.write("x = 1", f"src/package/{name}.py")
    source = "@pytest.mark.mp\ndef test_a(): import package"
    result = project.run_all(source, "-ppytest_cov", "--cov=package", "--cov-report=json", "-opythonpath=src")
    result.assert_outcomes(passed=3, warnings=0)
    assert "never imported" not in result.stderr.str()
    assert measured(project, "src/package/__init__.py")["missing_lines"] == []
    assert measured(project, "src/package/unused.py")["executed_lines"] == []


@pytest.mark.thorough
def test_a_test_that_mocks_sqlite(project, method):
    source = """
        import library
        from unittest import mock

        def work(rank):
            mock.patch("sqlite3.connect", side_effect=OSError).start()
            library.launched(rank)

        def test_a(mp_context):
            with mock.patch("sqlite3.connect", side_effect=OSError):
                mp_context.start_processes(work)
    """
    args = ["-ppytest_cov", "--cov=library", "--cov-report=json", f"--mp-start-methods={method}"]
    project.run(source, *args).assert_outcomes(passed=1)
    assert 7 in measured(project)["executed_lines"]
