"""Reads and changes the environment variables quickly, by touching only those that differ.

``dict(os.environ)`` decodes every variable on each call, and the harness reads the whole environment often.
So this module keeps the last decoded copy, and decodes only what has changed since then.

In a mapping of changes, the value None means that the variable is removed.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

# This holds the environment as it was last read: first in the form that os.environ stores, and then decoded.
_latest: tuple[dict[Any, Any], dict[str, str]] = {}, {}


def current() -> dict[str, str]:
    """Return a copy of this process's environment."""
    global _latest
    raw = getattr(os.environ, "_data", None)
    if not isinstance(raw, dict):  # A test has replaced os.environ.
        return dict(os.environ)
    cached_raw, decoded = _latest
    if raw != cached_raw:
        raw = raw.copy()
        decoded = decoded.copy()
        decode_name = os.environ.decodekey
        for name, _ in raw.items() ^ cached_raw.items():
            if name in raw:
                decoded[decode_name(name)] = os.environ.decodevalue(raw[name])
            else:
                del decoded[decode_name(name)]
        _latest = raw, decoded
    return decoded.copy()


def for_helpers() -> dict[str, str]:
    """Return the environment for a helper process of the harness, without the user's Python settings."""
    return {
        name: value
        for name, value in current().items()
        if name == "PYTHONHOME" or not name.startswith("PYTHON")
    }


def changes_in(now: Mapping[str, str], before: Mapping[str, str]) -> dict[str, str | None]:
    """Return the changes that turn the environment ``before`` into ``now``."""
    differing = now.items() ^ before.items()
    return {name: now.get(name) for name, _ in differing}


def updated(environ: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    """Return a copy of ``environ`` with the changes applied."""
    result = dict(environ)
    for name, value in changes.items():
        if value is None:
            result.pop(name, None)
        else:
            result[name] = value
    return result


def change(changes: Mapping[str, str | None]) -> None:
    """Apply the changes to this process's environment."""
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value


def become(environ: Mapping[str, str]) -> None:
    """Make this process's environment equal to ``environ``."""
    change(changes_in(environ, current()))
