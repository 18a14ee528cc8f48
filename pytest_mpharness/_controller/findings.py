"""Reports what a closed group has found besides its verdict, as warnings and notes.

The findings are leaked processes, exceptions that no caller could catch, children that have ended badly,
whatever a skip has cut short, and a launcher that has failed after its ranks. None of them may replace a
failure that is being reported.

Runs in the controller.
"""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Sequence

from .. import _host as host
from .._model.child_verdicts import problem_texts
from .._model.errors import ProcessStartException
from .._model.failure_summary import describe_leaks, describe_stopped_teardown, group_exception
from .._model.outcomes import RankRecord
from .._model.verdicts import describe
from .._util.grouping import ranks_by_key
from .._util.text import name_ranks
from .._util.unpatched import os
from .rank_handle import RankHandle

__tracebackhide__ = True


class Findings:
    """Reports each finding about the ranks of one group once."""

    def __init__(self, ranks: Sequence[RankHandle], leak_policy: str) -> None:
        self._ranks = ranks
        self._leak_policy = leak_policy
        self._has_shown_launcher_error = False  # `show_launcher_error` has returned it.
        self._has_reported_launcher = False  # `report` has raised it or warned of it.
        self._has_reported_leaks = False
        self._has_warned_of_children = False

    def show_launcher_error(self) -> ProcessStartException | None:
        """Return the failure of a launcher whose ranks have ended, for a caller that waits for the group."""
        error = self._launcher_error()
        self._has_shown_launcher_error = error is not None
        return error

    def report(self, *, may_raise: bool, is_observed: bool) -> None:
        """Report what is new. Unless ``may_raise``, neither a leak nor a warning raises an exception.

        ``is_observed`` says that it was the user who waited for the group, and not a hook.
        """
        try:
            if not (is_observed and self._has_shown_launcher_error):
                self._report_launcher(may_raise)
            self._report_leaks(may_raise)
        except Exception:
            may_raise = False
            raise
        finally:
            self._report_unhandled(may_raise)
            self._warn_of_children(may_raise)

    def _report_launcher(self, may_raise: bool) -> None:
        error = self._launcher_error()
        if error is None or self._has_reported_launcher:
            return
        self._has_reported_launcher = True
        if may_raise:
            raise error
        with warning_guard(may_raise):
            host.current.warn(str(error))

    def _launcher_error(self) -> ProcessStartException | None:
        problem = next((rank.launcher_problem for rank in self._ranks if rank.launcher_problem), None)
        if problem is None:
            return None
        error = ProcessStartException(problem, 0, None)
        error.outcomes = [rank.record.outcome() for rank in self._ranks]
        return error

    def _report_leaks(self, may_raise: bool) -> None:
        """Warn about leaked processes, or raise if ``leaks="fail"``."""
        leaks_by_rank = {rank.record.rank: rank.leaks for rank in self._ranks if rank.leaks}
        if not leaks_by_rank or self._has_reported_leaks or self._leak_policy == "ignore":
            return
        self._has_reported_leaks = True
        records = [rank.record for rank in self._ranks]
        message = describe_leaks(leaks_by_rank, records)
        if self._leak_policy == "fail" and may_raise:
            raise group_exception(message, records[min(leaks_by_rank)], records)
        with warning_guard(may_raise):
            host.current.warn(message)

    def _report_unhandled(self, may_raise: bool) -> None:
        """Warn about exceptions in the ranks' threads, and unraisable ones. Equal ones share a warning."""
        exceptions: list[tuple[int, tuple[str, bool]]] = []
        for rank in self._ranks:
            while rank.unhandled:
                unhandled = rank.unhandled.pop(0)
                is_injected = rank.record.injected_fault and os.strerror(errno.ENOSPC) in unhandled.text
                if not is_injected:
                    exceptions.append((rank.record.rank, (unhandled.text, unhandled.in_thread)))
        for (text, in_thread), ranks in ranks_by_key(exceptions).items():
            with warning_guard(may_raise):
                host.current.warn_of_exception(f"{name_ranks(ranks)}: {text}", in_thread=in_thread)

    def _warn_of_children(self, may_raise: bool) -> None:
        """Warn about the children that have ended badly, but have not failed their ranks."""
        if self._has_warned_of_children:
            return
        self._has_warned_of_children = True
        texts = []
        for rank in self._ranks:
            problems = [problem for problem in rank.record.child_problems if problem.verdict == "warn"]
            if rank.record.injected_fault is None:  # After a search's fault, children are expected to fail.
                texts += [(rank.record.rank, text) for text in problem_texts(problems)]
        for text, ranks in ranks_by_key(texts).items():
            with warning_guard(may_raise):
                host.current.warn_of_exception(f"{name_ranks(ranks)}: {text}", in_thread=True)


def note_effects_of_skip(records: Sequence[RankRecord], excused: Sequence[RankRecord]) -> None:
    """Add a note for each excused crash and each stopped teardown, because a skip has no report for them."""
    test = host.current.test_id() or "A launch"
    for record in excused:
        host.current.note(
            f"{test}: rank {record.rank} {describe(record)} after a skip. That counts as a result of the "
            "skip. To avoid it, skip in all ranks."
        )
    for record in records:
        if record.stop_reason == "teardown":
            host.current.note(f"{test}: {describe_stopped_teardown(record)}")


def note_unstarted_ranks(records: Sequence[RankRecord]) -> None:
    """Add a note if closing a group that was never joined has stopped ranks before they ran any code."""
    if any(record.stop_reason == "close" and record.stopped_in == "load" for record in records):
        host.current.note(
            f"{host.current.test_id() or 'A launch'}: a group was closed before all its ranks had started "
            "their function, so those ranks tested nothing. Call join() to wait for them, or cancel() if you "
            "mean to stop them."
        )


def warning_guard(may_raise: bool) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that swallows a warning raised under ``-W error``, unless ``may_raise``."""
    return contextlib.nullcontext() if may_raise else contextlib.suppress(Warning)
