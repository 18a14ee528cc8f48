"""A rank of a rank test: a pytest worker that runs one item."""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

from .._core import system
from .._core.link import Link
from .._core.options import Options
from .._core.travel import Parcel
from . import internals, sessions
from .keys import RANK, RUN
from .phases import Phase, SessionExit
from .placement import Placement
from .runs import Run

__tracebackhide__ = True


@dataclass(frozen=True)
class TestJob:
    test: pytest.Function | sessions.Address  # the item itself, under fork
    nested_options: Options
    placement: Placement
    parcel: Parcel  # the values of the fixtures that are sent, in their order
    base_temp: Path | None
    run_body: bool  # false under --setup-only

    def run(self, link: Link) -> None:
        with link.interruptible():
            item = self._load()
            values = self.parcel.unpack().values()
        definitions = internals.fixture_definitions(item)
        # pytest sets up no fixture that has an entry here.
        item.funcargs.update(dict.fromkeys(self.placement.in_controller))
        for name, value in zip(self.placement.sent, values, strict=True):
            internals.supply_fixture(definitions[name][-1], value)
            del item.funcargs[name]
        if self.base_temp is not None:
            internals.use_base_temp(item.config, self.base_temp)

        item.config.stash[RANK] = link.rank
        run = item.stash[RUN] = _InterruptibleRun(item, self.nested_options, link)
        run.take_over()
        item.config.pluginmanager.register(_Worker(link, self.run_body))
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)

    def _load(self) -> pytest.Function:
        if isinstance(self.test, sessions.Address):
            return self.test.find()
        self.test.stash[RUN].hand_back()
        internals.forget_controller(self.test, keep=self.placement.in_controller)
        sessions.mute(self.test.config)
        return self.test


class _InterruptibleRun(Run):
    """A stop unwinds fixtures and the body, but no plugin's hooks: the teardown needs those whole."""

    def __init__(self, item: pytest.Function, options: Options, link: Link) -> None:
        super().__init__(item, [options])
        self.echo = "labelled"  # nested groups write to this rank's output
        self._link = link

    def set_up(self) -> None:
        with self._link.interruptible():
            super().set_up()

    def run_case(self) -> None:
        with self._link.interruptible():
            super().run_case()


class _Worker:
    def __init__(self, link: Link, run_body: bool) -> None:
        self._link = link
        self._run_body = run_body
        self._body_error: BaseException | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Function) -> bool:
        link = self._link
        link.enter("setup")
        self._run_phase(item, "setup")
        if link.report is None and self._run_body:
            if isinstance(item.instance, unittest.TestCase):
                internals.wrap_test_method(item, self._test_method)
            else:
                link.enter("body")
            self._run_phase(item, "call")
        link.enter("teardown")
        self._run_phase(item, "teardown", nextitem=None)
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Only subtests come this way."""
        if report.failed and not self._link.interrupted:
            self._link.send(Phase.of(report, raised=False))

    @contextlib.contextmanager
    def _test_method(self) -> Iterator[None]:
        """To an expectation, a TestCase's setUp and tearDown are fixtures."""
        self._link.enter("body")
        try:
            yield
        except BaseException as error:
            self._body_error = error
            raise
        finally:
            self._link.enter("teardown")

    def _run_phase(self, item: pytest.Item, when: Literal["setup", "call", "teardown"], **more: None) -> None:
        link = self._link
        hook = getattr(item.ihook, f"pytest_runtest_{when}")
        call = pytest.CallInfo.from_call(lambda: hook(item=item, **more), when)
        ended_at = system.now()
        if link.interrupted and when != "teardown":
            recorded = internals.unittest_errors(item)
            raised = call.excinfo or next(iter(recorded), None)
            recorded.clear()
            link.gave_way(raised.value if raised else None)
            return
        report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, pytest.exit.Exception):
            link.send(SessionExit(error.msg, error.returncode))
        link.send(Phase.of(report, raised=error is not None))
        is_expected = hasattr(report, "wasxfail") and not isinstance(error, pytest.xfail.Exception)
        if when == "teardown":
            # An error here stands beside the verdict, so the peers get time to reach theirs.
            link.returned(frees_peers=report.failed)
        elif error is None or report.passed:
            pass
        elif report.failed or is_expected:
            link.failed(error, at=ended_at, stage="body" if error is self._body_error else None)
        else:
            link.withdrew()
