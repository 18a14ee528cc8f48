"""Prints notes in the ``mpharness`` section of the terminal summary.

A note reports something that is not the fault of a test. It is not a Python warning, so it does not fail a
suite that has ``-W error``. The controller attaches each note to a test report, which is how the note gets
from an xdist worker to the terminal.
"""

from __future__ import annotations

import textwrap
from collections.abc import Generator
from typing import NamedTuple

import pytest

_REPORT_ATTRIBUTE = "mp_notes"


class Note(NamedTuple):
    """The message with which a rank asks the controller to add a note."""

    text: str


class _Outbox:
    """A pytest plugin that attaches newly added notes to the next test report."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._pending: list[str] = []

    def add(self, text: str) -> None:
        if text not in self._seen:
            self._seen.add(text)
            # Escape lone surrogates, which xdist cannot send.
            self._pending.append(text.encode(errors="backslashreplace").decode())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._pending:
            vars(report)[_REPORT_ATTRIBUTE] = self._pending
            self._pending = []
        return report


_OUTBOX: pytest.StashKey[_Outbox] = pytest.StashKey()


def enable(config: pytest.Config) -> None:
    """Register the outbox. Call this before pytest makes a report whose hooks may add a note."""
    if _OUTBOX not in config.stash:
        config.stash[_OUTBOX] = _Outbox()
        config.pluginmanager.register(config.stash[_OUTBOX], "mpharness-note-outbox")


def add(config: pytest.Config, text: str) -> None:
    """Show ``text`` at the end of the session. It is shown only once, even if it is added several times."""
    enable(config)
    config.stash[_OUTBOX].add(text)


class Summary:
    """A pytest plugin that collects the notes from reports, and prints them."""

    def __init__(self) -> None:
        self._texts: dict[str, None] = {}  # The dict serves as an ordered set.

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for text in getattr(report, _REPORT_ATTRIBUTE, ()):
            self._texts[text] = None

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._texts:
            terminalreporter.write_sep("=", "mpharness", yellow=True)
            for text in self._texts:
                terminalreporter.write_line(f"- {textwrap.indent(text, '  ').lstrip()}")
