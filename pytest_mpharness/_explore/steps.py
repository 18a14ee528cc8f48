"""The values that describe one run of a search: who did what, in which order, and with which fault."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

PAUSE_SECONDS = 60
# A step with this verb is the end of a timed wait. No fault is tried there.
TIME_OUT = "time out"


class Actor(NamedTuple):
    """A thread that reaches points, in a rank or in a descendant of one.

    ``number`` is 0 for the rank's main thread. The others are numbered as they reach their first point, so an
    actor has the same name in every run that has the same order.
    """

    rank: int
    number: int = 0


class Point(NamedTuple):
    """A call that touches what ranks share.

    Attributes:
        verb: What the call does, such as "rename".
        target: What it does that to, as the table of steps shows it.
        things: Identifies what it touches. A file is identified by its absolute path.
        changes: Whether other processes can see its effect, so that "kills" tries a death before it.
        needs_space: Whether it would fail on a full disk.
        seconds: The length of a sleep, or None for any other point.
        remark: What the call finds, such as "missing".
    """

    verb: str
    target: str = ""
    things: tuple[str, ...] = ()
    changes: bool = False
    needs_space: bool = False
    seconds: float | None = None
    remark: str = ""

    def __str__(self) -> str:
        return f"{self.verb} {self.target}".rstrip()

    def conflicts_with(self, other: Point) -> bool:
        """Return whether the order of the two can matter, because one changes a thing that both touch.

        A change to an entry of a folder also touches that folder.
        """
        return (self.changes or other.changes) and any(
            mine in (theirs, _folder_of(theirs)) or theirs == _folder_of(mine)
            for mine in self.things
            for theirs in other.things
        )


def _folder_of(thing: str) -> str:
    return thing.rpartition("/")[0]


@dataclass(slots=True)
class Step:
    """One point that the scheduler has let an actor pass, or at which it has injected a fault.

    Attributes:
        choices: The actors among which the run's chooser has picked this one. It is empty if the step was
            forced, as when a timeout expires because nobody else can run.
        role: How the table names an actor other than a main thread, such as "thread 1".
        at: The real time of the step.
        place: The source line or the program that made the call, if it is known.
        outcome: What came of the call, such as "waits".
        fault: The mode of the search, if its fault has struck at this step.
    """

    actor: Actor
    point: Point
    choices: tuple[Actor, ...] = ()
    role: str = ""
    at: float = 0
    place: str = ""
    outcome: str = ""
    fault: str = ""


class Turn(NamedTuple):
    """A number of consecutive choices of one actor."""

    actor: Actor
    length: int


class Fault(NamedTuple):
    """A kill, a full disk or a pause, which strikes one rank at one point.

    ``position`` is the index of that point among the rank's points at which ``fault_applies``.
    """

    mode: str
    rank: int
    position: int


def fault_applies(mode: str, point: Point) -> bool:
    """Return whether a search of this mode tries its fault at the point."""
    return {"kills": point.changes, "errors": point.needs_space, "pauses": point.verb != TIME_OUT}[mode]


def turns_of(actors: Iterable[Actor]) -> list[Turn]:
    return [Turn(actor, len(list(same))) for actor, same in itertools.groupby(actors)]


def chosen_steps(steps: Sequence[Step]) -> list[Step]:
    """Return the steps that a chooser has picked. The others follow from these."""
    return [step for step in steps if step.choices]


def checksum(steps: Sequence[Step]) -> int:
    """Return a number that is equal for runs which take the same steps.

    Names differ between runs, since they may contain pids or random letters. So each thing is represented
    by the order of its first appearance.
    """
    numbers: dict[str, int] = {}
    value = 0
    for step in steps:
        things = [numbers.setdefault(thing, len(numbers)) for thing in step.point.things]
        value = zlib.crc32(
            f"{step.actor.rank}.{step.actor.number} {step.point.verb} {things}".encode(), value
        )
    return value


def things_in_common(steps: Sequence[Step]) -> set[str]:
    """Return the things that two actors have touched. To list a folder is to touch each of its entries."""
    actors_by_thing: dict[str, set[Actor]] = {}
    for step in steps:
        for thing in step.point.things:
            actors_by_thing.setdefault(thing, set()).add(step.actor)
    return {
        thing
        for thing, actors in actors_by_thing.items()
        if len(actors | actors_by_thing.get(_folder_of(thing), set())) > 1
    }
