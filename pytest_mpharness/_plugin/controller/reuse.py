"""Implements ``reuse=True`` in the controller: decides which tests share ranks, and shuts those ranks down.

Consecutive rank tests share ranks if they have the same ``_ReuseKey``. Before each test, the manager looks at
the next item and tells the ranks how much to keep set up for it. After the last such test, or after a test
that did not end cleanly, the ranks get a ``TearDownJob`` and exit. Errors in that job are reported in the
teardown of the test.
"""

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
    """The values that must be equal for two tests to share ranks."""

    module: pytest.Module
    options: dict[str, object]
    fixtures: FixtureLists


class ReuseManager:
    """Keeps the session's persistent ranks between tests, and tracks what those ranks have set up."""

    def __init__(self) -> None:
        self.ranks = PersistentRanks()
        # This is true if the last test in these ranks passed or was skipped, and its teardown succeeded.
        self.last_test_was_clean = False
        self._key: _ReuseKey | None = None  # The key of the tests that may use these ranks.
        # `_key_of` caches its latest item and result here.
        self._key_cache: tuple[pytest.Item | None, _ReuseKey | None] = None, None
        self._item: pytest.Function  # The last test that ran in these ranks.
        # These are the last test's options, but with the longest timeout of all tests in these ranks. They
        # apply when the ranks tear down.
        self._options: Options
        self._live_output: LiveOutput
        self._class_depth = 0  # How many nested classes the ranks still have set up.
        # For each fixture whose value the ranks have, this holds the `compat.setup_token` of that value.
        self._sent_fixtures: dict[pytest.FixtureDef[object], object] = {}
        # These are the serial numbers of the wide fixtures' changes that the ranks have applied.
        self.held_changes: tuple[int, ...] = ()
        self._errors: list[str] = []  # These errors of a `TearDownJob` have not been reported yet.

    def prepare(self, item: pytest.Function) -> None:
        """Shut down the idle ranks if this test cannot use them."""
        if not self.ranks.has_idle_ranks():
            return
        if self.ranks.can_be_reused() and self._key_of(item) == self._key:
            return
        self.shut_down()
        if self._errors:
            # This test did not cause the error, so it gets only a warning.
            item.warn(pytest.PytestWarning(self._errors.pop()))

    def missing(self, plan: FixturePlan) -> list[Fixture]:
        """Return the fixtures that the test needs, and whose current values the idle ranks do not have."""
        fixtures = []
        for fixture in plan.sent:
            definition = plan.definition(fixture)
            if self._sent_fixtures.get(definition) is not compat.setup_token(definition):
                fixtures.append(fixture)
        return fixtures

    def begin_test(
        self, plan: FixturePlan, options: Options, live_output: LiveOutput, nextitem: pytest.Item | None
    ) -> KeepSetUp | None:
        """Record that a test is about to run in the ranks.

        Return what the ranks should keep set up after the test, or None if they should exit.
        """
        item = plan.item
        if self.ranks.has_idle_ranks() and options.timeout is not None:
            longest_timeout = self._options.timeout  # None means no limit, and so counts as the longest.
            if longest_timeout:
                longest_timeout = max(longest_timeout, options.timeout)
            options = replace(options, timeout=longest_timeout)
        self._item = item
        self._options = options
        self._live_output = live_output
        self.last_test_was_clean = False
        self._key = self._key_of(item)
        for fixture in plan.sent:
            definition = plan.definition(fixture)
            self._sent_fixtures[definition] = compat.setup_token(definition)
        keep = self._what_to_keep(item, nextitem)
        if keep is None and self.ranks.has_idle_ranks():
            # This is the last of several tests. Keep the module set up anyway, and tear it down in a job of
            # its own. This test's markers and timeout must not apply to what earlier tests have set up.
            keep = KeepSetUp(0, ())
        self._class_depth = keep.depth if keep else 0
        return keep

    def end_test(self, item: pytest.Item, nextitem: pytest.Item | None) -> str | None:
        """Tear down in the ranks what the next test does not need, and return the text of any errors.

        Call this before the controller's own teardown, because the ranks' fixtures may depend on the
        controller's.
        """
        self.ranks.cancel_running_job()
        keep = None
        if self.last_test_was_clean and self.ranks.can_be_reused():
            keep = self._what_to_keep(item, nextitem)
        if keep is None:
            self.shut_down(item)
        elif keep.depth < self._class_depth:
            # The last test of a class never ran in the ranks, for example because it was skipped. So they
            # still have that class set up.
            self._class_depth = keep.depth
            self._tear_down(keep, item)
            if self._errors:
                self.shut_down(item)
        errors = self._errors
        self._errors = []
        return "\n\n".join(errors) or None

    def shut_down(self, item: pytest.Item | None = None) -> None:
        """Make the ranks tear down their fixtures and exit, and kill any that remain.

        Their output and warnings are reported for ``item``, or by default for the last test that they ran.
        """
        try:
            self.ranks.cancel_running_job()
            if self.ranks.has_idle_ranks() and not interrupts.must_force_kill():
                self._tear_down(None, item)
        finally:
            self._sent_fixtures.clear()
            self.ranks.kill_idle_ranks()

    def _what_to_keep(self, item: pytest.Item, nextitem: pytest.Item | None) -> KeepSetUp | None:
        """Return what should stay set up for ``nextitem``, or None if that test cannot use these ranks."""
        if nextitem is None or self._key is None or self._key_of(nextitem) != self._key:
            return None
        classes = [node for node in item.listchain() if isinstance(node, pytest.Class)]
        common_classes = [node for node in classes if node in nextitem.listchain()]
        params = item.callspec.params if hasattr(item, "callspec") else {}
        next_params = nextitem.callspec.params if hasattr(nextitem, "callspec") else {}
        common_names = params.keys() & next_params.keys()
        changing = tuple(name for name in common_names if params[name] is not next_params[name])
        return KeepSetUp(len(common_classes), changing)

    def _key_of(self, item: pytest.Item) -> _ReuseKey | None:
        cached_item, key = self._key_cache
        if cached_item is not item:
            key = _read_key(item)
            self._key_cache = item, key
        return key

    def _tear_down(self, keep: KeepSetUp | None, item: pytest.Item | None) -> None:
        """Make the idle ranks tear down everything except ``keep``. If that is None, they also exit."""
        options = self.ranks.shutdown_options(self._options)
        signalled = self.ranks.signalled()
        may_wait_for_peer = not self.last_test_was_clean or self.ranks.has_lost_a_rank_in_job()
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
        self._report(group, item or self._item, signalled, may_wait_for_peer)

    def _report(self, group: Group, item: pytest.Item, signalled: set[int], may_wait_for_peer: bool) -> None:
        """Add the output and warnings of a ``TearDownJob`` to ``item``, and store its errors in ``_errors``.

        ``signalled`` holds the ranks that were sent a signal when the last test was stopped. They may still
        die of that signal, so their failures are ignored. With ``may_wait_for_peer``, the last test has
        failed or lost a rank, so a timeout or a lost peer is only a result of that.
        """
        setup_show.show_actions(item.config, group.messages(setup_show.FixtureAction), setup=False)
        if self._live_output == "off":
            for rank in group.ranks:
                title = f"rank {rank.record.rank} as it shut down"
                for name, stream in (("stdout", rank.stdout), ("stderr", rank.stderr)):
                    item.add_report_section(title, name, stream.excerpt())
        rank_warnings.replay(item, group.messages(rank_warnings.WarningSent))
        merger = ReportMerger(
            group.records, group.messages(PhaseReport), group.timeout, compat.location(self._item)
        )
        teardown_error = merger.teardown_error(has_failed=may_wait_for_peer)
        failures = [failure for failure in group.failures() if failure.record.rank not in signalled]
        if may_wait_for_peer:
            failures = [
                each
                for each in failures
                if each.record.kind != "timed_out" and not each.has_aborted_for_a_peer
            ]
        result = merger.verdict(failures, {})
        if result is None:
            result = teardown_error
        if result is not None:
            summary = first_line(compat.failure_message(result.longrepr) or "")
            self._errors.append(f"{summary} (in reused ranks, after their last test)\n\n{result.longrepr}")
        try:
            group.report_findings(may_raise=result is None)
        except (ProcessException, Warning) as error:
            self._errors.append(str(error))


def _read_key(item: pytest.Item) -> _ReuseKey | None:
    """Return the item's reuse key, or None if it is not a rank test that can reuse ranks."""
    module = item.getparent(pytest.Module)
    if module is None or not isinstance(item, pytest.Function):
        return None
    # The item's own set-up reports an invalid option or a skip.
    with contextlib.suppress(TypeError, ValueError, pytest.skip.Exception):
        markers = read_markers(item)
        if markers.reuse and is_rank_test(item, markers):
            # A test with several cases cannot reuse ranks. The unpacking then raises ValueError.
            [case] = cases_of(item, markers, settings_of(item.config))
            return _ReuseKey(module, case.reuse_key(), markers.fixtures)
    return None
