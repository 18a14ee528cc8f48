"""The public names, and what importing the package loads. `lint-imports` checks the directions of imports."""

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


def test_a_check_that_a_module_is_not_loaded_needs_a_module_that_exists():
    assert harness_module("_api") == "pytest_mpharness._api"
    with pytest.raises(AssertionError, match="there is no module"):
        harness_module("_controller.gone")


def loaded_by(code):
    code += "; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_loading_the_plugin_imports_nothing_heavy(tmp_path, monkeypatch):
    (tmp_path / "torch.py").touch()  # so that an import which may fail shows too
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    heavy = {"psutil", "cloudpickle", "torch", "multiprocessing", harness_module("_controller.supervisor")}
    assert loaded_by("import pytest_mpharness.plugin") & heavy == set()


def test_launching_needs_no_pytest():
    assert "pytest" not in loaded_by("import pytest_mpharness as m; m.spawn(abs)")


def test_the_public_names():
    assert all(getattr(mph, name) for name in mph.__all__)
    assert [name for name in dir(mph) if not name.startswith("_")] == sorted(mph.__all__)
    with pytest.raises(AttributeError, match="Options"):
        mph.Options  # noqa: B018


def test_a_class_that_prints_as_a_public_name_has_it():
    pattern = r'^class (\w+).*\n(?:(?:    .*)?\n)*?    __module__ = "pytest_mpharness"'
    names = [
        name for file in ROOT.rglob("*.py") for name in re.findall(pattern, file.read_text(), re.MULTILINE)
    ]
    assert len(names) > 10
    assert set(names) <= set(mph.__all__)
