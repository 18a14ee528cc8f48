"""Who cleans up after a launch: a test or a fixture. With no scope, the process does at its exit."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from os import getpid  # before any test can mock it
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

    from .groups import Group


class CleanupScope:
    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.processes: list[BaseProcess] = []  # those that are not ranks
        self.cleanups: list[Callable[[], object]] = []  # for these
        self.afterwards: list[Callable[[], object]] = []
        self.launches = 0  # with those that were refused
        self._pid = getpid()

    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy."""
        return self._pid != getpid()

    def is_unused(self) -> bool:
        return not (self.launches or self.groups or self.cleanups)

    def close(self) -> None:
        if (self.is_unused() and not self.afterwards) or self.is_inherited():
            return
        # Newest first, and all of them even if one raises.
        with contextlib.ExitStack() as closers:
            for cleanup in (*self.afterwards, *self.cleanups):
                closers.callback(cleanup)
            for group in self.groups:
                closers.callback(group.close)

    def report_findings(self, *, may_raise: bool = True) -> None:
        """Once it has closed."""
        try:
            for group in self.groups:
                group.report_findings(may_raise=may_raise)
        finally:
            for group in self.groups:
                group.report_findings(may_raise=False)


_stack: list[CleanupScope] = []  # the innermost scope comes last


def innermost() -> CleanupScope | None:
    """Return the scope of the test or fixture that is running, or None outside pytest."""
    return _stack[-1] if _stack else None


def depth() -> int:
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
