"""Tests that the harness works while a test has mocked the functions that the harness needs."""

import pytest
from support import harness_module

TARGETS = [
    "os._exit",
    "os.path",
    "socket.socket",
    "os.pipe os.close os.dup os.dup2 os.read os.write os.waitpid os.kill os.getpid os.chdir os.unlink",
    "select.select select.poll select.epoll selectors.DefaultSelector signal.signal time.sleep",
    "builtins.open tempfile.TemporaryFile tempfile.gettempdir shutil.which psutil.Process psutil.pids",
]


@pytest.fixture(autouse=True)
def in_a_namespace(project):
    project.use_own_pid_namespace()


@pytest.mark.parametrize("targets", TARGETS, ids=lambda targets: targets.split()[0])
def test_launches_and_ranks_under_mocks(project, targets):
    source = f"""
        import contextlib
        from unittest import mock

        @contextlib.contextmanager
        def mocked():
            with contextlib.ExitStack() as stack:
                for target in {targets!r}.split():
                    stack.enter_context(mock.patch(target))
                yield

        def work(rank):
            return len(mph.current_world().broadcast(b"x" * 100_000))

        def test_driver(mp_context, tmp_path):
            with mocked():
                assert mp_context.start_processes(work, log_dir=str(tmp_path)).results == [100_000] * 2
                parent = mph.Role("parent", ["sh", "-c", "sleep 600 & echo $!"])
                group = mp_context.launch(parent, leaks="ignore")
                leaked = int(group.wait_for_output(r"\\d+")[0])
                group.cancel()
            assert not is_alive(leaked)
            note("driver")

        @pytest.fixture
        def mocks():
            with mocked():
                yield

        @pytest.mark.mp
        def test_ranks(mocks, mp_world):
            assert work(mp_world.rank) == 100_000
    """
    project.run_all(source).assert_outcomes(passed=6)
    # This also shows that no forked rank has gone on to run the rest of the session.
    assert project.read("notes").split() == ["driver"] * 3


@pytest.mark.parametrize("target", ["os._exit", "os.path", "socket.socket"])
def test_the_harness_is_first_imported_under_a_mock(project, target, method):
    source = f"""
        import sys
        from unittest import mock
        import pytest_mpharness as mph

        def launch():
            assert mph.start_processes(abs, nprocs=2, start_method={method!r}).results == [0, 1]

        def test_under_the_mock():
            assert {harness_module("_controller.supervisor")!r} not in sys.modules
            with mock.patch({target!r}):
                launch()

        def test_afterwards():
            launch()
    """
    project.pytester.makepyfile(source)
    project.run().assert_outcomes(passed=2)


def test_a_launch_creates_no_named_file_in_the_temporary_folder(project, tmp_path, monkeypatch):
    """A file with a name, however short-lived, would be left behind if pytest were killed at that moment."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    source = """
        def test_a(mp_context):
            opened, folder = [], os.environ["TMPDIR"]
            sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
            mp_context.start_processes(abs)
            assert folder in opened  # Creating an unnamed file opens the folder itself.
            assert [path for path in opened if path.startswith(folder + "/")] == []
    """
    project.run_all(source).assert_outcomes(passed=3)


def test_a_spy_on_os_sees_only_the_tests_own_calls(project):
    source = """
        import tempfile
        from unittest import mock

        @pytest.mark.mp
        def test_a():
            with mock.patch("os.unlink", wraps=os.unlink) as unlink:
                os.rmdir(tempfile.mkdtemp())
            assert not unlink.called
    """
    project.run_all(source).assert_outcomes(passed=3)
