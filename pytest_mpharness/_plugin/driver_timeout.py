"""Enforces the time limit on a driver test's set-up and body, and reports a test that exceeds it.

A driver test runs in the controller, so the harness cannot kill it as it would kill a rank. Instead a
``TimeLimit`` raises an exception in the main thread, from a signal handler. Just before that, the classes
here record the state of the test's groups, processes and threads, because a rank that has failed or hung is
often the reason why the test is stuck.

The same limit also interrupts a test that is still running a few seconds after a child has failed it.
"""

from __future__ import annotations

import math
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from types import TracebackType

import pytest

from .. import _system as system
from .._controller import open_groups
from .._controller.cleanup_scope import CleanupScope
from .._controller.groups import Group
from .._controller.stopping import DIAGNOSIS_TIMEOUT, STACK_TIMEOUT
from .._controller.timers import TimeLimit
from .._model.child_verdicts import STOP_AFTER, ChildProblem, describe_problems, first_failure
from .._model.errors import ProcessException, ProcessTimeoutException
from .._model.failure_summary import FailureSummary, child_exception
from .._model.options import Options
from .._model.process_snapshots import format_tree
from .._model.verdicts import Failure
from .._protocol.stacks import format_frames
from .._util import unpatched
from .._util.code_origins import is_harness_file, is_internal_file, is_standard
from . import compat

__tracebackhide__ = True

_SLACK = 1.0  # These seconds are added to the time that stopping a group should take.
_POLL_INTERVAL = 0.1
# The background threads of multiprocessing's queues and pools run these functions. The report omits them.
_HELPER_THREAD_FUNCTIONS = ("_feed", "_handle_workers", "_handle_tasks", "_handle_results")


class BodyLimit(TimeLimit):
    """The time limit of a driver test's body."""

    part = "body"  # Messages use this name for the part of the test that is limited.

    def __init__(self, options: Options, scopes: Callable[[], Sequence[CleanupScope]]) -> None:
        """Create the limit. ``scopes`` returns the cleanup scopes that hold what the test has launched."""
        super().__init__(options.timeout or math.inf, again_after=STACK_TIMEOUT + options.kill_after + _SLACK)
        self.error: ProcessException | None = None
        self._is_cut_short = False  # This is true if a child has failed the test.
        self._child_problems: list[ChildProblem] = []
        self._began_at = system.now()
        self._scopes = scopes
        self._older_threads = set(threading.enumerate())
        # These groups postpone the interruption. The value is None until the deadline first passes.
        self._awaited_groups: list[Group] | None = None
        self._groups: list[Group] = []  # The test had not seen the end of these groups when it timed out.
        # Each failure has its time, a one-line summary, and its full text.
        self._failures: list[tuple[float, str, str]] = []
        self._sections: list[tuple[str, str]] = []  # Each section of the report has a title and a text.

    def expire(self) -> bool:
        """Record the test's state and return True, or postpone the deadline and return False.

        ``TimeLimit`` calls this in a signal handler, just before it would first interrupt the test.
        """
        if self._is_cut_short:
            self._record_own_processes()
            return True

        # A launch that has inherited the test's timeout expires slightly later than the test does. The body
        # may expect that launch's exception, so let the launch time out first.
        groups = open_groups.every() if self._awaited_groups is None else self._awaited_groups
        self._awaited_groups = list(filter(self._should_wait_for, groups))
        if self._awaited_groups:
            self.deadline = system.now() + _POLL_INTERVAL
            return False
        # Record the state before the interruption, because the body may stop its processes as it unwinds.
        self._record_own_processes()
        for scope in self._scopes():
            self._groups += [group for group in scope.groups if not group.observed]
        for group in self._groups:
            group.time_out(self._seconds)
        # The other open groups belong to fixtures of wider scope. They keep running, but their failures are
        # reported too.
        for group in open_groups.every():
            if not (group.observed or group.is_ending):
                group.supervisor.service()
                ended = [failure for failure in group.failures() if failure.record.ended_at]
                self._record_failures(group, ended, " of a fixture")
        return True

    def cut_short(self) -> None:
        if self.interruption is None:
            self._is_cut_short = True
            self.deadline = system.now()

    def restart(self) -> None:
        self._awaited_groups = None
        super().restart()

    def verdict(self) -> ProcessException:
        """Cancel the groups of a test that was interrupted, and return the exception that fails the test."""
        assert self.interruption is not None
        first_error = None
        for number, group in enumerate(self._groups, 1):
            group.cancel()
            suffix = f" of launch {number}" if len(self._groups) > 1 else ""
            self._record_failures(group, group.failures(), suffix)
            if first_error is None:
                first_error = group.error()
        self._failures.sort()
        failure_texts = [text for _, _, text in self._failures]
        section_texts = [text for _, text in self._sections]
        message = "\n\n".join([self._summary(), *failure_texts, *section_texts])
        if self._is_cut_short and first_failure(self._child_problems) is not None:
            self.error = child_exception(self._child_problems, message)
        elif first_error is None:
            self.error = ProcessTimeoutException(message, 0, None)
            self.error.outcomes = []
        else:
            self.error = ProcessTimeoutException(message, first_error.error_index, first_error.pid)
            self.error.outcomes = first_error.outcomes
        self.error.__context__ = self.interruption.__context__
        return self.error.with_traceback(_trim_traceback(self.interruption.__traceback__))

    def amend_report(self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        """Make a timeout's report show the ranks' failures, the test's traceback, and then the stacks."""
        if call.excinfo is None or call.excinfo.value is not self.error or not report.failed:
            return
        assert self.error is not None
        # Render the traceback with a short message. The full message would repeat the rest of the report.
        full_args = self.error.args
        self.error.args = (self._timeout_message(),)
        test_traceback = item.repr_failure(call.excinfo)
        self.error.args = full_args
        intro = f"the test's {self.part} did not end within the timeout of {self._seconds:g} s"
        if self._is_cut_short:
            intro = self._timeout_message()
        failure_texts = [text for _, _, text in self._failures]
        preface = "\n\n".join([*failure_texts, intro])
        report.longrepr = compat.compose_failure(  # type: ignore[assignment]
            preface, test_traceback, self._summary(), compat.location(item), self._sections
        )

    def _summary(self) -> str:
        """Return one line that names the earliest failure, if there was one, and then the timeout."""
        if not self._failures:
            return self._timeout_message()
        _, first_summary, _ = self._failures[0]
        if self._is_cut_short:
            return first_summary
        return f"{first_summary}; then {self._timeout_message()}"

    def _timeout_message(self) -> str:
        if self._is_cut_short:
            return f"the harness stopped the test's {self.part} {STOP_AFTER:g} s after a child had failed it"
        return f"the test's {self.part} timed out after {self._seconds:g} s"

    def _should_wait_for(self, group: Group) -> bool:
        """Return whether the group's own timeout should reach the test before the test is interrupted.

        That holds for a group which was launched under this limit with the same timeout, if the test is still
        launching it, is waiting for it, or has already seen it time out. The wait ends when the group has had
        enough time to stop.
        """
        stopped_by = group.supervisor.deadline + DIAGNOSIS_TIMEOUT + group.options.kill_after + _SLACK
        expires_with_test = (
            group.options.timeout == self._seconds
            and self._began_at < group.launched_at
            and system.now() < stopped_by
        )
        # `join` waits in several steps, and a later poll may come between two of them.
        is_known_to_test = group.observed or self._awaited_groups is not None
        has_timed_out = is_known_to_test and any(record.stop_reason == "timeout" for record in group.records)
        return expires_with_test and (group.launching or group.supervisor.has_waiters() or has_timed_out)

    def _record_failures(self, group: Group, failures: Sequence[Failure], suffix: str) -> None:
        """Keep a group's failures for the report. Ranks that only timed out go in sections at its end."""
        summary = FailureSummary(group.records, failures, group.timeout)
        for similar in summary.similar_failures:
            record = similar.first.record
            if record.kind == "timed_out":
                self._sections.append((f"{similar.name}{suffix} timed out", summary.text(similar)))
            else:
                self._failures.append((record.failed_at, summary.line(similar), summary.text(similar)))

    def _record_own_processes(self) -> None:
        """Record the test's threads, the failures of its children, and what its other processes are doing."""
        self._record_threads()
        all_children = [children for scope in self._scopes() for children in scope.children]
        for children in all_children:
            self._child_problems += children.take_problems()
        failed_at = min((problem.child.failed_at for problem in self._child_problems), default=0)
        for order, (line, evidence) in enumerate(describe_problems(self._child_problems)):
            # The tiny offset keeps this order when the failures are sorted by time.
            self._failures.append((failed_at + order * 1e-6, line, f"{line}\n\n{evidence}".rstrip()))

        hang_snapshots = unpatched.import_part("pytest_mpharness._controller.hang_snapshots")
        processes, advice = hang_snapshots.snapshot_test({children.tag for children in all_children})
        if processes:
            self._sections.append(("the test's processes", f"{format_tree(processes)}\n\n{advice}".rstrip()))

    def _record_threads(self) -> None:
        """Record the stack of each thread that was started after this limit was created."""
        current_frames = sys._current_frames()
        for thread in set(threading.enumerate()) - self._older_threads:
            top_frame = current_frames.get(thread.ident or 0)
            if top_frame is None:
                continue
            stack = [
                (frame.f_code.co_filename, line, frame.f_code.co_name)
                for frame, line in traceback.walk_stack(top_frame)
            ]
            if not any(name in _HELPER_THREAD_FUNCTIONS for _, _, name in stack):
                self._sections.append((f"the test's thread {thread.name}", format_frames(stack)))


class SetUpLimit(BodyLimit):
    """The time limit of a driver test's set-up.

    The time counts from the start of the test's first process, so a fixture that starts no process may take
    as long as it needs.
    """

    part = "set-up"
    _is_counting = False  # This becomes true once the deadline counts from the test's first process.

    def expire(self) -> bool:
        if self._is_cut_short:
            return super().expire()
        scopes = self._scopes()
        launch_times = []
        for scope in scopes:
            launch_times += [group.launched_at for group in scope.groups if not group.observed]
        if not launch_times and not any(scope.children for scope in scopes):
            # The test has no process to wait for. Check again after another full period.
            self.deadline = system.now() + self._seconds
            return False
        if not self._is_counting:
            self._is_counting = True
            self.deadline = min(launch_times, default=system.now()) + self._seconds
            return False
        return super().expire()


def _trim_traceback(entry: TracebackType | None) -> TracebackType | None:
    """Return a copy of a traceback that ends at the user's call into the harness or the standard library."""
    entries = []
    has_seen_user_code = False
    while entry is not None:
        filename = entry.tb_frame.f_code.co_filename
        if has_seen_user_code and is_harness_file(filename):
            break
        if _is_user_file(filename):
            has_seen_user_code = True
        entries.append(entry)
        entry = entry.tb_next
    while len(entries) > 1 and is_standard(entries[-1].tb_frame.f_code.co_filename):
        entries.pop()
    trimmed = None
    for original in reversed(entries):
        trimmed = TracebackType(trimmed, original.tb_frame, original.tb_lasti, _line_number(original))
    return trimmed


def _line_number(entry: TracebackType) -> int:
    """Return the line number of a traceback entry or, if it has none, that of the code just before it.

    A signal can interrupt the jump at the end of a loop, which has no line number. pytest crashes on such an
    entry.
    """
    if entry.tb_lineno:
        return entry.tb_lineno
    code = entry.tb_frame.f_code
    earlier_lines = [line for start, _, line in code.co_lines() if line and start <= entry.tb_lasti]
    return earlier_lines[-1] if earlier_lines else code.co_firstlineno


def _is_user_file(filename: str) -> bool:
    """Return whether a file holds the user's own code.

    Installed packages do not count, because the hook wrappers of other plugins run between our own frames.
    """
    return not is_internal_file(filename) and "site-packages" not in filename and not is_standard(filename)
