"""Tests of what a search reports, of replays, and of how it gets on with pytest's features."""

import json
import re

import pytest

RACE = """
    @pytest.mark.mp(explore="orders")
    def test_a(tmp_path, mp_rank):
        print("output of rank", mp_rank)
        if not (tmp_path / "out").exists():
            (tmp_path / "out").mkdir()
"""
FIXED = RACE.replace("mkdir()", "mkdir(exist_ok=True)")


def replay_arguments(result):
    [command] = re.findall(r"^replay: pytest (.*)", result.stdout.str(), re.MULTILINE)
    return [word.strip("'") for word in command.split()]


@pytest.mark.any_method
def test_a_race_is_shown_and_replayed(project, method):
    result = project.run(RACE, f"--mp-start-methods={method}", "--mp-timeline=page.html")
    table = [
        "rank 0: FileExistsError: [[]Errno 17] File exists: 'out'    (run 5 of 200; replayed 3 of 3)",
        "",
        "  rank 0                      rank 1",
        "  stat out (missing)                               test_it.py:9   held here",
        "                              stat out (missing)   test_it.py:9",
        "                              mkdir out            test_it.py:10",
        "  mkdir out (exists already)                       test_it.py:10",
        "  FAILS: FileExistsError: *",
    ]
    result.stdout.fnmatch_lines(["*- the order that failed -*", *table], consecutive=True)
    assert result.stdout.lines.count("output of rank 0") == 1
    [group] = json.loads(re.search(r'\{"groups".*\}', project.read("page.html"))[0])["groups"]
    assert [text for _, text in group["ranks"][1]["steps"]] == [
        "step 2: stat out (missing) at test_it.py:9",
        "step 3: mkdir out at test_it.py:10",
    ]

    arguments = replay_arguments(result)
    project.run(None, *arguments).stdout.fnmatch_lines(["*(a replay)", *table[1:]], consecutive=True)
    fixed = project.run(FIXED.replace("mkdir(exist_ok=True)", "exists()"), *arguments)
    fixed.assert_outcomes(failed=1)
    fixed.stdout.fnmatch_lines(["*The code now takes other steps*"])


def test_replays_that_cannot_be_used(project):
    source = f"{RACE}\n    def test_plain(): pass"
    malformed = project.run(source, "--mp-replay=1x4")
    assert malformed.ret == pytest.ExitCode.USAGE_ERROR
    malformed.stderr.fnmatch_lines(["*--mp-replay=1x4: this is not a replay token*"])
    token = "--mp-replay=v1:kills.0.0:0x1:1:00000000"
    project.run(None, token).stdout.fnmatch_lines(
        ["*the token is for explore='kills', but this test has 'orders'*"]
    )
    unused = project.run(None, token, "-k", "plain")
    assert unused.ret == pytest.ExitCode.USAGE_ERROR
    unused.stdout.fnmatch_lines(["--mp-replay: nothing was replayed*"])


def test_what_passing_searches_say(project):
    result = project.run(
        FIXED
        + """
    @pytest.mark.mp(explore="orders", explore_runs=2)
    def test_apart(tmp_path, mp_rank):
        (tmp_path / str(mp_rank)).mkdir()

    @pytest.mark.mp(explore="kills", explore_runs=3, nprocs=1)
    def test_short(tmp_path):
        for name in "abcde":
            (tmp_path / name).mkdir()

    def test_elsewhere(mp_context, tmp_path_factory):
        folder = tmp_path_factory.mktemp("other")
        work = lambda rank: (mph.point(), (folder / "file").touch())
        mp_context.start_processes(work, explore="orders", explore_paths="typo")
        """,
        "-v",
    )
    result.assert_outcomes(passed=4, warnings=1)
    result.stdout.fnmatch_lines_random(
        [
            "*test_a[[]*explore='orders' passed 11 runs with * points in all. The search was complete*",
            "*test_apart*passed 2 runs with 4 points in all. The search was not complete.",
            "*PytestWarning: explore='orders' saw no two ranks touch the same thing*",
            "*test_short*cut short after 2 of 5 points. To try them all, set explore_runs=6.",
            "*test_elsewhere*saw no rank touch typo, which is in explore_paths.",
            "*test_elsewhere*did not hold the ranks as they changed */file. If they share*",
        ]
    )


REFUSALS = {
    "no_point": ('@mp(explore="orders")', "", "pass", "saw no point, so it had nothing to try"),
    "xfail_no_point": ('@pytest.mark.xfail\n@mp(explore="orders")', "", "pass", "saw no point"),
    "no_write": ('@mp(explore="errors")', "mp_world", "mp_world.barrier()", "the disk was never full"),
    "few_runs": ('@mp(explore="kills", explore_runs=1)', "", "mph.point()", "explore_runs=1 is too few"),
    "warm": (
        '@mp(explore="kills", explore_paths="d")',
        "",
        'os.makedirs("d", exist_ok=True)',
        "tried no fault",
    ),
    "reuse": ('@mp(explore="orders", reuse=True)', "", "pass", "cannot be combined with reuse"),
    "retries": ('@mp(explore="orders", retries=1)', "", "pass", "cannot be combined with retries"),
    "call_retries": ("", "mp_context", "mp_context.start_processes(abs, retries=1, **O)", "with retries"),
    "background": (
        "",
        "mp_context",
        "mp_context.start_processes(abs, join=False, **O)",
        "without join=False",
    ),
    "two": ("", "mp_context", "[mp_context.start_processes(abs, **O) for _ in 'ab']", "two launches"),
    "package": ("", "", "mph.start_processes(abs, **O)", "only through mp_context"),
    "nested": (
        "@mp(driver=False)",
        "mp_context",
        "mp_context.start_processes(abs, **O)",
        "pytest's own process",
    ),
    "executor": ("", "mp_context", "mp_context.executor(**O)", "Executor: explore='orders'"),
    "pool": ("", "", "mph.RankPool(1, **O)", "RankPool: explore='orders'"),
    "roles": ("", "mp_context", "mp_context.launch(mph.Role('r', abs), **O)", "launch: explore='orders'"),
    "unused": ('@mp(explore="orders")', "mp_context", "pass", "nothing was explored"),
}


def test_refusals(project):
    source = 'mp = pytest.mark.mp\nO = {"explore": "orders"}\n'
    for name, (decorator, arguments, body, _) in REFUSALS.items():
        source += f"{decorator}\ndef test_{name}({arguments}):\n    {body}\n"
    result = project.run(source, "--mp-start-methods=fork", "-vv")
    result.assert_outcomes(failed=len(REFUSALS) - 2, errors=2)
    result.stdout.fnmatch_lines_random(
        [f"* test_it.py::test_{name}* - *{row[3]}*" for name, row in REFUSALS.items()]
    )


def test_a_search_is_skipped_under_another_listener(project):
    project.write(
        """
        from pytest_mpharness._system.linux_seccomp import hold_calls
        listener = hold_calls(["mknod"], except_writes_to=None)
        """,
        "conftest.py",
    )
    driver = """
    def test_b(mp_context):
        with pytest.raises(Exception):
            mp_context.start_processes(abs, explore="kills")
    """
    result = project.run(RACE + driver, "--mp-start-methods=fork")
    result.assert_outcomes(skipped=2)
    result.stdout.fnmatch_lines(["*cannot run here: another program already holds*"])


def test_each_way_in_which_a_run_can_fail(project):
    result = project.run(
        """
        import ctypes
        pytestmark = pytest.mark.mp(start_method="fork")
        orders = pytest.mark.mp(explore="orders")

        def race(folder):
            if not (folder / "out").exists():
                (folder / "out").mkdir()

        @pytest.fixture
        def racy_set_up(tmp_path):
            race(tmp_path)

        @pytest.fixture
        def racy_teardown(tmp_path):
            yield
            race(tmp_path)

        @pytest.fixture
        @mph.shared
        def checked(tmp_path):
            yield
            assert (tmp_path / "last").read_text() == "1"

        @orders
        def test_set_up(racy_set_up): pass

        @orders
        def test_teardown(racy_teardown): pass

        @orders
        def test_shared_teardown(checked, tmp_path, mp_rank):
            (tmp_path / "last").write_text(str(mp_rank))

        @orders
        def test_crash(tmp_path):
            try:
                race(tmp_path)
            except FileExistsError:
                ctypes.string_at(0)

        @pytest.mark.mp(explore="errors", nprocs=1)
        def test_assert_on_a_full_disk(tmp_path):
            assert os.system(f"mkdir {tmp_path}/new") == 0

        @orders
        class TestUnit(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def folder(self, tmp_path):
                self.path = tmp_path

            def test_case(self):
                race(self.path)

        class TestDriverUnit(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def given(self, tmp_path, mp_context):
                self.path, self.context = tmp_path, mp_context

            @pytest.mark.mp(driver=True)
            def test_driver_case(self):
                self.context.start_processes(lambda rank: race(self.path), explore="orders")

        @pytest.mark.xfail(raises=FileExistsError, strict=True)
        @orders
        def test_xfail(tmp_path):
            race(tmp_path)

        @pytest.mark.xfail(strict=True)
        @orders
        def test_xpass():
            mph.point()

        @orders
        def test_skip():
            pytest.skip("no")
        """,
        "--tb=native",
    )
    result.assert_outcomes(failed=7, errors=1, xfailed=1, skipped=1)
    assert result.stdout.str().count("replayed 3 of 3") == 7
    result.stdout.fnmatch_lines_random(
        ["ERROR *test_set_up*FileExistsError*", "*FAILS: killed by SIGSEGV", "[[]XPASS(strict)]*"]
    )


def test_a_failure_that_does_not_come_back_still_fails(project):
    result = project.run(
        """
        runs = []
        def test_a(mp_context):
            runs.append(None)
            print("this is run", len(runs))
            mp_context.start_processes(lambda rank: mph.point(), explore="orders", start_method="fork")
            assert len(runs) != 2

        def test_b(mp_context, runs=[]):
            runs.append(None)
            assert len(runs) == 1
            mp_context.start_processes(lambda rank: mph.point(), explore="orders", start_method="fork")

        def test_timeout_while_shrinking(mp_context, runs=[]):
            runs.append(None)
            work = lambda rank: [mph.point() for _ in "abc"]
            timeout = 1e-6 if len(runs) == 3 else 60
            mp_context.start_processes(work, explore="orders", start_method="fork", timeout=timeout)
            assert len(runs) == 1
        """
    )
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(
        ["Run 2 of the search failed before any rank had taken a step. *", "*replayed 3 of 3)"]
    )
    result.stdout.fnmatch_lines(
        ["*(run 2 of 200; replayed 0 of 3)", "Not every replay failed*", "this is run 2"]
    )
    assert result.stdout.str().count("\nthis is run") == 1


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest has had subtests since version 9")
@pytest.mark.parametrize("ending", ["pass", "text == '1' or pytest.skip()"], ids=["returns", "skips"])
def test_only_the_reported_run_shows_its_subtests(project, ending):
    result = project.run(
        f"""
        def test_a(mp_context, tmp_path, subtests):
            def work(rank):
                (tmp_path / "last").write_text(str(rank))
            mp_context.start_processes(work, explore="orders", start_method="fork")
            text = (tmp_path / "last").read_text()
            with subtests.test("last"):
                assert text == "1"
            {ending}
        """
    )
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["a subtest failed *replayed 3 of 3)"])


def test_a_deadlock_and_a_timeout_show_stacks(project):
    result = project.run(
        """
        import multiprocessing, queue
        def take(rank, locks):
            threading.Thread(target=wait_in_native_code, daemon=True).start()
            with locks[rank], locks[1 - rank]:
                pass

        def test_deadlock(mp_context):
            mp_context.start_processes(take, ([mp_context.Lock(), mp_context.Lock()],), explore="orders")

        def wait_in_native_code():
            queue.SimpleQueue().get(timeout=1000)

        @pytest.mark.mp(explore="orders", timeout=2)
        def test_timeout(mp_world):
            if mp_world.rank == 0:
                child = multiprocessing.get_context("fork").Process(target=wait_in_native_code)
                child.start()
                child.join()
            mp_world.barrier()
        """,
        "--mp-start-methods=fork",
    )
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(
        [
            "E * deadlock: rank 0 waits to acquire lock ?, which rank 1 holds",
            "E * with locks[[]rank], locks[[]1 - rank]:",
            "*did not end within the timeout of 2 s",
            "*queue.SimpleQueue().get(timeout=1000)",
            "*- the order that failed -*",
            "  waits for a child process",
            "  *waits in barrier() at test_it.py:*",
        ]
    )


def test_runs_that_never_end_are_stopped_with_advice(project):
    project.write(
        """
        from pytest_mpharness._explore import limits
        limits.MAX_STEPS = 500
        limits.MAX_CPU_SECONDS = 0.1
        """,
        "conftest.py",
    )
    result = project.run(
        """
        import time
        pytestmark = pytest.mark.mp(explore="orders", start_method="fork")

        def test_polls(tmp_path):
            while not (tmp_path / "never").exists():
                time.sleep(1)

        def test_spins(mp_rank):
            while mp_rank == 0:
                pass
            mph.point()
        """
    )
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(
        [
            "*did not end: the run never stops reaching points",
            "*... those * rows repeat * times",
            "*If a rank polls for something that never happens*",
            "*did not end: the run does not reach its next point",
            "  runs without reaching a point",
            "*call pytest_mpharness.point() in its loop*",
        ]
    )


@pytest.mark.thorough
def test_coverage_and_xdist(project):
    source = """
        @pytest.mark.mp(explore="orders")
        def test_a(tmp_path, mp_rank):
            if mp_rank == 0:
                (tmp_path / "flag").mkdir()
            elif (tmp_path / "flag").exists():
                print("second")
            else:
                print("first")
    """
    project.write(RACE, "test_race.py")
    plugins = ["-p", "xdist.plugin", "-p", "pytest_cov.plugin"]
    result = project.run(source, *plugins, "-n", "1", "--cov=.", "--cov-report=term-missing", "--tb=native")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*mkdir out (exists already)*test_race.py:10", "test_it.py * 100%"])


def test_pdb_opens_once_and_a_breakpoint_holds_the_order(project):
    project.write(RACE)
    with project.on_a_terminal("--pdb", "--mp-start-methods=fork") as screen:
        screen.expect("Debugging rank 0")
        screen.expect(r"\(Pdb\)")
        screen.sendline("c")
        assert screen.expect([r"--mp-replay=(\S+)\s", r"\(Pdb\)"]) == 0
        token = screen.match[1]

    project.write(RACE.replace("print(", "mp_rank or breakpoint(); print("))
    with project.on_a_terminal(f"--mp-replay={token}", "--mp-start-methods=fork") as screen:
        for command in ("p (tmp_path / 'out').exists()", "n", "n", "p (tmp_path / 'out').exists()", "c"):
            screen.expect(r"\(Pdb\)")
            screen.sendline(command)
        screen.expect(r"FileExistsError.*\(a replay\)")
        assert screen.expect(["1 failed", "other steps"]) == 0


def test_a_long_search_shows_its_progress(project):
    project.write(
        """
        import time
        def test_a(mp_context):
            time.sleep(0.4)
            mp_context.start_processes(lambda rank: [mph.point() for _ in "abc"], explore="orders")
        """
    )
    with project.on_a_terminal("--mp-explore-runs=5", "--mp-start-methods=fork") as screen:
        screen.expect(r"\[run \d of 5\]")
        screen.expect("1 passed")
