"""Tests for the fork server: what it preloads, when a rank must import a module itself, and its lifetime."""

import textwrap

import pytest

SUITE = """
    note(f"import {__name__}")
    %s

    def work(rank): pass

    @pytest.mark.mp
    @pytest.mark.parametrize("n", range(2))
    def test_ranks(n): pass

    @pytest.mark.parametrize("n", range(2))
    def test_driver(mp_context, n):
        mp_context.start_processes(work)
"""
RANKS = 4 * 2


@pytest.fixture(autouse=True)
def two_hash_seeds(monkeypatch):
    """Use random hash seeds, so that a fork server has two processes. tox would set a fixed seed."""
    monkeypatch.setenv("PYTHONHASHSEED", "random")


@pytest.fixture
def libraries(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(project.path / "site-packages"), prepend=":")
    (project.path / "site-packages").mkdir()

    def write(name, source):
        note = f"with open('notes', 'a') as notes: notes.write('import {name} ')"
        (project.path / "site-packages" / f"{name}.py").write_text(f"import os\n{source}\n{note}")

    return write


def run_without_support(project, source, *args):
    """Run the source without the header that ``project.write`` adds.

    That header imports ``support``, which counts as one of the project's own modules. The fork server imports
    a library ahead of a module only if it comes before the first such import.
    """
    project.pytester.makepyfile(test_it=source)
    return project.run(None, *args)


def imports(project):
    return project.read("notes").count("import")


@pytest.mark.parametrize(("seed", "processes"), [("random", 2), ("7", 1)])
def test_a_module_is_imported_once_for_rank_tests_and_once_for_functions(
    project, monkeypatch, seed, processes
):
    monkeypatch.setenv("PYTHONHASHSEED", seed)
    harmless = "import logging, random; random.seed(1); random.random(); logging.warning(os.getenv('HOME'))"
    harmless += "; import importlib.metadata; importlib.metadata.version('pytest')"
    harmless += "; os.path.realpath(__file__)"
    result = project.run(SUITE % harmless, "-v")
    result.assert_outcomes(passed=4)
    result.stdout.no_fnmatch_line("*anew*")
    assert imports(project) == 1 + 2 * processes  # The first import is the controller's.


CUDA_DRIVER = (
    "import ctypes; real, started = ctypes.CDLL, type('cuda', (), {'cuDeviceGetCount': lambda count: 0}); "
    "ctypes.CDLL = lambda name, *a, **k: started if name == 'libcuda.so.1' else real(name, *a, **k)"
)
NATIVE_THREAD = (
    "import ctypes; libc = ctypes.CDLL(None); "
    "libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, libc.sleep, ctypes.c_void_p(600))"
)
HAZARDS = {
    "its import starts a thread": "threading.Thread(target=block, daemon=True).start()",
    "its import starts native threads": NATIVE_THREAD,
    "its import starts a process": "in_controller() or os.fork() or block()",
    "its import initialises CUDA": "sys.modules['torch.cuda'] = type('', (), {'is_initialized': object})",
    "* initialises CUDA": CUDA_DRIVER,
    "* has ended the process with code -6": "in_controller() or 'MP_RANK' in os.environ or os.abort()",
    "test_it.py:7 registers an exit handler": "atexit.register(int)",
    "test_it.py:7 reads the variable MP_RANK, which the launch sets": "os.getenv('MP_RANK')",
    "test_it.py:7 binds a socket": "import socket; socket.create_server(('127.0.0.1', 0)).close()",
    "test_it.py:7 draws random bytes": "import random; random.SystemRandom().random()",
    "test_it.py:7 looks for a file": "os.readlink('/proc/self')",
    "test_it.py:7 reads about its own process in /proc": "open('/proc/self/stat').close()",
    "its import leaves *test_it.py open": "FILE = open(__file__)",
}


def test_a_module_that_is_unsafe_to_preload_is_imported_in_each_rank_with_a_reason(project):
    test = "@pytest.mark.mp(nprocs=1, leaks='ignore')\ndef test_a(): assert RANK == b'0'"
    for number, hazard in enumerate(HAZARDS.values()):
        # The fork server cannot detect this way of reading the variable.
        rank = "RANK = os.environ._data.get(b'MP_RANK')"
        project.write(f"\n\n{hazard}\n{rank}\n{test}", f"folder{number:02}/test_it.py")
    project.write("note(f'import {__name__}')\n@pytest.mark.mp(nprocs=3)\ndef test_a(): pass", "test_last.py")
    result = project.run(None, "--import-mode=importlib", "--mp-durations=1")
    result.assert_outcomes(passed=len(HAZARDS) + 1)
    reasons = [reason.replace("test_it.py:", "*test_it.py:") for reason in HAZARDS]
    result.stdout.fnmatch_lines(
        [
            f"- Each forkserver rank imports folder{n:02}/test_it.py anew, because {x}."
            for n, x in enumerate(reasons)
        ]
    )
    # None of the unsafe modules has stopped the fork server from preloading the last module.
    assert imports(project) == 1 + 2


def test_the_reason_for_not_preloading_is_shown_only_on_request(project):
    project.write(SUITE % "os.getpid()")
    project.run(None, "-k", "ranks and 0").stdout.no_fnmatch_line("*anew*")
    result = project.run(None, "-k", "driver and 0", "-v")
    result.stdout.fnmatch_lines(["- * imports test_it anew, because test_it.py:7 asks for its process id."])


def test_libraries_are_preloaded_for_a_module_that_each_rank_imports(project, libraries):
    libraries("early", "")
    libraries("late", "")
    source = (
        "import early, os, pytest\nos.getpid()\nimport late\n@pytest.mark.mp(nprocs=4)\ndef test_a(): pass"
    )
    run_without_support(project, source).assert_outcomes(passed=1)
    # Until the fork server has tried to import a module, it knows only the imports at the module's top.
    assert [project.read("notes").count(name) for name in ("early", "late")] == [1 + 2, 1 + 2 + 2]


def test_libraries_and_plugins_are_preloaded_despite_a_conftest_that_each_rank_imports(project, libraries):
    libraries("heavy", "")
    project.write("RANK = os.getenv('MP_RANK')\n@pytest.fixture\ndef rank(): return RANK", "conftest.py")
    source = """
        import heavy, pytest

        @pytest.mark.mp(nprocs=4)
        def test_a(rank, mp_rank): assert rank == str(mp_rank)
    """
    run_without_support(project, source, "-Werror", "-ppytest_mock").assert_outcomes(passed=1)
    assert imports(project) == 1 + 2


def test_a_library_that_reads_the_rank_variable_is_preloaded_unless_the_launch_sets_it(project, libraries):
    libraries("heavy", "")
    libraries("trainer", "import heavy\nRANK = os.getenv('RANK')")
    libraries("walker", "SEEN = [value for value in dict(os.environ).values()]")
    source = """
        import pytest, walker, trainer

        ROWS = [pytest.param(each, marks=pytest.mark.mp(torchrun_env=each)) for each in (False, True)]

        @pytest.mark.parametrize("n", range(3))
        @pytest.mark.parametrize("is_set", ROWS)
        def test_a(mp_rank, is_set, n):
            assert trainer.RANK == (str(mp_rank) if is_set else None)
    """
    run_without_support(project, source).assert_outcomes(passed=6)
    counts = [project.read("notes").count(name) for name in ("walker", "heavy", "trainer")]
    # There are two fork servers, each with two processes. One of them tries the test module and cannot
    # preload it, so six ranks import it themselves.
    assert counts == [1 + 4, 1 + 4 + 2, 1 + 2 + 2 + 6]


def test_a_variable_that_native_code_reads_as_it_loads(project, libraries):
    libraries("native", "import ctypes\nTHREADS = ctypes.CDLL(None).getenv(b'OMP_NUM_THREADS') != 0")
    project.run("""
        import native

        def look(rank): return native.THREADS

        def test_a(mp_context, monkeypatch):
            monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
            assert mp_context.start_processes(look, threads=None).results == [False] * 2
            monkeypatch.setenv("OMP_NUM_THREADS", "1")
            assert mp_context.start_processes(look).results == [True] * 2
    """).assert_outcomes(passed=1)


def test_a_function_has_only_the_imports_that_spawn_would_give_it(project, libraries):
    libraries("fakes", "import random\nRNG = random.Random()")
    project.run("""
        import fakes, random
        random.seed(0)
        HERE = os.getcwd()

        def work(rank): return random.random(), fakes.RNG.random(), HERE

        def test_a(mp_context, monkeypatch, tmp_path):
            launch = lambda fn: mp_context.start_processes(fn, nprocs=3).results
            seeded, own, _ = map(set, zip(*launch(work)))
            assert (seeded, len(own)) == ({random.Random(0).random()}, 3)
            assert len(set(launch(lambda rank: random.random()))) == 3  # A lambda does not import test_it.
            monkeypatch.chdir(tmp_path)
            assert launch(work)[0][2] == str(tmp_path)

        def test_hash_seeds(mp_context):
            first, second = (mp_context.start_processes(lambda rank: hash("a"), nprocs=1) for _ in range(2))
            assert first.results != second.results
    """).assert_outcomes(passed=2)


def test_preloaded_imports_keep_their_order(project):
    project.pytester.makepyfile(
        **{
            "app/__init__": "ORDER = []",
            "app/models": "import app; app.ORDER.append('models')",
            "helpers": "import app; app.ORDER.append('helpers')",
        }
    )
    test = "import helpers, app, pytest\n@pytest.mark.mp\ndef test_a(): assert app.ORDER[0] == 'models'"
    project.pytester.makepyfile(
        test_dotted=f"import app.models\n{test}", test_from=f"from app import models\n{test}"
    )
    project.run().assert_outcomes(passed=2)


def test_an_import_sees_what_the_test_has_changed(project):
    project.write("VALUE = 1", "generated.py")
    project.run("""
        import generated, pathlib, time
        SEEN = {
            "value": generated.VALUE,
            "argv": sys.argv[-1],
            "zone": time.localtime(0).tm_hour,
            "exists": pathlib.Path("generated.py").exists(),
        }
        CHANGES = {
            "argv": lambda patch: patch.setattr(sys, "argv", ["program", "--flag"]),
            "zone": lambda patch: patch.setenv("TZ", "XXX-7"),
            "exists": lambda patch: patch.chdir("/"),
            "value": lambda patch: pathlib.Path("generated.py").write_text("VALUE = 22"),
        }

        def look(rank, name): return SEEN[name]

        @pytest.mark.parametrize("name", CHANGES)
        def test_a(mp_context, monkeypatch, name):
            launch = lambda **options: mp_context.start_processes(look, (name,), nprocs=1, **options).results
            before = launch()
            CHANGES[name](monkeypatch)
            assert before != launch() == launch(start_method="spawn")
    """).assert_outcomes(passed=4)


def test_streams_and_files_are_as_under_spawn(project):
    project.run("""
        import gzip
        sys.stdout.reconfigure(errors="xmlcharrefreplace")
        FILES = []

        def work(rank, folder):
            FILES.extend([open(folder / "plain", "w"), gzip.open(folder / "packed", "wt")])
            for file in FILES: file.write("text")
            return sys.stdout.errors

        def test_a(mp_context, tmp_path):
            assert mp_context.start_processes(work, (tmp_path,), nprocs=1).results == ["xmlcharrefreplace"]
            assert (tmp_path / "plain").read_text() == "text"
            assert gzip.decompress((tmp_path / "packed").read_bytes()) == b"text"
    """).assert_outcomes(passed=1)


def test_without_preloading_the_fork_server_imports_no_user_code(project):
    project.run(SUITE % "", "-o", "mp_preload=false").assert_outcomes(passed=4)
    assert imports(project) == 1 + RANKS


def test_the_modules_of_a_folder_share_its_conftest(project):
    project.write("note('import')\n@pytest.fixture\ndef top(): return 1", "conftest.py")
    project.write("note('import')\n@pytest.fixture\ndef inner(top): return top + 1", "sub/conftest.py")
    test = "@pytest.mark.mp(nprocs=1)\ndef test_a({0}): assert {0} == {1}"
    for name in ("sub/test_a.py", "sub/test_b.py"):
        project.write(test.format("inner", 2), name)
    project.write(test.format("top", 1), "test_c.py")
    project.run().assert_outcomes(passed=3)
    assert imports(project) == 2 * (1 + 2)


def test_a_fork_server_keeps_the_conftests_of_later_folders(project):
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

        @pytest.mark.parametrize("value", ["a", None, "b"])
        def test_a(mp_context, monkeypatch, value):
            if value:
                monkeypatch.setenv("FLAVOUR", value)
            assert mp_context.start_processes(look, nprocs=1).results == [(value, value)]

        @pytest.mark.mp(env={"FLAVOUR": "early"})
        def test_b():
            assert AT_IMPORT == "early"
    """).assert_outcomes(passed=4)


def test_two_modules_with_the_same_name(project):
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


def test_a_dead_fork_server_fails_its_test_and_is_replaced(project):
    result = project.run("""
        @pytest.mark.mp(nprocs=1)
        def test_a():
            os.kill(os.getppid(), signal.SIGKILL)
            block()

        @pytest.mark.mp
        def test_b(): pass
    """)
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["FAILED *test_a* - rank 0: lost: the fork server * has died"])


def test_a_rank_that_has_only_just_been_forked_ends_with_its_fork_server(project, monkeypatch):
    # This holds a forked rank just before it sets its tag, a resource limit. Its memory makes it slow to die.
    source = """
        import os, sys, time

        def hold(event, args):
            if event == "resource.prlimit": time.sleep(600)

        ballast = b"x" * 200_000_000
        os.register_at_fork(after_in_child=lambda: sys.addaudithook(hold))
    """
    (project.path / "site").mkdir()
    (project.path / "site" / "sitecustomize.py").write_text(textwrap.dedent(source))
    monkeypatch.setenv("PYTHONPATH", str(project.path / "site"), prepend=":")
    result = project.python("""
        import psutil

        group = mph.start_processes(abs, nprocs=1, start_method="forkserver", join=False)
        pid = group[0].pid
        psutil.Process(pid).parent().kill()
        with pytest.raises(mph.ProcessException, match="fork server"):
            group.join()
        assert not is_alive(pid)
    """)
    assert result.ret == 0


@pytest.mark.thorough
def test_the_number_of_fork_servers_is_bounded(project):
    count = "import psutil; note(len(psutil.Process().children(recursive=True)))"
    for number in range(6):
        nprocs = 128 if number == 5 else 1
        source = f"@pytest.mark.mp(env={{'N': '{number}'}}, nprocs={nprocs})\ndef test_a(): pass"
        project.write(f"{source}\ndef test_count(): {count}", f"test_{number}.py")
    project.run().assert_outcomes(passed=12)
    # The counts include multiprocessing's resource tracker.
    assert project.read("notes").split() == ["7", "13", "15", "17", "17", "17"]


def test_an_evicted_fork_server_runs_until_its_ranks_end(project):
    project.run("""
        def test_a(mp_context):
            first = mp_context.start_processes(block, join=False, expect=mph.Stopped(), timeout=None)
            for n in range(4):
                mp_context.start_processes(abs, nprocs=1, env={"N": str(n)}, preload=False)
            assert first.state == "running" and first.join()
    """).assert_outcomes(passed=1)
