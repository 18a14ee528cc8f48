"""The ranks of one launch: when they are stopped, and what their endings add up to."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from .. import _host as host
from .. import _system as system
from .._model.errors import ProcessException
from .._model.expectations import Stopped
from .._model.failure_summary import FailureSummary, describe_leaks
from .._model.options import Options
from .._model.outcomes import RankRecord, StopReason
from .._model.verdicts import Failure, Rule, judge
from .._protocol.messages import Unhandled
from .._system.signal_names import signal_name
from .._util.grouping import ranks_by_key
from .._util.text import name_ranks
from .._util.unpatched import os
from . import interrupts, leaks, output
from .log_dir import LogDirectory
from .output import LiveOutput
from .rank_handle import RankHandle
from .stopping import StopRoutine
from .supervisor import Supervisor

__tracebackhide__ = True

T = TypeVar("T")
State = Literal["running", "succeeded", "failed", "cancelled"]

logger = logging.getLogger("pytest_mpharness")

SKIP_GRACE_PERIOD = 1.0
_ROOT_CAUSE_TIMEOUT = 1.0
_MIN_SERVER_RUN_TIME = 0.25  # a server that fails on its first line must not be stopped just before it


class Group:
    def __init__(
        self,
        options: Options,
        rules: Sequence[Rule],
        live_output: LiveOutput,
        *,
        group_id: str | None,
        idle: dict[int, RankHandle] | None,
        logs_stops: bool,
        announces_end: bool,
        is_reported_elsewhere: Callable[[RankHandle], bool] | None,
    ) -> None:
        """Create a group that has no ranks yet. Only ``launch`` calls this.

        Args:
            group_id: The result of ``new_id``, if the caller has needed it before the launch.
            idle: Persistent ranks that wait for a job. The group takes them from here, and puts them back.
            logs_stops: Whether to log each rank that is stopped because a peer has failed.
            announces_end: Whether to call the hook ``pytest_mp_group_finished`` when all ranks have ended.
            is_reported_elsewhere: Returns true for a rank whose failure must not fail the group.
        """
        self.id = group_id or self.new_id()
        self.options = options
        self.launched_at = system.now()
        self.timeout = options.timeout
        self.is_reused = bool(idle)  # its ranks have run an earlier job
        self.launching = True  # more ranks may be started
        self.observed = False  # the user has learnt how it ended, or has cancelled it
        self.is_ending = False  # it has begun to close, or to time out as a whole
        self.public_handle: Any = None  # its ProcessGroup, which `process_group_of` creates on first use
        self.log_directory: LogDirectory | None = None
        if options.log_dir is not None:
            self.log_directory = LogDirectory(options.log_dir, self.id, host.current.test_id())
        routine = StopRoutine(options.stop_signal, options.kill_after)
        self.supervisor = Supervisor(
            routine, self.launched_at + (options.timeout or math.inf), live_output, idle
        )
        self.ranks = self.supervisor.ranks
        self._rules = list(rules)
        self._logs_stops = logs_stops
        self._must_announce_end = announces_end
        self._is_reported_elsewhere = is_reported_elsewhere
        self._verdicts: dict[RankHandle, Failure | None] = {}
        self._kept_alive: dict[int, object] = {}
        self._when_closed: list[Callable[[], object]] = []
        self._has_failed_to_start = False
        self._has_reported_leaks = False

    @staticmethod
    def new_id() -> str:
        return os.urandom(6).hex()

    @property
    def records(self) -> list[RankRecord]:
        return [rank.record for rank in self.ranks]

    def add_rule(self, rule: Rule) -> None:
        """Add the rule for one more rank."""
        self._rules.append(rule)

    def keep_alive(self, value: object) -> None:
        """Keep a reference to the value until all ranks have ended. A lock that is collected is gone for them too."""
        self._kept_alive[id(value)] = value

    def call_when_closed(self, callback: Callable[[], object]) -> None:
        self._when_closed.append(callback)

    def end_launch(self) -> None:
        """Record that no more ranks will be started."""
        self.launching = False

    def skip_announcement(self) -> None:
        """Do not call the hook for this group, whose launch is about to raise."""
        self._must_announce_end = False

    def abort_launch(self, *, is_failure: bool) -> None:
        """Close a group whose launch has raised. That exception is all that the user needs to hear of it."""
        self._has_failed_to_start = is_failure
        self.skip_announcement()
        try:
            self.cancel()
        finally:
            self.launching = False

    def messages(self, kind: type[T]) -> dict[int, list[T]]:
        """By rank: those that no listener has taken."""
        return {rank.record.rank: [x for x in rank.messages if isinstance(x, kind)] for rank in self.ranks}

    def state(self) -> State:
        self.supervisor.poll()
        if not self.supervisor.all_ended():
            return "running"
        has_leaked = self.options.leaks == "fail" and any(rank.leaks for rank in self.ranks)
        if self._has_failed_to_start or has_leaked or self.failures():
            return "failed"
        return "cancelled" if self._cut_short() else "succeeded"

    def failures(self) -> list[Failure]:
        """So far, in order of time: the first is the root cause."""
        found = filter(None, map(self._verdict, self.ranks))
        return sorted(found, key=lambda failure: (failure.is_no_cause, failure.record.failed_at))

    def has_only_timed_out(self) -> bool:
        """Whether it has failed by a timeout, and by nothing else but what follows from one."""
        causes = [failure.record for failure in self.failures() if not failure.has_lost_a_peer]
        has_thread_failed = any(sent.in_thread for rank in self.ranks for sent in rank.unhandled)
        return bool(causes) and all(record.has_only_timed_out for record in causes) and not has_thread_failed

    def is_decided(self) -> bool:
        """Whether there is nothing more to wait for before the ranks that remain are stopped."""
        return self._only_servers_run() or self._is_failing() or any(map(_frees_peers, self.ranks))

    def run_to_end(self, until: float = math.inf, grace_period: float | None = None) -> bool:
        """Supervise to the end. False, with nothing stopped, if ``until`` comes before the decision."""
        run_until = self.supervisor.run_until
        if not run_until(self.is_decided, until):
            return False
        grace = self.options.grace_period if grace_period is None else grace_period
        reason: StopReason = "finished"
        if any(map(_frees_peers, self.ranks)):
            # The second is for the peers' own code, so a slow start must not use it up.
            run_until(lambda: self._is_failing() or self.all_loaded())
            limit = system.now() + max(grace, SKIP_GRACE_PERIOD)
            if not run_until(lambda: self._is_failing() or self._only_servers_run(), limit):
                reason = "skip"
        self._let_servers_run()
        if self._is_failing():
            reason = "failure"
            run_until(self._knows_the_cause, system.now() + _ROOT_CAUSE_TIMEOUT)
            run_until(self._only_servers_run, system.now() + grace)
        self._stop(reason, spare=_is_cleaning_up)
        return True

    def close(self, reason: Literal["close", "cancel"] = "close") -> None:
        """Stop what still runs, and kill what the ranks have left."""
        self.is_ending = True
        try:
            if interrupts.must_force_kill():
                return
            with interrupts.force_kill_on_ctrl_c():
                if reason == "close":
                    self.supervisor.run_until(lambda: self._is_failing() or self._servers_started())
                    self._let_servers_run()
                self._stop("failure" if self._is_failing() else reason)
                leaks.allow_to_end(self.ranks)
        finally:
            self.kill_and_release()

    def cancel(self) -> None:
        """Close the group, and do not report later that it has failed."""
        self.observed = True
        self.close("cancel")

    def kill_and_release(self) -> None:
        """It kills at once whatever still runs, as after a second Ctrl-C."""
        try:
            self.supervisor.close()
            self._write_log()
        finally:
            while self._when_closed:
                self._when_closed.pop()()

    def time_out(self, timeout: float) -> None:
        """A limit other than its own has passed. Begin to stop it, stacks first."""
        self.is_ending = True
        self.supervisor.service()
        if late := [rank for rank in self.ranks if rank.running and rank.record.stop_reason is None]:
            self.timeout = timeout
            self.supervisor.stop(late, "timeout")

    def report_findings(self, *, may_raise: bool = True) -> None:
        """Report leaked processes, and the exceptions that ranks could not raise.

        Call it after ``close()``; later calls do nothing. Pass ``may_raise=False`` when another failure is
        being reported, so that these do not replace it.
        """
        try:
            self._report_leaks(may_raise)
        except Exception:
            may_raise = False
            raise
        finally:
            self._report_unhandled(may_raise)

    def _report_unhandled(self, may_raise: bool) -> None:
        sent: list[tuple[int, Unhandled]] = []
        for rank in self.ranks:
            while rank.unhandled:
                sent.append((rank.record.rank, rank.unhandled.pop(0)))
        for (text, in_thread), ranks in ranks_by_key(
            (rank, (x.text, x.in_thread)) for rank, x in sent
        ).items():
            with contextlib.nullcontext() if may_raise else contextlib.suppress(Warning):
                host.current.warn_of_exception(f"{name_ranks(ranks)}: {text}", in_thread=in_thread)

    def _report_leaks(self, may_raise: bool) -> None:
        leaks = {rank.record.rank: rank.leaks for rank in self.ranks if rank.leaks}
        if not leaks or self._has_reported_leaks or self.options.leaks == "ignore":
            return
        self._has_reported_leaks = True
        if self.options.leaks == "fail" and may_raise:
            raise self._exception(describe_leaks(leaks), self.ranks[min(leaks)].record)
        with contextlib.nullcontext() if may_raise else contextlib.suppress(Warning):
            host.current.warn(describe_leaks(leaks))

    def shrink_output(self) -> None:
        for rank in self.ranks:
            if not rank.holds_files:
                rank.stdout.shrink()
                rank.stderr.shrink()

    def is_finished(self) -> bool:
        """Whether closing would find nothing to do."""
        ended = not self.launching and self.supervisor.all_ended()
        return ended and not leaks.may_have_leaked(self.ranks)

    def all_loaded(self) -> bool:
        return all(rank.record.stage != "load" or not rank.running for rank in self.ranks)

    def error(self) -> ProcessException | None:
        """Of a group that has ended: its failure, as an exception."""
        if not (failures := self.failures()):
            return None
        stderr_tail = self.ranks[failures[0].record.rank].stderr.tail()
        error = FailureSummary(self.records, failures, self.timeout).exception(stderr_tail, self.log_note())
        error._may_retry = self.has_only_timed_out()
        return error

    def log_note(self) -> str:
        return f"The logs are in {self.log_directory.folder}" if self.log_directory else ""

    def unobserved_error(self) -> ProcessException | None:
        """Its failure, if nobody has joined, waited for or cancelled it. From now on, somebody has."""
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
        if error := self.unobserved_error():
            logger.warning("A group that was never joined has failed: %s", error)

    def cancellation(self) -> ProcessException | None:
        if not (stopped := self._cut_short()):
            return None
        message = f"the group was cancelled while {name_ranks(h.rank for h in stopped)} still ran"
        return self._exception(message, stopped[0])

    def _exception(self, message: str, first: RankRecord) -> ProcessException:
        error = ProcessException(message, first.rank, first.pid)
        error.outcomes = [record.outcome() for record in self.records]
        return error

    def _stop(self, reason: StopReason, spare: Callable[[RankHandle], bool] = lambda rank: False) -> None:
        def stop_and_see() -> bool:
            due = [r for r in self.ranks if r.running and not r.record.stop_reason and not spare(r)]
            for rank in due:
                if reason == "failure" and self._logs_stops and rank.record.result is None:
                    name = signal_name(self.options.stop_signal)
                    logger.warning("Terminating process %d via signal %s", rank.record.pid, name)
            if due:
                self.supervisor.stop(due, reason)
            return self.supervisor.all_ended()

        self.supervisor.run_until(stop_and_see)
        self._kept_alive.clear()
        self._write_log()
        if self._must_announce_end:
            self._must_announce_end = False
            observed = self.observed
            host.current.group_finished(self)
            self.observed = observed  # a plugin that looks at a failure has not dealt with it

    def _write_log(self) -> None:
        if self.log_directory is not None:
            self.log_directory.write(self.state(), self.options.start_method, self.ranks)

    def _let_servers_run(self) -> None:
        if started := [r.record.entered_at for r in self.ranks if r.running and self._is_server(r)]:
            self.supervisor.run_until(self._is_failing, max(started) + _MIN_SERVER_RUN_TIME)

    def _verdict(self, rank: RankHandle) -> Failure | None:
        if rank in self._verdicts:
            return self._verdicts[rank]
        if self._is_reported_elsewhere is not None and self._is_reported_elsewhere(rank):
            return None
        ended = not rank.running
        stderr_holds = functools.partial(output.holds, rank.stderr)
        verdict = judge(rank.record, self._rules[rank.record.rank], stderr_holds)
        if ended:
            self._verdicts[rank] = verdict
        return verdict

    def _is_failing(self) -> bool:
        return any(map(self._verdict, self.ranks))

    def _knows_the_cause(self) -> bool:
        is_told = all(rank.record.result or not rank.running for rank in self.ranks)
        return is_told or not all(failure.is_follow_on_error for failure in self.failures())

    def _is_server(self, rank: RankHandle) -> bool:
        return isinstance(self._rules[rank.record.rank].expectation, Stopped)

    def _servers_started(self) -> bool:
        return not any(map(self._is_server, filter(_is_starting, self.ranks)))

    def _only_servers_run(self) -> bool:
        return all(self._is_server(rank) for rank in self.ranks if rank.running) and self._servers_started()

    def _cut_short(self) -> list[RankRecord]:
        """The ranks that were stopped when they should have run to their own end."""
        return [
            rank.record
            for rank in self.ranks
            if rank.record.kind == "stopped"
            and (not self._is_server(rank) or rank.record.stop_reason == "cancel")
        ]


def _is_starting(rank: RankHandle) -> bool:
    return rank.running and rank.record.stage in ("load", "setup")


def _frees_peers(rank: RankHandle) -> bool:
    return rank.record.result is not None and rank.record.result.frees_peers


def _is_cleaning_up(rank: RankHandle) -> bool:
    """A rank that failed or withdrew by itself is no peer to be stopped: its teardown may take its time."""
    result = rank.record.result
    return result is not None and result.kind != "returned" and rank.record.stage not in ("load", "exit")
