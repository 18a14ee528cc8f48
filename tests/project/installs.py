"""Tests for each way of installing the package, into an empty environment outside the checkout.

pytest does not collect this file by default. Run it with ``tox -e installs``.
"""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
# The searches take longer than all other examples together, so only one of the tests runs them.
WITHOUT_SEARCHES = "--ignore=test_explore.py"


def run(*command, **options):
    """Run a command, assert that it succeeds, and return its output."""
    result = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


def build(kind, folder):
    """Build a "wheel" or an "sdist" of the checkout in the folder, and return its path."""
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", folder / "dist", CHECKOUT)
    [file] = (folder / "dist").iterdir()
    return file


def install(requirement, folder):
    """Install the requirement into a new virtual environment, and return that environment's Python."""
    venv.create(folder / "env", symlinks=True)
    python = folder / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", requirement)
    return python


def run_examples(python, folder, *args):
    """Run a copy of the examples with the given Python, and assert that pytest has loaded the plugin."""
    shutil.copytree(CHECKOUT / "examples", folder / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    output = run(python, "-m", "pytest", "-Werror", *args, cwd=folder / "examples")
    assert "plugins: mpharness-" in output


def test_the_wheel_runs_the_examples_and_has_correct_types(tmp_path):
    python = install(build("wheel", tmp_path), tmp_path)
    run_examples(python, tmp_path, "--mp-start-methods=all", WITHOUT_SEARCHES)
    usage = shutil.copy(CHECKOUT / "tests" / "project" / "typed_usage.py", tmp_path)
    run(sys.executable, "-m", "mypy", "--strict", "--python-executable", python, usage, cwd=tmp_path)


def test_the_sdist_runs_the_examples(tmp_path):
    run_examples(install(build("sdist", tmp_path), tmp_path), tmp_path)


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="this is not a git checkout")
def test_an_install_from_a_git_url_runs_the_examples(tmp_path):
    run_examples(install(f"git+{CHECKOUT.as_uri()}", tmp_path), tmp_path, WITHOUT_SEARCHES)
