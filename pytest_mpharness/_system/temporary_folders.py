"""Finds the temporary folder, if possible without ``tempfile``'s own search.

That search writes a trial file, which is left behind if the process is killed at that moment.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping

from .._util import unpatched
from .._util.unpatched import os

VARIABLES = ("TMPDIR", "TEMP", "TMP")  # tempfile tries them in this order.


def for_environment(environ: Mapping[str, str]) -> str | None:
    """Return the first folder that ``tempfile`` would try with these variables, or None if it is unusable."""
    folder = "/tmp"
    for name in VARIABLES:
        value = environ.get(name)
        if value:
            folder = value
            break
    return os.path.normpath(folder) if _is_usable(folder) else None


def own() -> str:
    """Return the folder for the harness's own temporary files. Raise OSError if there is none."""
    # Prefer the folder that the real tempfile module has already chosen, or that the user has set there.
    chosen = getattr(sys.modules.get("tempfile"), "tempdir", None)
    if type(chosen) is str and _is_usable(chosen):
        return chosen
    return for_environment(os.environ) or unpatched.tempfile.gettempdir()


def _is_usable(folder: str) -> bool:
    return os.path.isabs(folder) and os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)
