"""Measure how far a search can be trusted, while another process keeps one core busy.

    python tests/explore/trust.py [--runs 5000] [--replays 50]

First it searches the corpus's fixed twins, with one seed after another, until they have made ``--runs`` runs.
Any failure is a false alarm. Then it finds each bug, and has the search replay it ``--replays`` times. A
replay counts only if it fails in the same way after the same steps.
"""

import argparse
import itertools
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest_mpharness as mph

HERE = Path(__file__).parent
FILES = ["corpus.py", "libraries.py"]


def run_pytest(folder, *args):
    command = [sys.executable, "-m", "pytest", "-v", "--tb=native", "-o", "markers=finds", *FILES, *args]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def count_false_alarms(folder, wanted_runs):
    runs = alarms = 0
    for seed in itertools.count():
        output = run_pytest(folder, "-k", "fixed", f"--mp-explore-seed={seed}")
        new_runs = sum(
            int(count.replace(",", "")) for count in re.findall(r"passed ([\d,]+) runs? with", output)
        )
        new_alarms = len(re.findall(r"^(?:FAILED|ERROR) ", output, re.MULTILINE))
        if new_alarms or not new_runs:
            print(output)
        runs += new_runs
        alarms += new_alarms
        if runs >= wanted_runs or not new_runs:
            break
    print(f"{runs:,} runs of fixed twins, with {alarms} false alarms", flush=True)
    return runs >= wanted_runs and alarms == 0


def count_replays(folder, replays):
    setting = f"from pytest_mpharness._explore import search\nsearch.REPLAYS = {replays}\n"
    (folder / "conftest.py").write_text(setting)
    output = run_pytest(folder, "-k", "bug")
    bugs = int(re.search(r"(\d+) selected", output)[1])
    exact = [int(count) for count in re.findall(rf"replayed (\d+) of {replays}\)", output)]
    is_perfect = exact == [replays] * bugs
    if not is_perfect:
        print(output)
    print(f"{len(exact)} of {bugs} bugs found, and {sum(exact):,} of {replays * bugs:,} replays exact")
    return is_perfect


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--replays", type=int, default=50)
    arguments = parser.parse_args()
    hog = subprocess.Popen([sys.executable, "-c", "while True: pass"], preexec_fn=mph.die_with_parent)
    with hog, tempfile.TemporaryDirectory() as folder:
        try:
            for name in FILES:
                shutil.copy(HERE / name, folder)
            results = [
                count_false_alarms(Path(folder), arguments.runs),
                count_replays(Path(folder), arguments.replays),
            ]
        finally:
            hog.kill()
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
