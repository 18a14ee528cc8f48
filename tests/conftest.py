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
from support import METHODS, PATIENCE, tagged_processes

import pytest_mpharness as mph

# Now, and not in a test: pytester takes what a test has imported out of sys.modules again.
mph.get_context().assert_dead([])

pytest_plugins = ["postgresql_server", "thinning"]
# guarantees/test_without_posix.py runs the first folder. The second has tox environments of its own.
collect_ignore = ["portable", "third_party"]

HEADER = """\
import atexit, os, signal, subprocess, sys, threading, unittest
import pytest
import pytest_mpharness as mph
from support import *
"""

# Takes away what only Linux has, in every process of the run.
PORTABLE = """
import signal
from pytest_mpharness._util.unpatched import fcntl, os, resource
for module, name in [(os, "memfd_create"), (fcntl, "F_SETSIG"), (signal, "SIGRTMIN"), (resource, "prlimit")]:
    vars(module).pop(name, None)
os.pidfd_open = lambda pid, flags=0: os.close(-1)  # an OSError, as from an old kernel
"""


def _heed_ctrl_c():
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)  # background jobs ignore them


class Project:
    """A user's project, run by a pytest of its own, which must leave no process behind."""

    def __init__(self, pytester, tag):
        self.pytester = pytester
        self.path = pytester.path
        self.tag = tag
        self._prefix = []

    def use_own_pid_namespace(self, *, as_pid_1=False):
        """For tests that mock a pid: a stray signal can then reach nothing else on the machine."""
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        prefix = ["unshare", *as_root, "--pid", "--fork", "--mount-proc", "--kill-child"]
        if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
            pytest.skip("no pid namespaces here")
        self._prefix = prefix if as_pid_1 else [*prefix, "sh", "-c", '"$@"; exit $?', "sh"]

    def write(self, source, name="test_it.py"):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        header = HEADER if name.endswith(".py") else ""
        file.write_text(header + textwrap.dedent(source), encoding="utf-8")

    def run(self, source=None, *args):
        if source is not None:
            self.write(source)
        if self._prefix:
            command = [*self._prefix, sys.executable, "-mpytest", f"--basetemp={self.path / 'temp'}"]
            result = self.pytester.run(*command, "-rA", *args, timeout=3 * PATIENCE)
        else:
            result = self.pytester.runpytest_subprocess("-rA", *args, timeout=3 * PATIENCE)
        assert "INTERNALERROR" not in result.stdout.str()
        self.assert_nothing_is_left()
        return result

    def run_all(self, source, *args):
        return self.run(source, "--mp-start-methods=all", *args)

    def python(self, source):
        self.write(source, "script.py")
        result = self.pytester.run(sys.executable, "script.py", timeout=PATIENCE)
        self.assert_nothing_is_left()
        return result

    @contextlib.contextmanager
    def running(self, *args, announcements):
        """Python with these arguments, once its ranks have called ``announce`` so often."""
        os.mkfifo(self.path / "announcements")
        fifo = os.open(self.path / "announcements", os.O_RDWR)
        with open(self.path / "output", "wb") as output:
            process = subprocess.Popen(
                [sys.executable, *args],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=_heed_ctrl_c,
            )
        try:
            for _ in range(announcements):
                assert wait([fifo], PATIENCE), self.read("output")
                os.read(fifo, 1)
            yield process
        finally:
            os.close(fifo)
            process.kill()
            process.wait()

    @contextlib.contextmanager
    def on_a_terminal(self, *args, fifo=None, command=("-m", "pytest")):
        """pytest on a pseudo-terminal of its own."""
        if fifo:
            os.mkfifo(self.path / fifo)
        screen = pexpect.spawn(
            sys.executable,
            [*command, *args],
            env={**os.environ, "TERM": "dumb", "NO_COLOR": "1"},
            encoding="utf-8",
            timeout=PATIENCE,
            preexec_fn=_heed_ctrl_c,
        )
        try:
            yield screen
            screen.expect(pexpect.EOF)
        finally:
            screen.close()
        self.assert_nothing_is_left()

    def bytes_from(self, *command):
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=3 * PATIENCE)
        return result.stdout

    def read(self, name):
        return (self.path / name).read_text()

    def assert_nothing_is_left(self):
        mph.get_context().assert_dead([p.pid for p in tagged_processes(self.tag)], within=20)


@pytest.fixture
def project(pytester, monkeypatch):
    tag = uuid.uuid4().hex
    monkeypatch.setenv("MPH_TEST_TAG", tag)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setenv("COLUMNS", "200")
    # A test names the other plugins that it wants.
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
    folder = project.path / "portable"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(PORTABLE)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


@pytest.fixture
def short_tmpdir(monkeypatch):
    """For the standard fork server, which leaves a folder when it is killed, and has a socket in it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield


@pytest.fixture(params=METHODS)
def method(request):
    return request.param
