"""Tests for judged children: the processes of ``mp_context``, and the descendants of ranks."""

import sys

import pytest


def test_an_assert_in_a_context_process_fails_the_test(project):
    source = """
        def child(): assert len([1, 2]) == 3

        def run(process):
            process.start()
            process.join()
            return process

        def test_assert(mp_context): run(mp_context.Process(target=child))
        def test_fail(mp_context): run(mp_context.Process(target=pytest.fail, args=("on purpose",)))
        def test_late_clean_up(mp_context): run(mp_context.Process(target=child)).terminate()
        def test_exit_code_is_read(mp_context): assert run(mp_context.Process(target=child)).exitcode == 1
    """
    result = project.run_all(source, "-Werror")
    result.assert_outcomes(failed=9, passed=3)
    for method in ("fork", "spawn", "forkserver"):
        result.stdout.fnmatch_lines([f"FAILED *test_assert[[]{method}] - *(child) failed: assert 2 == 3"])
    result.stdout.fnmatch_lines(["*in child", "*def child(): assert len*", "*where 2 = len([[]1, 2])"])


def test_descendants_of_a_rank_are_judged_at_any_depth(project, method):
    source = f"""
        context = multiprocessing.get_context({method!r})

        class Grandchild(context.Process):
            def run(self): assert "a".upper() == "B"

        def child():
            grandchild = Grandchild()
            grandchild.start()
            grandchild.join()

        def start_child(rank):
            if rank == 1:
                context.Process(target=child).start()

        @pytest.mark.mp
        def test_rank_test(mp_rank): start_child(mp_rank)

        def test_launch(mp_context):
            with pytest.raises(mph.ProcessRaisedException, match="'A' == 'B'") as caught:
                mp_context.start_processes(start_child)
            assert (caught.value.error_index, type(caught.value.exception)) == (1, AssertionError)
    """
    result = project.run(source, f"--mp-start-methods={method}")
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(
        ["FAILED * - rank 1: child Grandchild-* (Grandchild.run) failed: assert 'A' == 'B'"]
    )


ENDINGS = """
    from concurrent.futures import ProcessPoolExecutor, process

    def exits_on_sigterm(ready):
        signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
        ready.release()
        block()

    def use(context, name):
        if name == "executor":
            with ProcessPoolExecutor(1, context) as executor, pytest.raises(process.BrokenProcessPool):
                executor.submit(os.abort).result()
            return
        ready = context.Semaphore(0)
        target, args = {
            "raises": (int, ["x"]),
            "crashes": (os.abort, []),
            "exits": (os._exit, [3]),
            "returns": (int, []),
        }.get(name, (exits_on_sigterm, [ready]))
        child = context.Process(target=target, args=args)
        child.start()
        if target is exits_on_sigterm:
            await_ranks(ready)
            assert child.exitcode is None
            child.terminate() if name == "terminated" else os.kill(child.pid, signal.SIGSEGV)
        child.join()

    NAMES = ["raises", "crashes", "exits", "returns", "terminated", "signalled", "executor"]

    @pytest.mark.parametrize("name", NAMES)
    def test_driver(mp_context, name): use(mp_context, name)

    @pytest.mark.mp(nprocs=1)
    @pytest.mark.parametrize("name", NAMES)
    def test_rank(name): use(multiprocessing.get_context("fork"), name)
"""


@pytest.mark.parametrize(
    ("policy", "failed", "warned"),
    [("warn", [], ["raises", "crashes"]), ("fail", ["raises", "crashes", "exits"], []), ("ignore", [], [])],
)
def test_the_option_decides_about_other_endings(project, policy, failed, warned):
    threads = "-Wignore:This process:DeprecationWarning"
    result = project.run(ENDINGS, f"--mp-children={policy}", "--mp-start-methods=fork", threads)
    result.assert_outcomes(failed=2 * len(failed), passed=14 - 2 * len(failed), warnings=2 * len(warned))
    for name in failed:
        result.stdout.fnmatch_lines([f"FAILED *test_driver[[]{name}-*", f"FAILED *test_rank[[]{name}-*"])
    if policy != "ignore":
        result.stdout.fnmatch_lines_random(["*(abort) was killed by SIGABRT*", "*(int) raised ValueError: *"])


def test_workers_that_end_as_they_should_cause_no_alarm(project, method, short_tmpdir):
    source = """
        from concurrent.futures import ProcessPoolExecutor

        def fails(): assert False

        def use(context):
            with context.Pool(2, maxtasksperchild=1) as pool:
                assert pool.map(abs, [-1, -2]) == [1, 2]
                # Pool.terminate() can hang if it is called while the pool replaces a worker.
                pool.close()
                pool.join()
            with context.Pool(2) as pool:
                with pytest.raises(AssertionError):
                    pool.apply(fails)
                pool.apply_async(block)
            with ProcessPoolExecutor(1, context) as executor:
                assert executor.submit(abs, -1).result() == 1
            with context.Manager() as manager:
                assert manager.list([1])[0] == 1
            context.Process(target=block, daemon=True).start()

        def test_driver(mp_context): use(mp_context)

        @pytest.mark.mp(nprocs=1)
        def test_rank(mp_start_method): use(multiprocessing.get_context(mp_start_method))
    """
    options = ["--mp-children=fail", "-Werror", "-Wignore:This process:DeprecationWarning"]
    project.run(source, f"--mp-start-methods={method}", *options).assert_outcomes(passed=2)


def test_a_test_that_waits_for_a_failed_child_is_stopped(project):
    source = """
        def child(queue): assert queue is None
        def vanishes(queue): os._exit(3)

        def wait_for(context, target):
            queue = context.SimpleQueue()
            context.Process(target=target, args=(queue,)).start()
            queue.get()

        @pytest.mark.mp(timeout=None)
        def test_driver(mp_context): wait_for(mp_context, child)

        @pytest.mark.mp(children="fail")
        def test_rank(mp_rank):
            wait_for(multiprocessing.get_context("fork"), vanishes) if mp_rank else block()
    """
    # An xdist worker has a thread, so Python 3.12 and later warn when it forks.
    in_parallel = ["-p", "xdist.plugin", "-n2", "-Wignore:This process:DeprecationWarning"]
    result = project.run(source, "--mp-start-methods=fork", *in_parallel)
    result.assert_outcomes(failed=2, warnings=0)
    result.stdout.fnmatch_lines_random(
        [
            "FAILED *test_driver* - child * (child) failed: assert * is None",
            "the harness stopped the test's body 5 s after a child had failed it",
            "FAILED *test_rank* - rank 1: child * (vanishes) exited with code 3",
            "The harness stopped rank 1 5 s after that failure.",
            "*in wait_for",
        ]
    )


def test_a_failed_child_is_shown_beside_the_failure_that_it_causes(project):
    source = """
        def child(): assert 1 + 1 == 3

        def run(context):
            process = context.Process(target=child)
            process.start()
            process.join()
            raise LookupError("no result")

        def test_driver(mp_context): run(mp_context)

        @pytest.mark.mp(nprocs=1)
        def test_rank(): run(multiprocessing.get_context("fork"))

        @pytest.fixture
        def server(mp_context):
            process = mp_context.Process(target=child)
            process.start()
            process.join()
            return process

        @pytest.fixture
        def checked(server):
            yield
            assert server.exitcode == 1

        def test_fixture(server): pass
        def test_read_in_teardown(checked): pass
    """
    result = project.run(source, "--mp-start-methods=fork")
    result.assert_outcomes(failed=2, passed=2, errors=1)
    result.stdout.fnmatch_lines(
        [
            "*ERROR at teardown of test_fixture*",
            "*- Failure of a child -*",
            "child * failed: assert (1 + 1) == 3",
            "*- a child of rank 0 -*",
            "child * failed: assert (1 + 1) == 3",
        ]
    )


def test_a_failed_child_fails_only_its_own_test_in_reused_ranks(project):
    source = """
        pytestmark = pytest.mark.mp(nprocs=1, reuse=True, start_method="fork")

        def child(value): assert value

        @pytest.mark.parametrize("value", [1, 0, 2])
        def test_a(value):
            process = multiprocessing.get_context("fork").Process(target=child, args=(value,))
            process.start()
            process.join()
    """
    result = project.run(source)
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["FAILED *test_a[[]0] - rank 0: child *"])


def test_a_running_process_is_a_leak_only_under_fail(project):
    source = """
        def test_default(mp_context): mp_context.Process(target=block).start()

        @pytest.mark.mp(leaks="fail")
        def test_strict(mp_context): mp_context.Process(target=block).start()

        @pytest.mark.mp(leaks="fail")
        def test_pool(mp_context): mp_context.Pool(1)
    """
    result = project.run(source, "--mp-start-methods=fork", "-Wignore")
    result.assert_outcomes(passed=3, errors=1)
    result.stdout.fnmatch_lines(["*the test leaked a process*", "*pid * (ForkProcess-* (block))"])


@pytest.mark.any_method
def test_the_lines_of_children_count_in_coverage(project, method):
    library = """
        def in_process():
            return 1
        def in_pool_worker():
            return 2
        def in_child_of_rank():
            return 3
        def never():
            return 4
    """
    project.write(library, "library.py")
    source = """
        import library

        def test_driver(mp_context):
            process = mp_context.Process(target=library.in_process)
            process.start()
            process.join()
            with mp_context.Pool(1) as pool:
                pool.apply(library.in_pool_worker)
                pool.apply_async(block)

        @pytest.mark.mp(nprocs=1)
        def test_rank(mp_start_method):
            multiprocessing.get_context(mp_start_method).Process(target=library.in_child_of_rank).start()
    """
    coverage = ["-p", "pytest_cov.plugin", "--cov=library", "--cov-report=term-missing"]
    result = project.run(source, f"--mp-start-methods={method}", *coverage)
    result.assert_outcomes(passed=2)
    result.stdout.re_match_lines([r"library.py +\d+ +1 +\d+% +13$"])


def test_pytest_fail_counts_in_a_child_that_has_not_imported_pytest(project):
    project.write("""
        def test_it(mp_context):
            process = mp_context.Process(target=pytest.fail, args=("on purpose",))
            process.start()
            process.join()
    """)
    # Under `python -m pytest`, the child would import pytest as its main module.
    result = project.pytester.run(sys.executable, "-c", "import pytest; pytest.main()")
    result.assert_outcomes(failed=1)


def test_the_headline_of_a_timeout_names_a_child_that_has_died(project):
    result = project.run("""
        import multiprocessing

        @pytest.mark.mp(nprocs=1, start_method="fork", timeout=3)
        def test_it():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.map(os._exit, [3])
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["rank 0 of 1 did not end within *; before that, child * exited with code 3"])
