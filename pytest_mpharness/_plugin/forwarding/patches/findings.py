"""The notes about fixtures whose effects do not reach the ranks."""

from __future__ import annotations

from ... import notes
from ...fixture_placement import FixturePlan
from .recorder import RECORDER, Change, FixtureRun

_MAX_NAMED = 3


def note_lost_effects(plan: FixturePlan) -> None:
    """At the launch of a rank test."""
    for run in plan.item.config.stash[RECORDER].active_fixtures():
        finding = _lost_effect(run)
        if (
            finding
            and plan.carries_effects_of(run.definition)
            and not plan.placement_by_plugin(run.definition)
        ):
            _note(plan, run, finding)


def note_unreachable(plan: FixturePlan, change: Change) -> None:
    patched = f"{change.slot.key!r} of an object of the type {type(change.slot.owner).__name__}"
    _note(plan, change.fixture, f"It has patched {patched}, which ranks cannot find in any module.")


def note_launch_without_patches(plan: FixturePlan) -> None:
    """At the launch of a function that is not forked. Only the ranks of a rank test are sent patches."""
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


def _lost_effect(run: FixtureRun) -> str | None:
    # If a fixture gives a value, a cache that it fills is not its purpose, and needs no note.
    lost = set(run.lost_globals) - set(() if run.gave_none else run.filled_caches)
    if lost:
        names = sorted(lost, key=lambda name: (name.startswith("_"), name))
        listed = ", ".join(names[:_MAX_NAMED]) + (" and others" if len(names) > _MAX_NAMED else "")
        return f"It has changed {listed} in a way that cannot be sent to ranks."
    if run.gave_none and not run.has_visible_effect:
        return "It gives no value, and has done nothing that could be seen and sent to ranks."
    return None


def _note(plan: FixturePlan, run: FixtureRun, finding: str) -> None:
    definition = run.definition
    notes.add(
        plan.item.config,
        f"{plan.describe_definition(definition)} runs in the controller alone.\n{finding}\n"
        f"{plan.advice(definition, 'per_rank')} if the ranks need its effect.\n"
        f"{plan.advice(definition, 'shared')} if they do not.",
    )
