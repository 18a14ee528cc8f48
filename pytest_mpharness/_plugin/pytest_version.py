"""Keeps a change in pytest's private API from breaking tests that do not use the harness.

``compat`` holds the uses of the private API, and is imported only for tests that use the harness. If a name
that it needs has changed, ``checked`` gives those tests an error that says so.

Every session needs three private attributes. They are read here, by code that still works if they are
missing.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from .common import InvalidTest

__tracebackhide__ = True


class UnsupportedPytest(InvalidTest):
    """This version of pytest has changed something private that the harness needs."""


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Raise UnsupportedPytest if the block fails inside ``compat`` in a way that suggests an API change."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        raising_module = frames[-1].f_globals.get("__name__")
        if raising_module != f"{__package__}.compat":
            raise
        message = (
            f"pytest-mpharness cannot run this test with pytest {pytest.__version__}, whose private API has "
            f"changed: {error}.\nUpgrade pytest-mpharness, or install an earlier pytest."
        )
        raise UnsupportedPytest(message, pytrace=False) from None


def raw_ini(config: Any, name: str) -> object:
    """Return the value of an ini key as the user wrote it, or None if the key is not set.

    ``config.getini`` in pytest 9 rejects a TOML value unless it has the key's one declared type. Our keys
    accept several types.
    """
    if not hasattr(config, "_inicfg"):
        return config.getini(name)
    entry = config._inicfg.get(name)
    return getattr(entry, "value", entry)


def has_marked_call(metafunc: Any, name: str) -> bool:
    """Return whether any parameter set that the test has so far carries the marker ``name``."""
    for call in getattr(metafunc, "_calls", ()):
        if any(mark.name == name for mark in getattr(call, "marks", ())):
            return True
    return False


def rewritten_modules(config: Any) -> Mapping[str, Path]:
    """Return pytest's own record of the modules whose asserts it has rewritten."""
    hook = getattr(config.pluginmanager, "rewrite_hook", None)
    names: Mapping[str, Path] = getattr(hook, "_rewritten_names", {})
    return names
