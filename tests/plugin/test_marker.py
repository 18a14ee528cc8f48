"""Tests for the ``mp`` marker: which test items it generates, and which options they get."""

import pytest


def ids(project, source, *args):
    result = project.run(source, "--collect-only", "-q", *args)
    return [line.partition("::")[2] for line in result.outlines if "::" in line]


def test_the_body_runs_in_each_rank_as_one_item(project):
    project.run_all("""
        @pytest.mark.mp(nprocs=3)
        def test_a(mp_rank, mp_start_method):
            assert (os.environ["MP_RANK"], os.environ["MP_WORLD_SIZE"]) == (str(mp_rank), "3")
            note(f"{mp_start_method} {mp_rank} {os.getpid()}")
    """).assert_outcomes(passed=3)
    notes = [line.split() for line in project.read("notes").splitlines()]
    assert len({(method, rank) for method, rank, _ in notes}) == len({pid for *_, pid in notes}) == 9


def test_generated_test_ids(project):
    source = """
        @pytest.mark.mp
        def test_selected(): pass
        @pytest.mark.mp(start_method="spawn")
        def test_one(): pass
        @pytest.mark.mp(nprocs=[2, 4], start_method=["forkserver", "fork"])
        def test_lists(): pass
        def test_context(mp_context): pass
        def test_string(mp_start_method): pass
        @pytest.mark.parametrize("mp_start_method", ["spawn"])
        def test_own(mp_context, mp_start_method): pass
        @pytest.mark.parametrize("x", [1, pytest.param(2, marks=pytest.mark.mp(nprocs=[3]))])
        def test_param(x): pass
        def test_plain(): pass
    """
    assert ids(project, source, "--mp-start-methods=fork,spawn") == [
        *["test_selected[fork]", "test_selected[spawn]", "test_one"],
        *[f"test_lists[{n}-{method}]" for n in ("n2", "n4") for method in ("forkserver", "fork")],
        *["test_context[fork]", "test_context[spawn]", "test_string[fork]", "test_string[spawn]"],
        *[
            "test_own[spawn]",
            "test_param[1]",
            "test_param[2-n3-fork]",
            "test_param[2-n3-spawn]",
            "test_plain",
        ],
    ]


def test_the_closest_option_wins_key_by_key(project):
    project.write("[pytest]\nmp_nprocs = 6\nmp_timeout = 50\nmp_start_methods = fork", "pytest.ini")
    project.write("def test_flag(mp_context): assert mp_context.nprocs == 5", "test_unmarked.py")
    source = """
        pytestmark = pytest.mark.mp(nprocs=4, env={"FROM": "module"})

        def size():
            assert os.environ["FROM"] == "module"
            return int(os.environ["MP_WORLD_SIZE"])

        def test_module(): assert size() == 4

        @pytest.mark.mp(nprocs=3)
        class TestBase:
            SIZE = 3
            def test_class(self): assert size() == self.SIZE

        @pytest.mark.mp(nprocs=2)
        class TestDerived(TestBase):
            SIZE = 2

            @pytest.mark.mp(nprocs=1)
            @pytest.mark.parametrize("n", [1, pytest.param(3, marks=pytest.mark.mp(nprocs=3))])
            def test_function(self, n): assert size() == n

            @pytest.mark.mp(nprocs=None)
            def test_call(self, mp_context):
                assert mp_context.start_processes(lambda rank: size()).results == [2, 2]
                assert mp_context.start_processes(lambda rank: size(), nprocs=1).results == [1]
    """
    project.run(source, "--mp-nprocs=5").assert_outcomes(passed=7)


def test_the_command_line_filters_markers_but_the_ini_file_and_calls_do_not(project):
    source = """
        @pytest.mark.mp(start_method=["fork", "forkserver"])
        def test_marker(): pass

        def test_call(mp_context):
            mp_context.start_processes(abs, start_method="spawn")
    """
    result = project.run(source, "--mp-start-methods=fork")
    result.assert_outcomes(passed=2, skipped=1)
    result.stdout.fnmatch_lines(
        ["SKIPPED * test_it.py:*: start method forkserver is not in --mp-start-*=fork"]
    )
    project.run(source, "-o", "mp_start_methods=fork").assert_outcomes(passed=3)


def test_rank_tests_and_driver_tests_are_distinguished(project):
    source = """
        def where():
            return "rank" if "MP_RANK" in os.environ else "controller"

        @pytest.fixture
        def launched(mp_context):
            return mp_context.start_processes(abs).results

        @pytest.mark.mp
        def test_driver(mp_context, launched): assert where() == "controller"
        @pytest.mark.mp
        def test_nested(mp_context, mp_rank, launched): assert (where(), launched) == ("rank", [0, 1])
        @pytest.mark.mp(driver=False)
        def test_forced_ranks(mp_context): assert where() == "rank"
        @pytest.mark.mp(driver=True)
        def test_forced_driver(launched): assert where() == "controller"
        @pytest.mark.mp
        def test_idle_driver(mp_context): pass
        def test_unmarked_and_idle(mp_context): pass

        @pytest.mark.mp
        def test_unclear(launched): pass
        def test_unmarked(mp_rank): pass
        def test_unmarked_late(request): request.getfixturevalue("mp_rank")
        @pytest.mark.mp(driver=True)
        def test_contradiction(mp_rank): pass
    """
    result = project.run(source, "--mp-start-methods=fork", "-Wignore::DeprecationWarning")
    result.assert_outcomes(passed=6, errors=3, failed=1, warnings=1)
    result.stdout.fnmatch_lines(
        [
            "Mark it @pytest.mark.mp(driver=True)*",
            "Put @pytest.mark.mp(nprocs=2) above the test*",
            "*marked driver=True*has no mp_rank*",
            "*test_idle_driver* started no process*",
        ]
    )


WRONG = {
    "nproc=2": "unknown option nproc=2. Did you mean 'nprocs'?",
    "drvier=True": "unknown option drvier=True. Did you mean 'driver'?",
    "4": "options must be keyword arguments. Did you mean nprocs=4?",
    "nprocs=[2, 0]": "nprocs=[2, 0]: the number of ranks is a whole number from 1 to 1024.",
    "nprocs=[]": "nprocs=[]: list at least one number of ranks.",
    "start_method='spwan'": "start_method='spwan': there is no start method 'spwan'. Did you mean 'spawn'?",
    "timeout=-1": "timeout=-1: give a number of seconds that is not negative.",
    "expect={2: mph.Exits(1)}": "expect names rank 2, but with nprocs=2 the ranks are numbered 0 to 1.",
    "expect=mph.Stopped()": "expect=Stopped() for every rank would stop the body as soon as it starts.",
}


def test_a_wrong_marker_is_an_error_of_that_test_alone(project):
    tests = [f"@pytest.mark.mp({given})\ndef test_{n}(): note('ran')\n" for n, given in enumerate(WRONG)]
    result = project.run("".join(tests) + "def test_good(): pass")
    result.assert_outcomes(passed=1, errors=len(WRONG))
    text = result.stdout.str().replace("[forkserver]", "")
    for n, says in enumerate(WRONG.values()):
        assert f"\n@pytest.mark.mp on test_{n}: {says}" in text
    assert "traceback entries are hidden" not in text
    assert not (project.path / "notes").exists()


def test_a_testcase_runs_under_each_method_in_turn(project):
    result = project.run_all("""
        class Base(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def bind(self, mp_start_method):
                self.method = mp_start_method

        @pytest.mark.mp(nprocs=1)
        class TestRanks(Base):
            @classmethod
            def setUpClass(cls):
                cls.made_in = os.getpid()

            def test_a(self):
                self.assertEqual(self.made_in, os.getpid())
                note(f"rank-{self.method}")

            def test_fails_under_one(self):
                if self.method == "fork":
                    self.skipTest("not here")
                self.assertNotEqual(self.method, "spawn")

        class TestDriver(Base):
            def test_a(self):
                note(f"driver-{self.method}")

            def test_fails_under_one(self):
                self.assertNotEqual(self.method, "spawn")
    """)
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["start_method=spawn, nprocs=1", "start_method=spawn, nprocs=2"])
    methods = ("fork", "spawn", "forkserver")
    assert project.read("notes").split() == [f"{kind}-{m}" for kind in ("rank", "driver") for m in methods]


def test_expectations_apply_to_the_body_only(project):
    result = project.run_all("""
        EXPECT = {0: mph.Killed("SIGIOT"), 1: mph.Exits(12), 2: mph.Raises(LookupError), 3: mph.Stopped()}

        @pytest.mark.mp(nprocs=4, expect=EXPECT)
        def test_met(mp_rank):
            [os.abort, lambda: sys.exit(12), {}.popitem, block][mp_rank]()

        @pytest.mark.mp(nprocs=1, expect=mph.Raises(KeyError))
        def test_missed():
            assert 1 == 2

        @pytest.fixture
        def crashes():
            os.abort()

        @pytest.mark.mp(nprocs=1, expect=mph.Killed("SIGABRT"))
        def test_in_a_fixture(crashes): pass
    """)
    result.assert_outcomes(passed=3, failed=3, errors=3)
    result.stdout.fnmatch_lines(
        ["FAILED * - rank 0: expected to raise KeyError, but it raised AssertionError*"]
    )
    result.stdout.fnmatch_lines(["ERROR * but it was killed by SIGABRT while setting up fixtures"])


@pytest.mark.parametrize("mode", ["prepend", pytest.param("append", marks=pytest.mark.thorough), "importlib"])
def test_ranks_import_test_modules_under_every_import_mode(project, mode):
    source = """
        def work(rank):
            assert rank + 40 == 40

        def test_driver(mp_context):
            with pytest.raises(mph.ProcessRaisedException, match=r"assert .1 . 40. == 40"):
                mp_context.start_processes(work)

        @pytest.mark.mp
        def test_ranks(): pass
    """
    project.write(source, "code/deep/test_it.py")
    project.run_all(None, f"--import-mode={mode}").assert_outcomes(passed=6)


def test_errors_in_set_up_and_tear_down_neither_hide_a_failure_nor_meet_an_expectation(project):
    result = project.run_all("""
        @pytest.mark.mp(nprocs=1)
        class TestBoth(unittest.TestCase):
            def tearDown(self): raise ValueError("second")
            def test_both_show(self): assert False, "first"

            @pytest.mark.mp(expect=mph.Raises(ValueError))
            def test_missed(self): pass

        @pytest.mark.mp(nprocs=1, expect=mph.Raises(ValueError))
        class TestEarly(unittest.TestCase):
            def setUp(self): raise ValueError
            def test_missed(self): pass

        @pytest.mark.mp(expect={0: mph.Raises(ValueError), 1: mph.Stopped()})
        class TestGood(unittest.TestCase):
            def test_met(self): block() if os.environ["MP_RANK"] == "1" else int("x")

        @pytest.mark.mp(nprocs=1, expect=mph.Killed(6))
        class TestLate(unittest.TestCase):
            def tearDown(self): os.abort()
            def test_missed(self): pass
    """)
    result.assert_outcomes(passed=1, failed=4, errors=1)
    result.stdout.fnmatch_lines_random(["FAILED *both_show - *first*", "ERROR *both_show - *second"])


def test_xfail_does_not_cover_an_invalid_marker_or_a_met_expectation(project):
    project.run("""
        pytestmark = pytest.mark.xfail(strict=True)

        @pytest.mark.mp(nproc=2)
        def test_typo(): pass

        @pytest.mark.mp(expect=mph.Raises(ValueError))
        def test_passes_unexpectedly(): raise ValueError
    """).assert_outcomes(errors=1, failed=1)
