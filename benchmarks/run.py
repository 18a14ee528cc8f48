"""Measures each case and its baseline in turn, and prints medians, spread and ratios."""

import argparse
import importlib.util
import os
import platform
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import suites
from measures import marginal, script, whole, with_idle_processes
from suites import bare, our_gloo, our_mpi, ours, torch_gloo


class Case(NamedTuple):
    """One row of the results: a measurement of the harness, and the baseline to compare it with."""

    ours: Callable[[Path], float]
    baseline: Callable[[Path], float]
    baseline_name: str
    target: float  # This is the highest acceptable ratio of our time to the baseline's.
    needs: str | None = None  # The case is skipped unless this module is installed.
    repeat_factor: int = 1  # A short measurement is repeated this many times as often as the others.


NO_PLUGIN = ("-p", "no:mpharness")
BARE_FORK = marginal(bare("fork"), 300, *NO_PLUGIN)
DEFAULT = marginal(ours(), 300)
GLOO = marginal(our_gloo(), 150)
# pytest-isolate-mpi does not work under -q, and it counts each rank's result as a test.
ISOLATE_MPI = marginal(suites.ISOLATE_MPI, 10, *NO_PLUGIN, "--verbosity=0", results_per_test=2)
ONLY_OURS = ("-p", "no:pytest_isolate_mpi")

CASES = {
    "fork": Case(marginal(ours(start_method="fork"), 300), BARE_FORK, "bare fork", 2),
    "forkserver": Case(DEFAULT, BARE_FORK, "bare fork", 2.2),
    "spawn": Case(
        marginal(ours(start_method="spawn"), 10), marginal(bare("spawn"), 10, *NO_PLUGIN), "bare spawn", 1.3
    ),
    "reuse": Case(marginal(ours(reuse=True), 1000), BARE_FORK, "bare fork", 0.5),
    "isolate": Case(
        marginal(suites.PLAIN, 300, "--mp-isolate"),
        marginal(suites.PLAIN, 300, *NO_PLUGIN, "--forked"),
        "pytest-forked",
        1,
        needs="pytest_forked",
    ),
    "explore": Case(
        marginal(suites.SMALL_SEARCH, 200, expected=1), marginal(suites.SMALL_TEST, 200), "no search", 2.5
    ),
    "first-test": Case(
        whole(our_gloo(), 1),
        whole(torch_gloo(), 1, *NO_PLUGIN),
        "torch, defaults",
        0.8,
        needs="torch",
        repeat_factor=2,
    ),
    "gloo": Case(GLOO, marginal(torch_gloo(), 3, *NO_PLUGIN), "torch, defaults", 1 / 30, needs="torch"),
    "gloo-no-preload": Case(
        marginal(our_gloo("RANK = os.environ.get('MP_RANK')"), 60),
        marginal(torch_gloo(), 3, *NO_PLUGIN),
        "torch, defaults",
        1 / 10,
        needs="torch",
    ),
    "gloo-warm": Case(
        GLOO,
        marginal(torch_gloo(start_method="forkserver"), 100, *NO_PLUGIN),
        "torch, preloaded",
        1,
        needs="torch",
    ),
    "gloo-reuse": Case(
        marginal(our_gloo(reuse=True), 1000),
        marginal(suites.TORCH_PERSISTENT_GLOO, 1000, *NO_PLUGIN),
        "MultiProcContinuousTest",
        1,
        needs="torch",
    ),
    "torch-classes": Case(
        marginal(suites.TORCH_CLASS, 100, "--mp-torch-classes"),
        marginal(suites.TORCH_CLASS, 3, *NO_PLUGIN),
        "without the flag",
        1 / 10,
        needs="torch",
    ),
    "mpiexec": Case(
        marginal(our_mpi(), 10, *ONLY_OURS), ISOLATE_MPI, "pytest-isolate-mpi", 1, needs="pytest_isolate_mpi"
    ),
    "mpiexec-reuse": Case(
        marginal(our_mpi(reuse=True), 300, *ONLY_OURS),
        ISOLATE_MPI,
        "pytest-isolate-mpi",
        1 / 10,
        needs="pytest_isolate_mpi",
    ),
    "mpiexec-40": Case(
        marginal(ours(launcher="mpiexec", nprocs=40), 3, *ONLY_OURS, per=40),
        marginal(ours(launcher="mpiexec", nprocs=4), 10, *ONLY_OURS, per=4),
        "a rank of 4",
        1,
        needs="mpi4py",
    ),
    "parallel-start": Case(
        script(suites.SLOW_IMPORT, "parallel"),
        script(suites.SLOW_IMPORT, "serial"),
        "our serial start",
        1 / 4,
    ),
    "failure": Case(
        marginal(suites.OUR_FAILURE, 60, outcome="failed"),
        marginal(suites.TORCH_FAILURE, 60, *NO_PLUGIN, outcome="failed"),
        "torch, fork",
        1,
        needs="torch",
    ),
    "executor": Case(
        script(suites.JOBS, "ours"), script(suites.JOBS, "stock"), "ProcessPoolExecutor", 1 / 0.8
    ),
    "plain": Case(
        whole(suites.PLAIN, 1000), whole(suites.PLAIN, 1000, *NO_PLUGIN), "no plugin", 1.03, repeat_factor=4
    ),
    "start-up": Case(
        whole(suites.PLAIN, 1), whole(suites.PLAIN, 1, *NO_PLUGIN), "no plugin", 1.03, repeat_factor=10
    ),
    "128-ranks": Case(
        marginal(ours(nprocs=128), 5, per=128), marginal(ours(nprocs=8), 60, per=8), "a rank of 8", 1.5
    ),
    "5000-tests": Case(marginal(ours(), 5000), marginal(ours(), 500), "a test of 500", 1.2),
    "crowd": Case(with_idle_processes(DEFAULT, 1000), DEFAULT, "no 1,000 bystanders", 1.2),
    "50-modules": Case(
        whole(our_gloo(), 1, files=50), whole(our_gloo(), 50), "50 tests in one module", 1.5, needs="torch"
    ),
}


def measure(case, repeats):
    """Measure the case and its baseline alternately, and return the two lists of seconds."""
    our_times = []
    baseline_times = []
    with tempfile.TemporaryDirectory() as our_folder, tempfile.TemporaryDirectory() as baseline_folder:
        for repeat in range(repeats * case.repeat_factor):
            # Swap the order each time, so that neither measurement always comes first.
            if repeat % 2 == 0:
                our_times.append(case.ours(Path(our_folder)))
                baseline_times.append(case.baseline(Path(baseline_folder)))
            else:
                baseline_times.append(case.baseline(Path(baseline_folder)))
                our_times.append(case.ours(Path(our_folder)))
    return our_times, baseline_times


def format_times(times):
    """Return the median and the range of ``times``, converted from seconds to milliseconds."""
    low = 1000 * min(times)
    median = 1000 * statistics.median(times)
    high = 1000 * max(times)
    if median < 10:
        digits = 2
    elif median < 100:
        digits = 1
    else:
        digits = 0
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"all by default: {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    unknown = set(arguments.cases) - set(CASES)
    if unknown:
        parser.error(f"there is no case {min(unknown)}. Choose from {', '.join(CASES)}")
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs"
    print(f"{machine}, Python {platform.python_version()}\n")
    print("| case | ours, ms | baseline | its ms | ratio | target |\n|---|---|---|---|---|---|")
    for name in arguments.cases or CASES:
        case = CASES[name]
        if case.needs and not importlib.util.find_spec(case.needs):
            print(f"| {name} | skipped: it needs {case.needs} | | | | |")
            continue
        our_times, baseline_times = measure(case, arguments.repeats)
        # The machine's speed drifts, so each ratio compares two measurements that were taken back to back.
        pairs = zip(our_times, baseline_times, strict=True)
        ratio = statistics.median(our_time / baseline_time for our_time, baseline_time in pairs)
        verdict = f"{case.target:.3g}"
        if ratio > case.target:
            verdict += ", missed"
        print(
            f"| {name} | {format_times(our_times)} | {case.baseline_name} | {format_times(baseline_times)} "
            f"| {ratio:.3g} | {verdict} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
