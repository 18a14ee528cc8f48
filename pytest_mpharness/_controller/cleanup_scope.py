"""Tracks what each test or fixture has launched, so that it can be cleaned up when that test or fixture ends.

Scopes form a stack, because a fixture can be set up while a test is running. A launch normally belongs to the
innermost scope. Outside pytest there is no scope, and ``open_groups`` closes the remaining groups when the
process exits.

Runs in the controller.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from os import getpid  # Bind this name before any test can mock it.
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

    from .groups import Group


class CleanupScope:
    """The groups, processes and clean-up functions that belong to one test or fixture."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.processes: list[BaseProcess] = []  # multiprocessing processes, which are not ranks
        # These functions end whatever is not a group, such as `processes`, pools and executors.
        self.cleanups: list[Callable[[], object]] = []
        # These functions run last, when all processes have ended. They release resources such as ports.
        self.afterwards: list[Callable[[], object]] = []
        self.launches = 0  # The count includes launches that were rejected.
        self._pid = getpid()

    def is_inherited(self) -> bool:
        """Return whether this is a forked child's copy of the scope, which the child must not close."""
        return self._pid != getpid()

    def is_unused(self) -> bool:
        """Return whether the test or fixture has not started, or tried to start, any process."""
        return not (self.launches or self.groups or self.cleanups)

    def close(self) -> None:
        """Close the groups, then call ``cleanups``, and then call ``afterwards``."""
        has_nothing_to_do = self.is_unused() and not self.afterwards
        if has_nothing_to_do or self.is_inherited():
            return
        # ExitStack calls the newest callback first, and calls all of them even if one raises.
        with contextlib.ExitStack() as closers:
            for cleanup in (*self.afterwards, *self.cleanups):
                closers.callback(cleanup)
            for group in self.groups:
                closers.callback(group.close)

    def report_findings(self, *, may_raise: bool = True) -> None:
        """Report the leaks and unhandled exceptions of every group. Call this after ``close()``.

        If one group's report raises, the remaining groups still report theirs, but only as warnings.
        """
        try:
            for group in self.groups:
                group.report_findings(may_raise=may_raise)
        finally:
            for group in self.groups:
                group.report_findings(may_raise=False)


_stack: list[CleanupScope] = []  # The innermost scope comes last.


def innermost() -> CleanupScope | None:
    """Return the scope of the test or fixture that is running, or None outside pytest."""
    return _stack[-1] if _stack else None


def depth() -> int:
    """Return the number of open scopes."""
    return len(_stack)


def enter(scope: CleanupScope) -> None:
    _stack.append(scope)


def leave(scope: CleanupScope) -> None:
    _stack.remove(scope)


def close_down_to(remaining: int) -> None:
    """Leave and close the inner scopes, until only ``remaining`` are open."""
    while len(_stack) > remaining:
        _stack.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stack.clear)
