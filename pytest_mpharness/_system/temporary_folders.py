"""Finds the temporary folder without ``tempfile``'s search, which writes a file that a kill could leave."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from .._util import unpatched
from .._util.unpatched import os

VARIABLES = ("TMPDIR", "TEMP", "TMP")


def for_environment(environ: Mapping[str, str]) -> str | None:
    """Return the first folder that ``tempfile`` would try with these variables, if it can be written to."""
    folder = next(filter(None, map(environ.get, VARIABLES)), "/tmp")
    return os.path.normpath(folder) if _is_usable(folder) else None


def own() -> str:
    """Return the folder for the harness's own files. Raises OSError if there is none."""
    known = getattr(sys.modules.get("tempfile"), "tempdir", None)
    if type(known) is str and _is_usable(known):
        return known
    return for_environment(os.environ) or unpatched.tempfile.gettempdir()


def _is_usable(folder: str) -> bool:
    return os.path.isabs(folder) and os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)
