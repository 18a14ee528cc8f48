"""Describes the failures of a group, both as text for reports and as the exception that ``join`` raises.

Many ranks often fail in the same way. ``FailureSummary`` merges such failures, so that a report shows each
distinct one once, starting with the root cause. The text is built from three kinds of part:

- the *headline* covers the whole group: ``rank 1 of 3 failed first; ranks 0, 2 were stopped``;
- a *line* names one failure: ``rank 1: killed by SIGSEGV``;
- the *evidence* of a failure is its traceback, its stacks or the error that a command has written.

Runs in the controller.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence

from .._system.signal_names import signal_name
from .._util.grouping import group_by, ranks_by_key
from .._util.records import light_dataclass
from .._util.text import first_line, name_ranks, name_with_role
from .child_verdicts import STOP_AFTER, ChildProblem, describe_problems, first_failure, problem_texts
from .errors import (
    Details,
    ExpectationFailed,
    ProcessException,
    ProcessExitedException,
    ProcessRaisedException,
    ProcessStartException,
    ProcessTimeoutException,
)
from .outcomes import RankRecord
from .process_snapshots import format_tree
from .verdicts import Failure

# A message lists at most this many leaked processes.
_MAX_LISTED_LEAKS = 20
_MAX_LISTED_HOSTS = 4
# In formatted stacks, the first match is the function of torch.distributed that the user's code has called.
_TORCH_CALL = re.compile(r'distributed_c10d\.py", line \d+, in (\w+)')


@light_dataclass
class SimilarFailures:
    """The ranks that have failed in the same way, and the first of their failures, which represents all."""

    ranks: list[int]
    first: Failure
    name: str  # a phrase that names the ranks, such as "ranks 1-3 (client)" or "rank 1 (on node2)"

    @property
    def title(self) -> str:
        """The title of the section that shows these failures after the first one of a report."""
        return f"{self.name} {'timed out' if self.first.record.kind == 'timed_out' else 'failed later'}"


def name_records(records: Sequence[RankRecord]) -> str:
    """Return a phrase that names the ranks, with the role of the first or with their hosts."""
    if records[0].role:
        return name_with_role((record.rank for record in records), records[0].role)
    return name_with_hosts(records)


def name_with_hosts(records: Sequence[RankRecord]) -> str:
    """Return a phrase that names the ranks, with their hosts if a launcher has started them."""
    hosts = sorted({record.host for record in records if record.host})
    if len(hosts) > _MAX_LISTED_HOSTS:
        hosts[_MAX_LISTED_HOSTS:] = [f"and {len(hosts) - _MAX_LISTED_HOSTS} more hosts"]
    name = name_ranks(record.rank for record in records)
    return f"{name} (on {', '.join(hosts)})" if hosts else name


def _similarity_key(failure: Failure) -> Hashable:
    """Return a key that is equal for failures which a report can show as one."""
    record = failure.record
    return (
        failure.summary,
        record.role,
        record.written_message,
        record.error and record.error.traceback,
        record.stacks,
        record.waits_in,
        record.stuck_because,
        tuple(process.appearance for process in record.processes),
        tuple(problem.evidence for problem in record.child_problems),
    )


class FailureSummary:
    """Builds the text and the exception for the failures of one group.

    Attributes:
        similar_failures: The distinct failures, in the order in which they were given. A report leads with
            the first of them.
    """

    def __init__(self, records: Sequence[RankRecord], failures: Sequence[Failure], timeout: float | None):
        """Merge the failures that are similar.

        Args:
            records: The records of all ranks, including those that have not failed.
            failures: The failures in order of time, with the root cause first. If there are none, only
                ``similar_failures`` may be used.
            timeout: The time limit to quote if a rank has timed out, in seconds.
        """
        self._records = records
        self._timeout = timeout
        self._has_root_cause = not all(failure.has_lost_a_connection for failure in failures)
        groups = group_by(failures, lambda each: "folded" if self.is_folded(each) else _similarity_key(each))
        self.similar_failures = [
            SimilarFailures(
                [each.record.rank for each in group], group[0], name_records([each.record for each in group])
            )
            for group in groups.values()
        ]

    def is_folded(self, failure: Failure) -> bool:
        """Return whether the failure is a lost connection with a known cause, and so gets only one line."""
        return self._has_root_cause and failure.has_lost_a_connection and not failure.record.child_problems

    def headline(self) -> str:
        """Return one line about the whole group: ``rank 1 of 3 failed first; ranks 0, 2 were stopped``."""
        lead, *rest = self.similar_failures
        size = len(self._records)
        later = {rank for similar in rest for rank in similar.ranks}
        if lead.first.record.kind == "timed_out":
            # Name all ranks that timed out together, even though their stacks may differ.
            timed_out = [record for record in self._records if record.kind == "timed_out"]
            later.difference_update(record.rank for record in timed_out)
            late = f"{name_with_hosts(timed_out)} of {size} did not end"
            stuck_because = lead.first.record.stuck_because
            if stuck_because:
                parts = [f"{late}: {stuck_because.reason}"]
            else:
                parts = [f"{late} within the timeout of {self._timeout:g} s{self._different_torch_calls()}"]
            # A pool waits forever for the task of a worker that has died, so such a child is a likely cause.
            ended_children = describe_problems(lead.first.record.child_problems)
            parts += [f"before that, {line}" for line, _ in ended_children[:1]]
        elif len(lead.ranks) > 1:
            parts = [f"{lead.name} of {size} failed alike, rank {lead.ranks[0]} first"]
        else:
            parts = [f"{lead.name} of {size} failed{' first' if size > 1 else ''}"]
        if later:
            parts.append(f"{name_ranks(later)} failed later")
        failed = {rank for similar in self.similar_failures for rank in similar.ranks}
        stopped = [
            record.rank for record in self._records if record.kind == "stopped" and record.rank not in failed
        ]
        if stopped:
            parts.append(f"{name_ranks(stopped)} {'were' if len(stopped) > 1 else 'was'} stopped")
        cut_short = [record.rank for record in self._records if record.stop_reason == "teardown"]
        if cut_short:
            parts.append(f"the teardown of {name_ranks(cut_short)} was cut short")
        full_folders = [record.full_disk_folder for record in self._records if record.full_disk_folder]
        if full_folders:
            parts.append(f"the disk is full in {full_folders[0]}, where output goes: free it, or set TMPDIR")
        return "; ".join(parts)

    def line(self, similar: SimilarFailures) -> str:
        """Return one line that names the ranks and their failure: ``rank 1: killed by SIGSEGV``."""
        summary = similar.first.summary
        stuck_because = similar.first.record.stuck_because
        if similar.first.record.kind == "timed_out" and stuck_because:
            return f"{stuck_because.reason}: {similar.name} {stuck_because.activity}"
        if similar.first.record.kind == "timed_out":
            summary = summary.replace("timed out", f"timed out after {self._timeout:g} s", 1)
            collective = similar.first.record.waits_in
            if collective:
                summary += f" in {collective}"
                missing = [record.rank for record in self._records if not record.waits_in]
                if missing:
                    summary += f", waiting for {name_ranks(missing)}"
            elif similar is self.similar_failures[0]:
                summary += self._different_torch_calls()
        if self.is_folded(similar.first):
            summary = f"lost the connection to a peer: {summary}"
        return f"{similar.name}: {summary}"

    def _different_torch_calls(self) -> str:
        """Return a clause that names the collectives in which ranks have timed out, if those differ."""
        calls = []
        for record in self._records:
            call = _TORCH_CALL.search(record.stacks)
            if call and record.kind == "timed_out":
                calls.append((record.rank, call[1]))
        ranks_by_call = ranks_by_key(calls)
        if len(ranks_by_call) < 2:
            return ""
        places = ", ".join(f"{name_ranks(ranks)} in {call}" for call, ranks in ranks_by_call.items())
        return f", in different torch collectives: {places}"

    def evidence(self, similar: SimilarFailures) -> str:
        """Return the stacks of a crash or a timeout, the traceback, and a command's error, if any exist."""
        if self.is_folded(similar.first):
            return ""
        record = similar.first.record
        parts = []
        child_texts = problem_texts(record.child_problems)
        if similar.first.child is not None:
            # The failure's line has already named the first child.
            _, child_evidence = describe_problems(record.child_problems)[0]
            parts += [child_evidence, *child_texts[1:]]
            child_texts = []
            if record.stop_reason == "child":
                parts.append(f"The harness stopped {similar.name} {STOP_AFTER:g} s after that failure.")
        has_own_section = record.stop_reason == "teardown"  # See `describe_stopped_teardown`.
        if record.stacks and not has_own_section:
            parts.append(f"Python stack of {similar.name} (most recent call last):\n{record.stacks}")
        elif record.kind == "timed_out" and record.pid is not None and not record.is_command:
            parts.append(f"There is no Python stack of {similar.name} outside the harness.")
        if not has_own_section:
            parts.append(describe_processes(record))
        if similar is self.similar_failures[0]:
            parts.append(record.stack_advice)
            if record.launcher_report and (record.fault or record.kind == "start_failed"):
                parts.append(record.launcher_report())
        if record.error:
            parts.append(record.error.traceback)
        # The failure's line already shows a command's error if that is a single short line.
        message = record.written_message
        if message is not None and message != first_line(message):
            parts.append(message)
        return _paragraphs(*parts, *child_texts)

    def text(self, similar: SimilarFailures) -> str:
        """Return the failure's line, followed by its evidence."""
        return _paragraphs(self.line(similar), self.evidence(similar))

    def exception(
        self, stderr_tail: str = "", log_note: str = "", *, alone: bool = False
    ) -> ProcessException:
        """Return the exception for the group's failure. The first failure decides its class.

        Args:
            stderr_tail: The end of the first failed rank's stderr. It is shown if that rank left no
                traceback.
            log_note: A sentence that says where the logs are.
            alone: Whether to leave out the headline, because the failure does not concern the other ranks.
                That is so for a worker of an executor.
        """
        lead, *rest = self.similar_failures
        record = lead.first.record
        outcomes = [each.outcome() for each in self._records]
        outcome = record.outcome()
        headline = _paragraphs("" if alone else self.headline(), log_note)
        later = [self.text(similar) for similar in rest]
        stderr = ""
        if stderr_tail and not record.error:
            stderr = f"The stderr of rank {record.rank} ends:\n{stderr_tail}"
        full_text = _paragraphs(self.line(lead), headline, self.evidence(lead), stderr, *later)

        error: ProcessException
        if lead.first.child is not None:
            error = _exception_for_child(lead.first.child, full_text, record.rank)
        elif outcome.kind == "timed_out":
            error = ProcessTimeoutException(full_text, record.rank, record.pid)
        elif outcome.kind == "start_failed":
            error = ProcessStartException(full_text, record.rank, record.pid)
        elif lead.first.is_unmet_expectation:
            error = ExpectationFailed(full_text, record.rank, record.pid)
        elif (
            record.fault
            or outcome.exit_code is None
            or (record.is_command and (outcome.kind == "stopped" or not outcome.exit_code))
        ):
            # The exit code does not explain this failure. For example, the harness has lost the rank, or a
            # command has written an error and then been stopped.
            error = ProcessException(full_text, record.rank, record.pid)
        elif outcome.kind == "raised":
            # Users' code matches the end of this message, so the other ranks' failures go in the cause.
            intro = f"process {record.rank} terminated with this error:"
            message = _paragraphs(self.line(lead), headline, f"{intro}\n{self.evidence(lead)}")
            error = ProcessRaisedException(message, record.rank, record.pid)
            error.exception = outcome.exception
            if later:
                error.__cause__ = Details(_paragraphs("these ranks failed later", *later))
        else:
            # For a Python rank, the message is just this documented sentence. The rest goes in the cause.
            how = f"signal {outcome.signal_name}" if outcome.signal_name else f"exit code {outcome.exit_code}"
            message = f"process {record.rank} terminated with {how}"
            if record.is_command:
                message += f"\n\n{full_text}"
            error = ProcessExitedException(
                message, record.rank, record.pid, outcome.exit_code, outcome.signal_name
            )
            error.__cause__ = None if record.is_command else Details(full_text)
        error.outcomes = outcomes
        return error


def describe_processes(record: RankRecord) -> str:
    """Return the tree of a stuck rank's processes, or "" if it would only say that the rank exists."""
    is_informative = any(
        process.pid != record.pid
        or process.state
        or process.stack
        or process.native_stack
        or process.children
        for process in record.processes
    )
    return f"Processes of rank {record.rank}:\n{format_tree(record.processes)}" if is_informative else ""


def describe_stopped_teardown(record: RankRecord) -> str:
    """Return why the harness has stopped the rank's teardown, and where that teardown was."""
    reason = (
        f"The teardown of rank {record.rank} was still running long after another rank had been stopped or "
        "had died, so the harness stopped it too. If it is only slow, raise kill_after."
    )
    return _paragraphs(reason, record.stacks)


def group_exception(message: str, first: RankRecord, records: Sequence[RankRecord]) -> ProcessException:
    """Return an exception that points to the rank ``first``, and carries the outcomes of all ranks."""
    error = ProcessException(message, first.rank, first.pid)
    error.outcomes = [record.outcome() for record in records]
    return error


def child_exception(problems: Sequence[ChildProblem], message: str = "") -> ProcessException:
    """Return the exception for the children of an ``mp_context``, of which at least one has failed.

    By default, the message describes all the problems.
    """
    failure = first_failure(problems)
    assert failure is not None
    return _exception_for_child(failure, message or _paragraphs(*problem_texts(problems)), 0)


def _exception_for_child(problem: ChildProblem, message: str, rank: int) -> ProcessException:
    child = problem.child
    if child.error is None:
        code = child.exit_code or 0
        return ProcessExitedException(
            message, rank, child.pid, code, signal_name(-code) if code < 0 else None
        )
    error = ProcessRaisedException(message, rank, child.pid)
    error.exception = child.error.rebuild()
    return error


def describe_leaks(leaks: Mapping[int, Sequence[str]], records: Sequence[RankRecord]) -> str:
    """Return the message about leaked processes. ``leaks`` maps each rank to descriptions of its leaks."""
    lines = [f"  rank {rank}: {name}" for rank, names in leaks.items() for name in names]
    count = f"{len(lines)} processes" if len(lines) > 1 else "a process"
    if len(lines) > _MAX_LISTED_LEAKS:
        lines[_MAX_LISTED_LEAKS:] = [f"  and {len(lines) - _MAX_LISTED_LEAKS} more"]
    advice = 'End each and wait for it in its rank or, if that is intended, set leaks="ignore".'
    ranks = name_with_hosts([records[rank] for rank in leaks])
    return "\n".join([f"{ranks} leaked {count}, which the harness has killed:", *lines, advice])


def _paragraphs(*texts: str) -> str:
    """Join the texts that are not empty, with a blank line between each two."""
    return "\n\n".join(filter(None, texts))
