"""Stops pytest-rerunfailures from starting its server thread in a rank or a fork server."""

from __future__ import annotations

import sys


def before_configure() -> None:
    """Turn off the xdist support of pytest-rerunfailures. Call this before ``pytest_configure`` runs.

    If xdist is installed, the plugin starts a thread to serve xdist's workers. A fork server with a running
    thread could not be forked safely.
    """
    plugin = sys.modules.get("pytest_rerunfailures")
    if plugin is not None:
        vars(plugin)["HAS_PYTEST_HANDLECRASHITEM"] = False
