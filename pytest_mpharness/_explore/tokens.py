"""Replay tokens, which describe one run in a word that needs no quotes in a shell.

    v1:orders:1x4-0x16:35:9f3c01aa
    v1:kills.0.3:0x1:12:5b77e0d4

The parts are the version, the mode, the turns, and the number and checksum of the run's steps. The mode is
followed by the rank and the position of a fault, if the run had one. The turn ``1x4`` gives four steps to
rank 1, and ``1.2x4`` gives them to actor 2 of rank 1.

Users store tokens, so the meaning of a version must never change. That includes which calls are points.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from .._model.options import EXPLORE_MODES
from .choosers import FollowTurns, turns_to_repeat
from .steps import Actor, Fault, Step, Turn, checksum
from .strategies import RunPlan

VERSION = 1

_NUMBER = r"[0-9]{1,9}"
_TURN = rf"{_NUMBER}(?:\.{_NUMBER})?x{_NUMBER}"
_TOKEN = re.compile(
    rf"v{VERSION}:(?P<mode>{'|'.join(EXPLORE_MODES)})(?:(?<!orders)\.(?P<rank>{_NUMBER})\.(?P<position>{_NUMBER}))?"
    rf":(?P<turns>(?:{_TURN}(?:-{_TURN})*)?):(?P<count>{_NUMBER}):(?P<checksum>[0-9a-f]{{8}})"
)


class Token(NamedTuple):
    """The parts of a replay token. ``str`` gives its text."""

    mode: str
    fault: Fault | None
    turns: tuple[Turn, ...]
    step_count: int
    checksum: int

    @classmethod
    def of_run(cls, mode: str, fault: Fault | None, steps: Sequence[Step]) -> Token:
        return cls(mode, fault, tuple(turns_to_repeat(steps)), len(steps), checksum(steps))

    @classmethod
    def parse(cls, text: str) -> Token:
        """Return the token that the text stands for. Raise ValueError if it is not one."""
        text = text.strip().strip("\"'")
        version = re.match(rf"v({_NUMBER}):", text)
        if version and int(version[1]) > VERSION:
            raise ValueError(
                f"this token has version {version[1]}, and this release of pytest-mpharness reads version "
                f"{VERSION}. Upgrade it, or search again without --mp-replay."
            )
        match = _TOKEN.fullmatch(text)
        if match is None:
            raise ValueError(
                "this is not a replay token. Copy the whole token from the last line of a failed search's "
                "report. It looks like v1:orders:1x4-0x16:35:9f3c01aa."
            )
        mode = match["mode"]
        fault = None if match["rank"] is None else Fault(mode, int(match["rank"]), int(match["position"]))
        turns = tuple(_parse_turn(turn) for turn in match["turns"].split("-") if turn)
        return cls(mode, fault, turns, int(match["count"]), int(match["checksum"], 16))

    def __str__(self) -> str:
        fault = "" if self.fault is None else f".{self.fault.rank}.{self.fault.position}"
        turns = "-".join(map(_format_turn, self.turns))
        return f"v{VERSION}:{self.mode}{fault}:{turns}:{self.step_count}:{self.checksum:08x}"

    def plan(self) -> RunPlan:
        return RunPlan(FollowTurns(self.turns), self.fault)

    def matches(self, steps: Sequence[Step]) -> bool:
        """Return whether a run began with this token's steps. A run that no longer fails may take more."""
        return len(steps) >= self.step_count and checksum(steps[: self.step_count]) == self.checksum


def _format_turn(turn: Turn) -> str:
    rank, number = turn.actor
    return f"{rank}.{number}x{turn.length}" if number else f"{rank}x{turn.length}"


def _parse_turn(text: str) -> Turn:
    actor, _, length = text.partition("x")
    return Turn(Actor(*map(int, actor.split("."))), int(length))
