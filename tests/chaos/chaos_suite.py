"""The rank test that some chaos rounds run in a separate pytest process.

``chaos.py`` passes the round's plan and options as JSON in the variable ``CHAOS``.
"""

import json
import os

import pytest
from chaos_ranks import Plan, work

PLAN, OPTIONS = json.loads(os.environ["CHAOS"])


@pytest.mark.mp(**OPTIONS)
def test_round(mp_rank):
    work(mp_rank, Plan(*PLAN))
