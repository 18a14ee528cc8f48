"""Whether ranks ended as they should. Pure functions of their histories and expectations."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from .._protocol.messages import Stage
from .._protocol.remote_errors import RemoteError
from .._system.signal_names import SIGKILL, signal_name
from .._util.records import light_dataclass
from .._util.text import first_line
from .errors import PeerLost, PeerRefused
from .expectations import Exits, Expectation, Killed, Raises, Regex, Stopped
from .outcomes import RankRecord

_STAGES: dict[Stage, str] = {
    "load": " while loading",
    "setup": " while setting up fixtures",
    "body": "",
    "teardown": " while tearing down fixtures",
    "exit": " on its way out",
}

# What torch.distributed raises once a peer has died, or has destroyed its process group as it unwinds.
# Anyone's connection can be reset, so the error must also be of torch's own class, or name a line of gloo.
_LOST_CONNECTION = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|Failed to recv, got 0"
)

_LINE_OF_GLOO = re.compile(r"\bgloo[/\\]\S*\.(cc|h):\d+\]")

Finder = Callable[[Regex], bool]


@light_dataclass
class Rule:
    """What one rank is held to."""

    expectation: Expectation | None = None
    body_only: bool = False  # in a rank test, an ending outside the body meets no expectation


@light_dataclass
class Failure:
    record: RankRecord
    expectation: Expectation | None

    @property
    def summary(self) -> str:
        """What follows ``rank 1:``."""
        record = self.record
        if self.expectation is not None and self.is_miss:
            return f"expected {self.expectation}, but it {describe(record)}"
        if record.error and self.is_just_an_exception:
            return first_line(record.error.summary)
        return describe(record).removeprefix("was ")

    @property
    def is_just_an_exception(self) -> bool:
        """Whether a traceback says all there is to say."""
        record = self.record
        return (
            record.kind == "raised" and record.exit_code_matches_result and not (record.fault or self.is_miss)
        )

    @property
    def is_follow_on_error(self) -> bool:
        return self.record.error is not None and _is_follow_on_error(self.record.error)

    @property
    def has_lost_a_peer(self) -> bool:
        return self.is_follow_on_error or (self.record.error is not None and self.record.error.is_a(PeerLost))

    @property
    def is_no_cause(self) -> bool:
        """A server is meant to run on, so a timeout is the doing of another rank."""
        return self.is_follow_on_error or (
            isinstance(self.expectation, Stopped) and self.record.kind == "timed_out"
        )

    @property
    def is_miss(self) -> bool:
        """Whether the news is a missed expectation, and not that the rank never got to meet it."""
        record = self.record
        is_other_failure = (
            record.fault or _has_a_bad_file(record) or record.kind in ("timed_out", "start_failed")
        )
        is_written = record.kind == "stopped" and record.written_error is not None
        return self.expectation is not None and not (is_other_failure or is_written)


def judge(record: RankRecord, rule: Rule, stderr_holds: Finder) -> Failure | None:
    """The failure of a rank, if it is one. A rank that still runs is judged by what it has reported."""
    if record.ended_at is None:
        result = record.result
        if result is None or result.kind not in ("raised", "exited") or record.stop_reason:
            return None
        # Assume the best of its exit, and of the output that is still to come.
        holds = _holds(replace(record, exit_code=result.exit_code), rule, None)
    else:
        holds = _holds(record, rule, stderr_holds)
    return None if holds else Failure(record, rule.expectation)


def _holds(record: RankRecord, rule: Rule, stderr_holds: Finder | None) -> bool:
    kind, result, expectation = record.kind, record.result, rule.expectation
    if record.fault or record.stop_reason == "timeout" or kind == "start_failed":
        return False
    if _has_a_bad_file(record):
        return False
    if kind == "stopped":
        if record.stop_reason is None:
            return False  # someone else sent the harness's request
        if record.written_at < (record.stopped_at or 0):
            return False  # the command had failed, but was slow to exit
        if isinstance(expectation, Stopped):
            return _has_stopped_well(record, expectation)
        # Stopped for another's sake, it had no chance. Left running to the end, it missed its cue.
        return expectation is None or record.stop_reason != "close"
    if expectation is None and record.is_command:
        return record.exit_code == 0
    if expectation is None or (result and result.kind == "skipped"):
        return bool(result and result.success and record.exit_code_matches_result)
    if rule.body_only and record.failed_in != "body":
        return False
    if result and not result.success and not record.exit_code_matches_result:
        return False
    if isinstance(expectation, Raises):
        error = record.error
        return bool(
            error
            and error.is_a(expectation.exception)
            and re.search(expectation.match or "", error.message)
            and record.failed_in == "body"
        )
    if isinstance(expectation, Exits):
        ended_so = kind == "exited" and record.exit_code == expectation.code
    elif isinstance(expectation, Killed):
        # Also true of SIGINT, which Python turns into an exception before it dies of it.
        code = record.exit_code or 0
        ended_so = code < 0 and signal_name(-code) == expectation.signal
    else:
        return False
    if not ended_so or expectation.stderr is None or stderr_holds is None:
        return ended_so
    return stderr_holds(expectation.stderr)


def _is_follow_on_error(error: RemoteError) -> bool:
    """Whether it follows from a peer's failure, and yet may be reported before that."""
    is_of_torch = any(module == "torch.distributed" for module, _ in error.lineage) or (
        error.is_a(RuntimeError) and _LINE_OF_GLOO.search(error.message) is not None
    )
    return error.is_a(PeerRefused) or (is_of_torch and _LOST_CONNECTION.search(error.message) is not None)


def _has_stopped_well(record: RankRecord, expectation: Stopped) -> bool:
    if record.error or (expectation.graceful and record.exit_code == -SIGKILL):
        return False
    # Many programs answer a signal with an error code, so only `graceful` holds a command to account.
    return record.error_code_at_stop is None or (record.is_command and not expectation.graceful)


def _has_a_bad_file(record: RankRecord) -> bool:
    """A signal may cut a command short as it writes."""
    return record.bad_file is not None and (record.exit_code or 0) >= 0


def describe(record: RankRecord) -> str:
    """What happened to a rank that has ended: the rest of a sentence that begins "it"."""
    if not record.is_command or record.fault:
        return _describe(record)
    if record.kind == "start_failed":
        return f"could not start: its prelude {describe_exit(record.exit_code or 0)}"
    if record.kind in ("exited", "killed"):
        ending = describe_exit(record.exit_code or 0)
    else:
        ending = _describe(record).replace(_STAGES["load"], " in its prelude")
    if record.written_message is not None:
        ending += f", with the error: {first_line(record.written_message)}"
    return f"{ending}, and {record.bad_file}" if _has_a_bad_file(record) else ending


def _describe(record: RankRecord) -> str:
    kind = record.kind
    where = " while it waited for its next job" if record.has_died_idle else _STAGES[record.failed_in]
    if record.fault:
        return f"{'could not start' if kind == 'start_failed' else 'was lost'}: {record.fault}"
    if kind == "timed_out" and record.result and not record.has_only_timed_out:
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
        return f"raised {raised}{where}{_way_out(record)}"
    code = record.outcome().exit_code or 0
    if kind == "start_failed":
        return f"could not start: it {describe_exit(code)} before its target had loaded"
    if record.result is None and code == 0:
        return f"{describe_exit(code)}{where or ' before its target had returned'}"
    if record.result and not record.result.success and code != record.result.exit_code:
        where = _STAGES["exit"]
    return f"{describe_exit(code)}{where}{_way_out(record) if code != record.exit_code else ''}"


def _way_out(record: RankRecord) -> str:
    code = record.exit_code
    if record.exit_code_matches_result or code is None:
        return ""
    if record.stop_reason == "timeout":
        return f", and then timed out{_STAGES[record.stopped_in]}"
    if -code in record.signals:
        return ", and then did not exit"
    return f", and then {describe_exit(code)}{_STAGES[record.stage]}"


def describe_exit(code: int) -> str:
    return f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"
