"""Builds the measurements that the benchmark cases consist of.

A measurement is a function that takes a folder and returns a time in seconds. The folder is empty at the
first call. Repeated calls get the same folder, so they reuse its test files and their compiled bytecode.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from suites import module_source

# The measured processes may cache bytecode, as in normal use, and gloo uses the loopback interface.
ENVIRON = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
ENVIRON["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"


def run_pytest(folder, count, *args, outcome="passed", expected=None):
    """Run pytest in ``folder`` with ``count`` tests in each file, and return the elapsed seconds.

    Raise RuntimeError unless pytest's summary shows ``expected`` tests with the given ``outcome``, which is a
    regular expression, and no error. ``expected`` defaults to ``count``.
    """
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp=temp", *args]
    start = time.perf_counter()
    run = subprocess.run(
        command, cwd=folder, env={**ENVIRON, "TESTS": str(count)}, capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    summary = re.search(rf"^(=+ )?{expected or count} {outcome}.*", run.stdout, re.MULTILINE)
    if summary is None or "error" in summary.group():
        raise RuntimeError(f"not all tests have {outcome}:\n{run.stdout[-3000:]}{run.stderr[-3000:]}")
    return seconds


def marginal(source, count, *args, outcome="passed", per=1, expected=None, results_per_test=1):
    """Return a measurement of the time that one more test adds to a run.

    It subtracts the time for one test from the time for ``count`` tests, which leaves out the cost of
    starting the session. The time per test is also divided by ``per``, for example to get the time per rank.
    ``expected`` is that of ``run_pytest``, and by default there are ``results_per_test`` results for each
    test.
    """

    def measure(folder):
        file = folder / "test_it.py"
        if not file.exists():
            file.write_text(module_source(source))
            # This untimed run compiles the file.
            run_pytest(folder, 1, *args, outcome=outcome, expected=results_per_test)
        time_for_one = run_pytest(folder, 1, *args, outcome=outcome, expected=results_per_test)
        time_for_all = run_pytest(
            folder, count, *args, outcome=outcome, expected=expected or count * results_per_test
        )
        return (time_for_all - time_for_one) / (count - 1) / per

    return measure


def whole(source, count, *args, files=1):
    """Return a measurement of a whole pytest run, from the start of Python to its exit.

    The run has ``files`` test files, with ``count`` tests in each.
    """

    def measure(folder):
        if not (folder / "test_0.py").exists():
            for number in range(files):
                (folder / f"test_{number}.py").write_text(module_source(source))
            # This untimed run compiles the files.
            run_pytest(
                folder, count, "--collect-only", *args, outcome="tests? collected", expected=count * files
            )
        return run_pytest(folder, count, *args, expected=count * files)

    return measure


def memory_of_search(source, runs):
    """Run one search, and return the controller's resident bytes in each run, which the test records."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "test_it.py").write_text(module_source(source))
        run_pytest(folder, runs, expected=1)
        return [int(line) for line in (folder / "memory").read_text().split()]


def script(source, *args):
    """Return a measurement that runs a script. The script does its own timing, and prints the seconds."""

    def measure(folder):
        (folder / "script.py").write_text(source)
        return float(subprocess.check_output([sys.executable, "script.py", *args], cwd=folder, env=ENVIRON))

    return measure


def with_idle_processes(measurement, count):
    """Return a measurement that runs ``measurement`` while ``count`` idle processes exist.

    The idle processes read from a pipe, and exit when it is closed.
    """

    def measure(folder):
        read, write = os.pipe()
        with contextlib.ExitStack() as stack:
            try:
                for _ in range(count):
                    stack.enter_context(subprocess.Popen(["cat"], stdin=read))
                return measurement(folder)
            finally:
                os.close(write)
                os.close(read)

    return measure
