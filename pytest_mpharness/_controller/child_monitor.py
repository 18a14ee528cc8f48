"""Reads what the ``multiprocessing`` children of one rank, or of one ``mp_context``, have reported.

The children and their parents write events to a folder, as ``_protocol/child_events.py`` explains. Nothing
wakes the controller when they do, so it reads the folder every few seconds, and once more at the end.

A child that crashes or is killed reports nothing, and its parent may be blocked while it waits for that
child's data. So the monitor also looks at the stack files and the state of the children that have not ended.

Runs in the controller. If a launcher has started the rank, the monitor has its agent look at the files.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from .. import _system as system
from .._model.child_verdicts import STOP_AFTER, ChildProblem, ChildRecord, first_failure, judge_child
from .._protocol import child_events
from .._protocol.child_events import Event, ExitCodeRead, Exited, Measured, Raised, Signalled, Started
from .._protocol.coverage import CoverageData
from .._protocol.stacks import format_stacks
from .._system import stack_files
from .._system.signal_names import parse_signal
from .._util import unpatched

if TYPE_CHECKING:
    from .launchers.remote_process import RemoteProcess

T = TypeVar("T")

POLL_INTERVAL = 2.0

# faulthandler starts the dump of a crash with "Fatal Python error: " and one of these names.
_SIGNALS_BY_CRASH = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
}
_CRASH = re.compile(f"Fatal Python error: ({'|'.join(_SIGNALS_BY_CRASH)})")


class ChildMonitor:
    """Keeps a record of each child that reports to one folder, until that child has been dealt with."""

    def __init__(self, folder: str, policy: str, remote: RemoteProcess | None = None) -> None:
        """``policy`` is the value of the option ``children``. The folder is on the host of ``remote``."""
        self.folder = folder
        self._remote = remote
        self.next_read_at = system.now() + POLL_INTERVAL
        self._policy = policy
        self._children: dict[int, ChildRecord] = {}  # the latest child with each pid
        self._earlier: list[ChildRecord] = []  # the children whose pid has been reused
        self._taken: set[int] = set()  # the pids of the children whose problem has been taken
        self._all_signalled_at = -math.inf

    def read(self, take_coverage: Callable[[CoverageData], object]) -> None:
        """Bring the records up to date, and pass any coverage data to ``take_coverage``."""
        with contextlib.suppress(OSError):  # The agent may have gone, which the supervisor reports.
            for event in self._take_events():
                if isinstance(event, Measured):
                    take_coverage(event.coverage)
                else:
                    self._record(event)
            for child in self._children.values():
                if child.exit_code is None:
                    self._look_for_silent_end(child)

        self.next_read_at = system.now() + POLL_INTERVAL
        failure = first_failure(self.problems())
        if failure is not None and not self.is_overdue():
            self.next_read_at = min(self.next_read_at, failure.child.failed_at + STOP_AFTER)

    def record_signal_to_all(self) -> None:
        """Record that the test is about to signal the process group that the children are in."""
        self._all_signalled_at = system.now()
        for child in self._children.values():
            child.signalled_at = min(child.signalled_at, self._all_signalled_at)

    def record_stop_of_rank(self, at: float) -> None:
        """Record that the harness began to stop the rank, which may make its children fail in turn."""
        for child in self._children.values():
            child.stopped_at = min(child.stopped_at, at)

    def record_death_of_rank(self) -> None:
        """Record that the rank has died without warning, which may also make its children fail."""
        for child in self._children.values():
            child.has_lost_parent = True

    def problems(self, started_after: float = -math.inf) -> list[ChildProblem]:
        """Return the problems that have not been taken, of the children that started after that time."""
        current = [child for pid, child in self._children.items() if pid not in self._taken]
        problems = []
        for child in (*self._earlier, *current):
            parent = self._children.get(child.parent or 0)
            if parent is not None and _was_ended_from_outside(parent):
                child.has_lost_parent = True
            problem = judge_child(child, self._policy)
            if problem is not None and child.started_at > started_after:
                problems.append(problem)
        return problems

    def take_problems(self, started_after: float = -math.inf) -> list[ChildProblem]:
        """Return the same as ``problems``, and never return those problems again."""
        problems = self.problems(started_after)
        for problem in problems:
            if self._children.get(problem.child.pid) is problem.child:
                self._taken.add(problem.child.pid)
            else:
                self._earlier.remove(problem.child)
        return problems

    def is_overdue(self) -> bool:
        """Return whether a child failed the test so long ago that the test must be stopped."""
        failure = first_failure(self.problems())
        return failure is not None and system.now() >= failure.child.failed_at + STOP_AFTER

    def remove_folder(self) -> None:
        """Remove the folder. Call this when all children have ended."""
        if self._remote is None and unpatched.os.path.isdir(self.folder):  # An agent removes its own.
            unpatched.shutil.rmtree(self.folder, ignore_errors=True)

    def _on_host(self, function: Callable[..., T], *args: object) -> T:
        return function(*args) if self._remote is None else self._remote.call(function, *args)

    def _take_events(self) -> list[Event]:
        remote = self._remote
        if remote is None:
            return child_events.take(self.folder)
        # Most ranks have no children. Checking that first saves their agents the imports that `take` needs.
        if remote.is_lost() or not remote.call(system.exists, self.folder):
            return []
        events = remote.call(child_events.take, self.folder)
        return [event._replace(at=event.at + remote.clock_offset) for event in events]

    def _record(self, event: Event) -> None:
        child = self._children.get(event.pid)
        is_reused_pid = isinstance(event, Started) and child is not None and child.parent is not None
        if child is not None and is_reused_pid and event.pid not in self._taken:
            self._earlier.append(child)
        if child is None or is_reused_pid:
            child = self._children[event.pid] = ChildRecord(event.pid)
            self._taken.discard(event.pid)

        if isinstance(event, Started):
            child.name = event.name
            child.parent = event.parent
            child.started_at = event.at
            if event.at < self._all_signalled_at:
                child.signalled_at = min(child.signalled_at, self._all_signalled_at)
        elif isinstance(event, Raised):
            child.error = event.error
            child.is_assertion = event.error.is_assertion
            child.failed_at = event.at
        elif isinstance(event, Exited):
            self._record_exit(child, event.code, event.at)
        elif isinstance(event, ExitCodeRead):
            child.is_exit_code_read = True
        elif isinstance(event, Signalled) and event.by_test:
            child.signalled_at = min(child.signalled_at, event.at)
        elif isinstance(event, Signalled):
            child.stopped_at = min(child.stopped_at, event.at)

    def _record_exit(self, child: ChildRecord, code: int, at: float) -> None:
        child.failed_at = min(child.failed_at, at)
        child.exit_code = code
        # Windows gives an ordinary exit code for an abort, so the dump is read for any code but 0.
        if code != 0:
            self._look_for_crash(child)

    def _look_for_silent_end(self, child: ChildRecord) -> None:
        """Notice the end of a child that its parent has not seen yet."""
        if child.parent is None:
            return  # The start has not been reported, so the pid may not be that of a child.
        code = self._on_host(system.processes.exit_code_of_zombie, child.pid)
        if code is not None:
            self._record_exit(child, code, system.now())
        else:
            self._look_for_crash(child)

    def _look_for_crash(self, child: ChildRecord) -> None:
        """If the child has dumped its stacks in a crash, record them and the signal."""
        _, dumps = self._on_host(stack_files.read, stack_files.path_in(self.folder, child.pid))
        crash = _CRASH.search(dumps)
        if crash:
            child.stacks = format_stacks(dumps[crash.start() :])
            child.exit_code = -parse_signal(_SIGNALS_BY_CRASH[crash[1]])
            child.failed_at = min(child.failed_at, system.now())


def _was_ended_from_outside(child: ChildRecord) -> bool:
    return (child.exit_code or 0) < 0 or min(child.signalled_at, child.stopped_at) < math.inf
