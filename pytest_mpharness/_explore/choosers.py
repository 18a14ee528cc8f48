"""The rules by which one run picks the next actor, among those that wait at points."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

from .steps import Actor, Point, Step, Turn, chosen_steps, turns_of


class Chooser(Protocol):
    """Makes the choices of one run."""

    def choose(self, waiting: Mapping[Actor, Point]) -> Actor:
        """Return one of the actors. This is called even if there is only one."""


class _DefaultOrder:
    """Makes the default choices: an actor goes on while it can, and the one that has waited longest follows.

    An actor that was pre-empted thus stays held while all the others run, which is what most races need.
    """

    def __init__(self) -> None:
        self._chosen_at: dict[Actor, int] = {}
        self._previous: Actor | None = None
        self.position = 0  # the number of choices so far

    def default(self, choices: Collection[Actor]) -> Actor:
        if self._previous is not None and self._previous in choices:
            return self._previous
        return min(choices, key=lambda actor: (self._chosen_at.get(actor, -1), actor))

    def take(self, actor: Actor) -> Actor:
        """Record that the actor has been chosen, and return it."""
        self._previous = actor
        self._chosen_at[actor] = self.position
        self.position += 1
        return actor


class FollowTurns:
    """Follows a list of turns, and then makes the default choices.

    A turn ends early if its actor cannot go on, so any list of turns gives a valid run.
    """

    def __init__(self, turns: Iterable[Turn] = ()) -> None:
        self._turns = deque(turns)
        self._order = _DefaultOrder()

    def choose(self, waiting: Mapping[Actor, Point]) -> Actor:
        while self._turns:
            actor, length = self._turns.popleft()
            if length > 0 and actor in waiting:
                self._turns.appendleft(Turn(actor, length - 1))
                return self._order.take(actor)
        return self._order.take(self._order.default(waiting))


def turns_to_repeat(steps: Sequence[Step]) -> list[Turn]:
    """Return the turns with which ``FollowTurns`` repeats a run. Default choices at the end are left out."""
    chosen = chosen_steps(steps)
    order = _DefaultOrder()
    needed = 1
    for step in chosen:
        if step.actor != order.default(step.choices):
            needed = order.position + 1
        order.take(step.actor)
    return turns_of(step.actor for step in chosen[:needed])


class RankFirst:
    """Lets one rank go whenever it can, and otherwise makes the default choice."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._order = _DefaultOrder()

    def choose(self, waiting: Mapping[Actor, Point]) -> Actor:
        own = [actor for actor in waiting if actor.rank == self._rank]
        return self._order.take(self._order.default(own or waiting))


class Deviate:
    """Makes the default choices, except for some, which are given by their position in the run."""

    def __init__(self, deviations: Iterable[tuple[int, Actor]]) -> None:
        self._deviations = dict(deviations)
        self._order = _DefaultOrder()

    def choose(self, waiting: Mapping[Actor, Point]) -> Actor:
        wanted = self._deviations.get(self._order.position)
        return self._order.take(
            wanted if wanted is not None and wanted in waiting else self._order.default(waiting)
        )


class PartialOrderSampling:
    """Gives each waiting point a random weight, and picks the heaviest.

    After each step, the points that conflict with it get new weights. A light point may therefore wait
    through many unrelated steps, which is what a rare race needs.
    """

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)
        self._weights: dict[Actor, float] = {}

    def choose(self, waiting: Mapping[Actor, Point]) -> Actor:
        for actor in sorted(waiting):
            if actor not in self._weights:
                self._weights[actor] = self._random.random()
        chosen = max(waiting, key=self._weights.__getitem__)
        for actor, point in waiting.items():
            if actor == chosen or point.conflicts_with(waiting[chosen]):
                del self._weights[actor]
        return chosen
