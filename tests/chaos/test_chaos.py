"""Test that a short chaos run passes. ``chaos.py`` describes the run."""

import os
import subprocess
import sys
from pathlib import Path


def test_a_short_run_with_a_fixed_seed():
    command = [sys.executable, Path(__file__).with_name("chaos.py"), "--seed=1", "--rounds=30"]
    result = subprocess.run(
        command,
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert "30 rounds passed" in result.stdout, result.stdout + result.stderr
