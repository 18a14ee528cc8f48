"""Implements ``--mp-replay``: checks the token at start-up, and makes sure that some test has used it.

Without that check, a replay of a test that no longer explores would pass as an ordinary run.
"""

from __future__ import annotations

from collections.abc import Generator

import pytest

from .._explore.tokens import Token
from .common import is_main_process

_REPORT_ATTRIBUTE = "mp_replayed"


class Replay:
    """The pytest plugin that holds the token. An xdist worker says in its reports that it has used it."""

    def __init__(self, config: pytest.Config) -> None:
        text = config.getoption("mp_replay")
        try:
            self._token = Token.parse(text)
        except ValueError as error:
            raise pytest.UsageError(f"--mp-replay={text}: {error}") from None
        self._config = config
        self._is_used = False
        self._has_failed_session = False

    def use_token(self) -> Token:
        self._is_used = True
        return self._token

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        vars(report)[_REPORT_ATTRIBUTE] = self._is_used
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._is_used = self._is_used or getattr(report, _REPORT_ATTRIBUTE, False)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = self._config
        has_passed = session.exitstatus == pytest.ExitCode.OK and not config.getoption("collectonly")
        if is_main_process(config) and has_passed and not self._is_used:
            self._has_failed_session = True
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._has_failed_session:
            text = (
                "--mp-replay: nothing was replayed, because none of the selected tests has run with explore."
            )
            terminalreporter.write_line(text, red=True)
