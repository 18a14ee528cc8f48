"""Tests that warnings, logs, properties and subtests from the ranks reach pytest in the controller."""

from xml.etree import ElementTree

import pytest


@pytest.mark.parametrize("args", [[], ["-pxdist", "-n1"]], ids=["plain", "xdist"])
def test_warnings_are_forwarded_and_duplicates_are_merged(project, method, args):
    source = """
        import warnings

        @pytest.mark.mp(nprocs=3, expect={2: mph.Killed("SIGKILL")})
        def test_a(mp_rank):
            class Local(FutureWarning): pass

            warnings.warn("everywhere")
            with pytest.warns(UserWarning):
                warnings.warn("caught")
            if mp_rank == 2:
                warnings.warn(Local("last words"))
                die_of(signal.SIGKILL)
    """
    result = project.run(source, f"--mp-start-methods={method}", "-Wignore::DeprecationWarning", *args)
    result.assert_outcomes(passed=1, warnings=2)
    result.stdout.fnmatch_lines(
        [
            f"test_it.py::test_a[[]{method}]",
            "*test_it.py:*: UserWarning: everywhere",
            "*test_it.py:*: FutureWarning: Local: last words (rank 2)",
        ]
    )


def test_the_tests_warning_filters_apply_in_ranks(project):
    source = """
        import warnings

        pytestmark = pytest.mark.mp

        def test_ini(mp_rank): mp_rank and warnings.warn("fatal")
        def test_flag(): warnings.warn("old", FutureWarning)

        @pytest.mark.filterwarnings("default:allowed")
        def test_mark(): warnings.warn("allowed")

        @pytest.mark.filterwarnings("default")
        def test_thread():
            thread = threading.Thread(target=lambda: 1 / 0)
            thread.start()
            thread.join()
    """
    result = project.run_all(source, "-o", "filterwarnings=error", "-Wignore::FutureWarning")
    result.assert_outcomes(failed=3, passed=9, warnings=6)
    result.stdout.fnmatch_lines(
        ["*PytestUnhandledThreadExceptionWarning*", "FAILED * - rank 1: UserWarning: fatal"]
    )


def test_a_launched_function_writes_its_warnings_and_logs_to_stderr(project):
    project.run_all("""
        import logging, warnings

        def speak(rank):
            warnings.warn("warned")
            logging.getLogger("library").error("logged")
            thread = threading.Thread(target=lambda: 1 / 0)
            thread.start()
            thread.join()

        def test_a(mp_context):
            stderr = mp_context.start_processes(speak)[0].stderr
            assert "UserWarning: warned" in stderr and "logged" in stderr and "ZeroDivisionError" in stderr
    """).assert_outcomes(passed=3)


LOGS = """
    import logging

    @pytest.mark.mp(nprocs=2)
    def test_a(mp_rank):
        if mp_rank == 1:
            logging.debug("unseen")
            logging.info("step %d", 7, extra={"job": threading.Lock()})
            logging.error("giving up")
            os.abort()
"""


def test_logs_survive_a_crash(project):
    result = project.run_all(LOGS, "--log-level=INFO")
    lines = ["*- Captured log rank 1 -*", "INFO     root:test_it.py:* step 7", "ERROR * giving up"]
    result.stdout.fnmatch_lines(lines * 3)
    assert "unseen" not in result.stdout.str()


def test_the_live_log_and_the_log_file(project):
    args = ["--log-cli-level=ERROR", "--log-file=out.log", "--log-file-level=INFO", "--show-capture=stdout"]
    result = project.run_all(LOGS, *args, "--log-file-format=%(processName)s %(message)s")
    result.stdout.fnmatch_lines(["*live log*", "ERROR    root:test_it.py:* [[]rank 1] giving up"] * 3)
    assert (result.stdout.str().count("giving up"), result.stdout.str().count("step 7")) == (3, 0)
    assert project.read("out.log").splitlines() == ["Rank-1 [rank 1] step 7", "Rank-1 [rank 1] giving up"] * 3


def test_logging_from_threads_and_signal_handlers(project):
    source = """
        import logging

        @pytest.mark.mp(nprocs=1)
        def test_a():
            signal.signal(signal.SIGALRM, lambda *_: logging.warning("tick"))
            signal.setitimer(signal.ITIMER_REAL, 0.003, 0.003)
            say = lambda: [logging.warning("line") for _ in range(1000)]
            threads = [threading.Thread(target=say) for _ in range(2)]
            [thread.start() for thread in threads]
            say()
            [thread.join() for thread in threads]
            signal.setitimer(signal.ITIMER_REAL, 0)
    """
    result = project.run(source)
    result.assert_outcomes(passed=1)
    assert sum(line.endswith(" line") for line in result.outlines) == 3000


def test_forwarding_tolerates_mocks_odd_objects_and_a_custom_showwarning(project):
    source = """
        import logging, warnings
        from unittest import mock

        pytestmark = pytest.mark.mp(nprocs=1)

        def test_mock():
            with mock.patch("pickle.dumps") as dumps:
                logging.error("said")
            dumps.assert_not_called()

        @pytest.mark.xfail(raises=KeyError, strict=True)
        def test_mock_and_failure(monkeypatch):
            monkeypatch.setattr("io.BytesIO", mock.MagicMock())
            {}[1]

        def test_odd_argument():
            odd = type("Odd", (), {"__str__": lambda self: "odd", "__repr__": None})()
            logging.error("%s", odd, extra={"more": [odd]})

        def test_chained_showwarning():
            show = warnings.showwarning
            warnings.showwarning = lambda *args: show(*args[:4], file=None, line=None)
            warnings.warn("chained")
    """
    project.run(source, "--log-file=out.log").assert_outcomes(passed=3, xfailed=1, warnings=1)


def test_properties_reach_the_junit_report(project):
    project.write("def pytest_runtest_setup(item): item.user_properties.append(('hook', 1))", "conftest.py")
    source = """
        @pytest.mark.mp(expect=mph.Exits(0))
        def test_a(mp_rank, record_property, record_testsuite_property, record_xml_attribute):
            record_property("same", [1])
            record_property("rank", mp_rank)
            record_property("odd", type("Odd", (), {"__str__": lambda self: "text"})())
            record_testsuite_property("suite", "x")
            record_xml_attribute("assertions", 4)
            os._exit(0)
    """
    project.run_all(source, "--junitxml=out.xml", "-o", "junit_family=legacy").assert_outcomes(passed=3)
    suite = ElementTree.fromstring(project.read("out.xml"))[0]
    assert [each.get("name") for each in suite.find("properties")] == ["suite"] * 3
    recorded = [
        [(p.get("name"), p.get("value")) for p in case.iter("property")] for case in suite.iter("testcase")
    ]
    assert recorded == [[("hook", "1"), ("same", "[1]"), ("rank", "0"), ("odd", "text"), ("rank", "1")]] * 3
    assert [case.get("assertions") for case in suite.iter("testcase")] == ["4"] * 3


needs_subtests = pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")


@needs_subtests
@pytest.mark.parametrize("args", [[], ["-pxdist", "-n1"]], ids=["plain", "xdist"])
def test_each_subtest_is_reported_once(project, args):
    source = """
        @pytest.mark.mp
        def test_a(subtests, mp_rank):
            for i in range(3):
                with subtests.test("step", i=i):
                    if i + mp_rank >= 2: raise ValueError("too much")
    """
    result = project.run_all(source, "-v", *args)
    outcomes = result.parseoutcomes()
    assert (outcomes["failed"], outcomes["subtests"]) == (9, 3)
    result.stdout.fnmatch_lines(
        [
            "SUBFAILED[[]step] (i=*1*) * - rank 1: ValueError: too much",
            "SUBFAILED[[]step] (i=*2*) * - ranks 0-1: ValueError: too much",
            "FAILED * - ranks 0-1: contains 2 failed subtests",
        ]
        * 3
    )


def test_a_failed_subtest_of_a_test_case_fails_it(project):
    result = project.run("""
        @pytest.mark.mp
        class Case(unittest.TestCase):
            def test_a(self):
                with self.subTest(size=4):
                    self.assertEqual(os.environ["MP_RANK"], "0")
    """)
    result.stdout.fnmatch_lines(["*FAILED* - rank 1: AssertionError: '1' != '0'"])
    assert "passed" not in result.parseoutcomes()


@needs_subtests
def test_a_subtest_does_not_swallow_the_stop(project):
    project.run("""
        @mph.shared
        @pytest.fixture
        def ready(mp_context): return mp_context.Semaphore(0)

        @pytest.mark.mp(kill_after=WAIT_TIMEOUT)
        def test_a(subtests, mp_rank, ready):
            if mp_rank:
                await_ranks(ready)
                assert False
            with subtests.test():
                announce_and_block(0, ready)
            note("went on")
    """).assert_outcomes(failed=1)
    assert not (project.path / "notes").exists()


def test_a_warning_that_is_repeated_very_often_is_counted(project):
    result = project.run("""
        import warnings

        @pytest.mark.mp(start_method="fork")
        def test_a():
            for _ in range(100_000):
                warnings.warn("old", DeprecationWarning)
    """)
    result.assert_outcomes(passed=1, warnings=101)
    result.stdout.fnmatch_lines(["*DeprecationWarning: old (repeated 99,900 more times)"])
