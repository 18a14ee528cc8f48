"""Tests that each speed optimization is really used, and that none of them weakens a guarantee."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support import harness_module, is_alive, leak_daemon

from pytest_mpharness import _system as system
from pytest_mpharness._system import environment, pid_counter, process_tags


def test_a_session_of_plain_tests_loads_little_and_rewrites_none_of_it(project, monkeypatch):
    monkeypatch.delenv("PYTEST_PLUGINS")
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    heavy = harness_module("_api"), harness_module("_model.options")
    project.pytester.makepyfile(f"""
        import sys

        def test_plain(pytestconfig):
            ours = {{name: x for name, x in sys.modules.items() if name.startswith("pytest_mpharness.")}}
            assert "pytest_mpharness.plugin" in ours
            assert not [name for name in ours if name.startswith({heavy!r})]
            assert not [name for name, module in ours.items() if "@pytest_ar" in vars(module)]
            assert not pytestconfig.pluginmanager.has_plugin("mpharness-reports")
    """)
    project.run().assert_outcomes(passed=1)


def test_a_spawn_rank_collects_one_file(project):
    project.write("note('other')\ndef test_plain(): pass", "test_other.py")
    project.run("@pytest.mark.mp(start_method='spawn')\ndef test_a(): pass").assert_outcomes(passed=2)
    assert project.read("notes").split() == ["other"]


def test_a_spawn_rank_does_not_load_the_code_that_launches(project):
    result = project.run("""
        @pytest.mark.mp(start_method="spawn", nprocs=1)
        def test_it():
            assert harness_module("_controller.supervisor") not in sys.modules
    """)
    result.assert_outcomes(passed=1)


def test_a_library_is_preloaded_once_for_many_modules(project, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "1")  # With a fixed hash seed, a fork server has only one process.
    project.write("note('import')", "heavy.py")
    for number in range(10):
        project.write("import heavy\n@pytest.mark.mp\ndef test_a(): pass", f"test_{number}.py")
    project.run().assert_outcomes(passed=10)
    # The library is imported once in the controller and once in the fork server.
    assert len(project.read("notes").split()) == 2


def test_ranks_of_a_fork_server_find_a_new_module(project):
    result = project.run("""
        @pytest.mark.mp(nprocs=1)
        @pytest.mark.parametrize("name", ["first", "second"])
        def test_a(name):
            before = os.stat(".")
            open(f"{name}.py", "w").close()
            os.utime(".", ns=(before.st_atime_ns, before.st_mtime_ns))  # This mimics a coarse clock.
            print("found", __import__(name).__name__)
    """)
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["found first", "found second"])


def test_ranks_that_start_together_hold_none_of_each_others_files(mp_context):
    def outputs_and_all(rank):
        found = system.files.open_in(os.getpid())
        return {found[fd].st_ino for fd in (1, 2)}, {each.st_ino for each in found.values()}

    results = mp_context.start_processes(outputs_and_all, nprocs=3).results
    assert [[bool(own & held) for _, held in results] for own, _ in results] == [
        [rank == other for other in range(3)] for rank in range(3)
    ]


def use_up_pids(count):
    for _ in range(count):
        thread = threading.Thread()
        thread.start()
        thread.join()


@pytest.mark.mp(start_method="fork", nprocs=1, leaks="ignore")
@pytest.mark.parametrize("pids_between", [0, 600])
def test_a_daemon_is_found_among_new_pids_or_among_all(mp_context, monkeypatch, pids_between):
    monkeypatch.setattr(pid_counter, "_shortest_lap", lambda: 1e9)
    with mp_context.start_processes(lambda rank: use_up_pids(pids_between) or leak_daemon()) as group:
        assert is_alive(group.results[0])
    assert not is_alive(group.results[0])


@pytest.mark.parametrize(
    ("lasts", "age", "pids"),
    [
        ([101, 103, 103], 0, [100, 101, 102, 103]),
        ([99], 0, None),
        ([40], 0, None),
        ([101, 40], 0, None),
        ([9000], 0, None),
        ([101, 101], 2e6, None),
    ],
    ids=["more-come", "lapped", "wrapped", "wraps-meanwhile", "too-many", "may-have-lapped"],
)
def test_new_pids_are_trusted_only_where_none_can_be_missing(monkeypatch, lasts, age, pids):
    readings = iter(lasts)
    monkeypatch.setattr(pid_counter, "_number", lambda name: next(readings))
    monkeypatch.setattr(pid_counter, "_shortest_lap", lambda: 1e6)
    monkeypatch.setattr(process_tags, "tag_of", lambda pid: pid)
    monkeypatch.setattr(process_tags, "in_use", lambda wanted: None)
    assert process_tags.in_use_since(range(10000), 100, system.now() - age) == (
        None if pids is None else set(pids)
    )


def test_the_cached_environment_follows_every_change(monkeypatch):
    for change in (
        lambda: monkeypatch.setenv("MPH_A", "1"),
        lambda: monkeypatch.setitem(os.environb, b"MPH_A", b"\xff"),
        lambda: monkeypatch.delenv("MPH_A"),
        lambda: monkeypatch.setattr(os, "environ", {"MPH_B": "2"}),
    ):
        change()
        assert environment.current() == dict(os.environ)


@pytest.mark.thorough
def test_a_benchmark_runs():
    script = Path(__file__).parents[2] / "benchmarks" / "run.py"
    output = subprocess.check_output([sys.executable, script, "reuse", "--repeats=1"], text=True)
    assert output.splitlines()[-1].startswith("| reuse | ")


def test_tests_with_the_same_fixtures_share_a_plan_and_others_do_not(project):
    project.write(
        """
        def pytest_mp_fixture_side(fixturedef):
            if fixturedef.argname == "where":
                note("asked")

        @pytest.fixture
        def where(): return in_controller()
        """,
        "conftest.py",
    )
    result = project.run("""
        pytestmark = pytest.mark.mp(start_method="fork")

        def test_a(where): assert where is False
        def test_b(where): assert where is False

        @pytest.mark.mp(shared=["where"])
        def test_shared(where): assert where is True

        def test_c(where): assert where is False

        @pytest.mark.parametrize("where", ["parameter"])
        def test_overridden(where): assert where == "parameter"
    """)
    result.assert_outcomes(passed=5)
    # The plan is worked out for test_a, test_c and test_overridden. The marker decides for test_shared.
    assert project.read("notes").split() == ["asked"] * 3
