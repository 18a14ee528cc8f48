"""The ``mpharness`` section of the terminal summary, for findings that are no fault of a test.

A note is not a Python warning, so it fails no suite that has ``-W error``. It travels on a test's report,
which is how it gets from an xdist worker to the terminal.
"""

from __future__ import annotations

import textwrap
from typing import NamedTuple

import pytest

_FIELD = "mp_notes"  # of a report


class Note(NamedTuple):
    """A rank sends this to have the controller add a note."""

    text: str


class _Outbox:
    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.pending: list[str] = []


_OUTBOX: pytest.StashKey[_Outbox] = pytest.StashKey()


def add(config: pytest.Config, text: str) -> None:
    """Show ``text`` at the end of the session, once however often it is added."""
    outbox = config.stash.setdefault(_OUTBOX, _Outbox())
    if text not in outbox.seen:
        outbox.seen.add(text)
        outbox.pending.append(text.encode(errors="backslashreplace").decode())


def attach(config: pytest.Config, report: pytest.TestReport) -> None:
    """Put the notes that have been added since the last report on this one."""
    outbox = config.stash.get(_OUTBOX, None)
    if outbox is not None and outbox.pending:
        vars(report)[_FIELD], outbox.pending = outbox.pending, []


class Summary:
    """A pytest plugin that collects the notes from reports, and prints them."""

    def __init__(self) -> None:
        self._texts: dict[str, None] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for text in getattr(report, _FIELD, ()):
            self._texts[text] = None

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._texts:
            terminalreporter.write_sep("=", "mpharness", yellow=True)
            for text in self._texts:
                terminalreporter.write_line(f"- {textwrap.indent(text, '  ').lstrip()}")
