"""Decides whether a rank has ended as it should, and describes in words what happened to it.

``judge`` compares a ``RankRecord`` with the rank's ``Rule``, and returns a ``Failure`` if the rank has broken
the rule. ``describe`` provides the phrases for reports. Both are pure functions, so they can be tested with
made-up records, without any process.

One rank's failure often makes its peers fail too. The properties of ``Failure`` distinguish such consequences
from their cause, so that a report can start with the cause.

Runs in the controller.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace

from .._protocol.messages import Stage
from .._system.signal_names import SIGKILL, describe_exit, signal_name
from .._util.records import light_dataclass
from .._util.text import first_line
from .child_verdicts import ChildProblem
from .errors import PeerLost, PeerRefused
from .expectations import Exits, Expectation, Killed, Raises, Regex, Stopped
from .lost_connections import ABORT_MESSAGE, is_lost_connection
from .outcomes import RankRecord

# A report adds these phrases to say in which stage something happened.
_STAGE_PHRASES: dict[Stage, str] = {
    "load": " while loading",
    "setup": " while setting up fixtures",
    "body": "",
    "teardown": " while tearing down fixtures",
    "exit": " on its way out",
}

# A function of this type returns whether a regular expression matches anywhere in a rank's stderr.
StderrMatcher = Callable[[Regex], bool]


@light_dataclass
class Rule:
    """Says how one rank must end.

    Attributes:
        expectation: The rank's expectation. None means that the rank must succeed.
        body_only: Whether an exit or a death meets the expectation only if it happens in the test's body, and
            not in a fixture, for example. Rank tests set this.
    """

    expectation: Expectation | None = None
    body_only: bool = False


@light_dataclass
class Failure:
    """The verdict on a rank that has not ended as it should. It holds what a report needs to explain that."""

    record: RankRecord
    expectation: Expectation | None
    child: ChildProblem | None = None  # This is set if the rank has failed only because of this child.
    has_aborted_for_a_peer: bool = False  # Its stderr says that it has aborted because a peer had gone.

    @property
    def failed_at(self) -> float:
        return self.record.failed_at if self.child is None else self.child.child.failed_at

    @property
    def summary(self) -> str:
        """The one-line description that follows ``rank 1:`` in a report, such as ``killed by SIGSEGV``."""
        record = self.record
        if self.child is not None:
            return self.child.line
        if self.expectation is not None and self.is_unmet_expectation:
            return f"expected {self.expectation}, but it {describe(record)}"
        if record.error and self.is_explained_by_traceback:
            return first_line(record.error.summary)
        return describe(record).removeprefix("was ")

    @property
    def is_explained_by_traceback(self) -> bool:
        """Whether the rank's traceback explains the failure completely.

        It does not if the rank then crashed, hung or was lost, or if it was expected to end in another way.
        """
        record = self.record
        return (
            record.kind == "raised"
            and record.exit_code_matches_result
            and not (record.fault or self.is_unmet_expectation)
        )

    @property
    def is_skip(self) -> bool:
        """Whether the only failure is that the rank's launched function has raised a skip exception."""
        record = self.record
        has_raised_skip = record.error is not None and record.has_skipped
        # An interpreter that is slow to exit is stopped along with the rank's peers.
        was_stopped = record.stop_reason == "skip" and record.was_killed_by_harness
        has_ended_cleanly = record.ended_at is None or record.exit_code_matches_result or was_stopped
        return has_raised_skip and has_ended_cleanly and record.failed_child is None

    @property
    def has_lost_a_connection(self) -> bool:
        """Whether PyTorch or JAX has made the rank fail, because its connection to a peer had ended."""
        error = self.record.error
        return self.has_aborted_for_a_peer or (error is not None and is_lost_connection(error))

    @property
    def is_follow_on_error(self) -> bool:
        """Whether the rank's exception results from a peer's failure, which may not have been reported yet.

        A group that has only such errors waits a moment for the failure that caused them.
        """
        error = self.record.error
        return self.has_lost_a_connection or (error is not None and error.is_a(PeerRefused))

    @property
    def has_lost_a_peer(self) -> bool:
        """Whether the rank's exception is a follow-on error or ``PeerLost``.

        ``PeerLost`` is not a follow-on error itself. The controller sends it only after it has learnt what
        happened to the peer, so it never arrives before its cause.
        """
        return self.is_follow_on_error or (self.record.error is not None and self.record.error.is_a(PeerLost))

    @property
    def is_secondary(self) -> bool:
        """Whether this failure is only a consequence of what another rank did, and so is not the root cause.

        A group lists such failures last, even if they came first. There are two kinds:

        - a follow-on error;
        - the timeout of a rank with the expectation ``Stopped``. That rank is meant to run until the others
          have ended, so the rank to blame is one that did not end in time.
        """
        return self.is_follow_on_error or (
            isinstance(self.expectation, Stopped) and self.record.kind == "timed_out"
        )

    @property
    def is_unmet_expectation(self) -> bool:
        """Whether to report this failure as an unmet expectation: "expected ..., but it ...".

        ``join`` raises ``ExpectationFailed`` for such a failure. This is false if the rank has no
        expectation. It is also false if a different problem kept the rank from meeting its expectation,
        because the report must then show that problem:

        - the rank could not start, timed out or was lost;
        - a command wrote an invalid result file or error file;
        - a command wrote an error, and was stopped before it exited.
        """
        record = self.record
        is_other_failure = (
            record.fault or _has_file_problem(record) or record.kind in ("timed_out", "start_failed")
        )
        was_stopped_with_error_file = record.kind == "stopped" and record.written_error is not None
        return self.expectation is not None and not (is_other_failure or was_stopped_with_error_file)


def judge(record: RankRecord, rule: Rule, stderr_matches: StderrMatcher) -> Failure | None:
    """Return the rank's failure, or None if it has not failed.

    A rank that is still running is judged by the result that it has reported. The group can therefore react
    to a failure before the rank has finished its teardown and exited.
    """
    if record.stop_reason == "child":
        return Failure(record, None, record.failed_child)
    if record.ended_at is None:
        result = record.result
        if result is None or result.kind not in ("raised", "exited") or record.stop_reason:
            return None
        # Assume that the rank will exit with the code that it has announced, and that its stderr will match.
        # It is judged again when it has ended.
        is_met = _meets_rule(replace(record, exit_code=result.exit_code), rule, None)
    else:
        is_met = _meets_rule(record, rule, stderr_matches)
    if not is_met and not _is_due_to_injected_fault(record):
        has_aborted = record.exit_code == -signal.SIGABRT and record.error is None
        return Failure(
            record, rule.expectation, has_aborted_for_a_peer=has_aborted and stderr_matches(ABORT_MESSAGE)
        )
    child = record.failed_child
    if child is None or (record.injected_fault and not child.child.is_assertion):
        return None
    return Failure(record, None, child)


def root_cause_first(failures: Sequence[Failure]) -> list[Failure]:
    """Sort failures by time, but put skips last, and so too the failures that only follow from another.

    If one rank has hung before the end of its body, the ranks that have hung after theirs also come last. A
    teardown or an exit often waits for all peers, as ``MPI_Finalize`` does.
    """
    timed_out = [
        each.record for each in failures if each.record.kind == "timed_out" and not each.is_secondary
    ]
    after_body = {record.rank for record in timed_out if record.failed_in in ("teardown", "exit")}
    waiting = after_body if len(after_body) < len(timed_out) else set()
    return sorted(
        failures,
        key=lambda each: (each.is_secondary or each.record.rank in waiting, each.is_skip, each.failed_at),
    )


def _is_due_to_injected_fault(record: RankRecord) -> bool:
    """Return whether a search has killed the rank or filled its disk, and it has ended accordingly."""
    result = record.result
    if record.injected_fault is None or (record.error is not None and record.error.is_assertion):
        return False
    if record.injected_fault == "kill":
        return record.exit_code == -SIGKILL and (result is None or result.success)
    has_raised = (
        result is not None and result.kind in ("raised", "exited") and record.stop_reason != "timeout"
    )
    return has_raised and (record.ended_at is None or record.exit_code_matches_result)


def _meets_rule(record: RankRecord, rule: Rule, stderr_matches: StderrMatcher | None) -> bool:
    """Return whether the rank has ended as its rule requires. Without a matcher, stderr is not checked."""
    kind, result, expectation = record.kind, record.result, rule.expectation
    if record.fault or record.stop_reason == "timeout" or kind == "start_failed":
        return False
    if _has_file_problem(record):
        return False
    if kind == "stopped":
        if record.stop_reason is None:
            return False  # Something other than the harness has sent the signal of the stop request.
        if record.written_at < (record.stopped_at or 0):
            return False  # The command had written an error before the stop, and was just slow to exit.
        if isinstance(expectation, Stopped):
            return _has_stopped_cleanly(record, expectation)
        # A rank that was stopped early, for example after a peer's failure, had no chance to meet its
        # expectation, so it does not fail. One that still ran when the group closed did have the chance.
        return expectation is None or record.stop_reason != "close"
    if expectation is None and record.is_command:
        return record.exit_code == 0
    if expectation is None or (result and result.kind == "skipped"):
        # The rank must report success and then exit cleanly. A skip excuses it from its expectation.
        return bool(result and result.success and record.exit_code_matches_result)
    if rule.body_only and record.failed_in != "body":
        return False
    if result and not result.success and not record.exit_code_matches_result:
        return False  # The rank crashed or hung after it had reported a failure.
    if isinstance(expectation, Raises):
        error = record.error
        return bool(
            error
            and error.is_a(expectation.exception)
            and re.search(expectation.match or "", error.message)
            and record.failed_in == "body"
        )
    if isinstance(expectation, Exits):
        ended_as_expected = kind == "exited" and record.exit_code == expectation.code
    elif isinstance(expectation, Killed):
        # This checks the exit code and not `kind`, because of SIGINT. Python turns that signal into an
        # exception before it dies of it, so the rank's kind is "raised".
        code = record.exit_code or 0
        ended_as_expected = code < 0 and signal_name(-code) == expectation.signal
    else:
        return False  # The expectation is `Stopped`, but the rank has ended by itself.
    if not ended_as_expected or expectation.stderr is None or stderr_matches is None:
        return ended_as_expected
    return stderr_matches(expectation.stderr)


def follows_from_skip(failure: Failure, records: Sequence[RankRecord]) -> bool:
    """Return whether the rank has crashed only because one of ``records`` has skipped the test.

    Native libraries abort when a peer disappears. So a crash is put down to the skip in three cases:

    - its message says that a peer has gone;
    - the harness had begun to stop ranks because of the skip;
    - it is an abort that came after a skipping rank's exit, in a body that had begun before that rank's skip.
    """
    record = failure.record
    skipped = [other for other in records if other.has_skipped]
    if not skipped or record.kind != "killed" or record.fault or record.error or record.failed_child:
        return False
    if failure.has_aborted_for_a_peer:
        return True
    if any(other.stop_reason == "skip" and (other.stopped_at or 0) < record.failed_at for other in records):
        return True
    if record.exit_code != -signal.SIGABRT or record.stage != "body":
        return False
    return any(
        other.result and record.entered_at < other.result.at and other.first_sign_at < record.failed_at
        for other in skipped
        if other.first_sign_at is not None and other.ended_at is not None
    )


def _has_stopped_cleanly(record: RankRecord, expectation: Stopped) -> bool:
    """Return whether a rank with the expectation ``Stopped`` has ended cleanly when it was stopped."""
    if record.error or (expectation.graceful and record.exit_code == -SIGKILL):
        return False
    # Many programs exit with an error code after a signal, so a command's code counts only with `graceful`.
    return record.error_code_at_stop is None or (record.is_command and not expectation.graceful)


def _has_file_problem(record: RankRecord) -> bool:
    """Return whether a command has failed by writing an invalid result file or error file.

    The file does not count if a signal killed the command, which may have been in the middle of writing it.
    """
    return record.file_problem is not None and (record.exit_code or 0) >= 0


def describe(record: RankRecord) -> str:
    """Return what happened to a rank that has ended, as the rest of a sentence that begins with "it".

    Examples are "timed out" and "was killed by SIGSEGV while loading".
    """
    if not record.is_command or record.fault:
        return _describe_ending(record)
    if record.kind == "start_failed":
        return f"could not start: its prelude {describe_exit(record.exit_code or 0)}"
    if record.kind in ("exited", "killed"):
        ending = describe_exit(record.exit_code or 0)
    else:
        ending = _describe_ending(record).replace(_STAGE_PHRASES["load"], " in its prelude")
    if record.written_message is not None:
        ending += f", with the error: {first_line(record.written_message)}"
    return f"{ending}, and {record.file_problem}" if _has_file_problem(record) else ending


def _describe_ending(record: RankRecord) -> str:
    """Return the phrase for ``describe``, without the details that only a command has."""
    kind = record.kind
    where = " while it waited for its next job" if record.has_died_idle else _STAGE_PHRASES[record.failed_in]
    if record.is_in_wrong_mpi_world:
        return f"was in the wrong MPI world: {record.fault}"
    if record.fault:
        return f"{'could not start' if kind == 'start_failed' else 'was lost'}: {record.fault}"
    if kind == "timed_out" and record.stuck_because:
        return f"was stopped by the search: {record.stuck_because.reason}"
    if kind == "timed_out" and record.result and not record.has_only_timed_out:
        # The rank had called `sys.exit` before the timeout, but its process did not end.
        return f"{describe_exit(record.result.exit_code)}, and then timed out{where}"
    if kind == "timed_out":
        return f"timed out{where}"
    if kind == "returned":
        return "returned"
    if kind == "stopped" and record.error:
        return f"raised {first_line(record.error.summary)} as it was stopped"
    if kind == "stopped" and record.error_code_at_stop is not None:
        return f"{describe_exit(record.error_code_at_stop)} as it was stopped"
    if kind == "stopped":
        forced = record.exit_code == -SIGKILL
        return f"was stopped by the harness{', and needed SIGKILL' if forced else ''}"
    if record.error:
        raised = first_line(record.error.summary)
        if kind == "start_failed":
            return f"could not start: {raised}"
        return f"raised {raised}{where}{_describe_aftermath(record)}"
    code = record.outcome().exit_code or 0
    if kind == "start_failed":
        return f"could not start: it {describe_exit(code)} before its target had loaded"
    if record.result is None and code == 0:
        return f"{describe_exit(code)}{where or ' before its target had returned'}"
    if record.result and not record.result.success and code != record.result.exit_code:
        # The rank had reported another code, so this one comes from a crash while it was exiting.
        where = _STAGE_PHRASES["exit"]
    # The two codes differ if the rank called `sys.exit`, and then hung until the harness killed it.
    aftermath = _describe_aftermath(record) if code != record.exit_code else ""
    return f"{describe_exit(code)}{where}{aftermath}"


def _describe_aftermath(record: RankRecord) -> str:
    """Return a clause such as ", and then did not exit" if the rank did not exit as its result announced."""
    code = record.exit_code
    if record.exit_code_matches_result or code is None:
        return ""
    if record.stop_reason == "timeout":
        return f", and then timed out{_STAGE_PHRASES[record.stopped_in]}"
    if record.was_killed_by_harness:
        return ", and then did not exit"
    return f", and then {describe_exit(code)}{_STAGE_PHRASES[record.stage]}"
