"""Decides which orders or faults a search tries, from the steps of its earlier runs.

A strategy is used in two alternating calls: ``next_plan`` before a run, and ``learn`` after it has passed.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from .choosers import Chooser, Deviate, PartialOrderSampling, RankFirst
from .steps import Actor, Fault, Step, chosen_steps, fault_applies, things_in_common

Deviations = tuple[tuple[int, Actor], ...]

# The systematic search tries the orders with the lowest total cost first. Holding an actor that could go on
# is a pre-emption. Most races need only one or two, and most of those come just before a change to a shared
# thing.
_PREEMPTION_COST = 4
_EXTRA_COST_IF_NO_CHANGE = 2
_EXTRA_COST_IF_REPEATED = 2
_EXTRA_COST_IF_UNSHARED = 4
# Where the previous actor cannot go on, this is the cost of choosing another than the default.
_OTHER_DEVIATION_COST = 3
# This is added unless the actor that goes on instead is the one that has waited longest.
_EXTRA_COST_IF_NOT_NEXT = 2
# At most this many untried orders are remembered, which bounds the memory of a long search.
_MAX_UNTRIED = 2000


class RunPlan(NamedTuple):
    """What the scheduler does in one run."""

    chooser: Chooser
    fault: Fault | None = None


class Strategy(Protocol):
    """Plans the runs of a search.

    Attributes:
        has_diverged: Whether a run has taken other steps than the earlier ones, and so could not follow its
            plan.
    """

    has_diverged: bool

    def next_plan(self) -> RunPlan | None:
        """Return the plan of the next run, or None if there is nothing left to try."""

    def learn(self, steps: Sequence[Step]) -> None:
        """Take the steps of the run that has followed the latest plan."""

    def is_complete(self) -> bool:
        """Return whether every order, or every fault, has been tried."""


class _Untried(NamedTuple):
    """An order that has not been tried. These sort with the most promising first."""

    cost: int
    serial: int
    deviations: Deviations


class Orders:
    """Alternates between a systematic search of all orders, and random ones.

    The systematic search describes an order by where it deviates from the default choices. Each run reveals
    the orders that have one more deviation, after its own last one. Every order is therefore reached once.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._runs = 0
        self._serials = itertools.count(1)
        self._untried = [_Untried(0, 0, ())]
        self._current: _Untried | None = None  # This is None during a random run.
        self._has_gaps = False  # Some orders were forgotten, or could not be repeated.
        self.has_diverged = False

    def next_plan(self) -> RunPlan | None:
        if not self._untried and not self._has_gaps:
            return None
        self._runs += 1
        if self._untried and self._runs % 2 == 1:
            self._current = self._untried.pop(0)
            return RunPlan(Deviate(self._current.deviations))
        self._current = None
        return RunPlan(PartialOrderSampling(f"{self._seed} {self._runs}"))

    def learn(self, steps: Sequence[Step]) -> None:
        if self._current is None:
            return
        chosen = chosen_steps(steps)
        deviations = self._current.deviations
        if any(position >= len(chosen) or chosen[position].actor != actor for position, actor in deviations):
            self._has_gaps = self.has_diverged = True
            return
        for order in self._orders_after(self._current, chosen):
            bisect.insort(self._untried, order)
            if len(self._untried) > _MAX_UNTRIED:
                self._untried.pop()
                self._has_gaps = True

    def is_complete(self) -> bool:
        return not self._untried and not self._has_gaps

    def _orders_after(self, order: _Untried, chosen: Sequence[Step]) -> Iterator[_Untried]:
        """Yield the orders that add one deviation to ``order``, whose run has taken the steps ``chosen``."""
        first_position = order.deviations[-1][0] + 1 if order.deviations else 0
        costs = _deviation_costs(chosen)
        chosen_at: dict[Actor, int] = {}
        for position, step in enumerate(chosen):
            others = [other for other in step.choices if other != step.actor and position >= first_position]
            # Ranks often run the same code, so it matters less which of the others goes on.
            for index, other in enumerate(sorted(others, key=lambda actor: chosen_at.get(actor, -1))):
                cost = order.cost + costs[position] + (_EXTRA_COST_IF_NOT_NEXT if index else 0)
                yield _Untried(cost, next(self._serials), (*order.deviations, (position, other)))
            chosen_at[step.actor] = position


def _deviation_costs(chosen: Sequence[Step]) -> list[int]:
    """Return the cost of choosing another actor at each step of a run."""
    shared = things_in_common(chosen)
    seen = set()
    costs = []
    for position, step in enumerate(chosen):
        point = step.point
        cost = _OTHER_DEVIATION_COST
        if position > 0 and chosen[position - 1].actor == step.actor:
            cost = _PREEMPTION_COST
            if not point.changes:
                cost += _EXTRA_COST_IF_NO_CHANGE
            if (step.actor, point.verb, point.things) in seen:
                cost += _EXTRA_COST_IF_REPEATED
            if shared.isdisjoint(point.things):
                cost += _EXTRA_COST_IF_UNSHARED
        seen.add((step.actor, point.verb, point.things))
        costs.append(cost)
    return costs


class Sweep:
    """Tries a fault at each point of each rank in turn, with that rank going first.

    It begins with one run for each rank. Those runs have no fault, and count the ranks' points.
    """

    def __init__(self, mode: str, nprocs: int) -> None:
        self._mode = mode
        self._nprocs = nprocs
        self._ranks_counted = 0
        self._faults: list[Fault] = []
        self.faults_tried = 0
        self.faults_struck = 0
        self.has_diverged = False

    @property
    def fault_count(self) -> int:
        """The number of faults that are known so far."""
        return len(self._faults)

    def next_plan(self) -> RunPlan | None:
        if self._ranks_counted < self._nprocs:
            return RunPlan(RankFirst(self._ranks_counted))
        if self.is_finished():
            return None
        fault = self._faults[self.faults_tried]
        return RunPlan(RankFirst(fault.rank), fault)

    def learn(self, steps: Sequence[Step]) -> None:
        rank = self._ranks_counted
        if rank == self._nprocs:
            self.faults_tried += 1
            if any(step.fault for step in steps):
                self.faults_struck += 1
            self.has_diverged = self.faults_struck < self.faults_tried
            return
        count = sum(fault_applies(self._mode, step.point) for step in steps if step.actor.rank == rank)
        self._ranks_counted += 1
        self._faults += [Fault(self._mode, rank, position) for position in range(count)]
        # Take the ranks in turn, so that a sweep which is cut short has covered each of them.
        self._faults.sort(key=lambda fault: fault.position)

    def is_finished(self) -> bool:
        return self._ranks_counted == self._nprocs and self.faults_tried == self.fault_count

    def is_complete(self) -> bool:
        return self.is_finished() and not self.has_diverged
