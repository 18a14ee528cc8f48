"""Looks after the ``multiprocessing`` processes that one test or fixture starts through one context.

These processes are not ranks: they have no channel, and the test waits for them itself. They share one
process tag and one ``ChildMonitor``. When their scope closes, they are stopped in the same way as ranks, and
their descendants are found by the tag and killed.

In a rank, the rank's controller judges all children, so the monitor here sees none.

Runs in the controller.
"""

from __future__ import annotations

import contextlib
import math
from io import FileIO
from multiprocessing.process import BaseProcess

from .. import _host as host
from .. import _system as system
from .._model.child_verdicts import ChildProblem, first_failure, problem_texts
from .._model.errors import ProcessException
from .._model.failure_summary import child_exception
from .._model.options import Options
from .._protocol.coverage import CoverageData, current_merger
from .._rank import child_hooks
from .._system import leftovers
from .._system.children import Lost
from . import interrupts, leaks, timers, watchdog
from .child_monitor import ChildMonitor
from .findings import warning_guard
from .stopping import StopRoutine
from .supervisor import Supervisor

__tracebackhide__ = True


class ContextChildren:
    """The processes that one context has started in one ``CleanupScope``."""

    def __init__(self, options: Options, *, may_stop_test: bool) -> None:
        """With ``may_stop_test``, a child's failure ends the time limit of the running driver test early."""
        self.tag = watchdog.current.new_tag()
        self.processes: list[BaseProcess] = []
        self.monitor = ChildMonitor(watchdog.current.new_children_folder(), options.children)
        self.deadline = self.monitor.next_read_at  # `timers` calls `service` at this time.
        self._options = options
        self._coverage_merger = current_merger()
        coverage = self._coverage_merger.config if self._coverage_merger else None
        self.settings = child_hooks.ChildSettings(self.monitor.folder, coverage)
        self._leaks: list[str] = []
        self._body_began_at = -math.inf  # The children from before this time belong to fixtures.
        if may_stop_test and options.children != "ignore" and not child_hooks.reports_all_children():
            timers.watch(self)

    def service(self) -> None:
        """Read the children's reports if that is due, and stop the test if one has failed it."""
        if system.now() >= self.deadline:
            self.read()
            self.deadline = self.monitor.next_read_at
            if self.monitor.is_overdue():
                timers.cut_limits_short()

    def read(self) -> None:
        """Bring the monitor up to date."""
        with interrupts.held():
            for process in self.processes:
                child_hooks.poll(process)
            self.monitor.read(self._add_coverage)

    def mark_start_of_body(self) -> None:
        self._body_began_at = system.now()

    def take_problems(self, *, only_of_body: bool = False) -> list[ChildProblem]:
        """Return the children's problems, and forget them."""
        self.read()
        return self.monitor.take_problems(self._body_began_at if only_of_body else -math.inf)

    def report_problems(self, *, only_of_body: bool = False, may_raise: bool = True) -> None:
        """Raise if a child has failed the test, and warn about the others that have ended badly.

        Each problem is reported once. Without ``may_raise``, a failure also gives only a warning.
        """
        problems = self.take_problems(only_of_body=only_of_body)
        if may_raise and first_failure(problems) is not None:
            raise child_exception(problems)
        for text in problem_texts([problem for problem in problems if problem.verdict != "show"]):
            with warning_guard(may_raise):
                host.current.warn_of_exception(text, in_thread=True)

    def report_findings(self, *, may_raise: bool = True) -> None:
        """Report the remaining problems, and the leaks. Call it after ``stop``; later calls do nothing."""
        try:
            self.report_problems(may_raise=may_raise)
        finally:
            self.monitor.remove_folder()
        leaked, self._leaks = self._leaks, []
        if leaked:
            count = f"{len(leaked)} processes" if len(leaked) > 1 else "a process"
            lines = [f"  {description}" for description in leaked]
            advice = 'End each and join it or, if that is intended, set leaks="warn".'
            message = "\n".join([f"the test leaked {count}, which the harness has stopped:", *lines, advice])
            if may_raise:
                raise ProcessException(message, 0, None)
            with contextlib.suppress(Warning):
                host.current.warn(message)

    def stop(self) -> None:
        """Stop the processes that are still running, and then kill their descendants."""
        timers.forget(self)
        supervisor = Supervisor(StopRoutine(self._options.stop_signal, self._options.kill_after))
        try:
            with interrupts.force_kill_on_ctrl_c():
                if self._options.leaks == "fail" and self._running() and not interrupts.must_force_kill():
                    self._leaks = leaks.describe_still_alive(self.tag)
                for process in self._running():
                    if not interrupts.must_force_kill():
                        child_hooks.announce_stop(process)
                    supervisor.adopt(_AdoptedProcess(process))
                if supervisor.ranks and not interrupts.must_force_kill():
                    supervisor.stop(supervisor.ranks, "cancel")
                    supervisor.run_until(supervisor.all_ended)
        finally:
            supervisor.close()
            leftovers.kill_tagged({self.tag})
            for process in self.processes:
                with contextlib.suppress(ValueError):
                    process.join()

    def _running(self) -> list[BaseProcess]:
        running = []
        for process in self.processes:
            with contextlib.suppress(ValueError):  # A process raises this after the user has closed it.
                if process.pid is not None and process.exitcode is None:
                    running.append(process)
        return running

    def _add_coverage(self, coverage_data: CoverageData) -> None:
        if self._coverage_merger is not None:
            self._coverage_merger.add(coverage_data)


class _AdoptedProcess:
    """Gives a process of ``multiprocessing`` the interface that the supervisor needs."""

    sentinel: FileIO | None = None

    def __init__(self, process: BaseProcess) -> None:
        assert process.pid is not None
        self.pid = process.pid
        self._process = process

    def poll(self) -> int | None:
        code = self._process.exitcode
        if code is None and not system.processes.exists(self.pid):
            raise Lost("other code took its exit status")
        return code

    def wake_reaper(self) -> None:
        pass

    def close(self) -> None:
        pass
