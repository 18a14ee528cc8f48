"""Decides when the ranks of one launch are stopped, and whether the group has failed.

The supervisor only records what happens to ranks. ``Group`` adds the policy: it judges each rank by its rule,
gives the peers of a failed or skipped rank their grace period, and stops them.

In this module a *server* is a rank with the expectation ``Stopped``. It is meant to run until the other ranks
have ended, and is then stopped by the harness.

Runs in the controller.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from .. import _host as host
from .. import _system as system
from .._model.errors import ProcessException
from .._model.expectations import Stopped
from .._model.failure_summary import FailureSummary, group_exception
from .._model.options import Options
from .._model.outcomes import RankRecord, StopReason
from .._model.verdicts import Failure, Rule, follows_from_skip, judge, root_cause_first
from .._system.signal_names import signal_name
from .._util.callbacks import noop
from .._util.text import name_ranks
from .._util.unpatched import os
from . import interrupts, leaks, output
from .findings import Findings, note_effects_of_skip, note_unstarted_ranks
from .gpu_leases import Lease
from .log_dir import LogDirectory
from .output import LiveOutput
from .rank_handle import RankHandle
from .stopping import StopRoutine, teardown_grace_period
from .supervisor import Supervisor

__tracebackhide__ = True

T = TypeVar("T")
State = Literal["running", "succeeded", "failed", "cancelled"]

logger = logging.getLogger("pytest_mpharness")

# After a skip, the other ranks get at least this many seconds to finish.
SKIP_GRACE_PERIOD = 1.0
# If only follow-on errors have arrived, wait this many seconds for the failure that caused them.
_ROOT_CAUSE_TIMEOUT = 1.0
# A server runs for at least this many seconds. Otherwise one that fails on its first line could be stopped
# just before it gets there, and would pass.
_MIN_SERVER_RUN_TIME = 0.25


class Group:
    """The ranks of one launch. ``ProcessGroup`` is the public wrapper around it."""

    def __init__(
        self,
        options: Options,
        rules: Sequence[Rule],
        live_output: LiveOutput,
        *,
        group_id: str | None,
        idle: dict[int, RankHandle] | None,
        lease: Lease | None,
        logs_stops: bool,
        announces_end: bool,
        is_reported_elsewhere: Callable[[RankHandle], bool] | None,
    ) -> None:
        """Create a group that has no ranks yet. Only ``launch`` calls this.

        Args:
            options: The options of the launch.
            rules: The rule by which each rank is judged, in the order of the ranks.
            live_output: How the ranks' output is copied to this process's streams.
            group_id: The result of ``new_id``, if the caller has needed it before the launch.
            idle: Persistent ranks that wait for a job. The group takes them from here, and puts them back.
            lease: The GPUs to release when the ranks and their descendants have gone.
            logs_stops: Whether to log each rank that is stopped because a peer has failed.
            announces_end: Whether to call the hook ``pytest_mp_group_finished`` when all ranks have ended.
            is_reported_elsewhere: Returns true for a rank whose failure must not fail the group.
        """
        self.id = group_id or self.new_id()
        self.options = options
        self.live_output = live_output
        self.launched_at = system.now()
        self.queue_seconds = 0.0  # how long the launcher took to start its processes
        self.timeout = options.timeout  # Reports quote this value. `time_out` may replace it.
        self.is_reused = bool(idle)  # The ranks have run an earlier job.
        self.launching = True  # More ranks may be started.
        self.observed = False  # The user has learnt how the group ended, or has cancelled it.
        self.is_ending = False  # `close` or `time_out` has been called.
        self.public_handle: Any = None  # `process_group_of` stores the ProcessGroup here on first use.
        self.log_directory: LogDirectory | None = None
        if options.log_dir is not None:
            self.log_directory = LogDirectory(options.log_dir, self.id, host.current.test_id())
        routine = StopRoutine(options.stop_signal, options.kill_after)
        deadline = self.launched_at + (options.timeout or math.inf)
        self.supervisor = Supervisor(
            routine, deadline, live_output, idle, times_output=host.current.wants_output_times()
        )
        self.ranks = self.supervisor.ranks
        self._rules = list(rules)
        self._lease = lease or Lease()
        self._logs_stops = logs_stops
        self._must_announce_end = announces_end
        self._is_reported_elsewhere = is_reported_elsewhere
        self._verdicts: dict[RankHandle, Failure | None] = {}  # a cache for the ranks that have ended
        self._kept_alive: dict[int, object] = {}
        self._when_closed: list[Callable[[], object]] = [self._lease.release]
        self._has_failed_to_start = False
        self._findings = Findings(self.ranks, options.leaks)

    @staticmethod
    def new_id() -> str:
        """Return a random id for a group."""
        return os.urandom(6).hex()

    @property
    def records(self) -> list[RankRecord]:
        return [rank.record for rank in self.ranks]

    def add_rule(self, rule: Rule) -> None:
        """Add the rule for one more rank."""
        self._rules.append(rule)

    def keep_alive(self, value: object) -> None:
        """Keep a reference to the value until all ranks have ended.

        The value may hold a ``multiprocessing`` lock. If the controller's copy were garbage collected, the
        ranks would lose the lock too.
        """
        self._kept_alive[id(value)] = value

    def call_when_closed(self, callback: Callable[[], object]) -> None:
        """Register a function to call after the ranks have been killed. The newest one is called first."""
        self._when_closed.append(callback)

    def restart_clock(self) -> None:
        """Count the time so far as spent in a launcher's queue, and start the timeout again."""
        now = system.now()
        self.queue_seconds = now - self.launched_at
        self.launched_at = now
        self.supervisor.set_deadline(now + (self.options.timeout or math.inf))

    def end_launch(self) -> None:
        """Record that no more ranks will be started."""
        self.launching = False

    def skip_announcement(self) -> None:
        """Do not call ``pytest_mp_group_finished`` for this group, because its launch is about to raise."""
        self._must_announce_end = False

    def abort_launch(self, *, is_failure: bool) -> None:
        """Close a group whose launch has raised. Only that exception is reported to the user.

        ``is_failure`` makes the group's state "failed". Pass False for an interruption such as Ctrl-C.
        """
        self._has_failed_to_start = is_failure
        self.skip_announcement()
        try:
            self.cancel()
        finally:
            self.launching = False

    def messages(self, kind: type[T]) -> dict[int, list[T]]:
        """Return, by rank, the messages of this type that no listener has taken."""
        by_rank: dict[int, list[T]] = {}
        for rank in self.ranks:
            by_rank[rank.record.rank] = [message for message in rank.messages if isinstance(message, kind)]
        return by_rank

    def state(self) -> State:
        """Poll the ranks, and return the group's current state."""
        self.supervisor.poll()
        if not self.supervisor.all_ended():
            return "running"
        has_leaked = self.options.leaks == "fail" and any(rank.leaks for rank in self.ranks)
        has_bad_launcher = any(rank.launcher_problem for rank in self.ranks)
        if self._has_failed_to_start or has_bad_launcher or has_leaked or self.failures():
            return "failed"
        return "cancelled" if self._stopped_early() else "succeeded"

    def failures(self) -> list[Failure]:
        """Return the failures so far, with the root cause first, but no crash that follows from a skip."""
        verdicts = [self._verdict(rank) for rank in self.ranks]
        found = [each for each in verdicts if each is not None and not self._is_excused_crash(each)]
        return root_cause_first(found)

    def _is_excused_crash(self, failure: Failure) -> bool:
        return self._has_skipped() and follows_from_skip(failure, self.records)

    def _has_skipped(self) -> bool:
        """Return whether a rank has skipped the test. A skip that ``expect`` has asked for does not count."""
        if any(record.result and record.result.kind == "skipped" for record in self.records):
            return True
        return any(verdict and verdict.is_skip for verdict in map(self._verdict, self.ranks))

    def has_only_timed_out(self) -> bool:
        """Return whether the group has timed out, and has no failure other than the results of that."""
        causes = [failure.record for failure in self.failures() if not failure.has_lost_a_peer]
        if not causes or any(map(_has_failed_thread, self.ranks)):
            return False
        return all(record.has_only_timed_out for record in causes)

    def is_decided(self) -> bool:
        """Return whether it is time to stop the ranks that are still running.

        That is so when every rank except the servers has ended, when a rank has failed, or when a rank has
        ended in a way that may leave its peers waiting for it.
        """
        return self._only_servers_run() or self._is_failing() or any(map(self._stops_peers, self.ranks))

    def run_to_end(self, until: float = math.inf, grace_period: float | None = None) -> bool:
        """Supervise the ranks until the group is decided, then stop the remaining ones and wait for them.

        Return False, without stopping any rank, if the time ``until`` comes before the group is decided.
        ``grace_period`` overrides the option of that name.
        """
        run_until = self.supervisor.run_until
        if not run_until(self.is_decided, until):
            return False
        grace = self.options.grace_period if grace_period is None else grace_period
        reason: StopReason = "finished"
        if any(map(self._stops_peers, self.ranks)):
            # After a skip, the other ranks get at least one second to finish. Wait until they have loaded
            # before starting that clock, or slow imports would use it up.
            run_until(lambda: self._is_failing() or self.all_loaded())
            limit = system.now() + max(grace, SKIP_GRACE_PERIOD)
            if not run_until(lambda: self._is_failing() or self._only_servers_run(), limit):
                reason = "skip"
        self._let_servers_run()
        if self._is_failing():
            reason = "failure"
            run_until(self._knows_root_cause, system.now() + _ROOT_CAUSE_TIMEOUT)
            run_until(self._only_servers_run, system.now() + grace)
        self._stop(reason, spares_teardowns=True)
        return True

    def close(self, reason: Literal["close", "cancel"] = "close") -> None:
        """Stop the ranks that are still running, kill leaked processes, and release the group's resources.

        With the reason "close", servers first get time to start and to run briefly. After Ctrl-C has
        interrupted a stop, everything is killed at once.
        """
        self.is_ending = True
        try:
            if interrupts.must_force_kill():
                return
            with interrupts.force_kill_on_ctrl_c():
                if reason == "close":
                    self.supervisor.run_until(lambda: self._is_failing() or self._servers_started())
                    self._let_servers_run()
                self._stop("failure" if self._is_failing() else reason)
                if not self.observed and self._is_reported_elsewhere is None:
                    note_unstarted_ranks(self.records)
                scheduler = self.supervisor.scheduler
                # The descendants in a search cannot exit unless their calls are still being served.
                serve = noop if scheduler is None else functools.partial(scheduler.run_freely, 0.05)
                leaks.allow_to_end(self.ranks, serve)
        finally:
            self.kill_and_release()

    def cancel(self) -> None:
        """Close the group, and do not report later that it has failed."""
        self.observed = True
        self.close("cancel")

    def kill_and_release(self) -> None:
        """Kill the remaining ranks and their descendants at once, and release the group's resources."""
        try:
            self.supervisor.close()
            self._write_log()
        finally:
            while self._when_closed:
                callback = self._when_closed.pop()
                callback()

    def time_out(self, timeout: float) -> None:
        """Begin to stop the ranks as timed out, because a time limit other than the group's own has passed.

        Their stacks are collected first. ``timeout`` is the length of that limit, for the report.
        """
        self.is_ending = True
        self.supervisor.service()
        late = [rank for rank in self.ranks if rank.running and rank.record.stop_reason is None]
        if late:
            self.timeout = timeout
            self.supervisor.stop(late, "timeout")

    def report_findings(self, *, may_raise: bool = True) -> None:
        """Report leaked processes, the exceptions that ranks could not raise, and their children's crashes.

        Call it after ``close()``; later calls do nothing. Pass ``may_raise=False`` when another failure is
        being reported, so that these do not replace it.
        """
        self._findings.report(may_raise=may_raise, is_observed=self.observed)
        if self._has_skipped():
            verdicts = filter(None, map(self._verdict, self.ranks))
            note_effects_of_skip(
                self.records, [each.record for each in verdicts if self._is_excused_crash(each)]
            )

    def show_new_output(self) -> None:
        """Copy everything that the ranks have written so far to this process's streams, if that is on."""
        for rank in self.ranks:
            rank.stdout.show_new(final=True)
            rank.stderr.show_new(final=True)

    def stop_captured_live_output(self) -> None:
        """Stop copying the ranks' output to this process's streams, if the host only captures it there."""
        if self.live_output == "cut":
            for rank in self.ranks:
                rank.stdout.stop_live_output()
                rank.stderr.stop_live_output()

    def shrink_output(self) -> None:
        """Free disk space by keeping only an excerpt of the output of each rank that has been released."""
        for rank in self.ranks:
            if not rank.holds_files:
                rank.stdout.shrink()
                rank.stderr.shrink()

    def is_finished(self) -> bool:
        """Return whether the launch is over, all ranks have ended, and none can have leaked a process."""
        ended = not self.launching and self.supervisor.all_ended()
        return ended and not leaks.may_have_leaked(self.ranks)

    def all_loaded(self) -> bool:
        """Return whether every rank has either loaded its target or ended."""
        return all(rank.record.stage != "load" or not rank.running for rank in self.ranks)

    def error(self) -> ProcessException | None:
        """Return the group's failure as an exception, or None. Call this after all ranks have ended."""
        failures = self.failures()
        if not failures:
            return self._findings.show_launcher_error()
        stderr_tail = self.ranks[failures[0].record.rank].stderr.tail()
        error = FailureSummary(self.records, failures, self.timeout).exception(stderr_tail, self.log_note())
        error._may_retry = self.has_only_timed_out()
        causes = [failure for failure in failures if not failure.has_lost_a_peer]
        if causes and all(failure.is_skip for failure in causes):
            skip = FailureSummary(self.records, causes, self.timeout).exception()
            raised = causes[0].record.error
            assert raised is not None
            error = host.current.as_skip(skip, raised.message)
        return error

    def log_note(self) -> str:
        """Return a sentence for reports that says where the logs are, or "" without ``log_dir``."""
        return f"The logs are in {self.log_directory.folder}" if self.log_directory else ""

    def unobserved_error(self) -> ProcessException | None:
        """Return the group's failure, unless the user has joined, waited for or cancelled the group.

        This marks the group as observed, so later calls return None.
        """
        if self.observed:
            return None
        self.observed = True
        return self.error()

    def raise_unobserved_error(self, *, may_raise: bool = True) -> None:
        """Report the findings of a closed group, and raise its failure if the user has not seen that."""
        error = self.unobserved_error()
        self.report_findings(may_raise=may_raise and error is None)
        if error is not None and may_raise:
            raise error

    def log_unobserved_error(self) -> None:
        """Log the group's failure if the user has not seen it."""
        error = self.unobserved_error()
        if error:
            logger.warning("A group that was never joined has failed: %s", error)

    def cancellation(self) -> ProcessException | None:
        """Return an exception that names the ranks which were stopped early, or None if there are none."""
        stopped = self._stopped_early()
        if not stopped:
            return None
        names = name_ranks(record.rank for record in stopped)
        message = f"the group was cancelled while {names} still ran"
        return group_exception(message, stopped[0], self.records)

    def _stop(self, reason: StopReason, *, spares_teardowns: bool = False) -> None:
        """Stop the running ranks and wait for them. Then write the logs and call the hook.

        With ``spares_teardowns``, a rank is left alone for as long as it is cleaning up. If a peer has been
        stopped or has died, that clean-up may be waiting for it, and so gets only a grace period.
        """

        def stop_ranks_and_check() -> bool:
            to_stop = [
                rank
                for rank in self.ranks
                if rank.running
                and not rank.record.stop_reason
                and not (spares_teardowns and _is_cleaning_up(rank))
            ]
            for rank in to_stop:
                if reason == "failure" and self._logs_stops and rank.record.result is None:
                    name = signal_name(self.options.stop_signal)
                    logger.warning("Terminating process %d via signal %s", rank.record.pid, name)
            if to_stop:
                self.supervisor.stop(to_stop, reason)
            return self.supervisor.all_ended()

        run_until = self.supervisor.run_until
        run_until(lambda: stop_ranks_and_check() or self._may_teardown_be_stuck())
        if not self.supervisor.all_ended():
            # Count the seconds one by one, so that a visit to a debugger uses up only one of them.
            seconds = range(math.ceil(teardown_grace_period(self.options.kill_after)))
            if not any(run_until(stop_ranks_and_check, system.now() + 1) for _ in seconds):
                self.supervisor.stop(self.ranks, "teardown")
                run_until(self.supervisor.all_ended)
        self._kept_alive.clear()
        # A group may stay open until its fixture ends, and other controllers must not wait that long.
        if self._lease.devices and self.is_finished():
            self._lease.release()
        self._write_log()
        if self._must_announce_end:
            self._must_announce_end = False
            observed = self.observed
            host.current.group_finished(self)
            # A hook that looks at the group's failure must not keep it from being reported.
            self.observed = observed

    def _may_teardown_be_stuck(self) -> bool:
        """Return whether only spared ranks still run, and a peer for which they may be waiting has gone."""
        are_only_spared_left = all(rank.record.stop_reason is None for rank in self.ranks if rank.running)
        return are_only_spared_left and any(record.has_left_its_peers for record in self.records)

    def _write_log(self) -> None:
        if self.log_directory is not None:
            self.log_directory.write(self.state(), self.options.start_method, self.ranks)

    def _let_servers_run(self) -> None:
        """Wait until every running server has had its minimum run time, or until a rank fails."""
        servers = [rank for rank in self.ranks if rank.running and self._is_server(rank)]
        if servers:
            last_started_at = max(server.record.entered_at for server in servers)
            self.supervisor.run_until(self._is_failing, last_started_at + _MIN_SERVER_RUN_TIME)

    def _verdict(self, rank: RankHandle) -> Failure | None:
        """Return the rank's failure, or None. A running rank is judged by what it has reported so far."""
        if rank in self._verdicts:
            return self._verdicts[rank]
        is_reported_elsewhere = self._is_reported_elsewhere is not None and self._is_reported_elsewhere(rank)
        if is_reported_elsewhere and rank.record.failed_child is None:
            return None
        ended = not rank.running
        stderr_matches = functools.partial(output.matches, rank.stderr)
        verdict = judge(rank.record, self._rules[rank.record.rank], stderr_matches)
        if ended:
            self._verdicts[rank] = verdict
        return verdict

    def _is_failing(self) -> bool:
        return any(verdict and not verdict.is_skip for verdict in map(self._verdict, self.ranks))

    def _stops_peers(self, rank: RankHandle) -> bool:
        """Return whether the rank has not failed, but may leave its peers waiting, as a skip does."""
        verdict, result = self._verdict(rank), rank.record.result
        return (verdict is not None and verdict.is_skip) or (result is not None and result.stops_peers)

    def _knows_root_cause(self) -> bool:
        """Return whether the root cause of the failure has arrived, or no more results can arrive."""
        all_have_reported = all(rank.record.result or not rank.running for rank in self.ranks)
        return all_have_reported or not all(failure.is_follow_on_error for failure in self.failures())

    def _is_server(self, rank: RankHandle) -> bool:
        return isinstance(self._rules[rank.record.rank].expectation, Stopped)

    def _servers_started(self) -> bool:
        """Return whether no server is still loading or setting up its fixtures."""
        return not any(_is_starting(rank) and self._is_server(rank) for rank in self.ranks)

    def _only_servers_run(self) -> bool:
        """Return whether every rank that is still running is a server that has started.

        A rank that is finalising MPI waits there for all others. It counts as ended if that wait cannot end,
        because a peer has ended without finalising, or is a server.
        """
        working = [rank for rank in self.ranks if rank.running and not self._is_server(rank)]
        if not all(rank.is_finalizing_mpi for rank in working):
            return False
        has_peer_that_never_finalizes = not all(rank.is_finalizing_mpi for rank in self.ranks)
        return (not working or has_peer_that_never_finalizes) and self._servers_started()

    def _stopped_early(self) -> list[RankRecord]:
        """Return the ranks that the harness stopped early. A server counts only if it was cancelled."""
        return [
            rank.record
            for rank in self.ranks
            if rank.record.kind == "stopped"
            and (not self._is_server(rank) or rank.record.stop_reason == "cancel")
        ]


def _has_failed_thread(rank: RankHandle) -> bool:
    return any(unhandled.in_thread for unhandled in rank.unhandled)


def _is_starting(rank: RankHandle) -> bool:
    return rank.running and rank.record.stage in ("load", "setup")


def _is_cleaning_up(rank: RankHandle) -> bool:
    """Return whether the rank has failed or skipped by itself, and is still running its teardown.

    Such a rank is not stopped along with its peers, so that its teardown can finish.
    """
    result = rank.record.result
    return result is not None and result.kind != "returned" and rank.record.stage not in ("load", "exit")
