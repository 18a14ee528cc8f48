"""Looks for an order that fails in the same way with fewer turns, since that is easier to read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .steps import Step, Turn, chosen_steps, turns_of

MAX_RUNS = 60
_SMALLEST_PART = 5  # A part of a run is reordered as a whole only if it has at least this many turns.


def turn_count(steps: Sequence[Step]) -> int:
    return len(_chosen_turns(steps))


def _chosen_turns(steps: Sequence[Step]) -> list[Turn]:
    return turns_of(step.actor for step in chosen_steps(steps))


def simpler_orders(turns: Sequence[Turn]) -> Iterator[tuple[Turn, ...]]:
    """Yield lists of fewer turns, with the largest changes first."""
    for kept in (1, len(turns) // 2):
        if 0 < kept < len(turns) - 1:
            yield _joined(turns[:kept])
    # Let the actors in a part of the run go one after another. Try the largest parts first.
    size = len(turns)
    while size >= _SMALLEST_PART:
        for start in range(0, len(turns), size):
            part = turns[start : start + size]
            actors = list(dict.fromkeys(turn.actor for turn in part))
            if len(actors) < len(part):
                in_series = sorted(part, key=lambda turn: actors.index(turn.actor))
                yield _joined([*turns[:start], *in_series, *turns[start + size :]])
        size = (size + 1) // 2
    for index, turn in enumerate(turns):
        later = [other for other in range(index + 1, len(turns)) if turns[other].actor == turn.actor]
        if later:
            # Join this turn with the actor's next one, first in the earlier place and then in the later one.
            before, between, after = turns[:index], turns[index + 1 : later[0]], turns[later[0] + 1 :]
            both = Turn(turn.actor, turn.length + turns[later[0]].length)
            yield _joined([*before, both, *between, *after])
            yield _joined([*before, *between, both, *after])
    for index in range(len(turns)):
        yield _joined([*turns[:index], *turns[index + 1 :]])


def _joined(turns: Sequence[Turn]) -> tuple[Turn, ...]:
    """Return the same choices, with adjacent turns of one actor joined."""
    return tuple(turns_of(turn.actor for turn in turns for _ in range(turn.length)))


class Shrinker:
    """Proposes simpler orders, and starts again from each one that still fails."""

    def __init__(self, failing_steps: Sequence[Step]) -> None:
        self._tried: set[tuple[Turn, ...]] = set()
        self._start_from(failing_steps)

    def _start_from(self, steps: Sequence[Step]) -> None:
        self._turns = _chosen_turns(steps)
        self._candidates = simpler_orders(self._turns)

    def next_order(self) -> tuple[Turn, ...] | None:
        """Return the next order to try, or None if shrinking is over."""
        if len(self._tried) < MAX_RUNS and len(self._turns) > 1:
            for candidate in self._candidates:
                if candidate not in self._tried:
                    self._tried.add(candidate)
                    return candidate
        return None

    def accepts(self, failing_steps: Sequence[Step]) -> bool:
        """Take the steps of a run that has failed in the same way, and return whether they are simpler."""
        is_simpler = turn_count(failing_steps) < len(self._turns)
        if is_simpler:
            self._start_from(failing_steps)
        return is_simpler
