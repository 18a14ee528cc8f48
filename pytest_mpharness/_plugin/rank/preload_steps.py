"""Plans what the fork servers load in advance for a rank test.

Fork servers form a tree, in which each level runs one more step (see ``_controller.preloading``). A rank test
has up to three steps:

1. Start a pytest session.
2. Load the conftests of the test's folder, and the project's packages that the test module imports first.
3. Collect the test's file.

Runs in the controller. The code of the steps is in ``collection`` and ``preload_loads``.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Container

import pytest

from ..._controller.leading_imports import leading_imports
from ..._controller.preloading import Preload, Step
from .. import compat
from ..common import project_code
from . import collection, preload_loads
from .collection import pickled_invocation
from .item_locator import Source
from .job import TestJob

_PRELOAD: pytest.StashKey[Preload] = pytest.StashKey()  # This caches the plan on the module's node.


def preload_for(item: pytest.Function) -> Preload:
    """Return the preloading plan for a test. All tests of a module share one plan."""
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
        load_folder = functools.partial(preload_loads.load_folder, invocation, folder, leading.packages)
        steps.append(Step(key=(folder, leading.packages), subject=subject, load=load_folder))
    collect_file = functools.partial(preload_loads.collect_file, Source(invocation, path))
    steps.append(Step(key=path, subject=short_path, load=collect_file))
    return Preload(session_step(invocation), leading.libraries, steps)


def session_step(invocation: bytes) -> Step:
    return Step(key=invocation, subject="the conftests", load=functools.partial(collection.start, invocation))


def harness_libraries(fixtures: Container[str]) -> list[str]:
    """Return the modules that a fork server imports for a test with these fixtures in any case."""
    modules = [TestJob.__module__]
    if "mp_context" in fixtures:
        modules.append("pytest_mpharness._plugin.controller.planning")
    if "mp_torch" in fixtures and importlib.util.find_spec("torch") is not None:
        modules.append("torch.distributed")
    return modules
