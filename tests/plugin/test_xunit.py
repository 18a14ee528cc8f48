"""Tests for xunit-style set-up functions and ``unittest.TestCase`` in ranks."""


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


def test_a_fixture_error_in_a_test_case_is_an_error_under_any_start_method(project):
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
            if os.environ.get("MP_RANK") == "1":  # Rank 1 must not get the stop before its set-up.
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN + 5])

        def pytest_mp_rank_start(rank):
            if rank == 1:
                signal.pthread_sigmask(signal.SIG_SETMASK, [])
                block()
    """
    project.write(conftest, "conftest.py")
    project.run("""
        @pytest.mark.mp(start_method="spawn", kill_after=WAIT_TIMEOUT)
        class Case(unittest.TestCase):
            def test_a(self): self.fail()
    """).assert_outcomes(failed=1)


def test_a_test_case_that_never_reaches_ranks_is_torn_down_cleanly(project):
    source = """
        @pytest.fixture(scope="module")
        def broken(): raise ValueError

        class TestIt(unittest.TestCase):
            @pytest.mark.mp(start_method="fork")
            def test_skipped(self): pass

            @pytest.mark.mp(nproc=2)
            def test_refused(self): pass

            @pytest.mark.mp
            @pytest.mark.usefixtures("broken")
            def test_broken_fixture(self): pass
    """
    project.run(source, "--mp-start-methods=spawn").assert_outcomes(skipped=1, errors=2)
