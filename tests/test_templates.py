"""The warm process behind ``forkserver``."""

import pytest

SUITE = """
    note(f"import {os.getpid()}")
    IMPORTED_BY = os.getpid()
    %s

    def work(rank):
        return IMPORTED_BY == os.getpid()

    @pytest.mark.mp
    @pytest.mark.parametrize("n", range(2))
    def test_ranks(n):
        assert work(0) is IN_EACH_RANK

    @pytest.mark.parametrize("n", range(2))
    def test_driver(mp_context, n):
        assert mp_context.start_processes(work).results == [IN_EACH_RANK] * 2
"""


def test_a_module_is_imported_once_for_rank_tests_and_once_for_functions(project):
    project.run(SUITE % "IN_EACH_RANK = False").assert_outcomes(passed=4)
    assert project.read("notes").count("import") == 3  # with the controller's


@pytest.mark.parametrize(
    "hazard",
    [
        "threading.Thread(target=block, daemon=True).start()",
        "sys.modules['torch.cuda'] = type('cuda', (), {'is_initialized': lambda: True})",
        "import ctypes; real, started = ctypes.CDLL, type('cuda', (), {'cuDeviceGetCount': lambda count: 0})"
        "; ctypes.CDLL = lambda name, *a, **k: started if name == 'libcuda.so.1' else real(name, *a, **k)",
        "'MP_RANK' in os.environ or in_controller() or os.abort()",
    ],
    ids=["thread", "cuda", "cuda-driver", "crash"],
)
def test_an_import_that_spoils_the_template_happens_in_each_rank(project, hazard):
    project.run(SUITE % f"IN_EACH_RANK = True; {hazard}").assert_outcomes(passed=4)


def test_without_preloading_the_template_imports_no_user_code(project):
    project.run(SUITE % "IN_EACH_RANK = True", "-o", "mp_preload=false").assert_outcomes(passed=4)
    assert project.read("notes").count("import") == 1 + 4 * 2


def test_modules_share_a_template_and_its_conftest(project):
    project.write("@pytest.fixture\ndef top(): return 1", "conftest.py")
    project.write("@pytest.fixture\ndef inner(top): return top + 1", "sub/conftest.py")
    test = "@pytest.mark.mp(nprocs=1)\ndef test_a({0}): note(os.getppid()); assert {0} == {1}"
    for name in ("sub/test_a.py", "sub/test_b.py"):
        project.write(test.format("inner", 2), name)
    project.write(test.format("top", 1), "test_c.py")
    project.run().assert_outcomes(passed=3)
    assert len(set(project.read("notes").split())) == 1


def test_a_template_keeps_the_conftests_of_later_folders(project):
    for name in ("unit", "system"):
        project.write(f"@pytest.fixture(autouse=True)\ndef auto(): note('{name}')", f"{name}/conftest.py")
        project.write("@pytest.mark.mp(nprocs=1)\ndef test_a(): pass", f"{name}/test_{name}.py")
    project.run(None, "unit", "system").assert_outcomes(passed=2)
    assert project.read("notes").split() == ["unit", "system"]


def test_one_tests_environment_does_not_reach_anothers_imports(project):
    project.run("""
        AT_IMPORT = os.environ.get("FLAVOUR")

        def look(rank):
            return AT_IMPORT, os.environ.get("FLAVOUR")

        @pytest.mark.parametrize("value", ["a", "b"])
        def test_a(mp_context, monkeypatch, value):
            monkeypatch.setenv("FLAVOUR", value)
            assert mp_context.start_processes(look, nprocs=1).results == [(None, value)]

        @pytest.mark.mp(env={"FLAVOUR": "early"})
        def test_b():
            assert AT_IMPORT == "early"
    """).assert_outcomes(passed=3)


def test_two_modules_of_one_name(project):
    project.run("""
        import importlib.util

        @pytest.mark.parametrize("n", range(2))
        def test_a(mp_context, tmp_path, monkeypatch, n):
            (tmp_path / "made.py").write_text(f"def work(rank): return {n}")
            spec = importlib.util.spec_from_file_location("made", tmp_path / "made.py")
            monkeypatch.setitem(sys.modules, "made", module := importlib.util.module_from_spec(spec))
            spec.loader.exec_module(module)
            assert mp_context.start_processes(module.work).results == [n, n]
    """).assert_outcomes(passed=2)


def test_an_import_that_hangs_times_out_with_its_stack(project):
    result = project.run("""
        if not in_controller():
            block()

        @pytest.mark.mp(timeout=5)
        def test_a(): pass

        def test_b(mp_context):
            mp_context.start_processes(abs, preload=False)
    """)
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(
        ["ranks 0-1: timed out after 5 s while loading", '*test_it.py", line * in <module>']
    )


def test_a_dead_template_fails_its_test_and_is_replaced(project):
    result = project.run("""
        @pytest.mark.mp(nprocs=1)
        def test_a():
            os.kill(os.getppid(), signal.SIGKILL)
            block()

        @pytest.mark.mp
        def test_b(): pass
    """)
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["FAILED *test_a* - rank 0: lost: the template * has died"])


def test_the_number_of_templates_is_bounded(project):
    project.run("""
        import psutil

        def test_a(mp_context):
            first = mp_context.start_processes(block, join=False, expect=mph.Stopped(), preload=False)
            for n in range(8):
                mp_context.start_processes(abs, nprocs=1, env={"N": str(n)}, preload=False)
            assert first.join()
            templates = [p for p in psutil.Process().children() if "run_spawned" in " ".join(p.cmdline())]
            assert len(templates) == 6
    """).assert_outcomes(passed=1)
