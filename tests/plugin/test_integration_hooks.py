"""Tests for the hooks that let any plugin work with ranks, and for pytest's own hooks in rank tests."""

import pytest


def test_a_plugin_places_a_fixture_and_builds_its_value_in_each_rank(project):
    project.write(
        """
        import functools

        @pytest.fixture
        def handle(): return threading.Lock(), os.getpid()

        @pytest.fixture(scope="session")
        def tool(): return os.getpid()

        def rebuild(owner, request):
            request.addfinalizer(lambda: note("closed"))
            return owner, os.getpid()

        def pytest_mp_fixture_side(fixturedef):
            return {"handle": "shared", "tool": "both"}.get(fixturedef.argname)

        def pytest_mp_fixture_value(fixturedef, value):
            return functools.partial(rebuild, value[1]) if fixturedef.argname == "handle" else None
        """,
        "conftest.py",
    )
    source = """
        @pytest.mark.mp
        def test_a(handle, tool, mp_world):
            mp_world.assert_same(handle[0])
            assert handle[0] != handle[1] == tool == os.getpid()

        @pytest.mark.mp(per_rank=["handle"])
        def test_the_user_comes_first(handle):
            assert handle[1] == os.getpid()
    """
    project.run_all(source).assert_outcomes(passed=6)
    assert project.read("notes").split() == ["closed"] * 6


def test_a_plugin_prepares_every_kind_of_rank(project):
    project.write("STATE = None\ndef set_state(value):\n    global STATE\n    STATE = value", "library.py")
    project.write(
        """
        import functools, library

        def pytest_mp_prepare_rank(item, is_rank_test):
            return functools.partial(library.set_state, (item.originalname, is_rank_test))
        """,
        "conftest.py",
    )
    source = """
        import library

        def state(rank=0): return library.STATE

        def nested(rank): return mph.start_processes(state).results[0]

        @pytest.mark.mp
        def test_ranks(): assert state() == ("test_ranks", True)

        def test_driver(mp_context):
            expected = ("test_driver", False)
            assert mp_context.start_processes(state).results == [expected] * 2
            assert mp_context.start_processes(nested, nprocs=1).results == [expected]
            with mp_context.Pool(1) as pool, mp_context.executor(1) as executor:
                assert pool.apply(state) == executor.submit(state).result() == expected
    """
    project.run_all(source).assert_outcomes(passed=6)


def test_data_that_ranks_collect_is_merged_in_the_controller(project):
    project.write(
        """
        def pytest_mp_collect_rank_data(item, rank):
            return {"mine": threading.Lock() if "unpicklable" in item.name else rank * 10}

        def pytest_mp_merge_rank_data(item, data, nprocs):
            print(item.originalname, data, nprocs, in_controller())
            if "rejected" in item.name:
                pytest.fail("not good enough")
        """,
        "conftest.py",
    )
    result = project.run("""
        pytestmark = pytest.mark.mp

        def test_passes(): pass
        def test_rejected(): pass
        def test_unpicklable(): pass

        @pytest.mark.mp(expect={1: mph.Killed("SIGKILL")})
        def test_crashes(mp_rank): mp_rank and die_of(signal.SIGKILL)
    """)
    result.assert_outcomes(passed=3, failed=1, errors=1)
    result.stdout.fnmatch_lines_random(
        [
            "test_passes {'mine': {0: 0, 1: 10}} 2 True",
            "test_crashes {'mine': {0: 0}} 2 True",
            "FAILED*test_rejected*not good enough",
            "ERROR*test_unpicklable*'mine' of the hook pytest_mp_collect_rank_data cannot be pickled*",
        ]
    )


HOOKS = {
    "wrapper": ("wrapper=True", "report = yield", "return report"),
    "old style": ("hookwrapper=True", "report = (yield).get_result()", "pass"),
}


@pytest.mark.parametrize("style", HOOKS)
def test_a_report_hook_sees_the_values_of_fixtures(project, style):
    option, first, last = HOOKS[style]
    project.write(
        f"""
        @pytest.hookimpl({option})
        def pytest_runtest_makereport(item, call):
            {first}
            if report.when == "call" and report.failed:
                page = item.funcargs["request"].getfixturevalue("page")
                report.sections.append(("screenshot", "title is " + item.funcargs["page"]["title"]))
                report.shots = [page["title"]]
            {last}

        def pytest_runtest_logreport(report):
            if report.failed:
                note(getattr(report, "shots", None))
        """,
        "conftest.py",
    )
    source = """
        @pytest.fixture
        def page(request): return {"title": "home"}

        @pytest.mark.mp(nprocs=1)
        def test_fails(page): assert False

        @pytest.mark.mp(start_method="fork")
        def test_crashes(page): die_of(signal.SIGKILL)
    """
    result = project.run_all(source)
    result.assert_outcomes(failed=4)
    result.stdout.fnmatch_lines(["*- screenshot rank 0 -*", "title is home"] * 3)
    assert project.read("notes").split() == ["['home']"] * 3 + ["None"]
    result.stdout.no_fnmatch_line("*= mpharness =*")


def test_a_report_hook_that_fails_in_the_controller_alone_gets_a_note(project):
    project.write(
        """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(item, call):
            report = yield
            if call.when == "call":
                report.sections.append(("driver", item.driver))
            return report

        @pytest.fixture(autouse=True)
        def driver(request): request.node.driver = "chromium"
        """,
        "conftest.py",
    )
    result = project.run("@pytest.mark.mp\ndef test_a(): pass")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["- pytest_runtest_makereport in conftest raised AttributeError*"])


@pytest.mark.parametrize("flags", [["-ppytest_randomly"], ["-pxdist.plugin", "-n2"]], ids=["alone", "xdist"])
def test_set_up_guarded_by_a_workerinput_check_runs_once(project, flags):
    project.write(
        """
        def pytest_configure(config):
            if hasattr(config, "workerinput"):
                config.folder = config.workerinput["folder"]
            else:
                note("set up")
                config.folder = "made once"

        @pytest.hookimpl(optionalhook=True)
        def pytest_configure_node(node):
            node.workerinput["folder"] = node.config.folder
        """,
        "conftest.py",
    )
    source = "@pytest.mark.mp\ndef test_a(pytestconfig): assert pytestconfig.folder == 'made once'"
    project.run_all(source, *flags).assert_outcomes(passed=3)
    assert project.read("notes") == "set up\n"


RENAMES = {
    "an import": "del _pytest.debugging.PdbInvoke",
    "an attribute": "del _pytest.fixtures.FuncFixtureInfo.initialnames",
}


@pytest.mark.parametrize("gone", RENAMES)
def test_a_change_in_pytests_private_api_does_not_break_plain_tests(project, gone):
    project.pytester.makepyfile(
        newer_pytest=f"""
        import _pytest.debugging, _pytest.fixtures

        {"" if gone == "an import" else "def pytest_collection_finish(): "}{RENAMES[gone]}
        """
    )
    source = """
        @pytest.fixture(scope="session", autouse=True)
        def wide():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(os, "getlogin", None)
                yield

        @pytest.mark.mp
        def test_ours(): pass

        def test_plain(): pass
    """
    result = project.run(source, "-pnewer_pytest")
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(
        [f"pytest-mpharness cannot run this test with pytest {pytest.__version__}, *"]
    )
