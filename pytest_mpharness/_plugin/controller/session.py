"""Prepares a session that has a test which uses the harness.

The session of a new rank needs this too. It is apart from ``planning``, so that such a rank does not load the
code that launches ranks.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter

import pytest

from .. import notes
from ..common import EARLY_THREADS, IS_RANK_SESSION, RECORDER_NAME
from ..forwarding.patches.recorder import RECORDER, Recorder
from ..integrations import registry
from ..settings import settings_of
from .post_mortem import PostMortemFilter


def prepare_session(session: pytest.Session) -> None:
    """Register the plugins that are needed only if a test uses the harness. Later calls do nothing."""
    config = session.config
    if RECORDER in config.stash:
        return
    config.stash[RECORDER] = Recorder(config, functools.partial(registry.carried_state, config))
    config.stash[EARLY_THREADS] = threading.enumerate()
    registry.activate(config)
    if IS_RANK_SESSION not in config.stash:
        config.pluginmanager.register(config.stash[RECORDER], RECORDER_NAME)
        if config.getoption("usepdb", False):
            config.pluginmanager.register(PostMortemFilter(config), "mpharness-post-mortem")
        if settings_of(config).isolate:
            _note_items_that_cannot_be_isolated(session)


def _note_items_that_cannot_be_isolated(session: pytest.Session) -> None:
    counts = Counter(type(item).__name__ for item in session.items if not isinstance(item, pytest.Function))
    if counts:
        total = sum(counts.values())
        items = "1 item ran" if total == 1 else f"{total} items ran"
        kinds = ", ".join(f"{count} {kind}" for kind, count in counts.items())
        notes.add(
            session.config,
            f"--mp-isolate: {items} in pytest's own process, because only test functions and TestCase "
            f"methods can be isolated: {kinds}.",
        )
