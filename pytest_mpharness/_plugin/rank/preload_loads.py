"""The functions that a fork server runs for the steps that ``preload_steps`` plans.

They have a module of their own because ``preload_steps`` imports the controller's code. If a fork server
loaded that code, its fork handlers would run in every rank.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import pytest

from ... import _system as system
from ..._util import unpatched
from .. import compat
from . import collection
from .item_locator import Source
from .job import prepare_to_fork


def load_folder(invocation: bytes, folder: Path, packages: Sequence[str]) -> None:
    """Do the work with which the collection of a file in ``folder`` would begin.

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


def collect_file(source: Source) -> None:
    """Collect the test file and work out the hooks for the ranks that will be forked."""
    source.collect()
    prepare_to_fork(collection.start(source.invocation))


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
