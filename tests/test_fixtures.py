"""Where the fixtures of a rank test run."""

import pytest

import pytest_mpharness as mph


def test_wider_scopes_run_once_in_the_controller(project):
    project.run_all("""
        @pytest.fixture(scope="session")
        def cache(pytestconfig):  # the name of one of pytest's own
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


def test_pytests_own_fixtures(project):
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
    assert len(set(project.read("notes").split())) == 3  # one folder for both ranks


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
    result.stdout.fnmatch_lines(["rank 0: stopped before the body's end, since a peer's teardown failed"])


def test_a_missing_fixture(project):
    result = project.run("@pytest.mark.mp(nprocs=1)\ndef test_a(nosuch): pass")
    result.stdout.fnmatch_lines(["ERROR * - rank 0: fixture 'nosuch' not found"])


def test_failed_and_stopped_ranks_tear_down(project):
    project.run_all("""
        @pytest.fixture
        def resource(mp_rank, tmp_path):
            yield tmp_path / "fifo"
            note(mp_rank)

        @pytest.mark.mp(kill_after=PATIENCE)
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


def test_a_shared_fixture_gives_all_ranks_one_queue_and_one_lock(project):
    project.run_all("""
        @pytest.fixture
        def needed_by_both():
            return os.getpid()

        @pytest.fixture
        def needed_by_the_controller():
            assert in_controller()

        @mph.shared
        @pytest.fixture
        def meeting(mp_context, needed_by_both, needed_by_the_controller):
            assert needed_by_both == os.getpid()
            queue = mp_context.SimpleQueue()
            yield queue, mp_context.Barrier(2)
            note(sorted([queue.get(), queue.get()]))

        @pytest.mark.mp
        def test_a(mp_rank, meeting, needed_by_both):
            assert needed_by_both == os.getpid()
            queue, barrier = meeting
            barrier.wait()
            queue.put(mp_rank)
    """).assert_outcomes(passed=3)
    assert project.read("notes").splitlines() == ["[0, 1]"] * 3


def test_a_shared_fixture_launches_with_no_expectation_of_the_tests(project):
    project.run("""
        @mph.shared
        @pytest.fixture
        def squares(mp_context):
            return mp_context.start_processes(lambda rank: rank**2).results

        @pytest.mark.mp(expect=mph.Exits(1), driver=False)
        def test_a(squares):
            sys.exit(sum(squares))
    """).assert_outcomes(passed=1)


def test_a_per_rank_fixture_takes_along_those_that_need_it(project):
    project.run_all("""
        @mph.per_rank
        @pytest.fixture(scope="session")
        def engine():
            yield os.getpid(), threading.Lock()
            note("controller" if in_controller() else "rank")

        @pytest.fixture(scope="module")
        def connection(engine):
            return engine

        def test_plain(connection): pass

        @pytest.mark.mp
        def test_a(connection):
            assert connection[0] == os.getpid()
    """).assert_outcomes(passed=4)
    assert project.read("notes").split() == ["rank"] * 6 + ["controller"]


SIDES = """
    @pytest.fixture
    def narrow(): return in_controller()
    @pytest.fixture(scope="session")
    def wide(): return in_controller()
    @mph.per_rank
    @pytest.fixture
    def decorated(): return in_controller()

    @pytest.mark.mp(nprocs=1, {})
    def test_a(narrow, wide, decorated):
        note((narrow, wide, decorated))
"""


@pytest.mark.parametrize(
    ("marker", "ini", "in_controller"),
    [
        ("", "", (False, True, False)),
        ("shared=['narrow'], per_rank=['wide']", "", (True, False, False)),
        ("shared='narrow, decorated'", "", (True, True, True)),
        ("", "mp_shared_fixtures = narrow decorated\nmp_per_rank_fixtures =\n  wide", (True, False, False)),
        ("per_rank=['narrow']", "mp_shared_fixtures = narrow", (False, True, False)),
        ("shared=[]", "mp_shared_fixtures = narrow\nmp_per_rank_fixtures = wide", (False, False, False)),
    ],
)
def test_the_marker_outranks_a_decorator_and_that_the_ini_file(project, marker, ini, in_controller):
    project.write(f"[pytest]\n{ini}", "pytest.ini")
    project.run_all(SIDES.format(marker)).assert_outcomes(passed=3)
    assert project.read("notes").splitlines() == [str(in_controller)] * 3


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ("shared=['narow']", "*shared lists 'narow', which is no fixture. Did you mean 'narrow'?"),
        ("shared=[narrow]", "*shared=*: give a list of fixture names, as text."),
        ("shared=['wide'], per_rank=['wide']", "*fixture 'wide' is listed as shared and as per rank*"),
        ("perrank=['wide']", "*unknown option perrank=*Did you mean 'per_rank'?"),
    ],
)
def test_a_wrong_list_on_the_marker(project, marker, message):
    result = project.run(SIDES.format(marker))
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([message])


def test_a_wrong_list_in_the_ini_file(project):
    result = project.run(SIDES.format(""), "-o", "mp_shared_fixtures=narow of_another_folder")
    result.assert_outcomes(passed=1, warnings=1)
    result.stdout.fnmatch_lines(["*mp_shared_fixtures lists 'narow', * Did you mean 'narrow'?"])
    result = project.run(None, "-o", "mp_shared_fixtures=wide", "-o", "mp_per_rank_fixtures=wide")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*fixture 'wide' is listed as shared and as per rank*"])


def test_the_decorators_refuse_what_they_cannot_mean():
    with pytest.raises(TypeError, match="both @shared and @per_rank"):
        mph.shared(mph.per_rank(pytest.fixture(lambda: None)))
    with pytest.raises(TypeError, match="takes no arguments"):
        mph.shared("lock")


def test_a_shared_fixture_cannot_need_a_per_rank_one(project):
    result = project.run("""
        @mph.per_rank
        @pytest.fixture
        def device(): pass
        @pytest.fixture
        def model(device): pass
        @mph.shared
        @pytest.fixture
        def weights(model): pass
        @mph.shared
        @pytest.fixture
        def shard(mp_rank): pass

        @pytest.mark.mp
        def test_a(weights): pass
        @pytest.mark.mp
        def test_b(shard): pass
    """)
    result.assert_outcomes(errors=2)
    result.stdout.fnmatch_lines(
        ["fixture 'weights' * is shared, * needs 'device', *", "*'shard' * needs 'mp_rank'*"]
    )


def test_overridden_fixtures_keep_their_own_places(project):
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


def test_getfixturevalue_finds_each_fixture_in_its_place(project):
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


def test_getfixturevalue_brings_a_pipe_and_a_fixtures_bad_end(project, method):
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


def test_xunit_set_up_runs_in_each_rank(project):
    project.run_all("""
        pytestmark = pytest.mark.mp
        done = []

        def setup_module(): done.append("module")
        def teardown_module(): note("module")
        def setup_function(): done.append("function")

        def test_a(): assert done == ["module", "function"]

        class TestPlain:
            @classmethod
            def setup_class(cls): done.append("class")
            def setup_method(self): done.append("method")
            def test_b(self): assert done == ["module", "class", "method"]

        @pytest.fixture(scope="session")
        def wide(): return in_controller()

        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.pid = os.getpid()
            @pytest.fixture(autouse=True)
            def inject(self, wide, tmp_path): self.wide = wide
            def test_c(self): self.assertEqual((self.pid, self.wide), (os.getpid(), True))
    """).assert_outcomes(passed=7)
    assert project.read("notes").split() == ["module"] * 18


def test_an_error_in_the_controllers_fixture_starts_no_rank(project):
    result = project.run("""
        @pytest.fixture(scope="module")
        def broken(): 1 / 0

        @pytest.mark.mp
        def test_a(broken): note("ran")
    """)
    result.assert_outcomes(errors=1)
    assert not (project.path / "notes").exists()


def test_paths_that_differ_by_default_are_warned_of(project):
    result = project.run_all("""
        import tempfile

        class FileLock:
            def __init__(self, path):
                self._context = threading.local()
                self._context.path = str(path / "not yet" / "file")

        @pytest.fixture
        def folder(tmp_path): return tempfile.mkdtemp(dir=tmp_path)
        @pytest.fixture
        def passed_on(folder): return os.path.join(folder, "file")
        @pytest.fixture
        def lock(tmp_path): return FileLock(tmp_path / str(os.getpid()))

        @pytest.mark.mp
        def test_a(passed_on, lock): pass

        @mph.per_rank
        @pytest.fixture
        def meant(tmp_path): return tempfile.mkdtemp(dir=tmp_path)
        @pytest.fixture
        def by_rank(tmp_path, mp_rank): return tmp_path / str(mp_rank)
        @pytest.fixture
        def same(tmp_path): return tmp_path / "lock"
        @pytest.fixture
        def route(): return f"/users/{os.getpid()}"

        @pytest.mark.mp
        def test_quiet(meant, by_rank, same, route): pass
    """)
    result.assert_outcomes(passed=6, warnings=6)
    advice = "different paths: /* in rank 0, /* in rank 1. Put @*.shared * @*.per_rank*"
    result.stdout.fnmatch_lines([f"*fixture 'folder' *{advice}", f"*fixture 'lock' *{advice}"] * 3)


SHOWN = """
    @pytest.fixture(scope="session")
    def server(): pass

    @pytest.fixture
    def client(server):
        note("set up")

    @pytest.mark.mp
    def test_a(client, capfd):
        assert capfd.readouterr().out == ""
        note("body")
"""


def test_setup_show_tells_where_each_fixture_runs(project, method):
    result = project.run(SHOWN, "--setup-show", f"--mp-start-methods={method}")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        [
            "SETUP    S server [[]controller]",
            "        SETUP    F client (fixtures used: server) [[]ranks 0-1]",
            "        SETUP    F capfd [[]ranks 0-1]",
            "        test_it.py::test_a*",
            "        TEARDOWN F capfd [[]ranks 0-1]",
            "        TEARDOWN F client [[]ranks 0-1]",
            "TEARDOWN S server",
        ],
        consecutive=True,
    )


def test_setup_only_runs_no_body_and_setup_plan_no_fixture(project):
    project.run_all(SHOWN, "--setup-only").stdout.fnmatch_lines(["*SETUP    F client * [[]ranks 0-1]"] * 3)
    project.run_all(SHOWN, "--setup-plan").stdout.fnmatch_lines(["*SETUP    F client * [[]each rank]"] * 3)
    assert project.read("notes").splitlines() == ["set up"] * 6


def test_the_search_for_paths_touches_no_mock_and_no_lazy_object(project):
    project.run("""
        from unittest import mock

        class Lazy:
            @property
            def __dict__(self): raise RuntimeError("woken")

        @pytest.fixture
        def exists():
            with mock.patch("os.path.exists") as exists, mock.patch("os.stat") as stat:
                yield exists, stat

        @pytest.fixture
        def values(exists): return "/etc/app.conf", Lazy(), mock.MagicMock()

        @pytest.mark.mp
        def test_a(exists, values):
            assert [each.mock_calls for each in (*exists, values[2])] == [[]] * 3
    """).assert_outcomes(passed=1)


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


def test_a_fork_rank_runs_no_class_cleanup_of_the_controllers(project):
    project.run("""
        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.addClassCleanup(note, os.getpid())
            def test_a(self): pass
            @pytest.mark.mp(start_method="fork")
            def test_b(self): pass
    """).assert_outcomes(passed=2)
    pids = project.read("notes").split()
    assert len(pids) == len(set(pids)) == 3


def test_setup_only_tells_of_a_fixture_that_hangs(project):
    source = """
        @pytest.fixture
        def stuck(): block()

        @pytest.mark.mp(timeout=0.2)
        def test_a(stuck): pass
    """
    project.run(source, "--setup-only").assert_outcomes(errors=1)


def test_a_fixtures_error_is_an_error_in_any_case_of_a_test_case(project):
    result = project.run_all("""
        @pytest.mark.mp
        class Late(unittest.TestCase):
            @classmethod
            def tearDownClass(cls): raise KeyError("late")
            def test_a(self): pass

        @pytest.mark.mp
        class Early(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def second_case(self, mp_start_method): assert mp_start_method == "fork", "early"
            def test_b(self): pass
    """)
    result.assert_outcomes(passed=1, errors=2)
    result.stdout.fnmatch_lines(
        ["*ERROR at teardown of Late*", "*ERROR at setup of Early*", "start_method=spawn*"]
    )
    result.stdout.fnmatch_lines(
        ["ERROR * - ranks 0-1: KeyError: 'late'", "ERROR * - rank*: AssertionError: early"]
    )


def test_a_rank_that_is_stopped_as_it_sets_up_has_no_teardown_error(project):
    conftest = """
        def pytest_configure():
            if os.environ.get("MP_RANK") == "1":  # it goes on into its set-up once the stop has come
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN + 5])

        def pytest_mp_rank_start(rank):
            if rank == 1:
                signal.pthread_sigmask(signal.SIG_SETMASK, [])
                block()
    """
    project.write(conftest, "conftest.py")
    project.run("""
        @pytest.mark.mp(start_method="spawn", kill_after=PATIENCE)
        class Case(unittest.TestCase):
            def test_a(self): self.fail()
    """).assert_outcomes(failed=1)


def test_the_environment_of_the_launch_outlasts_the_ranks_imports(project):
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


def test_a_mark_that_a_shared_fixture_adds_holds_in_the_ranks(project):
    project.run_all("""
        @mph.shared
        @pytest.fixture
        def known(request): request.applymarker(pytest.mark.xfail(raises=KeyError))

        @pytest.mark.mp
        def test_a(known): {}[1]
    """).assert_outcomes(xfailed=3)
