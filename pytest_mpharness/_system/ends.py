"""The files that a rank is started with."""

from __future__ import annotations

from collections.abc import Sequence
from io import FileIO
from typing import NamedTuple

from .. import _system as system


class Ends(NamedTuple):
    channel: system.pipes.Wire
    lifeline: FileIO  # the read end of a pipe that the controller holds open for as long as it lives
    stacks: FileIO  # where faulthandler writes
    stdout: FileIO
    stderr: FileIO

    @classmethod
    def from_fds(cls, fds: Sequence[int]) -> Ends:
        channel, lifeline, *written = fds
        return cls(system.pipes.Wire(channel), FileIO(lifeline), *(FileIO(fd, "w") for fd in written))

    def fds(self) -> list[int]:
        return [end.fileno() for end in self]
