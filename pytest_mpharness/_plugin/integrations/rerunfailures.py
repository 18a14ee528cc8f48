"""pytest-rerunfailures: it must not start its thread in a rank."""

from __future__ import annotations

import sys


def before_configure() -> None:
    """pytest-rerunfailures would start a thread to serve xdist, and no template could then be forked."""
    if reruns := sys.modules.get("pytest_rerunfailures"):
        vars(reruns)["HAS_PYTEST_HANDLECRASHITEM"] = False
