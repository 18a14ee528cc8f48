"""The controller's side of ``reuse=True``: which tests share ranks, and the end of those ranks."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import NamedTuple

import pytest

from ..._controller import interrupts
from ..._controller.groups import Group
from ..._controller.launching import Work
from ..._controller.output import Echo
from ..._controller.persistent_ranks import Crew
from ..._model.errors import ProcessException
from ..._model.options import Options
from ..._model.verdicts import Rule
from ..._protocol.pickling import Parcel
from ..._util.text import first_line
from .. import compat
from ..fixture_options import Lists
from ..fixture_placement import Fixture, Placement
from ..forwarding import setup_show
from ..forwarding import warnings as rank_warnings
from ..forwarding.phases import Phase
from ..markers import is_rank_test, read_markers
from ..parametrize import cases_of
from ..rank.job import TearDownJob
from ..rank.runner import Stay
from ..settings import settings_of
from .report_merger import Merger

__tracebackhide__ = True


class _Terms(NamedTuple):
    """What tests must agree on to share ranks."""

    module: pytest.Module
    options: Options
    fixtures: Lists


class Keeper:
    """Holds the session's lasting ranks between tests."""

    def __init__(self) -> None:
        self.crew = Crew()
        self.is_sound = False  # the last test in these ranks has passed or skipped, and torn down well
        self._terms: _Terms | None = None
        self._upcoming: tuple[pytest.Item | None, _Terms | None] = None, None
        self._item: pytest.Function
        self._options: Options  # the last test's, with the longest timeout of all
        self._echo: Echo
        self._depth = 0  # how many classes the ranks have not torn down
        self._held: dict[pytest.FixtureDef[object], object] = {}  # which instance of each they have
        self.held_changes: tuple[int, ...] = ()  # the serial numbers of the fixtures' changes that they have
        self._complaints: list[str] = []

    def prepare(self, item: pytest.Function) -> None:
        """Retire ranks that this test cannot have."""
        if self.crew.is_resting() and not (self.crew.is_fit() and self._terms_of(item) == self._terms):
            self.retire()
            if self._complaints:  # this test is not to blame
                item.warn(pytest.PytestWarning(self._complaints.pop()))

    def missing(self, placement: Placement) -> list[Fixture]:
        """The fixtures whose values the resting ranks need, and do not have."""
        definitions = {fixture: placement.definition(fixture) for fixture in placement.sent}
        return [f for f, each in definitions.items() if self._held.get(each) is not compat.instance_of(each)]

    def book(
        self, placement: Placement, options: Options, echo: Echo, nextitem: pytest.Item | None
    ) -> Stay | None:
        """Note that the test is about to run in the ranks. Returns how they stay, if they do."""
        item = placement.item
        if self.crew.is_resting() and options.timeout is not None:
            options = replace(
                options, timeout=self._options.timeout and max(self._options.timeout, options.timeout)
            )
        self._item, self._options, self._echo, self.is_sound = item, options, echo, False
        self._terms = self._terms_of(item)
        self._held |= {d: compat.instance_of(d) for d in map(placement.definition, placement.sent)}
        stay = self._stay(item, nextitem)
        if self.crew.is_resting():
            # What earlier tests have left must not fall under this one's marks and timeout.
            stay = stay or Stay(0, ())
        self._depth = stay.depth if stay else 0
        return stay

    def after(self, item: pytest.Item, nextitem: pytest.Item | None) -> str | None:
        """Before the controller's teardown, whose fixtures the ranks' may need. Returns what went wrong."""
        self.crew.cut_short()
        stay = self._stay(item, nextitem) if self.is_sound and self.crew.is_fit() else None
        if stay is None:
            self.retire(item)
        elif stay.depth < self._depth:  # the last test of a class has not reached the ranks
            self._depth = stay.depth
            self._tear_down(stay, item)
            if self._complaints:
                self.retire(item)
        complaints, self._complaints = self._complaints, []
        return "\n\n".join(complaints) or None

    def retire(self, item: pytest.Item | None = None) -> None:
        try:
            self.crew.cut_short()
            if self.crew.is_resting() and not interrupts.in_a_hurry:
                self._tear_down(None, item)
        finally:
            self._held.clear()
            self.crew.disband()

    def _stay(self, item: pytest.Item, nextitem: pytest.Item | None) -> Stay | None:
        if nextitem is None or self._terms is None or self._terms_of(nextitem) != self._terms:
            return None
        classes = [node for node in item.listchain() if isinstance(node, pytest.Class)]
        own, coming = (getattr(getattr(each, "callspec", None), "params", {}) for each in (item, nextitem))
        changing = tuple(name for name in own.keys() & coming.keys() if own[name] is not coming[name])
        return Stay(sum(node in nextitem.listchain() for node in classes), changing)

    def _terms_of(self, item: pytest.Item) -> _Terms | None:
        if self._upcoming[0] is not item:
            self._upcoming = item, _read_terms(item)
        return self._upcoming[1]

    def _tear_down(self, stay: Stay | None, item: pytest.Item | None) -> None:
        options, signalled = self.crew.options_to_retire(self._options), self.crew.signalled()
        work = Work(TearDownJob(stay), Parcel({}))
        group = self.crew.launch(work, options, [Rule()] * options.nprocs, self._echo, lasts=stay is not None)
        group.logs_stops = False
        try:
            with interrupts.heeding_ctrl_c():
                group.settle(grace_period=options.kill_after)
        finally:
            group.close("cancel")
        self._report(group, item or self._item, signalled)

    def _report(self, group: Group, item: pytest.Item, signalled: set[int]) -> None:
        setup_show.show_actions(item.config, group.notes(setup_show.FixtureAction), setup=False)
        for rank in group.ranks if self._echo == "off" else ():
            for name, stream in (("stdout", rank.stdout), ("stderr", rank.stderr)):
                item.add_report_section(f"rank {rank.history.rank} as it retired", name, stream.excerpt())
        rank_warnings.record(item, group.notes(rank_warnings.Warned))
        merger = Merger(group.histories, group.notes(Phase), group.timeout, compat.location(self._item))
        result = merger.teardown_error(has_failed=not self.is_sound)
        failures = [failure for failure in group.failures() if failure.history.rank not in signalled]
        if not self.is_sound:  # they may be stuck on a peer that is gone
            failures = [failure for failure in failures if failure.history.kind != "timed_out"]
        result = merger.verdict(failures, {}) or result
        if result is not None:
            summary = first_line(compat.failure_message(result.longrepr) or "")
            self._complaints.append(
                f"{summary} (in reused ranks, after their last test)\n\n{result.longrepr}"
            )
        try:
            group.report_findings(may_raise=result is None)
        except (ProcessException, Warning) as error:
            self._complaints.append(str(error))


def _read_terms(item: pytest.Item) -> _Terms | None:
    module = item.getparent(pytest.Module)
    if module is None or not isinstance(item, pytest.Function):
        return None
    with contextlib.suppress(TypeError, ValueError, pytest.skip.Exception):  # its own set-up will say so
        markers = read_markers(item)
        if markers.reuse and is_rank_test(item, markers):
            [case] = cases_of(item, markers, settings_of(item.config))
            # These are the controller's business, and each test's own.
            own = replace(case, timeout=None, grace_period=0, kill_after=0, expect=None, retries=0)
            return _Terms(module, own, markers.fixtures)
    return None
