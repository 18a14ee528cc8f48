"""Tests for the fork server that starts during collection: when it starts, and that it changes no verdict."""

import os

import pytest

# Each module that begins with this notes whether pytest has a child while it imports that module.
PROBE = """
import multiprocessing, os, psutil, pytest

if multiprocessing.parent_process() is None:
    with open("started", "w") as file:
        file.write(str(bool(psutil.Process().children())))
"""
RANK_TEST = "@pytest.mark.mp\ndef test_ranks(): pass\n"
PLAIN_TEST = "def test_plain(): pass\n"


@pytest.fixture
def library(project, monkeypatch):
    """Return a function that writes the installed module ``heavy``, which notes each import."""
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    monkeypatch.setenv("PYTHONPATH", str(project.path / "site-packages"), prepend=":")
    (project.path / "site-packages").mkdir()

    def write(source):
        note = "with open('notes', 'a') as notes: notes.write('import ')"
        (project.path / "site-packages" / "heavy.py").write_text(f"import os\n{note}\n{source}")

    return write


def starts_early(project, source, *args, first_lines="", **outcomes):
    """Run pytest on the source, check the outcomes, and return whether a fork server was started early."""
    (project.path / "test_it.py").write_text(f"{first_lines}\n{PROBE}\n{source}")
    project.run(None, *args).assert_outcomes(**outcomes)
    return project.read("started") == "True"


def test_the_fork_server_imports_while_the_controller_does(project, library):
    # The controller's import cannot finish until both processes of the fork server have reached theirs.
    library(
        "import multiprocessing\n"
        "if multiprocessing.parent_process() is None:\n"
        "    with open('announcements', 'rb+', buffering=0) as fifo: fifo.read(1), fifo.read(1)\n"
        "else:\n"
        "    with open('announcements', 'wb') as fifo: fifo.write(b'!')"
    )
    os.mkfifo(project.path / "announcements")
    assert starts_early(project, RANK_TEST, first_lines="import heavy", passed=1)
    assert project.read("notes").split() == ["import"] * 3


@pytest.mark.parametrize(
    ("source", "args", "is_started", "outcomes"),
    [
        ("pytestmark = [pytest.mark.mp(nprocs=1)]\nclass TestIt:\n def test_a(self): pass", [], True, {}),
        (f"TEXT = {RANK_TEST!r}\n{PLAIN_TEST}", [], False, {}),
        ("@pytest.mark.mp(start_method='spawn')\ndef test_a(): pass", [], False, {}),
        ("METHOD = 'fork'\n@pytest.mark.mp(start_method=METHOD)\ndef test_a(): pass", [], False, {}),
        (RANK_TEST, ["--mp-start-methods=fork"], False, {}),
        (RANK_TEST, ["--collect-only"], False, {"passed": 0}),
        (RANK_TEST, ["-p", "xdist.plugin", "-n1"], False, {}),
        ("@pytest.mark.mp(nprocs=-1)\ndef test_a(): pass", [], False, {"passed": 0, "errors": 1}),
    ],
    ids=["pytestmark", "in a string", "spawn", "unknown method", "flag", "collect-only", "xdist", "invalid"],
)
def test_it_starts_only_for_a_forkserver_test(project, source, args, is_started, outcomes):
    assert starts_early(project, source, *args, **{"passed": 1, **outcomes}) == is_started


def test_a_selection_starts_it_only_if_the_last_such_run_has_used_it(project):
    source = RANK_TEST + PLAIN_TEST
    assert not starts_early(project, source, "-k", "ranks", passed=1)
    assert starts_early(project, source, "-k", "ranks", passed=1)
    assert not starts_early(project, PLAIN_TEST.replace("plain", "ranks"), "-k", "ranks", passed=1)
    assert not starts_early(project, source, "-k", "plain", passed=1)
    assert not starts_early(project, source, "-k", "plain", passed=1)


def test_it_is_not_used_or_started_again_if_the_collection_changes_the_environment(project, library):
    library("MODE = os.environ.get('MODE')")
    # A spawned rank would import the library with the variable already set.
    source = "os.environ['MODE'] = 'late'\n@pytest.mark.mp\ndef test_a(): assert heavy.MODE == 'late'"
    assert starts_early(project, source, first_lines="import heavy", passed=1)
    assert not starts_early(project, source, first_lines="import heavy", passed=1)


@pytest.mark.parametrize(
    "source",
    [
        "RANK = os.environ.get('MP_RANK')",
        "import multiprocessing\n"
        "RANK = os.environ._data.get(b'MP_RANK', b'').decode()\n"
        "RANK or multiprocessing.parent_process() is None or os.abort()",
    ],
    ids=["reads the rank", "crashes"],
)
def test_a_library_that_cannot_be_preloaded_is_imported_in_each_rank(project, library, source):
    library(source)
    test = "@pytest.mark.mp\ndef test_a(mp_rank): assert heavy.RANK == str(mp_rank)"
    assert starts_early(project, test, first_lines="import heavy", passed=1)


def test_a_collection_error_leaves_nothing_running(project, library):
    library(
        "import multiprocessing, threading\nmultiprocessing.parent_process() and threading.Event().wait()"
    )
    assert starts_early(project, f"{RANK_TEST}1 / 0", first_lines="import heavy", errors=1)
