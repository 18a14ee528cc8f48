"""Adds notes to the terminal summary about wide fixtures whose effects do not reach the ranks.

Each note names the fixture, and says how to choose where it runs. Once the user has made that choice, the
fixture gets no more notes.

Runs in the controller, except for ``report_launch_in_rank``.
"""

from __future__ import annotations

from ...._rank import connection
from ... import notes
from ...fixture_placement import FixturePlan
from .recorder import RECORDER, Change, FixtureRun

_MAX_LISTED_GLOBALS = 3  # A note names at most this many globals.


class LaunchedInRank:
    """A rank's message that it has launched a function, by a start method other than ``fork``."""


def report_launch_in_rank() -> None:
    """Send ``LaunchedInRank``, so that the controller calls ``note_launch_without_patches``."""
    if connection.current is not None:
        connection.current.send(LaunchedInRank())


def note_lost_effects(plan: FixturePlan) -> None:
    """Add a note for each active wide fixture that has an effect which the test's ranks will not get.

    This is called before a rank test is launched, and again after a rank has asked for a fixture.
    """
    for run in plan.item.config.stash[RECORDER].active_fixtures():
        finding = _describe_lost_effect(run)
        if finding is None:
            continue
        if plan.sends_patches_of(run.definition) and not plan.placement_by_plugin(run.definition):
            _add_note(plan, run, finding)


def note_unreachable(plan: FixturePlan, change: Change) -> None:
    """Add a note about a patch of an object to which no route has been found."""
    patched = f"{change.slot.key!r} of an object of the type {type(change.slot.owner).__name__}"
    _add_note(plan, change.fixture, f"It has patched {patched}, which ranks cannot find in any module.")


def note_launch_without_patches(plan: FixturePlan) -> None:
    """Add a note for each wide fixture whose patches a launched function will not have.

    This is called when a test launches a function by a start method other than ``fork``. The harness sends
    patches only to the ranks of a rank test.
    """
    config = plan.item.config
    for change in config.stash[RECORDER].changes_for(plan):
        definition = change.fixture.definition
        if change.is_patch and plan.placement_by_plugin(definition) is None:
            notes.add(
                config,
                f"{plan.describe_definition(definition)} has patches that a launched function inherits "
                "only under fork.\nPatch inside the function, or use a rank test, if it needs them.\n"
                f"{plan.advice(definition, 'shared')} if it does not.",
            )


def _describe_lost_effect(run: FixtureRun) -> str | None:
    """Return a sentence about the fixture's effect that the ranks will lack, or None if none is suspected."""
    lost = set(run.lost_globals)
    if not run.gave_none:
        # A fixture that gives a value exists for that value, so a cache that it has filled needs no note.
        lost -= set(run.filled_caches)
    if lost:
        names = sorted(lost, key=lambda name: (name.startswith("_"), name))
        listed = ", ".join(names[:_MAX_LISTED_GLOBALS])
        if len(names) > _MAX_LISTED_GLOBALS:
            listed += " and others"
        return f"It has changed {listed} in a way that cannot be sent to ranks."
    if run.gave_none and not run.has_visible_effect:
        return "It gives no value, and has done nothing that could be seen and sent to ranks."
    return None


def _add_note(plan: FixturePlan, run: FixtureRun, finding: str) -> None:
    definition = run.definition
    notes.add(
        plan.item.config,
        f"{plan.describe_definition(definition)} runs in the controller alone.\n{finding}\n"
        f"{plan.advice(definition, 'per_rank')} if the ranks need its effect.\n"
        f"{plan.advice(definition, 'shared')} if they do not.",
    )
