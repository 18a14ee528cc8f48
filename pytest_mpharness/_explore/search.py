"""Directs one test's search: tries runs until one fails, shrinks that one, and replays it to confirm it.

A ``Search`` only decides what to run next. The caller runs the test, and passes in the result.
"""

from __future__ import annotations

from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .choosers import FollowTurns
from .shrinking import Shrinker, turn_count
from .steps import Step, things_in_common
from .strategies import Orders, RunPlan, Strategy, Sweep
from .tokens import Token

REPLAYS = 3


class RunResult(NamedTuple):
    """How one run has ended.

    Attributes:
        failure: None if the run has passed. Otherwise a value that is equal for failures of the same kind.
        is_slow_failure: Whether the run has reached a limit, so that repeating it would take too long.
    """

    steps: Sequence[Step]
    failure: Hashable | None = None
    is_slow_failure: bool = False


@dataclass
class Finding:
    """The failing run that a search reports."""

    result: RunResult
    token: Token
    run_number: int
    original_turn_count: int
    replays: int = 0
    failed_replays: int = 0  # These have failed in the same way, after the same steps.


class Search:
    """Decides the runs of one test.

    Attributes:
        plan: The plan of the run that is next or in progress, or None if the search is over.
        phase: What that run is for.
        is_last_replay: Whether that run is meant for the report, and so should record source lines.
        finding: The failure to report, if there is one.
        runs: How many runs have ended, apart from those that shrink and confirm a failure.
        points: How many points those runs have passed.
        has_sharing: Whether two actors have touched the same thing in one of them.
        has_diverged_from_token: Whether the run that replays the user's token has taken other steps.
    """

    def __init__(self, mode: str, nprocs: int, max_runs: int, seed: int, token: Token | None = None) -> None:
        self.mode = mode
        self.max_runs = max_runs
        self.token = token
        self.strategy: Strategy = Orders(seed) if mode == "orders" else Sweep(mode, nprocs)
        self.phase: Literal["searching", "shrinking", "replaying"] = "searching"
        self.is_last_replay = False
        self.finding: Finding | None = None
        self.runs = 0
        self.points = 0
        self.has_sharing = False
        self.has_diverged_from_token = False
        # This generator yields the plan of each run, and is sent that run's result.
        self._plans = self._search() if token is None else self._replay(token)
        self.plan: RunPlan | None = next(self._plans)

    def record(self, result: RunResult) -> None:
        """Take the result of the run that has followed ``plan``, and move on to the next plan."""
        try:
            self.plan = self._plans.send(result)
        except StopIteration:
            self.plan = None

    def _count(self, result: RunResult) -> None:
        self.runs += 1
        self.points += len(result.steps)
        self.has_sharing = self.has_sharing or bool(things_in_common(result.steps))

    def _replay(self, token: Token) -> Generator[RunPlan, RunResult]:
        self.phase = "replaying"
        self.is_last_replay = True
        result = yield token.plan()
        self._count(result)
        self.has_diverged_from_token = not token.matches(result.steps)
        if result.failure is not None:
            self.finding = self._new_finding(token.plan(), result)

    def _search(self) -> Generator[RunPlan, RunResult]:
        while self.runs < self.max_runs:
            plan = self.strategy.next_plan()
            if plan is None:
                return
            result = yield plan
            self._count(result)
            if result.failure is not None:
                self.finding = self._new_finding(plan, result)
                if result.steps and not result.is_slow_failure:
                    if self.mode == "orders":
                        yield from self._shrink(self.finding)
                    yield from self._confirm(self.finding)
                return
            self.strategy.learn(result.steps)

    def _new_finding(self, plan: RunPlan, result: RunResult) -> Finding:
        token = Token.of_run(self.mode, plan.fault, result.steps)
        return Finding(result, token, self.runs, turn_count(result.steps))

    def _shrink(self, finding: Finding) -> Generator[RunPlan, RunResult]:
        self.phase = "shrinking"
        shrinker = Shrinker(finding.result.steps)
        for turns in iter(shrinker.next_order, None):
            result = yield RunPlan(FollowTurns(turns))
            if result.is_slow_failure:
                return
            if result.failure == finding.result.failure and shrinker.accepts(result.steps):
                finding.result = result
                finding.token = Token.of_run(self.mode, None, result.steps)

    def _confirm(self, finding: Finding) -> Generator[RunPlan, RunResult]:
        self.phase = "replaying"
        for number in range(1, REPLAYS + 1):
            self.is_last_replay = number == REPLAYS
            result = yield finding.token.plan()
            finding.replays += 1
            if result.is_slow_failure:
                return
            if result.failure == finding.result.failure:
                if finding.token.matches(result.steps):
                    finding.failed_replays += 1
                finding.result = result
