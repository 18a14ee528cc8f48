"""Tests for where the fixtures of a rank test run, and how their values and errors are passed on."""

import pytest


def test_wider_scopes_run_once_in_the_controller(project):
    project.run_all("""
        @pytest.fixture(scope="session")
        def cache(pytestconfig):  # pytest has a built-in fixture of this name.
            note("up")
            yield {"pid": os.getpid()}
            note("down")

        @pytest.fixture(scope="module", autouse=True)
        def never_sent():
            return threading.Lock()

        @pytest.fixture
        def client(cache):
            return cache["pid"], os.getpid()

        @pytest.fixture(scope="session")
        def own(mp_rank):
            return os.getpid()

        def test_before(cache): pass

        @pytest.mark.mp
        def test_a(client, own):
            assert client[0] != client[1] == own == os.getpid()

        def test_after(cache):
            assert cache == {"pid": os.getpid()}
    """).assert_outcomes(passed=5)
    assert project.read("notes").split() == ["up", "down"]


def test_builtin_fixtures_work_in_ranks(project):
    project.run_all("""
        import logging

        @pytest.mark.mp
        def test_a(monkeypatch, capsys, caplog, tmp_path):
            monkeypatch.setattr(os, "getlogin", lambda: "patched")
            print(os.getlogin())
            logging.warning("noted")
            assert capsys.readouterr().out == "patched\\n" and "noted" in caplog.text
            note(tmp_path)
    """).assert_outcomes(passed=3)
    assert len(set(project.read("notes").split())) == 3  # Both ranks of a test get the same folder.


def test_a_fixtures_error_is_an_error_that_names_its_rank(project):
    result = project.run_all("""
        @pytest.fixture
        def early(mp_rank):
            assert mp_rank == 0, "early"

        @pytest.fixture
        def late(mp_rank):
            yield
            assert mp_rank == 0, "late"

        @pytest.mark.mp
        def test_setup(early): block()
        @pytest.mark.mp
        def test_teardown(late): pass
    """)
    result.assert_outcomes(passed=3, errors=6)
    result.stdout.fnmatch_lines(["ERROR * - rank 1: AssertionError: early", "ERROR * - rank 1: *: late"])


def test_a_teardown_error_leaves_no_peer_waiting(project):
    result = project.run("""
        @pytest.fixture
        def late(mp_rank):
            yield
            assert mp_rank == 0

        @pytest.mark.mp(timeout=None)
        def test_a(late, mp_rank):
            mp_rank or block()
    """)
    result.assert_outcomes(failed=1, errors=1)
    result.stdout.fnmatch_lines(["rank 0: stopped during the test, because another rank's teardown failed"])


def test_a_missing_fixture(project):
    result = project.run("@pytest.mark.mp(nprocs=1)\ndef test_a(nosuch): pass")
    result.stdout.fnmatch_lines(["ERROR * - rank 0: fixture 'nosuch' not found"])


def test_failed_and_stopped_ranks_tear_down(project):
    project.run_all("""
        @pytest.fixture
        def resource(mp_rank, tmp_path):
            yield tmp_path / "fifo"
            note(mp_rank)

        @pytest.mark.mp(kill_after=WAIT_TIMEOUT)
        def test_a(mp_rank, resource):
            import contextlib

            with contextlib.suppress(FileExistsError):
                os.mkfifo(resource)
            open(resource, "w" if mp_rank else "r").close()
            assert mp_rank == 0
            block()
    """).assert_outcomes(failed=3)
    assert sorted(project.read("notes").split()) == ["0"] * 3 + ["1"] * 3


def test_a_value_that_cannot_be_sent_names_its_fixture(project):
    result = project.run_all("""
        @pytest.fixture(scope="session")
        def engine():
            return threading.Lock()

        @pytest.mark.mp
        def test_a(engine): pass
    """)
    result.assert_outcomes(passed=1, errors=2)
    result.stdout.fnmatch_lines(
        [
            "fixture 'engine' (session scope, test_it.py:*) cannot be sent to spawn ranks*",
            "Put @pytest_mpharness.per_rank above it*",
        ]
    )


@pytest.mark.thorough
def test_the_order_of_marked_and_plain_tests_does_not_matter(project):
    project.write("""
        @pytest.fixture(scope="session")
        def server():
            note("up")
            yield os.getpid()
            note("down")

        def test_plain(server): assert server == os.getpid()
        @pytest.mark.mp
        def test_marked(server): assert server != os.getpid()
        @pytest.mark.mp
        def test_dynamic(request): assert request.getfixturevalue("server") != os.getpid()
    """)
    for order in ("marked plain dynamic", "dynamic plain marked", "plain dynamic marked"):
        project.run_all(None, *(f"test_it.py::test_{name}" for name in order.split())).assert_outcomes(
            passed=7
        )
    assert project.read("notes").split() == ["up", "down"] * 3


def test_overridden_fixtures_keep_their_own_placement(project):
    project.write(
        """
        @pytest.fixture(scope="session")
        def secret(): return threading.Lock()

        @pytest.fixture(scope="session")
        def url(secret):
            note("up")
            return [in_controller()]
        """,
        "conftest.py",
    )
    project.run_all("""
        @pytest.fixture
        def url(url): return [*url, in_controller()]

        @pytest.fixture
        def tmp_path(tmp_path, mp_rank): return tmp_path / str(mp_rank)

        @pytest.mark.mp
        def test_a(url, tmp_path):
            assert url == [True, False]
            tmp_path.mkdir()

        class TestInner:
            @pytest.fixture
            def detour(self, url): return url
            @mph.shared
            @pytest.fixture
            def url(self, detour): return [*detour, in_controller()]

            @pytest.mark.mp
            def test_b(self, url): assert url == [True, True, True]
    """).assert_outcomes(passed=6)
    assert project.read("notes").split() == ["up"]


def test_parametrised_and_indirect_fixtures(project):
    project.run_all("""
        @pytest.fixture(scope="module", params=["a", "b"])
        def wide(request):
            note(request.param)
            return request.param, in_controller()

        @pytest.fixture
        def narrow(request):
            return request.param * 2, in_controller()

        @pytest.mark.mp
        @pytest.mark.parametrize("narrow", [21], indirect=True)
        def test_a(request, wide, narrow):
            assert wide == (request.node.callspec.params["wide"], True) and narrow == (42, False)
    """).assert_outcomes(passed=6)
    assert project.read("notes").split() == ["a", "b"]


def test_an_error_in_the_controllers_fixture_starts_no_rank(project):
    result = project.run("""
        @pytest.fixture(scope="module")
        def broken(): 1 / 0

        @pytest.mark.mp
        def test_a(broken): note("ran")
    """)
    result.assert_outcomes(errors=1)
    assert not (project.path / "notes").exists()


def test_the_controller_resolves_fixtures_as_pytest_does(project):
    conftest = """
        @pytest.fixture(scope="session")
        def app(): return ["app"]
        @pytest.fixture(scope="session")
        def db(app): return [*app, "db"]
    """
    project.write(conftest, "conftest.py")
    project.run_all("""
        @pytest.fixture(scope="session")
        def app(db): return [*db, "wrapper"]

        @pytest.mark.mp
        def test_override_by_a_detour(app, db): assert app == ["app", "db", "wrapper"]

        @pytest.fixture(scope="module", params=[float("nan")])
        def state():
            yield (state := ["up"])
            state.clear()
        @pytest.fixture(scope="module")
        def user(state): pass

        @pytest.mark.mp
        def test_a_parameter_unequal_to_itself(state, user): assert state == ["up"]
    """).assert_outcomes(passed=6)


def test_the_launch_environment_overrides_variables_set_by_imports(project):
    project.run_all("""
        os.environ.update(URL="import", GIVEN="import", GONE="import")

        @pytest.fixture(scope="module")
        def database():
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("URL", "fixture")
                patch.delenv("GONE")
                yield

        @pytest.fixture(scope="class")
        def late():
            with pytest.MonkeyPatch.context() as patch:
                yield patch.setenv("LATE", "fixture")

        def seen(rank): return [os.environ.get(name) for name in ("URL", "GIVEN", "GONE")]

        pytestmark = pytest.mark.mp(env={"GIVEN": "marker"})

        def test_ranks(database, request):
            assert seen(0) == ["fixture", "marker", None]
            request.getfixturevalue("late")
            assert os.environ["LATE"] == "fixture"

        def test_driver(database, mp_context):
            assert mp_context.start_processes(seen).results[0] == ["fixture", "marker", None]
    """).assert_outcomes(passed=6)


def test_the_error_for_a_fork_lock_does_not_advise_one_lock_in_each_rank(project):
    result = project.run("""
        import multiprocessing

        @pytest.fixture(scope="module", params=["Lock", "Queue", "Value"])
        def lock(request):
            make = getattr(multiprocessing.get_context("fork"), request.param)
            return make("i") if request.param == "Value" else make()

        @pytest.mark.mp
        def test_a(lock): pass
    """)
    result.assert_outcomes(errors=3)
    result.stdout.fnmatch_lines(
        ["fixture 'lock' *: it holds a lock of the fork start method.", "Make it with *"] * 3
    )
    result.stdout.no_fnmatch_line("*per_rank*")
