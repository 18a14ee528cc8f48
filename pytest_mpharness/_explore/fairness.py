"""Keeps an actor that polls from starving the actor that it waits for.

A chooser may favour one actor for as long as it likes. If that actor polls for a lock, it would reach its
timeout while the holder never moves, and correct code would fail. So an actor that only repeats itself is
*put aside*, and the chooser is not offered it. A step is *new* if its actor has not done the same to the same
thing before.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from .steps import Actor, Point

# An actor is put aside after this many steps during which nobody did anything new.
_MAX_REPEATED_STEPS = 25
# It is also put aside after this many steps of any kind, since a poller may use a new file name each time.
_MAX_STEPS = 200

# A sleep *ends early* if it ends while another actor could run, as if that one were slow. This finds the code
# that sleeps where it should wait for an event. A sleep of more than this many seconds never ends early.
_LONGEST_EARLY_SLEEP = 5
# An actor can end this many sleeps early, if it has done something new before each. That does not apply while
# any thread may have a deadline, which the jump of the clock would use up.
_EARLY_SLEEPS = 3
# Other sleeps can end early after anyone has done something new, up to this total of seconds for all actors.
_EARLY_POLLING_SECONDS = 0.35

_STEP_SECONDS = 1e-5
# In a loop that only polls, the simulated length of a step doubles after this many steps.
_DOUBLING_STEPS = 200


@dataclass
class _History:
    """What one actor has done so far in a run."""

    done: set[tuple[str, tuple[str, ...]]] = field(default_factory=set)
    last_verb: str = ""
    steps: int = 0
    repeated_steps: int = 0
    # The next two fields cover the time since the actor's last sleep.
    has_done_something_new: bool = True
    has_seen_something_new: bool = True
    early_sleeps: int = 0


class Fairness:
    """Follows the steps of one run, and decides which actors are put aside."""

    def __init__(self) -> None:
        self._histories: defaultdict[Actor, _History] = defaultdict(_History)
        self._idle_steps = 0  # the steps since anyone has written, slept or done something new
        self._early_polling_seconds = 0.0
        self.may_have_deadlines = False  # The scheduler sets this while any thread watches the clock.

    def offered(self, waiting: Mapping[Actor, Point]) -> dict[Actor, Point]:
        """Return the waiting actors that are not put aside."""
        return {actor: point for actor, point in waiting.items() if self._is_offered(actor, point)}

    def _is_offered(self, actor: Actor, point: Point) -> bool:
        history = self._histories[actor]
        if history.repeated_steps >= _MAX_REPEATED_STEPS or history.steps >= _MAX_STEPS:
            return False
        if not point.seconds:
            return True
        if self._has_early_sleep_left(history):
            return point.seconds <= _LONGEST_EARLY_SLEEP
        has_time_left = self._early_polling_seconds + point.seconds <= _EARLY_POLLING_SECONDS
        return history.has_seen_something_new and has_time_left

    def _has_early_sleep_left(self, history: _History) -> bool:
        return (
            not self.may_have_deadlines
            and history.has_done_something_new
            and history.early_sleeps < _EARLY_SLEEPS
        )

    def start_new_round(self) -> None:
        """Offer all actors again that do not sleep. Call this when every one of them has been put aside."""
        for history in self._histories.values():
            history.steps = history.repeated_steps = 0

    def record(self, actor: Actor, point: Point, *, was_chosen: bool) -> float:
        """Take note of a step, and return the simulated seconds that it takes, apart from any sleep.

        A step normally takes almost no time. But an actor may poll without sleeping, and wait for a peer that
        is asleep. Such steps take longer and longer, so that the sleep ends.
        """
        history = self._histories[actor]
        history.steps += 1
        history.repeated_steps += 1
        if point.seconds:
            self._record_sleep(history, point.seconds, is_early=was_chosen)
        elif (point.verb, point.things) not in history.done:
            history.done.add((point.verb, point.things))
            history.has_done_something_new = True
            self._idle_steps = 0
            for each in self._histories.values():
                each.has_seen_something_new = True
                each.repeated_steps = 0
        elif point.verb == "write":
            self._idle_steps = 0
        elif point.verb != "read" or history.last_verb != "read":  # Consecutive reads are progress.
            self._idle_steps += 1
        history.last_verb = point.verb
        return _STEP_SECONDS * math.pow(2, min(self._idle_steps / _DOUBLING_STEPS, 16))

    def _record_sleep(self, history: _History, seconds: float, *, is_early: bool) -> None:
        if is_early and self._has_early_sleep_left(history):
            history.early_sleeps += 1
        elif is_early:
            self._early_polling_seconds += seconds
        history.has_done_something_new = history.has_seen_something_new = False
        self._idle_steps = 0
