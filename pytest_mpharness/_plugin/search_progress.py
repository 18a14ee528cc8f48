"""Shows on a terminal how far a long search has come. Runs in the controller."""

from __future__ import annotations

import pytest

from .. import _system as system
from .._explore.search import Search
from . import compat

_FIRST_DELAY = 1.0
_INTERVAL = 0.2


class Progress:
    """Writes a short text at the cursor and moves the cursor back, so pytest's next output covers it."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._show_at = system.now() + _FIRST_DELAY
        self._length = 0  # the length of the text that is on the screen

    def show(self, search: Search) -> None:
        if system.now() >= self._show_at:
            self._show_at = system.now() + _INTERVAL
            is_searching = search.phase == "searching"
            self._write(
                f"[run {search.runs + 1} of {search.max_runs}]" if is_searching else f"[{search.phase}]"
            )

    def clear(self) -> None:
        if self._length:
            self._write("")

    def _write(self, text: str) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter is None or hasattr(self._config, "workerinput") or not reporter.isatty:
            return
        writer = self._config.get_terminal_writer()
        # A backspace cannot return to the line above, so the text must not reach the edge.
        room = max(0, writer.fullwidth - writer.width_of_current_line - 1)
        text = text[:room]
        padded = text.ljust(min(self._length, room))
        self._length = len(text)
        compat.write_to_terminal(self._config, padded + "\b" * len(padded))
