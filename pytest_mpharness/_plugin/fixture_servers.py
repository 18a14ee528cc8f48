"""Attributes the output and the death of a wide fixture's processes to the tests that use that fixture.

A server that a module or session fixture has launched outlives each test, so pytest's capture cannot tell
which test its output belongs to, and nothing joins it before the fixture's teardown. This plugin looks at
such groups after each phase of each test:

- a test that uses the fixture gets the output that has been written during that phase;
- if a rank has failed during the test, the test's report says so;
- later tests that need the fixture are errors, which quote the end of that rank's output.

``lifecycle`` registers the plugin when the first such group is launched. It runs wherever the fixture does.
"""

from __future__ import annotations

import functools
from collections.abc import Generator

import pytest

from .._api.output_watcher import last_lines
from .._controller.cleanup_scope import CleanupScope
from .._controller.groups import Group
from .._controller.output import Stream
from .._model.failure_summary import FailureSummary
from .._util.text import encodable, name_with_role
from . import compat
from .common import InvalidTest, reject
from .driver_run import RUN

__tracebackhide__ = True

_PLUGIN_NAME = "mpharness-fixture-servers"


class _FixtureGroup:
    """One group that a wide fixture has launched."""

    def __init__(self, definition: pytest.FixtureDef[object], scope: CleanupScope, group: Group) -> None:
        self.definition = definition
        self.scope = scope
        self.group = group
        self.death: str | None = None  # This describes the group's failure, once that has been noticed.
        self.died_in: str | None = None  # This is the id of the test during which it was noticed, if any.
        self.was_signalled = False  # The user had sent a signal to the rank that failed.
        self._positions: dict[Stream, int] = {}  # The output before these positions has been dealt with.

    def take_output(self) -> list[tuple[str, str, str]]:
        """Return a report section for each stream that has grown: a title, its name and its new text."""
        sections = []
        for rank in self.group.ranks:
            name = name_with_role([rank.record.rank], rank.record.role)
            for stream_name, stream in (("stdout", rank.stdout), ("stderr", rank.stderr)):
                text, self._positions[stream] = stream.unshown_since(self._positions.get(stream, 0))
                if text:
                    sections.append((f"{name} of fixture {self.definition.argname!r}", stream_name, text))
        return sections

    def check(self, test_id: str | None) -> None:
        """Let the supervisor catch up, and record the group's failure if it has a new one."""
        group = self.group
        group.supervisor.poll()
        # The user's code knows about the end of a group that it has joined, waited for or closed.
        if self.death is not None or group.observed or group.is_ending:
            return
        failures = [failure for failure in group.failures() if failure.record.ended_at is not None]
        if failures:
            summary = FailureSummary(group.records, failures, group.timeout)
            lead = summary.similar_failures[0]
            rank = group.ranks[lead.first.record.rank]
            paragraphs = [summary.text(lead), *last_lines([rank], 20), group.log_note()]
            self.death = encodable("\n\n".join(filter(None, paragraphs)))
            self.died_in = test_id
            self.was_signalled = rank.was_signalled

    def describe_death(self, item: pytest.Item) -> str:
        if self.died_in is None:
            when = "before this test"
        else:
            when = "during this test" if self.died_in == item.nodeid else f"during {self.died_in}"
        return f"a process of fixture {self.definition.argname!r} died {when}: {self.death}"


class FixtureServers:
    """The pytest plugin that follows the groups of wide fixtures."""

    def __init__(self) -> None:
        self._groups: list[_FixtureGroup] = []
        self._reported: set[_FixtureGroup] = set()  # The current test's report has these groups' deaths.

    def add(self, definition: pytest.FixtureDef[object], scope: CleanupScope) -> None:
        """Follow the groups that a fixture has launched in its scope, until the fixture is torn down."""
        followed = [_FixtureGroup(definition, scope, group) for group in scope.groups]
        self._groups += followed
        for each in followed:
            each.group.stop_captured_live_output()
            scope.afterwards.append(functools.partial(self._groups.remove, each))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        self._reported.clear()
        self._catch_up(item, has_begun=False)
        result = yield
        # The ranks of a rank test may be in their body by now, so a new death is left for the call phase.
        may_be_in_body = RUN in item.stash and item.stash[RUN].starts_body_in_set_up
        for each in self._catch_up(item):
            if each.death is not None and not (may_be_in_body and each.died_in == item.nodeid):
                self._fail(item, each)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        result = yield
        for each in self._catch_up(item):
            if each.death is None or compat.unittest_errors(item):
                continue
            if each.was_signalled:  # The test may have meant to end the process, so it still passes.
                item.warn(pytest.PytestWarning(each.describe_death(item)))
            else:
                self._fail(item, each)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        # The hooks above do nothing after an exception, which may be a consequence of a server's death.
        used = self._catch_up(item) if call.when != "teardown" else []
        report = yield
        for each in used:
            if report.failed and each.death is not None and each not in self._reported:
                self._mark_as_reported(each)
                report.sections.insert(0, ("Failure of a fixture's process", each.describe_death(item)))
        if call.excinfo is not None and isinstance(call.excinfo.value, InvalidTest) and self._reported:
            report.outcome = "failed"  # An xfail marker does not cover a dead server.
            vars(report).pop("wasxfail", None)
        return report

    def _catch_up(self, item: pytest.Item, *, has_begun: bool = True) -> list[_FixtureGroup]:
        """Check the groups, and return those that the test uses, whose new output is added to its report.

        Before the test has begun, the new output belongs to no test, and is skipped.
        """
        used = []
        for each in list(self._groups):
            if each.scope.is_inherited():
                continue  # This is a forked rank, and the group is its controller's.
            each.check(item.nodeid if has_begun else None)
            sections = each.take_output()
            if has_begun and compat.uses_fixture(item, each.definition):
                used.append(each)
                for title, stream_name, text in sections:
                    item.add_report_section(title, stream_name, encodable(text))
        return used

    def _fail(self, item: pytest.Item, dead: _FixtureGroup) -> None:
        self._mark_as_reported(dead)
        reject(dead.describe_death(item))

    def _mark_as_reported(self, dead: _FixtureGroup) -> None:
        self._reported.add(dead)
        dead.group.observed = True  # The fixture's teardown need not raise the same failure again.


def follow(config: pytest.Config, definition: pytest.FixtureDef[object], scope: CleanupScope) -> None:
    """Follow the groups that a wide fixture has launched, and register the plugin if that is the first."""
    if not config.pluginmanager.has_plugin(_PLUGIN_NAME):
        config.pluginmanager.register(FixtureServers(), _PLUGIN_NAME)
    plugin = config.pluginmanager.get_plugin(_PLUGIN_NAME)
    assert isinstance(plugin, FixtureServers)
    plugin.add(definition, scope)
