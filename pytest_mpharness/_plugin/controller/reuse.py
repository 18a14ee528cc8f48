"""The controller's side of ``reuse=True``: which tests share ranks, and the end of those ranks."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import NamedTuple

import pytest

from ..._controller import interrupts
from ..._controller.groups import Group
from ..._controller.output import LiveOutput
from ..._controller.persistent_ranks import PersistentRanks
from ..._controller.rank_starter import JobSpec
from ..._model.errors import ProcessException
from ..._model.options import Options
from ..._model.verdicts import Rule
from ..._protocol.pickling import PickledValues
from ..._util.text import first_line
from .. import compat
from ..fixture_options import FixtureLists
from ..fixture_placement import Fixture, FixturePlan
from ..forwarding import setup_show
from ..forwarding import warnings as rank_warnings
from ..forwarding.phases import PhaseReport
from ..markers import is_rank_test, read_markers
from ..parametrize import cases_of
from ..rank.job import TearDownJob
from ..rank.runner import KeepSetUp
from ..settings import settings_of
from .report_merger import ReportMerger

__tracebackhide__ = True


class _ReuseKey(NamedTuple):
    """What tests must agree on to share ranks."""

    module: pytest.Module
    options: dict[str, object]
    fixtures: FixtureLists


class ReuseManager:
    """Holds the session's lasting ranks between tests."""

    def __init__(self) -> None:
        self.ranks = PersistentRanks()
        self.last_test_was_clean = (
            False  # the last test in these ranks has passed or skipped, and torn down well
        )
        self._key: _ReuseKey | None = None
        self._upcoming: tuple[pytest.Item | None, _ReuseKey | None] = None, None
        self._item: pytest.Function
        self._options: Options  # the last test's, with the longest timeout of all
        self._live_output: LiveOutput
        self._depth = 0  # how many classes the ranks have not torn down
        self._held: dict[pytest.FixtureDef[object], object] = {}  # which instance of each they have
        self.held_changes: tuple[int, ...] = ()  # the serial numbers of the fixtures' changes that they have
        self._errors: list[str] = []

    def prepare(self, item: pytest.Function) -> None:
        """Retire ranks that this test cannot have."""
        if self.ranks.has_idle_ranks() and not (
            self.ranks.can_be_reused() and self._key_of(item) == self._key
        ):
            self.shut_down()
            if self._errors:  # this test is not to blame
                item.warn(pytest.PytestWarning(self._errors.pop()))

    def missing(self, plan: FixturePlan) -> list[Fixture]:
        """The fixtures whose values the resting ranks need, and do not have."""
        definitions = {fixture: plan.definition(fixture) for fixture in plan.sent}
        return [f for f, each in definitions.items() if self._held.get(each) is not compat.instance_of(each)]

    def begin_test(
        self, plan: FixturePlan, options: Options, live_output: LiveOutput, nextitem: pytest.Item | None
    ) -> KeepSetUp | None:
        """Note that the test is about to run in the ranks. Returns how they stay, if they do."""
        item = plan.item
        if self.ranks.has_idle_ranks() and options.timeout is not None:
            options = replace(
                options, timeout=self._options.timeout and max(self._options.timeout, options.timeout)
            )
        self._item, self._options, self._live_output, self.last_test_was_clean = (
            item,
            options,
            live_output,
            False,
        )
        self._key = self._key_of(item)
        self._held |= {d: compat.instance_of(d) for d in map(plan.definition, plan.sent)}
        keep = self._what_to_keep(item, nextitem)
        if self.ranks.has_idle_ranks():
            # What earlier tests have left must not fall under this one's marks and timeout.
            keep = keep or KeepSetUp(0, ())
        self._depth = keep.depth if keep else 0
        return keep

    def end_test(self, item: pytest.Item, nextitem: pytest.Item | None) -> str | None:
        """Before the controller's teardown, whose fixtures the ranks' may need. Returns what went wrong."""
        self.ranks.cancel_running_job()
        keep = (
            self._what_to_keep(item, nextitem)
            if self.last_test_was_clean and self.ranks.can_be_reused()
            else None
        )
        if keep is None:
            self.shut_down(item)
        elif keep.depth < self._depth:  # the last test of a class has not reached the ranks
            self._depth = keep.depth
            self._tear_down(keep, item)
            if self._errors:
                self.shut_down(item)
        errors, self._errors = self._errors, []
        return "\n\n".join(errors) or None

    def shut_down(self, item: pytest.Item | None = None) -> None:
        try:
            self.ranks.cancel_running_job()
            if self.ranks.has_idle_ranks() and not interrupts.must_force_kill():
                self._tear_down(None, item)
        finally:
            self._held.clear()
            self.ranks.kill_idle_ranks()

    def _what_to_keep(self, item: pytest.Item, nextitem: pytest.Item | None) -> KeepSetUp | None:
        if nextitem is None or self._key is None or self._key_of(nextitem) != self._key:
            return None
        classes = [node for node in item.listchain() if isinstance(node, pytest.Class)]
        own, coming = (getattr(getattr(each, "callspec", None), "params", {}) for each in (item, nextitem))
        changing = tuple(name for name in own.keys() & coming.keys() if own[name] is not coming[name])
        return KeepSetUp(sum(node in nextitem.listchain() for node in classes), changing)

    def _key_of(self, item: pytest.Item) -> _ReuseKey | None:
        if self._upcoming[0] is not item:
            self._upcoming = item, _read_key(item)
        return self._upcoming[1]

    def _tear_down(self, keep: KeepSetUp | None, item: pytest.Item | None) -> None:
        options, signalled = self.ranks.shutdown_options(self._options), self.ranks.signalled()
        job_spec = JobSpec(TearDownJob(keep), PickledValues({}))
        group = self.ranks.launch(
            job_spec,
            options,
            [Rule()] * options.nprocs,
            self._live_output,
            None,
            is_persistent=keep is not None,
            logs_stops=False,
            announces_end=False,
        )
        try:
            with interrupts.force_kill_on_ctrl_c():
                group.run_to_end(grace_period=options.kill_after)
        finally:
            group.close("cancel")
        self._report(group, item or self._item, signalled)

    def _report(self, group: Group, item: pytest.Item, signalled: set[int]) -> None:
        setup_show.show_actions(item.config, group.messages(setup_show.FixtureAction), setup=False)
        for rank in group.ranks if self._live_output == "off" else ():
            for name, stream in (("stdout", rank.stdout), ("stderr", rank.stderr)):
                item.add_report_section(f"rank {rank.record.rank} as it shut down", name, stream.excerpt())
        rank_warnings.replay(item, group.messages(rank_warnings.WarningSent))
        merger = ReportMerger(
            group.records, group.messages(PhaseReport), group.timeout, compat.location(self._item)
        )
        result = merger.teardown_error(has_failed=not self.last_test_was_clean)
        failures = [failure for failure in group.failures() if failure.record.rank not in signalled]
        if not self.last_test_was_clean:  # they may be stuck on a peer that is gone
            failures = [failure for failure in failures if failure.record.kind != "timed_out"]
        result = merger.verdict(failures, {}) or result
        if result is not None:
            summary = first_line(compat.failure_message(result.longrepr) or "")
            self._errors.append(f"{summary} (in reused ranks, after their last test)\n\n{result.longrepr}")
        try:
            group.report_findings(may_raise=result is None)
        except (ProcessException, Warning) as error:
            self._errors.append(str(error))


def _read_key(item: pytest.Item) -> _ReuseKey | None:
    module = item.getparent(pytest.Module)
    if module is None or not isinstance(item, pytest.Function):
        return None
    with contextlib.suppress(TypeError, ValueError, pytest.skip.Exception):  # its own set-up will say so
        markers = read_markers(item)
        if markers.reuse and is_rank_test(item, markers):
            [case] = cases_of(item, markers, settings_of(item.config))
            return _ReuseKey(module, case.reuse_key(), markers.fixtures)
    return None
