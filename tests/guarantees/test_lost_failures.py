"""Tests that a failure is still reported when it comes late, or together with another event."""

import sys
from xml.etree import ElementTree

import pytest

import pytest_mpharness as mph


def test_a_connection_reset_in_user_code_is_an_ordinary_failure(project):
    result = project.run("""
        pytestmark = pytest.mark.mp(start_method="fork", grace_period=60)

        @pytest.mark.parametrize("end", [pytest.skip, pytest.fail])
        def test_a(mp_world, end):
            if mp_world.is_main:
                raise RuntimeError("db: Connection reset by peer")
            pytest.raises(mph.PeerLost, mp_world.barrier)
            end("later")
    """)
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["FAILED * - rank 0: RuntimeError: db: Connection reset by peer"] * 2)


LATE = """
    class Cycle:
        def __init__(self, part=None): self.part, self.cycle = part, self

    class Broken(Cycle):
        def __del__(self): raise KeyError("in a finalizer")

    def fail_later():
        threading.main_thread().join()
        raise KeyError("in a thread")

    class ExitHandler:
        def __call__(self): raise KeyError("at exit")
        def __repr__(self): return "handler"  # Python prints the repr. An address would differ by rank.

    CAUSES = {
        "thread": lambda: threading.Thread(target=fail_later).start(),
        "finalizer": Broken,
        "resource": lambda: Cycle(open(__file__)),
        "atexit": lambda: atexit.register(ExitHandler()),
    }
"""


@pytest.mark.any_method
def test_errors_after_the_body_count_as_in_plain_pytest(project, method):
    source = f"""{LATE}
    @pytest.mark.mp(nprocs=1, start_method="{method}")
    @pytest.mark.parametrize("name", CAUSES)
    def test_a(name):
        import gc; gc.disable()
        CAUSES[name]()
    """
    causes = [
        "*KeyError: 'in a thread'",
        "*KeyError: 'in a finalizer'",
        "*unclosed file*",
        "*KeyError: 'at exit'",
    ]
    result = project.run(source, "-Werror")
    result.assert_outcomes(passed=4, errors=4)
    result.stdout.fnmatch_lines(causes)
    result = project.run(None, "-Wdefault")
    result.assert_outcomes(passed=4, warnings=4)
    result.stdout.fnmatch_lines(["*warnings summary*", *causes])


def test_an_error_as_reused_ranks_end(project):
    source = f"""{LATE}
    @pytest.mark.mp(reuse=True, start_method="fork")
    @pytest.mark.parametrize("n", range(2))
    def test_a(n):
        if n == 0: CAUSES["thread"]()
    """
    project.run(source, "-Werror").assert_outcomes(passed=2, errors=1)
    project.run().stdout.fnmatch_lines(["*warnings summary*", "*KeyError: 'in a thread'"])


def test_errors_that_a_launched_function_cannot_catch_give_warnings(project):
    result = project.run_all(f"""{LATE}
    def work(rank, name): CAUSES[name]()

    @pytest.mark.parametrize("name", ["thread", "atexit"])
    def test_a(mp_context, name):
        mp_context.start_processes(work, (name,))
    """)
    result.assert_outcomes(passed=6, warnings=6)
    result.stdout.fnmatch_lines(
        [
            "*PytestUnhandledThreadExceptionWarning: ranks 0-1: Exception in thread*",
            "*KeyError: 'in a thread'",
            "*PytestUnraisableExceptionWarning: ranks 0-1: Exception ignored in atexit callback*",
        ]
    )


def test_a_server_that_fails_as_it_stops(project):
    result = project.run("""
        pytestmark = pytest.mark.mp(start_method="fork", expect={0: mph.Stopped()})

        def serve(world):
            world.barrier()
            if world.is_main: block()

        class TestCase(unittest.TestCase):
            def test_tear_down(self): serve(mph.current_world())
            def tearDown(self): assert not mph.current_world().is_main, "not closed"

        @pytest.mark.parametrize("code", ["cannot flush", 0, 143])
        def test_handler(mp_world, code):
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(code))
            serve(mp_world)

        @pytest.mark.parametrize("code", ["cannot flush", 0, 143])
        def test_finally(mp_world, code):
            try:
                serve(mp_world)
            finally:
                if mp_world.is_main: sys.exit(code)
    """)
    result.assert_outcomes(failed=3, passed=4)
    result.stdout.fnmatch_lines(
        [
            "rank 0: expected to run until stopped, but it raised AssertionError: not closed*",
            "rank 0: expected to run until stopped, but it exited with code 1 as it was stopped",
            "rank 0: expected to run until stopped, but it raised SystemExit: cannot flush as it was stopped",
        ]
    )


@pytest.mark.parametrize(
    ("code", "graceful", "state"),
    [(1, True, "failed"), (130, True, "failed"), (143, True, "succeeded"), (1, False, "succeeded")],
)
def test_a_command_that_exits_as_it_stops(code, graceful, state):
    program = (
        "import signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [15]); "
        f"print('up'); signal.sigwait([15]); sys.exit({code})"
    )
    role = mph.Role("server", [sys.executable, "-c", program], ready="up", expect=mph.Stopped(graceful))
    group = mph.launch(role)
    group.wait()
    assert (group.state, group.outcomes[0].exit_code) == (state, code)


def test_a_failure_followed_by_a_timeout_is_not_retried(project):
    result = project.run("""
        pytestmark = pytest.mark.mp(start_method="fork", nprocs=1, timeout=1, kill_after=0, retries=1)

        def test_exit(request):
            request.addfinalizer(block)
            sys.exit(3)

        def test_teardown(request):
            request.addfinalizer(block)
            request.addfinalizer(lambda: {}["in teardown"])

        @pytest.fixture
        def two_finalizers(request):
            request.addfinalizer(block)
            yield
            {}["in a fixture"]

        def test_fixture(two_finalizers): pass

        class TestCase(unittest.TestCase):
            def test_a(self): {}["in a method"]
            def tearDown(self): block()

        def lose_a_thread(rank):
            threading.Thread(target={}.pop, args=["in a thread"]).start()
            block()

        def test_thread(): lose_a_thread(0)

        @pytest.mark.mp(timeout=60)
        def test_launched_thread(mp_context): mp_context.start_processes(lose_a_thread, timeout=1)

        def exit_and_hang(rank):
            threading.Thread(target=block).start()
            sys.exit(3)

        @pytest.mark.mp(timeout=60)
        def test_launch(mp_context):
            mp_context.start_processes(exit_and_hang, timeout=1, expect=mph.Exits(3))
    """)
    result.assert_outcomes(failed=7)
    result.stdout.no_fnmatch_line("*fresh ranks try again*")
    result.stdout.fnmatch_lines(
        [
            "rank 0: exited with code 3, and then timed out after 1 s while tearing down fixtures",
            "KeyError: 'in teardown'",
            "KeyError: 'in a fixture'",
            "KeyError: 'in a method'",
            "*KeyError: 'in a thread'",
        ]
    )


def test_a_marker_that_cannot_take_effect_is_an_error(project):
    source = """
        @pytest.fixture
        def late(request): request.applymarker(pytest.mark.mp(nprocs=4))

        @pytest.mark.xfail
        def test_plain(late): note("ran")

        @pytest.mark.mp(start_method="fork")
        def test_in_ranks(late): note("ran")

        @pytest.mark.mp(start_method="fork", shared=["late"])
        def test_shared(late): note("ran")

        def test_body(request): request.applymarker(pytest.mark.mp)
    """
    project.pytester.maketxtfile(test_doc=">>> 1\n1")
    hook = "def pytest_itemcollected(item): item.name.endswith('.txt') and item.add_marker('mp')"
    project.write(hook, "conftest.py")
    result = project.run(source)
    result.assert_outcomes(errors=4, failed=1)
    result.stdout.fnmatch_lines(
        [
            "test_doc.txt has an mp marker, but a DoctestItem cannot run in ranks.",
            "test_plain was given an mp marker while it ran, which is too late to decide how it runs.",
        ]
    )
    assert not (project.path / "notes").exists()


def test_odd_text_breaks_neither_xdist_nor_the_junit_file(project):
    source = r"""
        NAME = os.fsdecode(b"caf\xe9")

        def work(rank): raise ValueError(NAME)

        def test_launch(mp_context): mp_context.start_processes(work)
        def test_package(): mph.start_processes(work, start_method="fork")
        def test_command(): mph.launch(mph.Role(NAME, ["sh", "-c", "exit 3"])).join()

        @pytest.mark.mp
        def test_skip(): pytest.skip(NAME)

        @pytest.mark.mp
        def test_property(record_property): record_property("a\x1b\x00b", 1)
    """
    result = project.run(source, "-pxdist", "-n1", "--mp-start-methods=fork", "--junitxml=report.xml")
    result.assert_outcomes(failed=3, skipped=1, passed=1)
    assert ElementTree.parse(project.path / "report.xml").find(".//property").get("name") == "a#x1B#x00b"
