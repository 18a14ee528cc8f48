"""Keeps a change in pytest's private API from breaking tests that do not use the harness.

``internals`` is imported only for tests that do. If a name that it needs is gone, those tests get an error
that says so. The three private names that every session needs are read here, and each may be missing.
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
    """Raise UnsupportedPytest in place of an error that ``internals`` meets in the block."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") != f"{__package__}.compat":
            raise
        message = (
            f"pytest-mpharness cannot run this test with pytest {pytest.__version__}, whose private API has "
            f"changed: {error}.\nUpgrade pytest-mpharness, or install an earlier pytest."
        )
        raise UnsupportedPytest(message, pytrace=False) from None


def raw_ini(config: Any, name: str) -> object:
    """Return the value as written. pytest 9 would refuse a TOML value of any but one declared type."""
    if not hasattr(config, "_inicfg"):
        return config.getini(name)
    entry = config._inicfg.get(name)
    return getattr(entry, "value", entry)


def has_marked_call(metafunc: Any, name: str) -> bool:
    """Return whether one of the parameter sets so far has this marker."""
    calls = getattr(metafunc, "_calls", ())
    return any(mark.name == name for call in calls for mark in getattr(call, "marks", ()))


def rewritten_modules(config: Any) -> Mapping[str, Path]:
    """Return pytest's own record of the modules whose asserts it has rewritten."""
    hook = getattr(config.pluginmanager, "rewrite_hook", None)
    names: Mapping[str, Path] = getattr(hook, "_rewritten_names", {})
    return names
