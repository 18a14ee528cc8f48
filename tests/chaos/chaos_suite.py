"""The rank tests that some chaos rounds run in a separate pytest process.

``chaos.py`` passes the round's plan and options as JSON in the variable ``CHAOS``.
"""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from chaos_ranks import Plan, work
from support import wait_for_exit_unsupervised

import pytest_mpharness as mph

PLAN, OPTIONS = json.loads(os.environ["CHAOS"])


@pytest.mark.mp(**OPTIONS)
def test_round(mp_rank):
    work(mp_rank, Plan(*PLAN))


def test_unmarked():
    work(0, Plan(*PLAN))


@pytest.fixture(scope="module")
def server_pid():
    with mph.launch(mph.Role("server", ["sleep", "600"], expect=mph.Stopped())) as group:
        yield group[0].pid


@pytest.mark.mp(**OPTIONS)
def test_server(mp_rank, server_pid):
    plan = Plan(*PLAN)
    if mp_rank == plan.victim:
        time.sleep(plan.delay)
        os.kill(server_pid, signal.SIGKILL)
        wait_for_exit_unsupervised(server_pid)


@pytest.mark.mp(**OPTIONS, explore_paths=[os.environ["CHAOS_FOLDER"]])
def test_search():
    """Take many steps, in the rank and in a child, so that no round lasts until the search's end."""
    log = Path(os.environ["CHAOS_FOLDER"], "log")
    with subprocess.Popen(["sh", "-c", 'for i in 1 2 3 4 5; do echo >> "$0"; done', log]):
        for _ in range(500):
            log.write_text("text")
