"""Whether ranks ended as they should. Pure functions of their histories and expectations."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from .._protocol.messages import Stage
from .._protocol.remote_errors import RemoteError
from .._system.signal_names import SIGKILL, signal_name
from .._util.records import record
from .._util.text import first_line
from .errors import PeerLost, PeerRefused
from .expectations import Exits, Expectation, Killed, Raises, Regex, Stopped
from .outcomes import History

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


@record
class Rule:
    """What one rank is held to."""

    expectation: Expectation | None = None
    body_only: bool = False  # in a rank test, an ending outside the body meets no expectation


@record
class Failure:
    history: History
    expectation: Expectation | None

    @property
    def summary(self) -> str:
        """What follows ``rank 1:``."""
        history = self.history
        if self.expectation is not None and self.is_miss:
            return f"expected {self.expectation}, but it {describe(history)}"
        if history.error and self.is_just_an_exception:
            return first_line(history.error.summary)
        return describe(history).removeprefix("was ")

    @property
    def is_just_an_exception(self) -> bool:
        """Whether a traceback says all there is to say."""
        history = self.history
        return history.kind == "raised" and history.kept_its_word and not (history.fault or self.is_miss)

    @property
    def is_an_echo(self) -> bool:
        return self.history.error is not None and _is_an_echo(self.history.error)

    @property
    def has_lost_a_peer(self) -> bool:
        return self.is_an_echo or (self.history.error is not None and self.history.error.is_a(PeerLost))

    @property
    def is_no_cause(self) -> bool:
        """A server is meant to run on, so a timeout is the doing of another rank."""
        return self.is_an_echo or (isinstance(self.expectation, Stopped) and self.history.kind == "timed_out")

    @property
    def is_miss(self) -> bool:
        """Whether the news is a missed expectation, and not that the rank never got to meet it."""
        history = self.history
        trouble = history.fault or _has_a_bad_file(history) or history.kind in ("timed_out", "start_failed")
        is_written = history.kind == "stopped" and history.written_error is not None
        return self.expectation is not None and not (trouble or is_written)


def judge(history: History, rule: Rule, stderr_holds: Finder) -> Failure | None:
    """The failure of a rank, if it is one. A rank that still runs is judged by what it has reported."""
    if history.ended_at is None:
        report = history.report
        if report is None or report.kind not in ("raised", "exited") or history.stop_reason:
            return None
        # Assume the best of its exit, and of the output that is still to come.
        holds = _holds(replace(history, exit_code=report.exit_code), rule, None)
    else:
        holds = _holds(history, rule, stderr_holds)
    return None if holds else Failure(history, rule.expectation)


def _holds(history: History, rule: Rule, stderr_holds: Finder | None) -> bool:
    kind, report, expectation = history.kind, history.report, rule.expectation
    if history.fault or history.stop_reason == "timeout" or kind == "start_failed":
        return False
    if _has_a_bad_file(history):
        return False
    if kind == "stopped":
        if history.stop_reason is None:
            return False  # someone else sent the harness's request
        if history.written_at < (history.stopped_at or 0):
            return False  # the command had failed, but was slow to exit
        if isinstance(expectation, Stopped):
            return _has_stopped_well(history, expectation)
        # Stopped for another's sake, it had no chance. Left running to the end, it missed its cue.
        return expectation is None or history.stop_reason != "close"
    if expectation is None and history.is_command:
        return history.exit_code == 0
    if expectation is None or (report and report.kind == "withdrew"):
        return bool(report and report.success and history.kept_its_word)
    if rule.body_only and history.failed_in != "body":
        return False
    if report and not report.success and not history.kept_its_word:
        return False
    if isinstance(expectation, Raises):
        error = history.error
        return bool(
            error
            and error.is_a(expectation.exception)
            and re.search(expectation.match or "", error.message)
            and history.failed_in == "body"
        )
    if isinstance(expectation, Exits):
        ended_so = kind == "exited" and history.exit_code == expectation.code
    elif isinstance(expectation, Killed):
        # Also true of SIGINT, which Python turns into an exception before it dies of it.
        code = history.exit_code or 0
        ended_so = code < 0 and signal_name(-code) == expectation.signal
    else:
        return False
    if not ended_so or expectation.stderr is None or stderr_holds is None:
        return ended_so
    return stderr_holds(expectation.stderr)


def _is_an_echo(error: RemoteError) -> bool:
    """Whether it follows from a peer's failure, and yet may be reported before that."""
    is_of_torch = any(module == "torch.distributed" for module, _ in error.lineage) or (
        error.is_a(RuntimeError) and _LINE_OF_GLOO.search(error.message) is not None
    )
    return error.is_a(PeerRefused) or (is_of_torch and _LOST_CONNECTION.search(error.message) is not None)


def _has_stopped_well(history: History, expectation: Stopped) -> bool:
    if history.error or (expectation.graceful and history.exit_code == -SIGKILL):
        return False
    # Many programs answer a signal with an error code, so only `graceful` holds a command to account.
    return history.error_code_at_stop is None or (history.is_command and not expectation.graceful)


def _has_a_bad_file(history: History) -> bool:
    """A signal may cut a command short as it writes."""
    return history.bad_file is not None and (history.exit_code or 0) >= 0


def describe(history: History) -> str:
    """What happened to a rank that has ended: the rest of a sentence that begins "it"."""
    if not history.is_command or history.fault:
        return _describe(history)
    if history.kind == "start_failed":
        return f"could not start: its prelude {describe_exit(history.exit_code or 0)}"
    if history.kind in ("exited", "killed"):
        ending = describe_exit(history.exit_code or 0)
    else:
        ending = _describe(history).replace(_STAGES["load"], " in its prelude")
    if history.written_message is not None:
        ending += f", with the error: {first_line(history.written_message)}"
    return f"{ending}, and {history.bad_file}" if _has_a_bad_file(history) else ending


def _describe(history: History) -> str:
    kind = history.kind
    where = " while it waited for its next job" if history.has_died_idle else _STAGES[history.failed_in]
    if history.fault:
        return f"{'could not start' if kind == 'start_failed' else 'was lost'}: {history.fault}"
    if kind == "timed_out" and history.report and not history.has_only_timed_out:
        return f"{describe_exit(history.report.exit_code)}, and then timed out{where}"
    if kind == "timed_out":
        return f"timed out{where}"
    if kind == "returned":
        return "returned"
    if kind == "stopped" and history.error:
        return f"raised {first_line(history.error.summary)} as it was stopped"
    if kind == "stopped" and history.error_code_at_stop is not None:
        return f"{describe_exit(history.error_code_at_stop)} as it was stopped"
    if kind == "stopped":
        forced = history.exit_code == -SIGKILL
        return f"was stopped by the harness{', and needed SIGKILL' if forced else ''}"
    if history.error:
        raised = first_line(history.error.summary)
        if kind == "start_failed":
            return f"could not start: {raised}"
        return f"raised {raised}{where}{_way_out(history)}"
    code = history.outcome().exit_code or 0
    if kind == "start_failed":
        return f"could not start: it {describe_exit(code)} before its target had loaded"
    if history.report is None and code == 0:
        return f"{describe_exit(code)}{where or ' before its target had returned'}"
    if history.report and not history.report.success and code != history.report.exit_code:
        where = _STAGES["exit"]
    return f"{describe_exit(code)}{where}{_way_out(history) if code != history.exit_code else ''}"


def _way_out(history: History) -> str:
    code = history.exit_code
    if history.kept_its_word or code is None:
        return ""
    if history.stop_reason == "timeout":
        return f", and then timed out{_STAGES[history.stopped_in]}"
    if -code in history.signals:
        return ", and then did not exit"
    return f", and then {describe_exit(code)}{_STAGES[history.stage]}"


def describe_exit(code: int) -> str:
    return f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"
