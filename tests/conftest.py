"""Fixtures for the whole test suite.

Most tests of the plugin use the ``project`` fixture. They write a small project of *inner* tests, run pytest
on it in a subprocess, and check the output. Every process of that run inherits a unique value of the
variable ``MPH_TEST_TAG``, which lets the fixture find any process that the run has left behind.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import uuid
from multiprocessing.connection import wait
from pathlib import Path

import pexpect
import psutil
import pytest
from support import METHODS, WAIT_TIMEOUT, tagged_processes

import pytest_mpharness as mph

# Import the harness's lazily loaded modules before any test runs. After each test, pytester removes from
# sys.modules every module that was first imported during that test.
mph.get_context().assert_dead([])

pytest_plugins = ["postgresql_server", "thinning"]
# guarantees/test_without_posix.py runs the tests in portable/. Those in mpi/ and third_party/ need extra
# packages, and have their own tox environments.
collect_ignore = ["mpi", "portable", "third_party"]

# Project.write puts this at the top of every Python file. Some tests assert line numbers that include it.
HEADER = """\
import atexit, os, signal, subprocess, sys, threading, unittest
import pytest
import pytest_mpharness as mph
from support import *
"""

# The source of a sitecustomize module that removes Linux-only features from every process of a run.
PORTABLE = """
import signal
from pytest_mpharness._util.unpatched import fcntl, os, resource
for module, name in [(os, "memfd_create"), (fcntl, "F_SETSIG"), (signal, "SIGRTMIN"), (resource, "prlimit")]:
    vars(module).pop(name, None)
os.pidfd_open = lambda pid, flags=0: os.close(-1)  # This raises OSError, as an old kernel does.
"""


def _reset_terminal_signals():
    """Restore the default action of SIGINT and SIGHUP, which background jobs may ignore."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def unshare(*flags):
    """Return a command that runs its arguments in new namespaces, or skip the test if there are none."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    prefix = ["unshare", *as_root, *flags]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip(f"`unshare {flags[0]}` does not work here")
    return prefix


class Project:
    """A temporary user project, with methods that run pytest or Python on it in a subprocess."""

    def __init__(self, pytester, tag):
        self.pytester = pytester
        self.path = pytester.path
        self.tag = tag  # This is the value of MPH_TEST_TAG in the project's processes.
        self.namespace_command = []  # If it is not empty, run() starts pytest through this command.

    def use_own_pid_namespace(self, *, as_pid_1=False):
        """Make ``run`` start pytest in a new pid namespace, or skip the test if that is not possible.

        Tests that mock a pid need this, so that a stray signal cannot reach other processes on the machine.
        A shell is pid 1 of the namespace, unless ``as_pid_1`` gives that pid to pytest itself.
        """
        prefix = unshare("--pid", "--fork", "--mount-proc", "--kill-child")
        if as_pid_1:
            self.namespace_command = prefix
        else:
            # The "exit" stops the shell from replacing itself with pytest.
            self.namespace_command = [*prefix, "sh", "-c", '"$@"; exit $?', "sh"]

    def use_own_network(self):
        """Make ``run`` start pytest in a network namespace, for programs that listen on every address."""
        self.namespace_command = [*unshare("--net"), "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

    def write(self, source, name="test_it.py"):
        """Write the dedented source to a file of the project. A Python file starts with ``HEADER``."""
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        header = HEADER if name.endswith(".py") else ""
        file.write_text(header + textwrap.dedent(source), encoding="utf-8")

    def run(self, source=None, *args):
        """Run pytest with the arguments, assert that it leaves no process behind, and return its result.

        If ``source`` is not None, it is first written to ``test_it.py``.
        """
        if source is not None:
            self.write(source)
        if self.namespace_command:
            basetemp = f"--basetemp={self.path / 'temp'}"
            command = [*self.namespace_command, sys.executable, "-mpytest", basetemp]
            result = self.pytester.run(*command, "-rA", *args, timeout=3 * WAIT_TIMEOUT)
        else:
            result = self.pytester.runpytest_subprocess("-rA", *args, timeout=3 * WAIT_TIMEOUT)
        assert "INTERNALERROR" not in result.stdout.str()
        self.assert_nothing_is_left()
        return result

    def run_all(self, source, *args):
        """Run pytest as ``run`` does, under all three start methods."""
        return self.run(source, "--mp-start-methods=all", *args)

    def python(self, source):
        """Run the source as a script, assert that it leaves no process behind, and return its result."""
        self.write(source, "script.py")
        result = self.pytester.run(sys.executable, "script.py", timeout=WAIT_TIMEOUT)
        self.assert_nothing_is_left()
        return result

    @contextlib.contextmanager
    def running(self, *args, announcements):
        """Start Python with the arguments, and yield its ``Popen`` object while it runs.

        The block is entered once ``support.announce`` has been called ``announcements`` times. The output
        goes to the project's file ``output``. The process is killed when the block ends.
        """
        os.mkfifo(self.path / "announcements")
        fifo = os.open(self.path / "announcements", os.O_RDWR)
        with open(self.path / "output", "wb") as output:
            process = subprocess.Popen(
                [sys.executable, *args],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=_reset_terminal_signals,
            )
        try:
            for _ in range(announcements):
                assert wait([fifo], WAIT_TIMEOUT), self.read("output")
                os.read(fifo, 1)
            yield process
        finally:
            os.close(fifo)
            process.kill()
            process.wait()

    @contextlib.contextmanager
    def on_a_terminal(self, *args, fifo=None, command=("-m", "pytest")):
        """Run pytest on a new pseudo-terminal, and yield the pexpect object that controls it.

        ``fifo`` names a FIFO to create in the project first. ``command`` replaces the arguments that make
        Python run pytest. After the block, wait for it to exit, and assert that no process is left.
        """
        if fifo:
            os.mkfifo(self.path / fifo)
        screen = pexpect.spawn(
            sys.executable,
            [*command, *args],
            env={**os.environ, "TERM": "dumb", "NO_COLOR": "1"},
            encoding="utf-8",
            timeout=WAIT_TIMEOUT,
            preexec_fn=_reset_terminal_signals,
        )
        try:
            yield screen
            screen.expect(pexpect.EOF)
        finally:
            screen.close()
        self.assert_nothing_is_left()

    def bytes_from(self, *command):
        """Run a command, and return its standard output without decoding it."""
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=3 * WAIT_TIMEOUT
        )
        return result.stdout

    def read(self, name):
        return (self.path / name).read_text()

    def assert_nothing_is_left(self):
        """Assert that every process that carries the project's tag ends within 20 seconds."""
        mph.get_context().assert_dead([p.pid for p in tagged_processes(self.tag)], within=20)


@pytest.fixture
def project(pytester, monkeypatch):
    """Yield an empty ``Project``. Afterwards, kill any process that it has left behind."""
    tag = uuid.uuid4().hex
    monkeypatch.setenv("MPH_TEST_TAG", tag)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setenv("COLUMNS", "200")
    # Load only this plugin. A test that needs other plugins names them with -p.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_mpharness.plugin")
    for name in ("CI", "BUILD_NUMBER", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)
    yield Project(pytester, tag)
    for process in tagged_processes(tag):
        with contextlib.suppress(psutil.Error):
            process.kill()


@pytest.fixture
def portable(project, monkeypatch):
    """Make the project's processes use the harness's fallbacks for systems other than Linux."""
    folder = project.path / "portable"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(PORTABLE)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


@pytest.fixture
def short_tmpdir(monkeypatch):
    """Point ``TMPDIR`` at a folder with a short path, and remove that folder afterwards.

    The standard library's fork server needs this. It creates a Unix socket there, whose path must be short,
    and it leaves a folder behind when it is killed.
    """
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield


@pytest.fixture(params=METHODS)
def method(request):
    """Run the test once for each start method."""
    return request.param
