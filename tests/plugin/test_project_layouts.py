"""Tests that ranks find their test for any project layout and any way of starting pytest."""

import pytest

BOTH_KINDS = """
    class Token: pass

    @pytest.fixture(scope="module")
    def token(): return Token()

    def work(rank): return __file__

    @pytest.mark.mp
    def test_ranks(request, token):
        assert isinstance(token, Token) and str(request.path) == __file__

    def test_driver(mp_context):
        assert mp_context.start_processes(work).results == [__file__] * 2
"""


@pytest.mark.parametrize("mode", ["prepend", pytest.param("append", marks=pytest.mark.thorough), "importlib"])
def test_two_test_files_with_the_same_name(project, mode):
    for folder in ("first", "second"):
        project.write(BOTH_KINDS, f"{folder}/test_same.py")
        if mode != "importlib":
            project.write("", f"{folder}/__init__.py")
    project.run_all(None, f"--import-mode={mode}").assert_outcomes(passed=12)


def test_nested_conftests_in_any_order(project):
    conftest = """
        class Server:
            home = {0!r}

        @pytest.fixture(scope="session")
        def server(): return Server()

        @pytest.fixture
        def trail({1}):
            return [*{2}, {0!r}]

        @pytest.fixture
        def is_ours(): return lambda server: isinstance(server, Server)
    """
    test = """
        from conftest import Server

        @pytest.mark.mp
        def test_a(trail, server, is_ours):
            assert trail == ["top", {0!r}] and Server.home == {0!r} and is_ours(server)
    """
    reorder = (
        "\n        def pytest_collection_modifyitems(items): items.sort(key=lambda item: item.path.name)"
    )
    project.write(conftest.format("top", "", []) + reorder, "conftest.py")
    for folder, numbers in (("a", (1, 3)), ("b", (2,))):
        project.write(conftest.format(folder, "trail", "trail"), f"{folder}/conftest.py")
        for number in numbers:
            project.write(test.format(folder), f"{folder}/test_{number}.py")
    project.run_all(None).assert_outcomes(passed=9)


def test_pythonpath_and_flags_that_point_elsewhere(project):
    project.write("[pytest]\npythonpath = ../src\nmp_nprocs = 1\nmarkers = own", "settings/other.ini")
    project.write("@pytest.fixture\ndef from_plugin(): return 7", "src/own_plugin.py")
    project.write("ANSWER = 42", "src/library.py")
    source = """
        import library

        @pytest.mark.own
        @pytest.mark.mp
        def test_a(from_plugin, pytestconfig):
            assert (from_plugin, library.ANSWER, os.environ["MP_WORLD_SIZE"]) == (7, 42, "1")
            assert pytestconfig.rootpath.name == "suite" and pytestconfig.getini("junit_suite_name") == "x"
    """
    project.write(source, "suite/root/test_it.py")
    args = ["-c", "settings/other.ini", "--rootdir=suite", "-p", "own_plugin", "-o", "junit_suite_name=x"]
    project.run_all(None, *args, "--strict-markers", "suite").assert_outcomes(passed=3)


def test_pytest_main_from_a_script_with_no_guard(project):
    project.write("""
        @pytest.mark.mp
        def test_a(answer): assert answer == 42

        def test_driver(mp_context): mp_context.start_processes(abs)
    """)
    result = project.python("""
        note("script")

        class Answers:
            def __init__(self, answer): self._answer = answer
            def pytest_addoption(self, parser): parser.addoption("--extra", type=int)
            @pytest.fixture
            def answer(self, pytestconfig): return self._answer + pytestconfig.option.extra

        class Reporter:
            lock = threading.Lock()
            def pytest_sessionstart(self): note("reporter")

        sys.exit(pytest.main(["--mp-start-methods=all", "--extra=2", "-Werror"], [Answers(40), Reporter()]))
    """)
    result.assert_outcomes(passed=6)
    assert project.read("notes").split() == ["script", "reporter"]


def test_a_plugin_object_that_cannot_be_sent_gives_a_warning(project):
    project.write("@pytest.mark.mp\ndef test_a(): pass")
    result = project.python("""
        class Guard:
            lock = threading.Lock()
            def pytest_runtest_setup(self): pass

        pytest.main([], [Guard()])
    """)
    result.stdout.fnmatch_lines(
        ["*the plugin Guard, which was given to pytest.main(), cannot be sent to ranks*"]
    )


def test_ranks_have_the_options_that_hooks_left_in_the_controller(project):
    project.write("def pytest_configure(config): config.option.run_id = os.getpid()", "conftest.py")
    project.run_all("""
        @pytest.fixture(scope="session")
        def run_id(pytestconfig): return pytestconfig.option.run_id

        @pytest.mark.mp
        def test_a(pytestconfig, run_id): assert pytestconfig.option.run_id == run_id
    """).assert_outcomes(passed=3)


def test_tests_that_change_directory(project):
    project.write(
        "@pytest.mark.mp\ndef test_c(): assert os.path.basename(os.getcwd()) == 'away'", "z/test_z.py"
    )
    source = """
        def test_leaves_for_good():
            os.mkdir("away")
            os.chdir("away")

        @pytest.mark.mp
        def test_a(tmp_path, monkeypatch):
            assert os.path.basename(os.getcwd()) == "away"
            monkeypatch.chdir(tmp_path)
            assert 1 == 2
    """
    result = project.run_all(source, "test_it.py", "z")
    result.assert_outcomes(passed=4, failed=3)
    result.stdout.fnmatch_lines([">       assert 1 == 2"] * 3)


@pytest.mark.parametrize("folder", ["déjà vu", "odd [1]/deep"])
def test_paths_with_spaces_brackets_and_accents(project, folder):
    project.write(BOTH_KINDS, f"{folder}/test_ça va.py")
    project.write("assert in_controller()", f"{folder}/test_neighbour.py")
    project.run_all(None).assert_outcomes(passed=6)


def test_asserts_show_values_in_files_of_any_name(project):
    for name in ("first.py", "second.py"):
        project.write("@pytest.mark.mp(nprocs=1)\ndef test_a(mp_rank): assert mp_rank == 5", name)
    result = project.run_all(None, "first.py", "second.py")
    result.stdout.fnmatch_lines(["FAILED * - rank 0: assert 0 == 5"] * 6)


INI = "mp_start_methods = all\nmp_nprocs = 3\nmp_shared_fixtures = narrow, other\nmp_per_rank_fixtures = wide"
TOML = """
mp_start_methods = ["all"]
mp_nprocs = 3
mp_shared_fixtures = ["narrow"]
mp_per_rank_fixtures = "wide"
"""
needs_9 = pytest.mark.skipif(pytest.version_tuple < (9,), reason="the native table came with pytest 9")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", f"[pytest]\n{INI}"),
        ("tox.ini", f"[pytest]\n{INI}"),
        ("pyproject.toml", f"[tool.pytest.ini_options]\n{TOML}"),
        pytest.param("pyproject.toml", f"[tool.pytest]\n{TOML}", marks=needs_9),
    ],
    ids=["ini", "tox", "ini_options", "native"],
)
@pytest.mark.thorough
def test_settings_in_every_kind_of_file(project, name, text):
    project.write(text, name)
    project.run("""
        @pytest.fixture
        def narrow(): return in_controller()
        @pytest.fixture(scope="session")
        def wide(): return in_controller()

        @pytest.mark.mp
        def test_a(narrow, wide):
            assert (narrow, wide, os.environ["MP_WORLD_SIZE"]) == (True, False, "3")
    """).assert_outcomes(passed=3)
