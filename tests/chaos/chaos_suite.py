"""The rank tests that some chaos rounds run in a separate pytest process.

``chaos.py`` passes the round's plan and options as JSON in the variable ``CHAOS``.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
from chaos_ranks import Plan, work

PLAN, OPTIONS = json.loads(os.environ["CHAOS"])


@pytest.mark.mp(**OPTIONS)
def test_round(mp_rank):
    work(mp_rank, Plan(*PLAN))


@pytest.mark.mp(**OPTIONS, explore_paths=[os.environ["CHAOS_FOLDER"]])
def test_search():
    """Take many steps, in the rank and in a child, so that no round lasts until the search's end."""
    log = Path(os.environ["CHAOS_FOLDER"], "log")
    with subprocess.Popen(["sh", "-c", 'for i in 1 2 3 4 5; do echo >> "$0"; done', log]):
        for _ in range(500):
            log.write_text("text")
