"""The ``mpharness`` section of the terminal summary, for findings that are no fault of a test.

A note is not a Python warning, so it fails no suite that has ``-W error``. It travels on a test's report,
which is how it gets from an xdist worker to the terminal.
"""

from __future__ import annotations

import textwrap
from collections.abc import Generator
from typing import NamedTuple

import pytest

_FIELD = "mp_notes"  # of a report


class Note(NamedTuple):
    """A rank sends this to have the controller add a note."""

    text: str


class _Outbox:
    """A pytest plugin that puts the notes which have been added since the last report on the next one."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._pending: list[str] = []

    def add(self, text: str) -> None:
        if text not in self._seen:
            self._seen.add(text)
            self._pending.append(text.encode(errors="backslashreplace").decode())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._pending:
            vars(report)[_FIELD], self._pending = self._pending, []
        return report


_OUTBOX: pytest.StashKey[_Outbox] = pytest.StashKey()


def enable(config: pytest.Config) -> None:
    """Register the outbox. Call this ahead of a report whose hooks may add a note."""
    if _OUTBOX not in config.stash:
        config.stash[_OUTBOX] = _Outbox()
        config.pluginmanager.register(config.stash[_OUTBOX], "mpharness-note-outbox")


def add(config: pytest.Config, text: str) -> None:
    """Show ``text`` at the end of the session, once however often it is added."""
    enable(config)
    config.stash[_OUTBOX].add(text)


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
