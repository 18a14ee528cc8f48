"""Decides whether the end of a ``multiprocessing`` child fails its test, causes a warning, or is ignored.

A ``ChildRecord`` holds the facts that the child and its parent have reported. ``judge_child`` is a pure
function of such a record and of the option ``children``.

Runs in the controller.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .._protocol.remote_errors import RemoteError
from .._system.signal_names import describe_exit, signal_name
from .._util.grouping import group_by
from .._util.records import light_dataclass
from .._util.text import first_line

# A test that is still running this many seconds after a child has failed it is stopped.
STOP_AFTER = 5.0

_CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")
_MAX_DESCRIBED = 10  # A report describes at most this many different problems.


@dataclass
class ChildRecord:
    """Everything that the controller knows about one child.

    Attributes:
        name: The process's name and its function, as in ``Process-1 (worker)``.
        error: The exception that has ended the child.
        is_assertion: Whether that exception comes from an assert or from ``pytest.fail``.
        exit_code: The exit code, which is negative for a signal. It is None until it is known.
        failed_at: When the child raised its exception, or else when its exit code became known.
        stacks: The Python stacks that the child dumped as it crashed.
        is_exit_code_read: Whether the test's code has read the exit code.
        signalled_at: When the test's code first sent the child a signal.
        stopped_at: When multiprocessing or the harness began to stop the child.
        has_lost_parent: Whether the child's parent was killed or stopped.
    """

    pid: int
    name: str = "a child"
    parent: int | None = None
    started_at: float = math.inf
    error: RemoteError | None = None
    is_assertion: bool = False
    exit_code: int | None = None
    failed_at: float = math.inf
    stacks: str = ""
    is_exit_code_read: bool = False
    signalled_at: float = math.inf
    stopped_at: float = math.inf
    has_lost_parent: bool = False

    @property
    def has_crashed(self) -> bool:
        code = self.exit_code or 0
        return code < 0 and signal_name(-code) in _CRASH_SIGNALS


@light_dataclass
class ChildProblem:
    """A child that has ended badly, and what follows from that.

    The verdict "show" is for an end that is no failure, such as one that the test has dealt with itself. It
    is mentioned only in the report of a test that fails for another reason.
    """

    child: ChildRecord
    verdict: Literal["fail", "warn", "show"]

    @property
    def ending(self) -> str:
        """What has happened to the child, as the rest of a sentence that starts with its name."""
        child = self.child
        if child.error is not None:
            summary = first_line(child.error.summary)
            if child.is_assertion:
                return f"failed: {summary.removeprefix('AssertionError: ')}"
            return f"raised {summary}"
        return describe_exit(child.exit_code or 0)

    @property
    def line(self) -> str:
        """One line such as ``child Process-1 (worker) was killed by SIGSEGV``."""
        return f"child {self.child.name} {self.ending}"

    @property
    def evidence(self) -> str:
        """The child's traceback, or its stacks after a crash."""
        if self.child.error is not None:
            return self.child.error.traceback
        if self.child.stacks:
            return f"Python stack of the child (most recent call last):\n{self.child.stacks}"
        return ""


def judge_child(child: ChildRecord, policy: str) -> ChildProblem | None:
    """Return the child's problem, or None if it is still running or there is nothing to say about it."""
    has_raised_or_crashed = child.error is not None or child.has_crashed
    if policy == "ignore" or not (has_raised_or_crashed or child.exit_code):
        return None
    if child.stopped_at <= child.failed_at and not child.has_crashed:
        return None  # The child has only reacted to being stopped.
    # A signal cannot have caused a failure that came before it, so it does not excuse one.
    if child.is_exit_code_read or child.signalled_at <= child.failed_at:
        return ChildProblem(child, "show") if has_raised_or_crashed else None
    if child.has_lost_parent and not (child.is_assertion or child.has_crashed):
        return ChildProblem(child, "show")  # A broken pipe, for example, is to be expected then.
    if child.is_assertion or policy == "fail":
        return ChildProblem(child, "fail")
    return ChildProblem(child, "warn" if has_raised_or_crashed else "show")


def first_failure(problems: Sequence[ChildProblem]) -> ChildProblem | None:
    """Return the earliest problem that fails the test, or None if there is none."""
    failures = [problem for problem in problems if problem.verdict == "fail"]
    return min(failures, key=lambda problem: problem.child.failed_at, default=None)


def describe_problems(problems: Sequence[ChildProblem]) -> list[tuple[str, str]]:
    """Return a line and the evidence for each different problem, starting with the earliest failure."""
    ordered = sorted(problems, key=lambda problem: (problem.verdict != "fail", problem.child.failed_at))
    texts = []
    for first, *others in group_by(ordered, lambda problem: (problem.ending, problem.evidence)).values():
        more = f" (and so did {len(others)} more)" if others else ""
        texts.append((f"{first.line}{more}", first.evidence))
    if len(texts) > _MAX_DESCRIBED:
        texts[_MAX_DESCRIBED:] = [(f"children have ended in {len(texts) - _MAX_DESCRIBED} more ways", "")]
    return texts


def problem_texts(problems: Sequence[ChildProblem]) -> list[str]:
    """Return the result of ``describe_problems`` as one text for each problem."""
    return [f"{line}\n\n{evidence}".rstrip() for line, evidence in describe_problems(problems)]
