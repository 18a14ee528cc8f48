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
import sys
from collections.abc import Sequence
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
from .job import prepare_to_fork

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
    start_session = functools.partial(collection.start, invocation)
    session_step = Step(key=invocation, subject="the conftests", load=start_session)
    steps = []
    if leading.packages or compat.conftests(item):
        conftests = [project.short_path(str(conftest.__file__)) for conftest in compat.conftests(item)]
        subject = ", ".join([*conftests, *leading.packages])
        load_folder = functools.partial(_load_folder, invocation, folder, leading.packages)
        steps.append(Step(key=(folder, leading.packages), subject=subject, load=load_folder))
    collect_file = functools.partial(_collect_file, Source(invocation, path))
    steps.append(Step(key=path, subject=short_path, load=collect_file))
    return Preload(session_step, leading.libraries, steps)


def _load_folder(invocation: bytes, folder: Path, packages: Sequence[str]) -> None:
    """In a fork server, do the work with which the collection of a file in ``folder`` would begin.

    This loads the conftests, extends ``sys.path`` and imports the folder's package as pytest would. It then
    imports ``packages``.
    """
    config = collection.start(invocation)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(config.invocation_params.dir)
        compat.load_conftests(config, folder)
        mode = config.getoption("importmode")
        # Find the nearest folder that is not a package. pytest imports the test module relative to it.
        root = folder
        while system.exists(str(root / "__init__.py")) and root.name.isidentifier():
            root = root.parent
        if mode == "prepend" and sys.path[0] != str(root):
            sys.path.insert(0, str(root))
        if mode != "importlib" and root != folder:
            unpatched.import_module(".".join(folder.relative_to(root).parts))
        for name in packages:
            unpatched.import_module(name)


def _collect_file(source: Source) -> None:
    """In a fork server, collect the test file and work out the hooks for the ranks that will be forked."""
    source.collect()
    prepare_to_fork(collection.start(source.invocation))
