"""The ranks of one launch: when they are stopped, and what their endings add up to."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from .. import _host as host
from .. import _system as system
from .._model.errors import ProcessException
from .._model.expectations import Stopped
from .._model.failure_summary import Account, tell_of_leaks
from .._model.options import Options
from .._model.outcomes import History, StopReason
from .._model.verdicts import Failure, Rule, judge
from .._system.signal_names import signal_name
from .._util.text import name_ranks
from .._util.unpatched import os
from . import interrupts, leaks, output
from .log_dir import Logbook
from .output import Echo
from .rank_handle import Rank
from .stopping import StopRoutine
from .supervisor import Supervisor

__tracebackhide__ = True

T = TypeVar("T")
State = Literal["running", "succeeded", "failed", "cancelled"]

logger = logging.getLogger("pytest_mpharness")

WITHDRAWAL_GRACE = 1.0
_ECHO_PATIENCE = 1.0
_RUN_IN = 0.25  # a server that fails on its first line must not be stopped just before it


class Group:
    def __init__(self, options: Options, rules: Sequence[Rule], echo: Echo) -> None:
        self.id = self.new_id()
        self.options = options
        self.launched_at = system.now()
        self.timeout = options.timeout
        self.launching = True
        self.observed = False  # the user has learnt how it ended, or has cancelled it
        self.logs_stops = True
        self.is_reused = False  # its ranks have had an earlier turn
        self.has_failed_to_start = False
        self.is_ending = False  # it has begun to close, or to time out as a whole
        self.is_excused: Callable[[Rank], bool] = lambda rank: False  # its failure is not the group's
        self.logbook: Logbook | None = None
        self.keeps_alive: dict[int, object] = {}  # what ranks may still need, such as their locks
        self.when_closed: list[Callable[[], object]] = []
        self.when_finished: Callable[[], object] | None = None  # called once, when all ranks have ended
        deadline = self.launched_at + (options.timeout or math.inf)
        self.supervisor = Supervisor(StopRoutine(options.stop_signal, options.kill_after), deadline, echo)
        self.ranks = self.supervisor.ranks
        self._rules = rules
        self._verdicts: dict[Rank, Failure | None] = {}
        self._has_told_of_leaks = False

    @staticmethod
    def new_id() -> str:
        return os.urandom(6).hex()

    @property
    def histories(self) -> list[History]:
        return [rank.history for rank in self.ranks]

    def notes(self, kind: type[T]) -> dict[int, list[T]]:
        """By rank: those that no listener has taken."""
        return {rank.history.rank: [x for x in rank.notes if isinstance(x, kind)] for rank in self.ranks}

    def state(self) -> State:
        self.supervisor.poll()
        if not self.supervisor.all_ended():
            return "running"
        has_leaked = self.options.leaks == "fail" and any(rank.leaks for rank in self.ranks)
        if self.has_failed_to_start or has_leaked or self.failures():
            return "failed"
        return "cancelled" if self._cut_short() else "succeeded"

    def failures(self) -> list[Failure]:
        """So far, in order of time: the first is the root cause."""
        found = filter(None, map(self._verdict, self.ranks))
        return sorted(found, key=lambda failure: (failure.is_no_cause, failure.history.failed_at))

    def has_only_timed_out(self) -> bool:
        """Whether it has failed by a timeout, and by nothing else but what follows from one."""
        causes = [failure.history for failure in self.failures() if not failure.has_lost_a_peer]
        has_thread_failed = any(sent.in_thread for rank in self.ranks for sent in rank.unhandled)
        return (
            bool(causes) and all(history.has_only_timed_out for history in causes) and not has_thread_failed
        )

    def is_decided(self) -> bool:
        """Whether there is nothing more to wait for before the ranks that remain are stopped."""
        return self._only_servers_run() or self._is_failing() or any(map(_frees_peers, self.ranks))

    def settle(self, until: float = math.inf, grace_period: float | None = None) -> bool:
        """Supervise to the end. False, with nothing stopped, if ``until`` comes before the decision."""
        run_until = self.supervisor.run_until
        if not run_until(self.is_decided, until):
            return False
        grace = self.options.grace_period if grace_period is None else grace_period
        reason: StopReason = "finished"
        if any(map(_frees_peers, self.ranks)):
            # The second is for the peers' own code, so a slow start must not use it up.
            run_until(lambda: self._is_failing() or self.all_loaded())
            limit = system.now() + max(grace, WITHDRAWAL_GRACE)
            if not run_until(lambda: self._is_failing() or self._only_servers_run(), limit):
                reason = "withdrawal"
        self._run_in_servers()
        if self._is_failing():
            reason = "failure"
            run_until(self._knows_the_cause, system.now() + _ECHO_PATIENCE)
            run_until(self._only_servers_run, system.now() + grace)
        self._stop(reason, spare=_is_cleaning_up)
        return True

    def close(self, reason: Literal["close", "cancel"] = "close") -> None:
        """Stop what still runs, and kill what the ranks have left."""
        self.is_ending = True
        try:
            if interrupts.in_a_hurry:
                return
            with interrupts.heeding_ctrl_c():
                if reason == "close":
                    self.supervisor.run_until(lambda: self._is_failing() or self._servers_started())
                    self._run_in_servers()
                self._stop("failure" if self._is_failing() else reason)
                leaks.allow_to_end(self.ranks)
        finally:
            self.give_up_files()

    def give_up_files(self) -> None:
        """It kills at once whatever still runs, as after a second Ctrl-C."""
        try:
            self.supervisor.close()
            self._write_log()
        finally:
            while self.when_closed:
                self.when_closed.pop()()

    def time_out(self, timeout: float) -> None:
        """A limit other than its own has passed. Begin to stop it, stacks first."""
        self.is_ending = True
        self.supervisor.attend()
        if late := [rank for rank in self.ranks if rank.running and rank.history.stop_reason is None]:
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
        alike: dict[tuple[str, bool], set[int]] = {}
        for rank in self.ranks:
            while rank.unhandled:
                sent = rank.unhandled.pop(0)
                alike.setdefault((sent.text, sent.in_thread), set()).add(rank.history.rank)
        for (text, in_thread), ranks in alike.items():
            with contextlib.nullcontext() if may_raise else contextlib.suppress(Warning):
                host.current.warn_of_exception(f"{name_ranks(ranks)}: {text}", in_thread=in_thread)

    def _report_leaks(self, may_raise: bool) -> None:
        leaks = {rank.history.rank: rank.leaks for rank in self.ranks if rank.leaks}
        if not leaks or self._has_told_of_leaks or self.options.leaks == "ignore":
            return
        self._has_told_of_leaks = True
        if self.options.leaks == "fail" and may_raise:
            raise self._exception(tell_of_leaks(leaks), self.ranks[min(leaks)].history)
        with contextlib.nullcontext() if may_raise else contextlib.suppress(Warning):
            host.current.warn(tell_of_leaks(leaks))

    def shrink_output(self) -> None:
        for rank in self.ranks:
            if not rank.holds_files:
                rank.stdout.shrink()
                rank.stderr.shrink()

    def is_spent(self) -> bool:
        """Whether closing would find nothing to do."""
        ended = not self.launching and self.supervisor.all_ended()
        return ended and not leaks.suspects(self.ranks)

    def all_loaded(self) -> bool:
        return all(rank.history.stage != "load" or not rank.running for rank in self.ranks)

    def error(self) -> ProcessException | None:
        """Of a group that has ended: its failure, as an exception."""
        if not (failures := self.failures()):
            return None
        last_words = self.ranks[failures[0].history.rank].stderr.tail()
        error = Account(self.histories, failures, self.timeout).exception(last_words, self.log_note())
        error._may_retry = self.has_only_timed_out()
        return error

    def log_note(self) -> str:
        return f"The logs are in {self.logbook.folder}" if self.logbook else ""

    def unobserved_error(self) -> ProcessException | None:
        """Its failure, if nobody has joined, waited for or cancelled it. From now on, somebody has."""
        if self.observed:
            return None
        self.observed = True
        return self.error()

    def log_unobserved_error(self) -> None:
        if error := self.unobserved_error():
            logger.warning("A group that was never joined has failed: %s", error)

    def cancellation(self) -> ProcessException | None:
        if not (stopped := self._cut_short()):
            return None
        message = f"the group was cancelled while {name_ranks(h.rank for h in stopped)} still ran"
        return self._exception(message, stopped[0])

    def _exception(self, message: str, first: History) -> ProcessException:
        error = ProcessException(message, first.rank, first.pid)
        error.outcomes = [history.outcome() for history in self.histories]
        return error

    def _stop(self, reason: StopReason, spare: Callable[[Rank], bool] = lambda rank: False) -> None:
        def stop_and_see() -> bool:
            due = [r for r in self.ranks if r.running and not r.history.stop_reason and not spare(r)]
            for rank in due:
                if reason == "failure" and self.logs_stops and rank.history.report is None:
                    name = signal_name(self.options.stop_signal)
                    logger.warning("Terminating process %d via signal %s", rank.history.pid, name)
            if due:
                self.supervisor.stop(due, reason)
            return self.supervisor.all_ended()

        self.supervisor.run_until(stop_and_see)
        self.keeps_alive.clear()
        self._write_log()
        finished, self.when_finished = self.when_finished, None
        if finished is not None:
            observed = self.observed
            finished()
            self.observed = observed  # a plugin that looks at a failure has not dealt with it

    def _write_log(self) -> None:
        if self.logbook is not None:
            self.logbook.write(self.state(), self.options.start_method, self.ranks)

    def _run_in_servers(self) -> None:
        if started := [r.history.entered_at for r in self.ranks if r.running and self._is_server(r)]:
            self.supervisor.run_until(self._is_failing, max(started) + _RUN_IN)

    def _verdict(self, rank: Rank) -> Failure | None:
        if rank in self._verdicts:
            return self._verdicts[rank]
        if self.is_excused(rank):
            return None
        ended = not rank.running
        stderr_holds = functools.partial(output.holds, rank.stderr)
        verdict = judge(rank.history, self._rules[rank.history.rank], stderr_holds)
        if ended:
            self._verdicts[rank] = verdict
        return verdict

    def _is_failing(self) -> bool:
        return any(map(self._verdict, self.ranks))

    def _knows_the_cause(self) -> bool:
        is_told = all(rank.history.report or not rank.running for rank in self.ranks)
        return is_told or not all(failure.is_an_echo for failure in self.failures())

    def _is_server(self, rank: Rank) -> bool:
        return isinstance(self._rules[rank.history.rank].expectation, Stopped)

    def _servers_started(self) -> bool:
        return not any(map(self._is_server, filter(_is_starting, self.ranks)))

    def _only_servers_run(self) -> bool:
        return all(self._is_server(rank) for rank in self.ranks if rank.running) and self._servers_started()

    def _cut_short(self) -> list[History]:
        """The ranks that were stopped when they should have run to their own end."""
        return [
            rank.history
            for rank in self.ranks
            if rank.history.kind == "stopped"
            and (not self._is_server(rank) or rank.history.stop_reason == "cancel")
        ]


def _is_starting(rank: Rank) -> bool:
    return rank.running and rank.history.stage in ("load", "setup")


def _frees_peers(rank: Rank) -> bool:
    return rank.history.report is not None and rank.history.report.frees_peers


def _is_cleaning_up(rank: Rank) -> bool:
    """A rank that failed or withdrew by itself is no peer to be stopped: its teardown may take its time."""
    report = rank.history.report
    return report is not None and report.kind != "returned" and rank.history.stage not in ("load", "exit")
