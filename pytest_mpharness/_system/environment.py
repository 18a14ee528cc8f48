"""Reads and changes the environment by differences, since ``os.environ`` decodes each variable anew."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

_latest: tuple[dict[Any, Any], dict[str, str]] = {}, {}  # as os.environ stores it, and decoded


def current() -> dict[str, str]:
    global _latest
    stored = getattr(os.environ, "_data", None)
    if not isinstance(stored, dict):  # a test has replaced os.environ
        return dict(os.environ)
    known, decoded = _latest
    if stored != known:
        stored, decoded, decode = stored.copy(), decoded.copy(), os.environ.decodekey
        for name, _ in stored.items() ^ known.items():
            if name in stored:
                decoded[decode(name)] = os.environ.decodevalue(stored[name])
            else:
                del decoded[decode(name)]
        _latest = stored, decoded
    return decoded.copy()


def changes_in(now: Mapping[str, str], before: Mapping[str, str]) -> dict[str, str | None]:
    return {name: now.get(name) for name, _ in now.items() ^ before.items()}


def updated(environ: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    result = dict(environ)
    for name, value in changes.items():
        if value is None:
            result.pop(name, None)
        else:
            result[name] = value
    return result


def change(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value


def become(environ: Mapping[str, str]) -> None:
    change(changes_in(environ, current()))
