"""Tests that rank tests work together with other pytest plugins. Each test uses the real plugin."""

import os
import re

import pytest

ASYNCIO = ["-pasyncio", "-o", "asyncio_default_fixture_loop_scope=function"]


def test_xdist_workers_are_controllers(project):
    source = """
        @pytest.fixture(scope="session")
        def controller(worker_id):
            note(worker_id)
            return os.getpid()

        @pytest.mark.mp
        @pytest.mark.xdist_group("one")
        def test_grouped(): pass

        @pytest.mark.mp
        @pytest.mark.parametrize("n", range(6))
        def test_a(n, mp_rank, controller, tmp_path, worker_id, request):
            assert request.getfixturevalue("testrun_uid") == os.environ["PYTEST_XDIST_TESTRUNUID"]
            assert worker_id == os.environ["PYTEST_XDIST_WORKER"] and controller != os.getpid()
            (tmp_path / str(mp_rank)).mkdir()
    """
    args = ["-pxdist", "-n2", "--dist=loadgroup"]
    project.run(source, *args, "-Werror").assert_outcomes(passed=7, warnings=0)
    assert sorted(project.read("notes").split()) == ["gw0", "gw1"]
    project.run(None, *args, "--mp-start-methods=fork,spawn").assert_outcomes(passed=14)


def test_asyncio(project):
    source = """
        import asyncio, pytest_asyncio

        @pytest_asyncio.fixture(scope="session", loop_scope="session")
        async def address():
            yield in_controller()

        @mph.per_rank
        @pytest_asyncio.fixture(scope="session", loop_scope="session")
        async def loop():
            yield asyncio.get_running_loop(), os.getpid()

        @pytest_asyncio.fixture
        async def narrow():
            yield asyncio.get_running_loop()
            note("down")

        @pytest.mark.asyncio(loop_scope="session")
        async def test_plain(loop): pass

        @pytest.mark.mp
        @pytest.mark.asyncio(loop_scope="session")
        async def test_wide(address, loop):
            assert address and loop == (asyncio.get_running_loop(), os.getpid())
            await asyncio.to_thread(int)

        @mph.shared
        @pytest.fixture
        def ready(mp_context): return mp_context.Semaphore(0)

        @pytest.mark.mp(kill_after=WAIT_TIMEOUT)
        @pytest.mark.asyncio
        async def test_fails(mp_rank, narrow, ready):
            assert narrow is asyncio.get_running_loop()
            if mp_rank == 0:
                ready.release()
                await asyncio.Event().wait()
            await_ranks(ready)
            assert mp_rank == 5
    """
    result = project.run_all(source, *ASYNCIO)
    result.assert_outcomes(passed=4, failed=3)
    result.stdout.fnmatch_lines(["FAILED * - rank 1: assert 1 == 5"] * 3)
    assert project.read("notes").split() == ["down"] * 6


def test_asyncio_in_auto_mode(project):
    source = """
        @pytest.fixture
        async def answer(): return 42

        @pytest.mark.mp
        async def test_a(answer): note(answer)
    """
    project.run_all(source, *ASYNCIO, "--asyncio-mode=auto").assert_outcomes(passed=3)
    assert project.read("notes").split() == ["42"] * 6


def test_an_async_test_with_no_plugin_does_not_pass(project):
    project.run_all("@pytest.mark.mp\nasync def test_a(): pass").assert_outcomes(failed=3)


def test_anyio(project):
    source = """
        import anyio, sniffio

        pytestmark = [pytest.mark.anyio, pytest.mark.mp]

        @pytest.fixture(scope="module")
        async def wide(anyio_backend):
            yield in_controller()

        @pytest.fixture
        async def narrow():
            yield os.getpid()

        async def test_a(wide, narrow, anyio_backend_name):
            await anyio.to_thread.run_sync(int)
            assert wide and narrow == os.getpid() and sniffio.current_async_library() == anyio_backend_name

        async def test_fails(mp_rank):
            assert mp_rank or await anyio.sleep_forever()
            assert mp_rank == 5
    """
    result = project.run_all(source, "-panyio")
    result.assert_outcomes(passed=6, failed=6)
    result.stdout.fnmatch_lines(["FAILED * - rank 1: assert 1 == 5"] * 6)


def test_mock(project):
    source = """
        @pytest.fixture(scope="session")
        def server(session_mocker): return in_controller()

        @pytest.mark.mp
        def test_a(mocker, session_mocker, server, mp_rank):
            mocker.patch("os.getlogin", return_value=mp_rank)
            session_mocker.patch("os.getuid", return_value=-1)
            assert (os.getlogin(), os.getuid(), server) == (mp_rank, -1, True)
            os.getlogin.assert_called_once_with()

        def test_after(): assert os.getuid() != -1
    """
    project.run_all(source, "-ppytest_mock").assert_outcomes(passed=4)


@pytest.mark.parametrize("func_only", [False, True])
def test_timeout_shows_where_the_ranks_were(project, method, func_only):
    source = f"""
        @pytest.fixture
        def resource():
            yield
            note("down")

        @pytest.fixture(scope="module")
        def controller(): return os.getpid()

        @pytest.mark.timeout(WAIT_TIMEOUT, func_only={func_only})
        @pytest.mark.mp(nprocs=1, kill_after=WAIT_TIMEOUT)
        def test_hang(resource, controller):
            print("last words")
            assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
            open("in call").close()
            os.kill(controller, signal.SIGALRM)  # This makes pytest-timeout's limit expire.
            block()

        @pytest.mark.mp
        def test_next(): pass
    """
    conftest = """
        @pytest.hookimpl(tryfirst=True)
        def pytest_runtest_call(item):
            if in_controller() and "hang" in item.name:
                os.open("in call", os.O_RDWR)
    """
    os.mkfifo(project.path / "in call")
    project.write(conftest, "conftest.py")
    result = project.run(source, "-ptimeout", f"--mp-start-methods={method}")
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(
        [
            "rank 0 of 1 still ran",
            "*in test_hang",
            "last words",
            "FAILED * - Timeout (>*s) from pytest-timeout*",
        ]
    )
    assert project.read("notes") == "down\n"


def test_no_rank_survives_when_pytest_timeout_exits_the_process(project):
    source = "@pytest.mark.timeout(1, method='thread')\n@pytest.mark.mp\ndef test_a(): block()"
    result = project.run(source, "-ptimeout")
    result.stdout.fnmatch_lines(["*+ Timeout +*"])


def test_rerunfailures(project):
    source = """
        @pytest.fixture(scope="session")
        def attempts():
            note("up")
            return []

        @mph.shared
        @pytest.fixture
        def attempt(attempts, request):
            attempts.append(request.node.name)
            return attempts.count(request.node.name)

        @mph.per_rank
        @pytest.fixture(scope="session")
        def own():
            yield
            note("down")

        pytestmark = pytest.mark.mp(nprocs=1)

        @pytest.mark.flaky(reruns=2)
        def test_crash(request): request.node.execution_count == 3 or os.abort()

        @pytest.mark.flaky(reruns=2, only_rerun=[ConnectionError])
        def test_listed(attempt, own):
            if attempt == 1: raise ConnectionResetError

        @pytest.mark.flaky(reruns=2, only_rerun=[ConnectionError])
        def test_other(): raise KeyError
    """
    result = project.run_all(source, "-prerunfailures")
    assert result.parseoutcomes() == {"passed": 6, "failed": 3, "rerun": 9}
    assert project.read("notes").split() == ["up"] + ["down"] * 6


@pytest.mark.thorough
def test_randomly(project):
    source = """
        import random

        AT_IMPORT = random.random()

        @pytest.mark.mp
        @pytest.mark.parametrize("n", range(3))
        def test_a(request, pytestconfig, n):
            note(f"{request.node.name} {pytestconfig.option.randomly_seed} {random.random()}")
    """
    result = project.run_all(source, "-prandomly")
    result.assert_outcomes(passed=9)
    seed = re.search(r"Using --randomly-seed=(\d+)", result.stdout.str())[1]
    first = project.read("notes").splitlines()
    assert len(set(first)) == 9
    assert {line.split()[1] for line in first} == {seed}
    project.run_all(None, "-prandomly", f"--randomly-seed={seed}")
    assert project.read("notes").splitlines() == first * 2


HYPOTHESIS = """
    from hypothesis import given, settings, strategies as st

    settings.register_profile("own", max_examples=20, deadline=None, derandomize={})
    settings.load_profile("own")

    @pytest.mark.mp
    @given(numbers=st.lists(st.integers()), text=st.text())
    def test_a(mp_rank, numbers, text):
        with open(f"drawn {{mp_rank}}", "a") as drawn:
            print(ascii((numbers, text)), file=drawn)

    @pytest.mark.mp
    @given(n=st.integers())
    def test_fails(mp_rank, n):
        assert mp_rank == 0 or n < 10
"""


@pytest.mark.parametrize("derandomize", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_hypothesis_draws_the_same_examples_in_every_rank(project, derandomize):
    result = project.run_all(HYPOTHESIS.format(derandomize), "-phypothesispytest", "-Werror")
    result.assert_outcomes(passed=3, failed=3)
    result.stdout.fnmatch_lines(["E * n=10,", "FAILED * - rank 1: assert (1 == 0 or 10 < 10)*"])
    assert project.read("drawn 0") == project.read("drawn 1")
    assert len(set(project.read("drawn 0").splitlines())) > 10


@pytest.mark.thorough
def test_hypothesis_seed_draws_the_examples_again(project):
    args = ["-phypothesispytest", "-k", "test_a"]
    result = project.run(HYPOTHESIS.format(False), *args)
    first = project.read("drawn 0")
    project.run(None, *args, re.search(r"--hypothesis-seed=\d+", result.stdout.str())[0])
    assert project.read("drawn 0") == first * 2


def test_preloading_works_with_all_plugins_active(project, monkeypatch):
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    monkeypatch.delenv("PYTEST_PLUGINS")
    monkeypatch.setenv("PYTHONHASHSEED", "1")  # With a fixed hash seed, a fork server has only one process.
    source = """
        note("import")

        @pytest.mark.mp
        @pytest.mark.parametrize("n", range(3))
        def test_a(n): pass
    """
    project.run(source, "--reruns=1", "--timeout=100", "--cov=.").assert_outcomes(passed=3, warnings=0)
    # The module is imported once in the controller and once in the fork server.
    assert project.read("notes").split() == ["import"] * 2
