"""Tests for ``--mp-isolate``, which runs every unmarked test in a rank of its own."""

import pytest

SUITE = """
    def documented():
        '''
        >>> 1 + 1
        2
        '''

    @pytest.fixture(scope="session")
    def lock(): return threading.Lock()

    def child(): assert 1 + 1 == 3

    def test_pollutes(lock): os.environ["DIRTY"] = "1"
    def test_clean(lock): assert "DIRTY" not in os.environ
    def test_main(): assert (multiprocessing.current_process().name, in_controller()) == ("MainProcess", True)
    def test_crash(): os.abort()
    def test_leak(): leak_child()

    @pytest.mark.parametrize("value", [1])
    def test_assert(value): assert value == 2

    def test_child():
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()

    class TestCase(unittest.TestCase):
        def test_method(self): os._exit(0)

    def test_driver(mp_context): assert "MP_RANK" not in os.environ

    @pytest.mark.mp
    def test_marked(mp_world): assert mp_world.size == 2
"""


@pytest.mark.parametrize("options", [[], ["-p", "xdist.plugin", "-n2"]], ids=["plain", "xdist"])
def test_one_flag_isolates_a_suite(project, options):
    result = project.run(SUITE, "--mp-isolate", "--doctest-modules", *options)
    result.assert_outcomes(passed=7, failed=4, warnings=1)
    result.stdout.fnmatch_lines_random(
        [
            "FAILED test_it.py::test_assert[[]1] - assert 1 == 2",
            "FAILED test_it.py::test_crash - rank 0: killed by SIGABRT",
            "FAILED test_it.py::test_child - rank 0: child * failed: assert (1 + 1) == 3",
            "FAILED test_it.py::TestCase::test_method - rank 0: exited with code 0*",
            "PASSED test_it.py::test_marked[[]forkserver]",
            "- --mp-isolate: 1 item ran in pytest's own process, *: 1 DoctestItem.",
        ]
    )


def test_the_ini_key_with_a_start_method_coverage_and_a_timeout(project):
    project.write("[pytest]\nmp_isolate = true", "pytest.ini")
    project.write("def used():\n    return 1", "library.py")
    source = """
        import library
        IMPORTED_BY = os.getpid()

        def test_spawned(): assert (IMPORTED_BY, library.used()) == (os.getpid(), 1)

        def test_late_marker(request): request.applymarker(pytest.mark.mp)
    """
    result = project.run(source, "--mp-start-methods=spawn,fork", "-p", "pytest_cov.plugin", "--cov=library")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["mpharness: *, isolate", "*too late*", "library.py * 100%"])

    result = project.run("def test_hang(): block()", "--mp-timeout=1")
    result.stdout.fnmatch_lines(
        ["*in test_hang", "FAILED test_it.py::test_hang - rank 0: timed out after 1 s"]
    )


def test_a_wrong_value_is_rejected(project):
    result = project.run("", "-o", "mp_isolate=sometimes")
    result.stderr.fnmatch_lines(["*mp_isolate = 'sometimes': give true or false."])
