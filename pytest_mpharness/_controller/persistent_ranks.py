"""Ranks that last. Each job that they run is a turn, and each turn a group with a verdict of its own.

After its report such a rank rests where any other would exit, and waits for the next job.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .._model.options import Options
from .._model.verdicts import Rule
from .._system.ports import Ports
from .._system.signal_names import SIGKILL
from .groups import Group
from .launching import Work, launch
from .output import Echo
from .rank_handle import Rank
from .stopping import STACK_PATIENCE, StopRoutine
from .supervisor import Supervisor

__tracebackhide__ = True

_LASTING_PORTS = 100  # what lasts may hold an early one, and each costs a descriptor


class Crew:
    def __init__(self) -> None:
        self._resting: dict[int, Rank] = {}
        self._ports = Ports()
        self._latest: Group | None = None

    def is_resting(self) -> bool:
        """Whether any rank waits for a job."""
        return bool(self._resting)

    def is_fit(self) -> bool:
        """Whether all ranks wait for a job, and the last turn gives no reason to doubt them."""
        if self._latest is None or len(self._resting) < self._latest.options.nprocs:
            return False
        endings = {(h.stop_reason, h.report and h.report.kind) for h in self._latest.histories}
        is_in_step = endings in ({(None, "returned")}, {(None, "withdrew")})
        return is_in_step and not self.has_lost_a_resting_rank()

    def has_lost_a_resting_rank(self) -> bool:
        """Whether one has died since its last turn, and not of that turn's stop."""
        signalled = self.signalled()
        return any(rank.has_died() for index, rank in self._resting.items() if index not in signalled)

    def launch(
        self, work: Work, options: Options, rules: Sequence[Rule], echo: Echo, *, lasts: bool
    ) -> Group:
        """In the ranks that rest or, if none does, in fresh ones. Unless it ``lasts``, they then exit."""
        self._latest = None
        self._ports.release(keep=_LASTING_PORTS)
        self._latest = launch(replace(work, lasts=lasts), options, rules, echo, self._resting, self._ports)
        return self._latest

    def cut_short(self) -> None:
        """Stop a turn that an exception has left running."""
        if self._latest is not None and not self._latest.supervisor.all_ended():
            self._latest.close("cancel")

    def signalled(self) -> set[int]:
        """The ranks that the last turn's stop has sent a signal, of which they may still die."""
        return (
            {history.rank for history in self._latest.histories if history.signals} if self._latest else set()
        )

    def options_to_retire(self, options: Options) -> Options:
        """Ranks that were stopped get no more time to clean up than a stop would have given them."""
        histories = self._latest.histories if self._latest else []
        if histories and not any(history.stop_reason in ("timeout", "cancel") for history in histories):
            return replace(options, expect=None)
        return replace(options, expect=None, timeout=options.kill_after + STACK_PATIENCE, kill_after=0)

    def disband(self) -> None:
        """Kill those that still rest."""
        supervisor = Supervisor(StopRoutine(SIGKILL, 0))
        supervisor.resting = self._resting
        try:
            for index in list(self._resting):
                supervisor.resume(index)
        finally:
            supervisor.close()
            self._ports.release()
