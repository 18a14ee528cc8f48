"""Plans what the fork servers load in advance for a rank test.

Fork servers form a tree, in which each level runs one more step (see ``_controller.preloading``). A rank test
has up to three steps:

1. Start a pytest session.
2. Load the conftests of the test's folder, and the project's packages that the test module imports first.
3. Collect the test's file.

The controller makes the plan, and the fork servers run the steps.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Container, Sequence
from pathlib import Path

import pytest

from ... import _system as system
from ..._controller.leading_imports import leading_imports
from ..._controller.preloading import Preload, Step
from ..._util import unpatched
from .. import compat
from ..common import project_code
from . import collection
from .collection import pickled_invocation
from .item_locator import Source
from .job import TestJob, prepare_to_fork

_PRELOAD: pytest.StashKey[Preload] = pytest.StashKey()  # This caches the plan on the module's node.


def preload_for(item: pytest.Function) -> Preload:
    """In the controller, return the preloading plan for a test. All tests of a module share one plan."""
    node = item.getparent(pytest.Module) or item
    if _PRELOAD not in node.stash:
        node.stash[_PRELOAD] = _plan(item)
    return node.stash[_PRELOAD]


def _plan(item: pytest.Function) -> Preload:
    project = project_code(item.config)
    invocation = pickled_invocation(item)
    path = str(item.path)
    short_path = project.short_path(path)
    folder = item.path.parent
    leading = leading_imports(item.module, project)
    steps = []
    if leading.packages or compat.conftests(item):
        conftests = [project.short_path(str(conftest.__file__)) for conftest in compat.conftests(item)]
        subject = ", ".join([*conftests, *leading.packages])
        load_folder = functools.partial(_load_folder, invocation, folder, leading.packages)
        steps.append(Step(key=(folder, leading.packages), subject=subject, load=load_folder))
    collect_file = functools.partial(_collect_file, Source(invocation, path))
    steps.append(Step(key=path, subject=short_path, load=collect_file))
    return Preload(session_step(invocation), leading.libraries, steps)


def session_step(invocation: bytes) -> Step:
    return Step(key=invocation, subject="the conftests", load=functools.partial(collection.start, invocation))


def harness_libraries(fixtures: Container[str]) -> list[str]:
    """Return the modules that a fork server imports for a test with these fixtures in any case."""
    modules = [TestJob.__module__, "pytest_mpharness._plugin.controller.planning"]
    if "mp_torch" in fixtures and importlib.util.find_spec("torch") is not None:
        modules.append("torch.distributed")
    return modules


def path_after_import(config: pytest.Config, folder: Path) -> list[str]:
    """Return what ``sys.path`` will be once pytest has imported a test file in ``folder``."""
    root = str(_import_root(folder))
    is_prepended = config.getoption("importmode") == "prepend" and sys.path[0] != root
    return [root, *sys.path] if is_prepended else list(sys.path)


def _import_root(folder: Path) -> Path:
    """Return the nearest folder that is not a package. pytest imports a test module relative to it."""
    while system.exists(str(folder / "__init__.py")) and folder.name.isidentifier():
        folder = folder.parent
    return folder


def _load_folder(invocation: bytes, folder: Path, packages: Sequence[str]) -> None:
    """In a fork server, do the work with which the collection of a file in ``folder`` would begin.

    This loads the conftests, extends ``sys.path`` and imports the folder's package as pytest would. It then
    imports ``packages``.
    """
    config = collection.start(invocation)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(config.invocation_params.dir)
        compat.load_conftests(config, folder)
        sys.path[:] = path_after_import(config, folder)
        root = _import_root(folder)
        if config.getoption("importmode") != "importlib" and root != folder:
            unpatched.import_module(".".join(folder.relative_to(root).parts))
        for name in packages:
            unpatched.import_module(name)


def _collect_file(source: Source) -> None:
    """In a fork server, collect the test file and work out the hooks for the ranks that will be forked."""
    source.collect()
    prepare_to_fork(collection.start(source.invocation))
