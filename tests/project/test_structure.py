"""Tests for the package's public names, and for which modules importing it loads.

The direction of imports between the layers is checked by ``lint-imports``, not here.
"""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import harness_module

import pytest_mpharness as mph

ROOT = Path(mph.__file__).parent


def test_packages_import_nothing_by_themselves():
    importing = [
        file.parent.name
        for file in ROOT.glob("*/**/__init__.py")
        if len(ast.parse(file.read_text()).body) > 1
    ]
    assert importing == ["_system"]


def test_harness_module_rejects_a_module_that_does_not_exist():
    assert harness_module("_api") == "pytest_mpharness._api"
    with pytest.raises(AssertionError, match="there is no module"):
        harness_module("_controller.gone")


def loaded_by(code):
    """Run the code in a new interpreter, and return the names of all modules that are then loaded."""
    code += "; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_loading_the_plugin_imports_nothing_heavy(tmp_path, monkeypatch):
    (tmp_path / "torch.py").touch()  # This stub makes even an optional import of torch show up.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    heavy = {"psutil", "cloudpickle", "torch", "multiprocessing", harness_module("_controller.supervisor")}
    assert loaded_by("import pytest_mpharness.plugin") & heavy == set()


def test_launching_needs_no_pytest():
    assert "pytest" not in loaded_by("import pytest_mpharness as m; m.spawn(abs)")


def test_the_package_exposes_exactly_its_public_names():
    assert all(getattr(mph, name) for name in mph.__all__)
    assert [name for name in dir(mph) if not name.startswith("_")] == sorted(mph.__all__)
    with pytest.raises(AttributeError, match="Options"):
        mph.Options  # noqa: B018


def test_every_class_that_claims_the_public_module_is_exported():
    pattern = r'^class (\w+).*\n(?:(?:    .*)?\n)*?    __module__ = "pytest_mpharness"'
    names = [
        name for file in ROOT.rglob("*.py") for name in re.findall(pattern, file.read_text(), re.MULTILINE)
    ]
    assert len(names) > 10
    assert set(names) <= set(mph.__all__)
