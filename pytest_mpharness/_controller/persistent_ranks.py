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
from .cleanup_scope import CleanupScope
from .groups import Group
from .launching import launch, same_job_for_all
from .output import LiveOutput
from .rank_handle import RankHandle
from .rank_starter import JobSpec
from .stopping import STACK_TIMEOUT, StopRoutine
from .supervisor import Supervisor

__tracebackhide__ = True

_KEPT_PORTS = 100  # what lasts may hold an early one, and each costs a descriptor


class PersistentRanks:
    def __init__(self) -> None:
        self._idle: dict[int, RankHandle] = {}
        self._ports = Ports()
        self._latest: Group | None = None

    def has_idle_ranks(self) -> bool:
        """Whether any rank waits for a job."""
        return bool(self._idle)

    def can_be_reused(self) -> bool:
        """Whether all ranks wait for a job, and the last turn gives no reason to doubt them."""
        if self._latest is None or len(self._idle) < self._latest.options.nprocs:
            return False
        endings = {(h.stop_reason, h.result and h.result.kind) for h in self._latest.records}
        is_in_step = endings in ({(None, "returned")}, {(None, "skipped")})
        return is_in_step and not self.has_lost_an_idle_rank()

    def has_lost_an_idle_rank(self) -> bool:
        """Whether one has died since its last turn, and not of that turn's stop."""
        signalled = self.signalled()
        return any(rank.has_died() for index, rank in self._idle.items() if index not in signalled)

    def launch(
        self,
        job_spec: JobSpec,
        options: Options,
        rules: Sequence[Rule],
        live_output: LiveOutput,
        scope: CleanupScope | None,
        *,
        is_persistent: bool,
        logs_stops: bool = True,
        announces_end: bool = True,
    ) -> Group:
        """Run a job in the idle ranks, or in new ones if none is idle.

        The ranks exit after the job unless ``is_persistent`` is true. The other arguments are those of ``launch``.
        """
        self._latest = None
        self._ports.release(keep=_KEPT_PORTS)
        self._latest = launch(
            same_job_for_all(replace(job_spec, is_persistent=is_persistent), options, rules),
            options,
            live_output,
            scope,
            idle=self._idle,
            ports=self._ports,
            logs_stops=logs_stops,
            announces_end=announces_end,
        )
        return self._latest

    def cancel_running_job(self) -> None:
        """Stop a turn that an exception has left running."""
        if self._latest is not None and not self._latest.supervisor.all_ended():
            self._latest.close("cancel")

    def signalled(self) -> set[int]:
        """The ranks that the last turn's stop has sent a signal, of which they may still die."""
        return {record.rank for record in self._latest.records if record.signals} if self._latest else set()

    def shutdown_options(self, options: Options) -> Options:
        """Ranks that were stopped get no more time to clean up than a stop would have given them."""
        records = self._latest.records if self._latest else []
        if records and not any(record.stop_reason in ("timeout", "cancel") for record in records):
            return replace(options, expect=None)
        return replace(options, expect=None, timeout=options.kill_after + STACK_TIMEOUT, kill_after=0)

    def kill_idle_ranks(self) -> None:
        """Kill those that still rest."""
        supervisor = Supervisor(StopRoutine(SIGKILL, 0), idle=self._idle)
        try:
            for index in list(self._idle):
                supervisor.resume(index)
        finally:
            supervisor.close()
            self._ports.release()
