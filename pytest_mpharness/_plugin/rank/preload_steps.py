"""The steps by which templates prepare for a rank test: pytest's session, the test's folder, and its file."""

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

_PRELOAD: pytest.StashKey[Preload] = pytest.StashKey()  # on the node of a file


def preload_for(item: pytest.Function) -> Preload:
    node = item.getparent(pytest.Module) or item
    if _PRELOAD not in node.stash:
        node.stash[_PRELOAD] = _plan(item)
    return node.stash[_PRELOAD]


def _plan(item: pytest.Function) -> Preload:
    """In the controller."""
    project, invocation = project_code(item.config), pickled_invocation(item)
    file, folder = project.short_path(str(item.path)), item.path.parent
    leading = leading_imports(item.module, project)
    session = Step(invocation, "the conftests", functools.partial(collection.start, invocation))
    steps = [Step(str(item.path), file, functools.partial(_collect, Source(invocation, str(item.path))))]
    if leading.packages or compat.conftests(item):
        conftests = [project.short_path(str(each.__file__)) for each in compat.conftests(item)]
        subject = ", ".join([*conftests, *leading.packages])
        load = functools.partial(_enter_folder, invocation, folder, leading.packages)
        steps.insert(0, Step((folder, leading.packages), subject, load))
    return Preload(session, leading.libraries, steps)


def _enter_folder(invocation: bytes, folder: Path, packages: Sequence[str]) -> None:
    """In a template: do what the collection of a file in this folder would do first."""
    config = collection.start(invocation)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(config.invocation_params.dir)
        compat.load_conftests(config, folder)
        mode, root = config.getoption("importmode"), folder
        while system.exists(str(root / "__init__.py")) and root.name.isidentifier():
            root = root.parent
        if mode == "prepend" and sys.path[0] != str(root):
            sys.path.insert(0, str(root))
        if mode != "importlib" and root != folder:
            unpatched.import_module(".".join(folder.relative_to(root).parts))
        for name in packages:
            unpatched.import_module(name)


def _collect(source: Source) -> None:
    """In a template."""
    source.collect()
    prepare_to_fork(collection.start(source.invocation))
