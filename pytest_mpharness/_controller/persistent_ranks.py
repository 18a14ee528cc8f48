"""Keeps ranks alive between jobs, for ``reuse=True`` and ``RankPool``.

A persistent rank does not exit after its job. It sends ``JobDone`` and waits idle for the next one. Each job
gets a new ``Group`` with its own verdict, which takes over the idle processes. To shut the ranks down, their
owner runs a last job that is not persistent.

Runs in the controller.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .._model.options import Options
from .._model.verdicts import Rule
from .._system.ports import Ports
from .._system.signal_names import SIGKILL
from .cleanup_scope import CleanupScope
from .gpu_leases import Lease
from .groups import Group
from .launching import acquire_gpus, launch, same_job_for_all
from .output import LiveOutput
from .rank_handle import RankHandle
from .rank_starter import JobSpec
from .stopping import STACK_TIMEOUT, StopRoutine, teardown_grace_period
from .supervisor import Supervisor

__tracebackhide__ = True

# The first ports stay reserved between jobs, because something long-lived in the ranks may still use one.
# Later ports are released, because each reservation costs a descriptor.
_KEPT_PORTS = 100


class PersistentRanks:
    """A set of ranks that run one job after another."""

    def __init__(self) -> None:
        self._idle: dict[int, RankHandle] = {}
        self._ports = Ports()
        self._lease = Lease()
        self._latest: Group | None = None  # the group of the most recent job

    def has_idle_ranks(self) -> bool:
        """Return whether any rank is waiting for a job."""
        return bool(self._idle)

    def can_be_reused(self) -> bool:
        """Return whether all ranks are alive and idle, and the last job returned in all or skipped in all."""
        if self._latest is None or len(self._idle) < self._latest.options.nprocs:
            return False
        records = self._latest.records
        if any(record.stop_reason is not None or record.has_finalized_mpi for record in records):
            return False
        have_returned = all(record.result and record.result.kind == "returned" for record in records)
        if not (have_returned or all(record.has_skipped for record in records)):
            return False
        return not self.has_lost_an_idle_rank()

    def has_lost_an_idle_rank(self) -> bool:
        """Return whether a rank that the harness has not signalled has died since the last job."""
        signalled = self.signalled()
        return any(rank.has_died() for index, rank in self._idle.items() if index not in signalled)

    def packing_options(self, options: Options) -> Options:
        """Return the options with which to pack the next job.

        A rank that already exists cannot inherit the job, so it is then pickled as for ``spawn``.
        """
        return replace(options, start_method="spawn") if self._idle else options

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

        The ranks exit after the job unless ``is_persistent`` is true. The other arguments are those of
        ``launching.launch``.
        """
        self._latest = None
        self._ports.release(keep=_KEPT_PORTS)
        plan = same_job_for_all(replace(job_spec, is_persistent=is_persistent), options, rules)
        if not self._idle:
            self._lease.release()
            self._lease = acquire_gpus(options)
        self._latest = launch(
            plan,
            options,
            live_output,
            scope,
            idle=self._idle,
            ports=self._ports,
            lease=self._lease,
            logs_stops=logs_stops,
            announces_end=announces_end,
        )
        return self._latest

    def cancel_running_job(self) -> None:
        """Stop the last job if an exception in the controller has left it running."""
        if self._latest is not None and not self._latest.supervisor.all_ended():
            self._latest.close("cancel")

    def signalled(self) -> set[int]:
        """Return the ranks that got a signal when the last job was stopped. They may still die from it."""
        if self._latest is None:
            return set()
        return {record.rank for record in self._latest.records if record.signals}

    def shutdown_options(self, options: Options) -> Options:
        """Return the options for a job that tears down the ranks' fixtures or lets the ranks exit.

        If the last job timed out, was cancelled or failed to launch, the ranks get no more time to clean up
        than a stop would have given them. If it has lost a rank, they get the grace period of a teardown.
        """
        records = self._latest.records if self._latest else []
        was_cut_short = any(record.stop_reason in ("timeout", "cancel") for record in records)
        if was_cut_short or not records:
            return replace(options, expect=None, timeout=options.kill_after + STACK_TIMEOUT, kill_after=0)
        if self.has_lost_a_rank_in_job():
            grace = teardown_grace_period(options.kill_after)
            return replace(options, expect=None, timeout=min(grace, options.timeout or grace))
        return replace(options, expect=None)

    def has_lost_a_rank_in_job(self) -> bool:
        """Return whether a rank was stopped or has died in the last job."""
        return self._latest is not None and any(record.has_left_its_peers for record in self._latest.records)

    def shut_down(
        self, last_job: JobSpec, options: Options, scope: CleanupScope | None, *, may_raise: bool
    ) -> None:
        """Give the idle ranks a last job, after which they exit. Call ``kill_idle_ranks`` in any case.

        With ``may_raise``, raise an exception if a rank has failed in that job. The hook
        ``pytest_mp_group_finished`` is not called for it.
        """
        options = self.shutdown_options(options)
        rules = [Rule()] * options.nprocs
        group = self.launch(
            last_job, options, rules, "plain", scope, is_persistent=False, announces_end=False
        )
        try:
            group.run_to_end(grace_period=options.kill_after)
        finally:
            group.close("cancel")
        group.raise_unobserved_error(may_raise=may_raise)

    def kill_idle_ranks(self) -> None:
        """Kill the ranks that are still idle, and release their ports and their GPUs."""
        # No supervisor watches an idle rank, so create one to kill and reap them.
        supervisor = Supervisor(StopRoutine(SIGKILL, 0), idle=self._idle)
        try:
            for index in list(self._idle):
                supervisor.resume(index)
        finally:
            supervisor.close()
            self._ports.release()
            self._lease.release()
