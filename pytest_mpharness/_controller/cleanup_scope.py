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
    from .context_children import ContextChildren
    from .groups import Group


class CleanupScope:
    """The groups, processes and clean-up functions that belong to one test or fixture."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.children: list[ContextChildren] = []  # the multiprocessing processes of each context
        # These functions end whatever is not a group, such as `children`, pools and executors.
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

    def mark_start_of_body(self) -> None:
        """Record that the children which are started from now on are those of the test's body."""
        for children in self.children:
            children.mark_start_of_body()

    def report_children_of_body(self) -> None:
        """Raise if a child that the test's body has started has failed, and warn about other problems.

        A fixture's children are judged only when the scope closes, since its teardown may read their exit
        codes.
        """
        for children in self.children:
            children.report_problems(only_of_body=True)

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

    def close_and_report(self) -> None:
        """Close a scope that holds what the package-level functions have launched, and report its leaks.

        The failure of a group that was never joined is only logged. As in ``torch.multiprocessing``, only
        ``join`` raises it. The scope is empty afterwards, and can be used again.
        """
        if self.is_unused() and not self.afterwards:
            return
        try:
            self.close()
            for group in self.groups:
                group.log_unobserved_error()
            self.report_findings()
        finally:
            self.groups, self.children, self.cleanups, self.afterwards = [], [], [], []

    def report_findings(self, *, may_raise: bool = True) -> None:
        """Report the leaks and unhandled exceptions of all groups and children. Call this after ``close()``.

        If one report raises, the remaining ones are still made, but only as warnings.
        """
        sources: list[Group | ContextChildren] = [*self.groups, *self.children]
        try:
            for source in sources:
                source.report_findings(may_raise=may_raise)
        finally:
            for source in sources:
                source.report_findings(may_raise=False)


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
