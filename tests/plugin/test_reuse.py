"""Tests for ``reuse=True``: which state persists, which is reset for each test, and when ranks shut down."""

import signal

import pytest
from support import WAIT_TIMEOUT

import pytest_mpharness as mph

TRAIL = """
    pytestmark = pytest.mark.mp(reuse=True, start_method="fork", kill_after=0.5)

    @pytest.fixture(autouse=True)
    def trail(mp_rank, request):
        mp_rank or note(f"{request.node.name} {os.getpid()}")
"""


def names_by_shared_ranks(project):
    """Return one string for each set of ranks, with the names of the tests that ran in those ranks."""
    by_pid = {}
    for name, pid in map(str.split, project.read("notes").splitlines()):
        by_pid.setdefault(pid, []).append(name.removeprefix("test_"))
    return [" ".join(names) for names in by_pid.values()]


def test_wide_fixtures_persist_and_per_test_state_is_reset(project):
    result = project.run_all(
        """
        import logging, warnings

        pytestmark = pytest.mark.mp(reuse=True)

        @pytest.fixture(scope="module")
        def settings():
            yield {"name": "db"}
            note("controller down")

        @pytest.fixture(scope="module")
        def client(mp_world, settings):
            os.environ["CLIENT"] = settings["name"]
            yield []
            mp_world.barrier()
            note("client down")

        @mph.shared
        @pytest.fixture
        def flag(monkeypatch):
            monkeypatch.setenv("FLAG", "on")

        def test_a(client, tmp_path, flag):
            print("said in a")
            logging.warning("logged in a")
            warnings.warn("warned in a")
            assert os.environ["FLAG"] == "on"
            client.append(tmp_path)
            os.environ["STRAY"] = "1"
            os.chdir(tmp_path)
            sys.path.append("stray")
            sys.stdout = None

        @pytest.mark.mp(timeout=100)
        def test_b(client, tmp_path, settings, request):
            print("said in b")
            assert [os.environ.get(name) for name in ("CLIENT", "FLAG", "STRAY")] == ["db", None, None]
            assert os.getcwd() == str(request.config.rootpath)
            assert "stray" not in sys.path
            assert len(client) == 1 and client[0] != tmp_path
            assert "test_b" in os.environ["PYTEST_CURRENT_TEST"]
        """
    )
    result.assert_outcomes(passed=6, warnings=3)
    assert project.read("notes") == "client down\n" * 6 + "controller down\n"
    text = result.stdout.str()
    assert [
        text.count(f"{words} in {test}\n") for words, test in [("said", "a"), ("said", "b"), ("logged", "a")]
    ] == [6] * 3


def test_ranks_are_replaced_after_any_failure_but_not_after_a_skip_in_all(project):
    result = project.run(
        TRAIL
        + """
    @pytest.fixture
    def bad_teardown():
        yield
        1 / 0

    def test_pass(): pass
    def test_skip(): pytest.skip()
    @pytest.mark.skip
    def test_marked(): pass
    def test_fail(mp_rank): assert mp_rank
    def test_crash(mp_rank, mp_world): mp_world.barrier(), os.abort() if mp_rank else block()
    @pytest.mark.mp(timeout=1)
    def test_hang(): hold_the_gil()
    def test_teardown(bad_teardown): pass
    def test_half_skip(mp_rank): mp_rank and pytest.skip()
    def test_xfail(): pytest.xfail()
    @pytest.mark.mp(expect={0: mph.Raises(KeyError)})
    def test_expected(mp_rank): mp_rank or {}[0]
    def test_pass2(): pass
    @pytest.mark.mp(nprocs=1)
    def test_other(): pass
    @pytest.mark.mp(reuse=False)
    def test_alone(): pass
    def test_last(): pass
    """
    )
    result.assert_outcomes(passed=7, skipped=3, failed=3, errors=1, xfailed=1)
    assert names_by_shared_ranks(project) == [
        "pass skip fail",
        *["crash", "hang", "teardown", "half_skip", "xfail", "expected", "pass2", "other", "alone", "last"],
    ]


@pytest.mark.any_method
def test_rank_fixtures_are_torn_down_before_the_controller_fixtures_they_use(project, method):
    result = project.run(
        """
        pytestmark = pytest.mark.mp(reuse=True, nprocs=1)

        def around(text):
            note(f"+{text}")
            yield text
            note(f"-{text}")

        @pytest.fixture(scope="module", autouse=True)
        def pid(mp_rank): yield from around("rank")

        @pytest.fixture(scope="class")
        def table(): yield from around("table")

        @pytest.fixture(scope="class")
        def cursor(table, mp_rank): yield from around("cursor")

        @pytest.fixture(scope="module", params="xy")
        def server(request): yield from around(request.param)

        @pytest.fixture(scope="module")
        def client(server, mp_rank): yield from around(server.upper())

        class TestOne:
            def test_a(self, cursor): pass
            def test_b(self, cursor): pass

        class TestTwo:
            def test_a(self, cursor): pass
            @pytest.mark.skip
            def test_b(self): pass

        def test_c(client, server): assert client == server.upper()
        """,
        f"--mp-start-methods={method}",
    )
    result.assert_outcomes(passed=5, skipped=1)
    assert " ".join(project.read("notes").split()) == (
        "+table +rank +cursor -cursor -table +table +cursor -cursor -table +x +X -X -x +y +Y -Y -rank -y"
    )


def test_errors_while_reused_ranks_shut_down_are_reported(project):
    project.write(
        """
        pytestmark = pytest.mark.mp(reuse=True, start_method="fork")

        @pytest.fixture(scope="module")
        def engine(mp_world):
            yield
            mp_world.barrier()
            print("closing")
            assert mp_world.is_main, "cannot close"

        def test_a(engine): pass
        def test_last(engine): pass
        @pytest.mark.xfail
        def test_plain_failure(engine, mp_rank): assert mp_rank
        def test_b(): atexit.register(os.abort)
        def test_c(): leak_daemon()
        @pytest.mark.skip
        def test_skipped(): pass
        """
    )
    result = project.run(None, "-k", "not last")
    result.assert_outcomes(passed=3, xfailed=1, skipped=1, errors=2, warnings=1)
    result.stdout.fnmatch_lines(
        [
            "*ERROR at teardown of test_plain_failure*",
            "rank 1: AssertionError: cannot close (in reused ranks, after their last test)",
            "*Captured stdout rank 0 as it shut down*",
            "*ERROR at teardown of test_skipped*",
            "*killed by SIGABRT on its way out*",
            "*leaked 2 processes*",
        ]
    )
    result = project.run(None, "-k", "test_a or last")
    result.assert_outcomes(passed=2, errors=1)
    result.stdout.fnmatch_lines(["ERROR *test_last - *rank 1: AssertionError: cannot close*"])


def test_fork_ranks_are_replaced_for_a_value_that_they_can_only_inherit(project):
    project.run(
        TRAIL
        + """
    @pytest.fixture(scope="module")
    def lock(): return threading.Lock()

    def test_a(): pass
    def test_b(lock): assert lock.acquire(timeout=0)
    def test_c(lock, tmp_path): assert lock.locked()
    """
    ).assert_outcomes(passed=3)
    assert names_by_shared_ranks(project) == ["a", "b c"]


def test_a_rank_that_dies_between_tests_fails_no_test(project):
    result = project.run(
        TRAIL
        + """
    @mph.shared
    @pytest.fixture
    def killer():
        pid = int(open("notes").read().split()[1])
        os.kill(pid, signal.SIGKILL)
        wait_for_exit_unsupervised(pid)

    def test_a(): pass
    def test_b(killer): pass
    """
    )
    result.assert_outcomes(passed=2, warnings=1)
    result.stdout.fnmatch_lines(["*PytestWarning: rank 0: killed by SIGKILL*"])


def test_unittest_coverage_and_xdist(project):
    project.write("def one():\n    return 1\ndef two():\n    return 2\n", "lib.py")
    result = project.run(
        """
        import lib

        @pytest.mark.mp(reuse=True, nprocs=1)
        class TestUnit(unittest.TestCase):
            @classmethod
            def setUpClass(cls): note("class")
            def test_a(self): self.assertEqual(lib.one(), 1)
            def test_b(self): self.assertEqual(lib.two(), 2)
        """,
        *("-pxdist", "-n1", "-ppytest_cov", "--cov=lib"),
    )
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["lib.py * 100%"])
    assert project.read("notes") == "class\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_reused_ranks_end_when_pytest_is_interrupted_or_killed(project, number):
    project.write("""
        pytestmark = pytest.mark.mp(reuse=True, start_method="fork")

        @pytest.fixture(scope="module", autouse=True)
        def engine(mp_rank):
            yield
            note("down")

        def test_a(): leak_daemon()
        def test_b(mp_rank): announce(), mp_rank and block()
        def test_c(): pass
    """)
    with project.running("-m", "pytest", announcements=2) as process:
        process.send_signal(number)
        assert process.wait(WAIT_TIMEOUT) == (2 if number == signal.SIGINT else -9)
    project.assert_nothing_is_left()
    assert number == signal.SIGKILL or project.read("notes") == "down\n" * 2


def test_reuse_is_rejected_as_an_option_of_a_launch():
    with pytest.raises(TypeError, match="use RankPool"):
        mph.start_processes(abs, reuse=True)


def test_the_stack_of_a_wide_teardown_does_not_grow_with_the_number_of_tests(project):
    result = project.run_all(
        """
        import inspect

        pytestmark = pytest.mark.mp(reuse=True, nprocs=1, start_method="fork")

        @pytest.fixture(scope="class")
        def wide(mp_rank):
            yield
            note(len(inspect.stack(0)))

        class TestFew:
            @pytest.mark.parametrize("number", range(2))
            def test_it(self, wide, number): pass

        class TestMany:
            @pytest.mark.parametrize("number", range(10))
            def test_it(self, wide, number): pass
        """
    )
    result.assert_outcomes(passed=12)
    after_few, after_many = project.read("notes").split()
    assert after_many == after_few
