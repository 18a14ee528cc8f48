"""Tests for the ``--mp-durations`` report."""

import re


def test_the_slowest_groups_and_the_totals_under_xdist(project):
    result = project.run(
        """
        import time

        @pytest.mark.mp(start_method="fork", reuse=True)
        @pytest.mark.parametrize("number", range(2))
        def test_quick(number): pass

        def work(rank):
            time.sleep(0.2)
            atexit.register(time.sleep, 2)

        def test_slow(mp_context):
            mp_context.start_processes(work, nprocs=1, start_method="fork")
        """,
        *("--mp-durations=1", "-pxdist", "-n1"),
    )
    result.stdout.fnmatch_lines(
        [
            "*= slowest 1 groups =*",
            "*total*start*run*stop",
            "*s  test_it.py::test_slow* (fork, 1 rank)",
            "",
            "all groups, by start method:",
            "*s  fork: 2 groups",
            "*s  fork, reused: 1 group",
        ],
        consecutive=True,
    )
    line = next(line for line in result.outlines if "1 rank)" in line)
    total, start, run, stop = map(float, re.findall(r"([\d.]+)s ", line))
    assert (run >= 0.2, stop >= 2, abs(total - start - run - stop) < 0.01) == (True, True, True)


def test_a_negative_count_is_rejected(project):
    result = project.run("", "--mp-durations=-1")
    result.stderr.fnmatch_lines(["*--mp-durations=-1: give the number of groups*"])
