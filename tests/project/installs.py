"""Each way to install, into an empty environment outside the checkout. `tox -e installs` runs these."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


def build(kind, folder):
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", folder / "dist", CHECKOUT)
    [file] = (folder / "dist").iterdir()
    return file


def install(requirement, folder):
    venv.create(folder / "env", symlinks=True)
    python = folder / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", requirement)
    return python


def run_examples(python, folder, *args):
    shutil.copytree(CHECKOUT / "examples", folder / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    output = run(python, "-m", "pytest", "-Werror", *args, cwd=folder / "examples")
    assert "plugins: mpharness-" in output


def test_the_wheel_and_its_types(tmp_path):
    python = install(build("wheel", tmp_path), tmp_path)
    run_examples(python, tmp_path, "--mp-start-methods=all")
    usage = shutil.copy(CHECKOUT / "tests" / "project" / "typed_usage.py", tmp_path)
    run(sys.executable, "-m", "mypy", "--strict", "--python-executable", python, usage, cwd=tmp_path)


def test_the_sdist(tmp_path):
    run_examples(install(build("sdist", tmp_path), tmp_path), tmp_path)


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="this is no git checkout")
def test_a_git_url(tmp_path):
    run_examples(install(f"git+{CHECKOUT.as_uri()}", tmp_path), tmp_path)
