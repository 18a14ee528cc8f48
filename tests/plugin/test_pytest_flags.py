"""Tests that pytest's own flags and outcomes mean the same for a rank test as for any other test."""

import re
import sys
from xml.etree import ElementTree

import pytest

SUITE = """
    pytestmark = pytest.mark.mp

    def test_one(): pass

    def test_two(mp_rank):
        detail = mp_rank * 42
        assert not detail

    def test_three(): pass
"""


@pytest.mark.thorough
def test_keyword_exitfirst_quiet_and_last_failed_flags(project):
    project.run_all(SUITE, "-k", "three and not spawn").assert_outcomes(passed=2, deselected=7)
    project.run_all(None, "-x").assert_outcomes(passed=3, failed=1)
    assert project.run_all(None, "-q").outlines[0].startswith("...FFF...")
    result = project.run_all(None, "--lf")
    result.assert_outcomes(failed=3)
    assert "LookupError" not in result.stdout.str()


@pytest.mark.parametrize(
    ("flag", "shown", "hidden"),
    [
        ("--tb=short", "test_it.py:*: in test_two", "def test_two"),
        ("--tb=line", "*test_it.py:*: rank 1: assert not 42", "def test_two"),
        ("--tb=native", '  File "*test_it.py", line *, in test_two', "def test_two"),
        ("--tb=no", "FAILED * - rank 1: assert not 42", "FAILURES"),
        ("-l", "detail     = 42", "pytest_mpharness"),
    ],
)
@pytest.mark.thorough
def test_traceback_styles(project, flag, shown, hidden):
    result = project.run_all(SUITE, "-k", "two", flag)
    result.stdout.fnmatch_lines([shown] * 3)
    assert hidden not in result.stdout.str()


def test_durations_are_those_of_the_ranks_phases(project):
    source = """
        import _pytest.timing

        def take(seconds):
            real = _pytest.timing.perf_counter
            _pytest.timing.perf_counter = lambda: real() + seconds

        @pytest.fixture
        def slow_to_end():
            yield
            take(1000)

        @pytest.mark.mp
        def test_a(slow_to_end, mp_rank): take(5000 * mp_rank)
    """
    result = project.run_all(source, "--durations=6")
    result.stdout.fnmatch_lines(["5???.??s call *"] * 3 + ["1???.??s teardown *"] * 3)


@pytest.mark.thorough
def test_skips_by_condition_and_import(project):
    result = project.run_all("""
        pytestmark = pytest.mark.mp

        @pytest.mark.skipif("sys.version_info > (3,)", reason="too new")
        def test_condition(): note("ran")

        @pytest.mark.skipif(False, reason="never")
        def test_false_condition(): pass

        def test_import(): pytest.importorskip("nosuchmodule")

        @pytest.fixture
        def device(mp_rank): mp_rank and pytest.skip("one device")
        def test_fixture(device): pass

        def test_imperative(): pytest.xfail("not yet")

        def test_late_mark(request):
            request.applymarker(pytest.mark.xfail(strict=True))

        @pytest.mark.xfail(run=False)
        def test_not_run(): note("ran")
    """)
    result.assert_outcomes(skipped=9, passed=3, xfailed=6, failed=3)
    result.stdout.fnmatch_lines_random(["SKIPPED * could not import 'nosuchmodule'*", "XFAIL * not yet"])
    assert not (project.path / "notes").exists()


def test_hooks_see_the_outcome_and_the_exception_of_the_ranks(project):
    project.write(
        """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(call):
            report = yield
            if in_controller() and call.when == "call":
                note(f"{report.outcome}:{call.excinfo and call.excinfo.typename}")
            return report
        """,
        "conftest.py",
    )
    project.run("""
        pytestmark = pytest.mark.mp

        def test_a(): {}[1]
        def test_b(): pytest.xfail("known")
        @pytest.mark.xfail
        def test_c(): pass
        def test_d(): os.abort()
    """)
    expected = ["failed:KeyError", "skipped:XFailed", "passed:None", "failed:ProcessExitedException"]
    assert project.read("notes").split() == expected


@pytest.mark.parametrize("flag", ["-s", "--capture=tee-sys"])
def test_output_is_live_and_labelled(project, method, flag):
    project.write("""
        @pytest.mark.mp
        def test_a(mp_rank):
            print("first", mp_rank)
            print("second", mp_rank, file=sys.stderr)
            open("go").close()
    """)
    with project.on_a_terminal(flag, f"--mp-start-methods={method}", fifo="go") as screen:
        waiting = [f"[rank {rank}] {word} {rank}" for rank in (0, 1) for word in ("first", "second")]
        while waiting:
            waiting.pop(screen.expect_exact(waiting))
        with open(project.path / "go", "r+b", buffering=0):
            screen.expect("1 passed")


@pytest.mark.parametrize("args", [[], ["-s"], ["-pxdist", "-n1"]], ids=["plain", "live", "xdist"])
@pytest.mark.thorough
def test_bad_bytes_and_control_characters_break_no_report(project, args):
    source = r"""
        import logging, warnings

        def scribble(rank=0):
            os.write(1, b"out \xff\xfe\x00\x1b[2K\x07 end\n")
            os.write(2, b"err \xc3")

        @pytest.mark.mp
        def test_ranks(record_property):
            scribble()
            text = os.fsdecode(b"name \xff \x00 \x1b")
            logging.error(text)
            warnings.warn(text)
            record_property("odd", text)
            raise ValueError(text)

        def test_driver(mp_context):
            mp_context.start_processes(scribble)
            assert False
    """
    project.write(source)
    command = [sys.executable, "-m", "pytest", "--mp-start-methods=all", "--junitxml=out.xml", *args]
    output = project.bytes_from(*command, "-o", "junit_logging=all")
    assert re.search(rb"= 6 failed, \d+ warnings in", output), output
    assert "out \ufffd\ufffd".encode() in output
    assert len(ElementTree.fromstring(project.read("out.xml")).findall(".//failure")) == 6


def test_the_junit_report(project):
    source = """
        pytestmark = pytest.mark.mp

        def test_failure(mp_rank):
            print("said", mp_rank)
            assert mp_rank == 0

        @pytest.fixture
        def broken(): 1 / 0
        def test_error(broken): pass
        def test_skip(): pytest.skip("not here")
    """
    project.run(source, "--junitxml=out.xml", "-o", "junit_logging=system-out")
    failure, error, skip = ElementTree.fromstring(project.read("out.xml")).iter("testcase")
    assert failure.find("failure").get("message") == "rank 1: assert 1 == 0"
    assert "said 1" in failure.find("system-out").text
    assert "ZeroDivisionError" in error.find("error").get("message")
    assert skip.find("skipped").get("message") == "not here"


def test_a_strict_xpass_under_one_start_method_fails_a_test_case(project):
    project.run_all("""
        @pytest.mark.mp
        class Case(unittest.TestCase):
            @pytest.mark.xfail(strict=True)
            def test_a(self): assert not os.path.exists("notes") or os.environ["MP_RANK"] == "1"

        @mph.shared
        @pytest.fixture(autouse=True)
        def after_each_case():
            yield
            note("ended")
    """).assert_outcomes(failed=1)


def test_an_xfail_under_one_start_method_hides_no_failure_under_the_next(project):
    result = project.run_all("""
        class Case(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def inject(self, mp_start_method): self.method = mp_start_method

            def test_driver(self):
                assert self.method != "spawn"
                pytest.xfail("known")

            @pytest.mark.mp
            def test_ranks(self): self.test_driver()

            @pytest.mark.mp
            def test_only_known(self): self.method == "fork" and pytest.xfail("known")
    """)
    result.assert_outcomes(failed=2, xfailed=1)


def test_an_xfail_in_one_rank_does_not_hide_another_failure_in_its_peer(project):
    project.run("""
        @mph.shared
        @pytest.fixture
        def event(mp_context): return mp_context.Event()

        @pytest.fixture
        def turn(event, mp_rank):
            yield event.wait if mp_rank else int
            event.set()

        @pytest.mark.xfail(raises=ValueError)
        @pytest.mark.mp
        def test_a(mp_rank, turn):
            turn()
            raise KeyError if mp_rank else ValueError
    """).assert_outcomes(failed=1)
