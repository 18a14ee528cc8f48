"""Tests that the patches, assignments and resource limits of the controller's fixtures reach the ranks."""

import sys

import pytest

APP = """
    URL = DATABASE = "production"
    SETTINGS = {"mode": "live", "mail": {"host": "real"}}
    CLIENT = None

    def charge(amount=1):
        note("charged")
        return "real"

    class Gateway:
        def send(self): return charge()

        @staticmethod
        def name(): return "real"

    gateway = Gateway()
"""
FRESH_INTERPRETERS = "--mp-start-methods=spawn,forkserver"


@pytest.fixture(autouse=True)
def app(project):
    project.write(APP, "app.py")
    yield
    assert not (project.path / "notes").exists(), "the real function was reached"


def notes_in(result):
    return [line for line in result.outlines if line.startswith("- ")]


def test_every_kind_of_patch_reaches_the_ranks(project):
    source = """
        import app, functools, types
        from unittest import mock

        ADDRESS = None

        @pytest.fixture(scope="session", autouse=True)
        def patches(session_mocker):
            global ADDRESS
            ADDRESS, app.DATABASE = ("localhost", 1), "scratch"
            import late
            late.NAME = "assigned"

            @functools.wraps(app.charge)
            def named_like_the_original(amount=1):
                return "fake"

            real_name = app.Gateway.name
            fake_module = types.ModuleType("colorsys")
            fake_module.FAKE = True
            session_mocker.patch("app.URL", "local")
            session_mocker.patch.object(app.gateway, "send", lambda: "mocked")
            session_mocker.patch.dict(app.SETTINGS["mail"], port=1, clear=True)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(app, "charge", named_like_the_original)
                patch.setattr(app.Gateway, "name", staticmethod(lambda: "not " + real_name()))
                patch.setitem(app.SETTINGS, "mode", "test")
                patch.setitem(sys.modules, "colorsys", fake_module)
                patch.delattr(app, "CLIENT")
                yield

        def check():
            import colorsys, late
            assert (app.URL, app.DATABASE, late.NAME) == ("local", "scratch", "assigned")
            assert ADDRESS == ("localhost", 1)
            assert app.SETTINGS == {"mode": "test", "mail": {"port": 1}}
            assert (app.charge(), app.gateway.send(), app.Gateway.name()) == ("fake", "mocked", "not real")
            assert colorsys.FAKE and not hasattr(app, "CLIENT")

        def test_plain_comes_first(): check()

        @pytest.mark.mp
        def test_ranks(): check()
    """
    project.write("NAME = 'imported'", "late.py")
    result = project.run_all(source, "-ppytest_mock", "-Werror")
    result.assert_outcomes(passed=4)
    assert notes_in(result) == []


def test_a_patch_shares_its_state_with_the_fixtures_value_and_its_module(project):
    project.write(
        """
        import app
        CALLS = []

        @pytest.fixture(scope="module")
        def amounts():
            amounts = []
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(app, "charge", lambda amount: (amounts.append(amount), CALLS.append(amount)))
                yield amounts

        @pytest.fixture
        def calls(): return CALLS
        """,
        "conftest.py",
    )
    source = """
        import app

        @pytest.mark.mp
        def test_a(amounts, calls):
            app.charge(5)
            assert amounts == calls == [5]
    """
    project.run_all(source).assert_outcomes(passed=3)


@pytest.mark.parametrize("reuse", [False, True])
def test_patches_apply_only_while_their_fixtures_are_set_up(project, reuse, method):
    source = f"""
        import app
        from unittest import mock
        pytestmark = pytest.mark.mp(nprocs=1, reuse={reuse})

        def patching(url, umask):
            def fixture():
                old = os.umask(umask)
                with mock.patch("app.URL", url):
                    yield
                os.umask(old)
            return pytest.fixture(scope="class", name=url)(fixture)

        first, second, late = patching("first", 0o071), patching("second", 0o072), patching("late", 0o073)
        os.umask(0o022)

        def state():
            print("pid", os.getpid())
            return app.URL, umask()

        def umask():
            with open("/proc/self/status") as file:
                return int(file.read().partition("Umask:")[2].split()[0], 8)

        class TestFirst:
            def test_a(self, first): assert state() == ("first", 0o071)

        def test_gone(): assert state() == ("production", 0o022)

        class TestSecond:
            def test_a(self, second): assert state() == ("second", 0o072)

        class TestAskedFor:
            def test_a(self, request, monkeypatch):
                monkeypatch.setattr(app, "URL", "own")
                request.getfixturevalue("late")
                assert state() == ("late", 0o073)

            def test_b(self): assert state() == ("late", 0o073)

        def test_gone_again(): assert state() == ("production", 0o022)
    """
    result = project.run(source, f"--mp-start-methods={method}")
    result.assert_outcomes(passed=6)
    assert len({line for line in result.outlines if line.startswith("pid ")}) == (1 if reuse else 6)


UNPICKLABLE = """
        import app
        from unittest import mock

        @pytest.fixture(scope="module", autouse=True)
        def fake_bank():
            lock = threading.Lock()
            with (
                mock.patch("app.charge", lambda: lock.locked()),
                mock.patch("app.Gateway.name"),
                mock.patch("app.CLIENT", lock),
            ):
                yield
"""


def test_any_use_of_a_tripwire_fails_the_test(project):
    source = f"""{UNPICKLABLE}
        import contextlib

        def in_a_thread():
            thread = threading.Thread(target=app.charge)
            thread.start()
            thread.join()

        def in_a_child():
            if (pid := os.fork()) == 0:
                try: app.charge()
                finally: os._exit(0)
            os.waitpid(pid, 0)

        USES = {{
            "call": lambda: app.charge(),
            "method": lambda: app.gateway.name(),
            "attribute": lambda: app.CLIENT.locked,
            "truth": lambda: bool(app.CLIENT),
            "raises": lambda: pytest.raises(ValueError, app.charge),
            "thread": in_a_thread,
            "child": in_a_child,
        }}

        @pytest.mark.mp(nprocs=1)
        @pytest.mark.xfail(reason="no mark covers it")
        @pytest.mark.parametrize("use", USES)
        def test_swallowed(use):
            with contextlib.suppress(BaseException):
                USES[use]()

        @pytest.mark.mp(nprocs=1)
        def test_finalizer(request):
            request.addfinalizer(app.charge)

        @pytest.mark.mp(expect=mph.Exits(3))
        def test_before_an_expected_exit():
            try: app.charge()
            finally: os._exit(3)

        @pytest.mark.mp
        def test_untouched():
            assert app.URL == "production"
    """
    result = project.run(source, "-Wignore")
    result.assert_outcomes(failed=9, errors=1, passed=1)
    result.stdout.fnmatch_lines(["FAILED*the test used app.*"] * 9)


def test_the_report_of_a_tripwire_and_its_advice(project):
    source = f"""{UNPICKLABLE}
        @pytest.mark.mp
        def test_a():
            assert app.charge() is False

        @pytest.mark.mp(per_rank=["fake_bank"])
        def test_as_advised():
            assert app.charge() is False
    """
    result = project.run_all(source)
    result.assert_outcomes(failed=2, passed=4)  # A forked rank inherits the patch.
    result.stdout.fnmatch_lines(
        [
            ">*assert app.charge() is False",
            "E*the test used app.charge, which fixture 'fake_bank' (module scope, test_it.py:*) has patched "
            "in the controller alone.",
            "E*The patch cannot be sent to spawn ranks: cannot pickle '_thread.lock' object*",
            "E*Put @pytest_mpharness.per_rank above it, so that each rank makes its own patch.",
        ]
    )


def test_pytest_and_the_harness_set_off_no_tripwire(project):
    source = """
        import contextlib, importlib, logging
        from unittest import mock

        TARGETS = "time.time time.perf_counter os.getcwd os.stat os.getpid os.path.exists builtins.open"

        @pytest.fixture(scope="module", autouse=True)
        def spies():
            lock = threading.Lock()
            with contextlib.ExitStack() as stack:
                for target in TARGETS.split():
                    module, _, name = target.rpartition(".")
                    real = getattr(importlib.import_module(module), name)
                    spy = lambda *args, real=real, **kwargs: lock and real(*args, **kwargs)
                    stack.enter_context(mock.patch(target, spy))
                yield

        @pytest.mark.mp
        def test_passes(mp_world, tmp_path, capsys, monkeypatch):
            assert mp_world.all_reduce(1) == 2

        @pytest.mark.mp
        def test_fails():
            assert 1 == 2
    """
    result = project.run(source, FRESH_INTERPRETERS, "--color=yes")
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.no_fnmatch_line("*the test used*")


def test_a_patch_that_pickles_but_does_not_load_is_a_tripwire(project):
    source = """
        import app
        from unittest import mock

        class Fake:
            def __reduce__(self): return int, ("not a number",)

        @pytest.fixture(scope="module")
        def fake():
            with mock.patch("app.charge", Fake()), mock.patch("app.URL", "local"):
                yield "value"

        @pytest.mark.mp
        def test_untouched(fake): assert (fake, app.URL) == ("value", "local")

        @pytest.mark.mp
        def test_used(fake): app.charge()
    """
    result = project.run(source)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["E*cannot be rebuilt in a rank: ValueError*"])


def test_reused_fork_ranks_are_replaced_for_a_patch_that_cannot_be_pickled(project):
    source = """
        import app
        from unittest import mock
        pytestmark = pytest.mark.mp(reuse=True, start_method="fork")

        @pytest.fixture(scope="class")
        def fake():
            with mock.patch("app.charge", threading.Lock().locked):
                yield

        def test_before(): pass

        class TestPatched:
            def test_a(self, fake): assert app.charge() is False

        def test_after(): assert app.charge.__name__ == "charge"
    """
    project.run(source).assert_outcomes(passed=3)


def test_patches_of_an_explicitly_shared_fixture_are_not_forwarded(project):
    source = """
        import app
        from unittest import mock

        @mph.shared
        @pytest.fixture(scope="module", autouse=True)
        def decorated():
            with mock.patch("app.URL", "local"):
                yield

        @pytest.fixture(scope="module", autouse=True)
        def listed(): pass

        @pytest.mark.mp(shared=["listed"])
        def test_a(): assert app.URL == "production"
    """
    result = project.run(source)
    result.assert_outcomes(passed=1)
    assert notes_in(result) == []


@pytest.mark.parametrize("flags", [["-q"], ["-pxdist.plugin", "-n2"]], ids=["quiet", "xdist"])
def test_effects_that_are_not_forwarded_get_one_note_each(project, flags):
    project.write(
        """
        @pytest.fixture(scope="session", autouse=True)
        def of_a_package(): pass
        """,
        "site-packages/installed.py",
    )
    source = """
        import app, time
        from unittest import mock

        @pytest.fixture(scope="session", autouse=True)
        def deep(): app.SETTINGS["mail"]["host"] = "fake"

        @pytest.fixture(scope="session", autouse=True)
        def replaces():
            app.CLIENT = threading.Lock()
            return "a value"

        @pytest.fixture(scope="session", autouse=True)
        def out_of_reach():
            with mock.patch.object(app.Gateway(), "send"):
                yield

        @pytest.fixture(scope="session", autouse=True)
        def sets_a_variable(): os.environ["MODE"] = "test"

        @pytest.mark.mp
        @pytest.mark.parametrize("n", range(4))
        def test_a(n): pass
    """
    result = project.run(source, "-Werror", "-opythonpath=site-packages", "-pinstalled", *flags)
    result.assert_outcomes(passed=4)
    assert sorted(line.split("'")[1] for line in notes_in(result)) == [
        "deep",
        "of_a_package",
        "out_of_reach",
        "replaces",
    ]
    result.stdout.fnmatch_lines(
        ["*= mpharness =*", "- fixture 'replaces' *", "  It has changed app.CLIENT in a way*"]
    )
    result.stdout.fnmatch_lines(
        ['*Add per_rank=[[]"of_a_package"] to the mp marker*mp_per_rank_fixtures if*']
    )


def test_limits_and_interpreter_options_reach_the_ranks(project):
    project.write("""
        import resource

        @pytest.fixture(scope="class")
        def few_files():
            old = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (200, old[1]))
            yield
            resource.setrlimit(resource.RLIMIT_NOFILE, old)

        def limit(rank=0): return resource.getrlimit(resource.RLIMIT_NOFILE)[0]

        @pytest.mark.mp
        class TestFirst:
            def test_a(self, few_files): assert limit() == 200

        @pytest.mark.mp
        def test_after():
            assert limit() != 200
            assert sys._xoptions == {"mine": "a=b", "flag": True}

        class TestDriver:
            def test_a(self, few_files, mp_context):
                assert mp_context.start_processes(limit).results == [200] * 2
    """)
    result = project.pytester.run(
        sys.executable, "-Xmine=a=b", "-Xflag", "-mpytest", "--mp-start-methods=all"
    )
    result.assert_outcomes(passed=9)


def test_a_session_of_plain_tests_records_no_patches(project):
    source = """
        @pytest.fixture(scope="session")
        def wide(): return pytest.MonkeyPatch.setattr

        def test_a(wide):
            assert wide is pytest.MonkeyPatch.setattr
            assert harness_module("_plugin.forwarding.patches") not in sys.modules
    """
    project.run(source).assert_outcomes(passed=1)


def test_a_test_may_mock_what_a_wide_fixture_has_mocked(project):
    project.write("async def fetch(): note('fetched')", "client.py")
    source = """
        import app, asyncio, client
        from unittest import mock

        @pytest.fixture(scope="module", autouse=True)
        def mocks(module_mocker):
            module_mocker.patch("app.charge", autospec=True)
            module_mocker.patch("client.fetch")
            module_mocker.spy(app.gateway, "send")
            module_mocker.patch("importlib.import_module")

        @pytest.mark.mp
        def test_a(mp_rank):
            with mock.patch.object(app, "charge", return_value=False):
                assert app.charge() is False
            with mock.patch.object(client, "fetch", return_value=1):
                assert asyncio.run(client.fetch()) == 1
    """
    project.run_all(source, "-ppytest_mock").assert_outcomes(passed=3)


def test_globals_of_a_conftest_are_forwarded_when_another_conftest_has_its_name(project):
    conftest = """
        URL, SETTINGS = "production", {}

        @pytest.fixture(scope="session")
        def redirect():
            global URL
            URL = "local"
            with pytest.MonkeyPatch.context() as patch:
                patch.setitem(SETTINGS, "mode", "test")
                yield

        @pytest.fixture
        def state(redirect): return URL, SETTINGS
    """
    project.write(conftest, "a/conftest.py")
    project.write(
        "@pytest.mark.mp\ndef test_a(state): assert state == ('local', {'mode': 'test'})", "a/test_a.py"
    )
    project.write("", "b/conftest.py")
    project.write("@pytest.mark.mp\ndef test_b(): pass", "b/test_b.py")
    result = project.run_all(None)
    result.assert_outcomes(passed=6)
    assert notes_in(result) == []


def test_reused_ranks_follow_the_controllers_current_patches(project, method):
    source = """
        import app, pathlib
        from unittest import mock
        pytestmark = pytest.mark.mp(reuse=True, nprocs=1)

        class Folders:
            text = "/real"
            home = property(lambda self: pathlib.Path(self.text))
            home = home.setter(lambda self, path: setattr(self, "text", str(path)))

        folders = Folders()

        @pytest.fixture(scope="module", autouse=True)
        def outbox():
            app.DATABASE = {"name": "first"}
            with mock.patch("app.CLIENT", []) as outbox, mock.patch.dict(app.SETTINGS) as settings:
                settings["mode"] = "test"
                yield outbox

        @pytest.fixture(scope="class")
        def moved():
            app.DATABASE["name"] = "second"
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(folders, "home", "/fake")
                yield

        def test_first(): assert (app.DATABASE["name"], app.SETTINGS["mode"]) == ("first", "test")

        class TestMoved:
            def test_a(self, moved): assert (str(folders.home), app.DATABASE["name"]) == ("/fake", "second")

        def test_last(outbox): assert str(folders.home) == "/real" and outbox is app.CLIENT
    """
    project.run(source, f"--mp-start-methods={method}").assert_outcomes(passed=3)


def test_a_change_in_place_gets_a_note_whatever_else_its_fixture_does(project):
    lazy = """
        REGISTRY, _is_filled, _client = {}, False, None

        def fill():
            global _is_filled
            if not _is_filled:
                REGISTRY["name"], _is_filled = "filled", True
            return REGISTRY

        def client():
            global _client
            _client = _client or object()
    """
    project.write(lazy, "lazy.py")
    source = """
        import app, lazy, psutil

        def wide(function): return pytest.fixture(scope="module", autouse=True)(function)

        @wide
        def item():
            app.SETTINGS["mail"]["host"] = os.environ["MODE"] = "test"

        @wide
        def attribute():
            app.Gateway.url = app.URL = "local"

        @wide
        def function():
            psutil.cpu_count = lambda: 1
            return 1

        @wide
        def registry(): return dict(lazy.fill())

        @wide
        def cache(): return lazy.client() or 1

        @pytest.mark.mp
        def test_a(): assert lazy.fill() == {"name": "filled"}
    """
    result = project.run(source)
    result.assert_outcomes(passed=1)
    found = sorted(line.split()[3] for line in result.outlines if line.startswith("  It has changed"))
    assert found == ["app.Gateway", "app.SETTINGS", "lazy.REGISTRY", "psutil.cpu_count"]


def test_a_launch_that_inherits_no_patch_gets_a_note(project):
    source = """
        import app
        from unittest import mock

        @pytest.fixture(scope="module", autouse=True)
        def redirect():
            with mock.patch("app.URL", "local"):
                yield

        def test_a(mp_context): mp_context.start_processes(abs)
    """
    assert notes_in(project.run(source, "--mp-start-methods=fork")) == []
    [line] = notes_in(project.run(source, FRESH_INTERPRETERS))
    assert "'redirect'" in line
    assert "a launched function inherits only under fork" in line


def test_watching_a_fixture_runs_none_of_the_projects_code(project):
    odd = """
        class Untouchable:
            def __getattribute__(self, name): raise RuntimeError(name)
            def __eq__(self, other): raise RuntimeError
            def __hash__(self): return 1

        class LazyDict(dict):
            def __iter__(self): raise RuntimeError
            keys = items = values = __len__ = __iter__

        lazy, nested = Untouchable(), {"inner": [Untouchable(), LazyDict(a=1)]}
        globals()[1] = "a key that is no name"
    """
    project.write(odd, "odd.py")
    source = """
        import odd

        @pytest.fixture(scope="module", autouse=True)
        def wide():
            odd.lazy = odd.Untouchable()
            odd.nested["inner"].append(odd.Untouchable())

        def test_plain(): pass

        @pytest.mark.mp
        def test_ranks(): pass
    """
    project.run(source).assert_outcomes(passed=2)


def test_a_function_that_a_rank_launches_without_a_patch_causes_a_note(project):
    project.write("def send(): return 'real'", "app.py")
    result = project.run("""
        import app

        @pytest.fixture(scope="module")
        def offline():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(app, "send", lambda: "fake")
                yield

        @pytest.mark.mp(nprocs=1)
        def test_it(offline):
            assert app.send() == "fake"
            assert mph.start_processes(lambda rank: app.send(), start_method="spawn").results == ["real"]
    """)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["- fixture 'offline' * has patches that a launched function inherits only*"])
