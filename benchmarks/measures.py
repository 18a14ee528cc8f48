"""Ways to measure. Each is a function of an empty folder that returns seconds."""

import contextlib
import os
import re
import subprocess
import sys
import time

from suites import module

ENVIRON = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
ENVIRON["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"


def run_pytest(folder, count, *args, outcome="passed", expected=None):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp=temp", *args]
    start = time.perf_counter()
    run = subprocess.run(
        command, cwd=folder, env={**ENVIRON, "TESTS": str(count)}, capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if not re.search(rf"^{expected or count} {outcome}", run.stdout, re.MULTILINE):
        raise RuntimeError(f"not all tests have {outcome}:\n{run.stdout[-3000:]}{run.stderr[-3000:]}")
    return seconds


def marginal(source, count, *args, outcome="passed", per=1):
    """Of one more test: a suite of ``count`` less a suite of one."""

    def measure(folder):
        if not (file := folder / "test_it.py").exists():
            file.write_text(module(source))
            run_pytest(folder, 1, *args, outcome=outcome)  # compiles it
        one, all_ = (run_pytest(folder, size, *args, outcome=outcome) for size in (1, count))
        return (all_ - one) / (count - 1) / per

    return measure


def whole(source, count, *args, files=1):
    """Of a run, from the start of Python to its exit."""

    def measure(folder):
        if not (folder / "test_0.py").exists():
            for number in range(files):
                (folder / f"test_{number}.py").write_text(module(source))
            run_pytest(
                folder, count, "--collect-only", *args, outcome="tests? collected", expected=count * files
            )
        return run_pytest(folder, count, *args, expected=count * files)

    return measure


def script(source, *args):
    def measure(folder):
        (folder / "script.py").write_text(source)
        return float(subprocess.check_output([sys.executable, "script.py", *args], cwd=folder, env=ENVIRON))

    return measure


def in_a_crowd(inner, size):
    """Beside so many idle processes, which end when their pipe closes."""

    def measure(folder):
        read, write = os.pipe()
        with contextlib.ExitStack() as stack:
            try:
                for _ in range(size):
                    stack.enter_context(subprocess.Popen(["cat"], stdin=read))
                return inner(folder)
            finally:
                os.close(write)
                os.close(read)

    return measure
