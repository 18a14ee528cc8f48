"""Lets a test's run have its say in the test's reports. A session with no such test is spared the hook."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

import pytest

from . import notes, pytest_version
from .driver_run import RUN
from .refusals import Refused

__tracebackhide__ = True

_NAME = "mpharness-reports"


def amend_reports(config: pytest.Config) -> None:
    """From now on."""
    if not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(_Amender(), _NAME)
        notes.enable(config)


class _Amender:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if run := item.stash.get(RUN, None):
            run.before_report(call)
        with run.around_report_hooks() if run else contextlib.nullcontext():
            report = yield
        if call.excinfo is not None and isinstance(call.excinfo.value, Refused):
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        if run is not None:
            try:
                with pytest_version.checked():
                    run.amend_report(call, report)
                    run.make_sendable(report)
            except pytest_version.UnsupportedPytest as error:  # which would end the session here
                report.outcome, report.longrepr = "failed", str(error)
            if call.when == "teardown":
                run.hand_back()
                del item.stash[RUN]
        return report
