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
from measures import in_a_crowd, marginal, script, whole
from suites import bare, our_gloo, ours, torchs_gloo


class Case(NamedTuple):
    ours: Callable[[Path], float]
    baseline: Callable[[Path], float]
    against: str
    target: float  # the most that the ratio may be
    needs_torch: bool = False
    weight: int = 1  # short measurements are repeated so many times more


WITHOUT = ("-p", "no:mpharness")
BARE_FORK = marginal(bare("fork"), 300, *WITHOUT)
DEFAULT = marginal(ours(), 300)
GLOO = marginal(our_gloo(), 150)

CASES = {
    "fork": Case(marginal(ours(start_method="fork"), 300), BARE_FORK, "bare fork", 1.7),
    "forkserver": Case(DEFAULT, BARE_FORK, "bare fork", 1.8),
    "spawn": Case(
        marginal(ours(start_method="spawn"), 10), marginal(bare("spawn"), 10, *WITHOUT), "bare spawn", 1.3
    ),
    "reuse": Case(marginal(ours(reuse=True), 1000), BARE_FORK, "bare fork", 0.5),
    "gloo": Case(GLOO, marginal(torchs_gloo(), 3, *WITHOUT), "torch, defaults", 1 / 30, True),
    "gloo-no-preload": Case(
        marginal(our_gloo("DATA = torch.ones(1000, 1000) * 2"), 60),
        marginal(torchs_gloo(), 3, *WITHOUT),
        "torch, defaults",
        1 / 10,
        True,
    ),
    "gloo-warm": Case(
        GLOO, marginal(torchs_gloo(start_method="forkserver"), 100, *WITHOUT), "torch, preloaded", 1, True
    ),
    "gloo-reuse": Case(
        marginal(our_gloo(reuse=True), 1000),
        marginal(suites.TORCHS_LASTING_GLOO, 1000, *WITHOUT),
        "MultiProcContinuousTest",
        1,
        True,
    ),
    "parallel-start": Case(
        script(suites.SLOW_IMPORT, "parallel"),
        script(suites.SLOW_IMPORT, "serial"),
        "our serial start",
        1 / 4,
    ),
    "failure": Case(
        marginal(suites.OUR_FAILURE, 60, outcome="failed"),
        marginal(suites.TORCHS_FAILURE, 60, *WITHOUT, outcome="failed"),
        "torch, fork",
        1,
        True,
    ),
    "executor": Case(
        script(suites.JOBS, "ours"), script(suites.JOBS, "stock"), "ProcessPoolExecutor", 1 / 0.8
    ),
    "plain": Case(
        whole(suites.PLAIN, 1000), whole(suites.PLAIN, 1000, *WITHOUT), "no plugin", 1.03, weight=4
    ),
    "start-up": Case(whole(suites.PLAIN, 1), whole(suites.PLAIN, 1, *WITHOUT), "no plugin", 1.03, weight=10),
    "128-ranks": Case(
        marginal(ours(nprocs=128), 5, per=128), marginal(ours(nprocs=8), 60, per=8), "a rank of 8", 1.5
    ),
    "5000-tests": Case(marginal(ours(), 5000), marginal(ours(), 500), "a test of 500", 1.2),
    "crowd": Case(in_a_crowd(DEFAULT, 1000), DEFAULT, "no 1,000 bystanders", 1.2),
    "50-modules": Case(
        whole(our_gloo(), 1, files=50), whole(our_gloo(), 50), "50 tests in one module", 1.5, True
    ),
}


def measure(case, repeats):
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        sides = [(case.ours, Path(first), []), (case.baseline, Path(second), [])]
        for repeat in range(repeats * case.weight):
            for function, folder, times in sides[:: -1 if repeat % 2 else 1]:  # neither always comes first
                times.append(function(folder))
    return [times for *_, times in sides]


def show(times):
    low, median, high = (1000 * x for x in (min(times), statistics.median(times), max(times)))
    digits = 2 if median < 10 else 1 if median < 100 else 0
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"all by default: {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}. Choose from {', '.join(CASES)}")
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs"
    print(f"{machine}, Python {platform.python_version()}\n")
    print("| case | ours, ms | baseline | its ms | ratio | target |\n|---|---|---|---|---|---|")
    for name in arguments.cases or CASES:
        case = CASES[name]
        if case.needs_torch and not importlib.util.find_spec("torch"):
            print(f"| {name} | skipped: it needs PyTorch | | | | |")
            continue
        own, baseline = measure(case, arguments.repeats)
        # Of neighbours in time, since the machine's speed drifts.
        ratio = statistics.median(a / b for a, b in zip(own, baseline, strict=True))
        verdict = f"{case.target:.3g}{'' if ratio <= case.target else ', missed'}"
        print(
            f"| {name} | {show(own)} | {case.against} | {show(baseline)} | {ratio:.3g} | {verdict} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
