"""Imports run downwards only, and loading the plugin is cheap."""

import ast
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import pytest_mpharness as mph

ROOT = Path(mph.__file__).parent
LAYERS = ["_core", "_toolkit", "_pytest_side", "hookspecs", "plugin"]


def imports(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def violations(source, path):
    layer = path.parts[0].removesuffix(".py")
    for name in imports(source, ".".join(["pytest_mpharness", *path.parts[:-1]])):
        top, second, *_ = [*name.split("."), ""]
        if top == "pytest_mpharness" and second not in LAYERS[: LAYERS.index(layer) + 1]:
            yield name
        if top in ("pytest", "pluggy") and layer in ("_core", "_toolkit"):
            yield name
        if top == "_pytest" and path.name != "internals.py":
            yield name


def test_imports_run_downwards():
    paths = [file.relative_to(ROOT) for file in ROOT.rglob("*.py") if file != ROOT / "__init__.py"]
    assert {path.parts[0].removesuffix(".py") for path in paths} == set(LAYERS)
    found = {str(path): list(violations((ROOT / path).read_text(), path)) for path in paths}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("_core/x.py", "from .._toolkit import context"),
        ("_core/x.py", "def f():\n    import pytest"),
        ("_toolkit/x.py", "from .. import _pytest_side"),
        ("_toolkit/x.py", "from pytest_mpharness import Exits"),
        ("_pytest_side/x.py", "from _pytest.runner import CallInfo"),
    ],
)
def test_the_guard_sees_an_import_that_runs_upwards(path, source):
    assert list(violations(source, Path(path)))


def loaded_by(code):
    code += "; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_loading_the_plugin_imports_nothing_heavy(tmp_path, monkeypatch):
    (tmp_path / "torch.py").touch()  # so that an import which may fail shows too
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    heavy = {"psutil", "cloudpickle", "torch", "multiprocessing", "pytest_mpharness._controller.supervisor"}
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
