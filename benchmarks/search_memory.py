"""Runs one long search, and prints the controller's resident memory at several points of it."""

import argparse

import suites
from measures import memory_of_search


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    runs = parser.parse_args().runs
    sizes = memory_of_search(suites.SEARCH_MEMORY, runs)
    print("| run | resident memory, MB |\n|---|---|")
    for run in (runs // 100, runs // 10, runs // 2, runs):
        print(f"| {run:,} | {sizes[run - 1] / 1e6:.1f} |")


if __name__ == "__main__":
    main()
