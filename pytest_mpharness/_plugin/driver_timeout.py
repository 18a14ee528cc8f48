"""The time limits of a driver test's set-up and body, and the report of one that has overrun."""

from __future__ import annotations

import contextlib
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
from .._controller.stopping import STACK_TIMEOUT
from .._controller.timers import TimeLimit
from .._model.errors import ProcessTimeoutException
from .._model.failure_summary import FailureSummary
from .._model.options import Options
from .._model.verdicts import Failure, describe_exit
from .._protocol.stacks import format_frames
from .._util.code_origins import is_harness_file, is_internal_file, is_standard
from . import compat

__tracebackhide__ = True

_SLACK = 1.0
_POLL_INTERVAL = 0.1
_PLUMBING_THREADS = ("_feed", "_handle_workers", "_handle_tasks", "_handle_results")  # of queues and pools


class BodyLimit(TimeLimit):
    part = "body"

    def __init__(self, options: Options, scopes: Callable[[], Sequence[CleanupScope]]) -> None:
        assert options.timeout is not None
        super().__init__(options.timeout, again_after=STACK_TIMEOUT + options.kill_after + _SLACK)
        self.error: ProcessTimeoutException | None = None
        self._began_at = system.now()
        self._scopes = scopes
        self._older_threads = set(threading.enumerate())
        self._awaited: list[Group] | None = None
        self._groups: list[Group] = []  # those whose end the test has not seen
        self._failures: list[tuple[float, str, str]] = []  # the time, a line, and the whole story
        self._sections: list[tuple[str, str]] = []

    def expire(self) -> bool:
        # The body may well expect the exception of a launch that has inherited its timeout.
        groups = open_groups.every() if self._awaited is None else self._awaited
        self._awaited = list(filter(self._times_out_with_us, groups))
        if self._awaited:
            self.deadline = system.now() + _POLL_INTERVAL
            return False
        # Now, since the body may stop its processes as it unwinds.
        self._note_threads()
        for scope in self._scopes():
            self._note_processes(scope)
            self._groups += [group for group in scope.groups if not group.observed]
        for group in self._groups:
            group.time_out(self._seconds)
        for group in open_groups.every():  # those of wider fixtures run on
            if not (group.observed or group.is_ending):
                group.supervisor.service()
                self._note_failures(
                    group, [f for f in group.failures() if f.record.ended_at], " of a fixture"
                )
        return True

    def restart(self) -> None:
        self._awaited = None
        super().restart()

    def verdict(self) -> ProcessTimeoutException:
        """Of a body that was interrupted. It ends the groups."""
        assert self.interruption is not None
        outcomes, who = [], None
        for number, group in enumerate(self._groups, 1):
            group.cancel()
            self._note_failures(
                group, group.failures(), f" of launch {number}" if len(self._groups) > 1 else ""
            )
            if who is None and (error := group.error()):
                outcomes, who = error.outcomes, (error.error_index, error.pid)
        self._failures.sort()
        texts = [self._summary(), *(text for *_, text in self._failures), *(x for _, x in self._sections)]
        self.error = ProcessTimeoutException("\n\n".join(texts), *(who or (0, None)))
        self.error.outcomes, self.error.__context__ = outcomes, self.interruption.__context__
        return self.error.with_traceback(_for_report(self.interruption.__traceback__))

    def amend_report(self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        """A rank's failure leads, the body's traceback follows, and then come the stacks."""
        if call.excinfo is None or call.excinfo.value is not self.error or not report.failed:
            return
        assert self.error is not None
        whole, self.error.args = self.error.args, (self._late(),)
        where = item.repr_failure(call.excinfo)
        self.error.args = whole
        intro = f"the test's {self.part} did not end within the timeout of {self._seconds:g} s"
        preface = "\n\n".join([*(text for *_, text in self._failures), intro])
        report.longrepr = compat.compose_failure(  # type: ignore[assignment]
            preface, where, self._summary(), compat.location(item), self._sections
        )

    def _summary(self) -> str:
        return f"{self._failures[0][1]}; then {self._late()}" if self._failures else self._late()

    def _late(self) -> str:
        return f"the test's {self.part} timed out after {self._seconds:g} s"

    def _times_out_with_us(self, group: Group) -> bool:
        over_at = group.supervisor.deadline + STACK_TIMEOUT + group.options.kill_after + _SLACK
        is_near = (
            group.options.timeout == self._seconds
            and self._began_at < group.launched_at
            and system.now() < over_at
        )
        has_timed_out = group.observed and any(h.stop_reason == "timeout" for h in group.records)
        return is_near and (group.launching or group.supervisor.has_waiters() or has_timed_out)

    def _note_failures(self, group: Group, failures: Sequence[Failure], suffix: str) -> None:
        summary = FailureSummary(group.records, failures, group.timeout)
        for similar in summary.similar_failures:
            record = similar.first.record
            if record.kind == "timed_out":
                self._sections.append((f"{similar.name}{suffix} timed out", summary.text(similar)))
            else:
                self._failures.append((record.failed_at, summary.line(similar), summary.text(similar)))

    def _note_processes(self, scope: CleanupScope) -> None:
        running = []
        for process in scope.processes:
            with contextlib.suppress(ValueError):  # the user has closed it
                if code := process.exitcode:
                    line = f"{process.name} (pid {process.pid}) {describe_exit(code)}"
                    self._failures.append((system.now(), line, line))
                elif code is None:
                    running.append(f"{process.name} (pid {process.pid})")
        if running:
            self._sections.append(("the context's processes", f"still ran: {', '.join(running)}"))

    def _note_threads(self) -> None:
        frames = sys._current_frames()
        for thread in set(threading.enumerate()) - self._older_threads:
            if frame := frames.get(thread.ident or 0):
                stack = [
                    (f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_stack(frame)
                ]
                if not any(name in _PLUMBING_THREADS for *_, name in stack):
                    self._sections.append((f"the test's thread {thread.name}", format_frames(stack)))


class SetUpLimit(BodyLimit):
    """It counts from the test's first process: a fixture that starts none may take its time."""

    part = "set-up"
    _has_begun = False

    def expire(self) -> bool:
        scopes = self._scopes()
        starts = [group.launched_at for scope in scopes for group in scope.groups if not group.observed]
        if not starts and not any(scope.processes for scope in scopes):
            self.deadline = system.now() + self._seconds
        elif not self._has_begun:
            self._has_begun, self.deadline = True, min(starts, default=system.now()) + self._seconds
        else:
            return super().expire()
        return False


def _for_report(entry: TracebackType | None) -> TracebackType | None:
    """Up to the user's call into the harness or the standard library."""
    entries, has_met_user = [], False
    while entry is not None and not (has_met_user and is_harness_file(entry.tb_frame.f_code.co_filename)):
        has_met_user |= _is_users(entry.tb_frame.f_code.co_filename)
        entries.append(entry)
        entry = entry.tb_next
    while len(entries) > 1 and is_standard(entries[-1].tb_frame.f_code.co_filename):
        entries.pop()
    entry = None
    for old in reversed(entries):
        # A signal can land on the jump at a loop's end, which has no line. pytest crashes on such an entry.
        code = old.tb_frame.f_code
        before = [line for start, _, line in code.co_lines() if line and start <= old.tb_lasti]
        line = old.tb_lineno or (before[-1] if before else code.co_firstlineno)
        entry = TracebackType(entry, old.tb_frame, old.tb_lasti, line)
    return entry


def _is_users(filename: str) -> bool:
    """Other plugins' wrappers come between our own frames."""
    return not is_internal_file(filename) and "site-packages" not in filename and not is_standard(filename)
