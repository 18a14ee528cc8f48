"""Defines the values of the ``expect`` option, with which a test says how a rank should end.

Each class checks its arguments when it is created, so a mistake is reported before any rank starts. Its
``__str__`` returns the words that follow "expected" in a report, such as "to exit with code 3". The module
``verdicts`` decides whether a rank has met its expectation.

Runs in the controller, and in any rank that imports code which creates an expectation.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from .._system.signal_names import parse_signal, signal_name

Regex = str | re.Pattern[str]


@dataclass(frozen=True)
class Exits:
    """Expects a rank to exit with a given code, through ``sys.exit`` or ``os._exit``.

    An uncaught exception does not meet ``Exits(1)``, and a function that returns does not meet ``Exits(0)``.

    Args:
        code: The exit code, from 0 to 255.
        stderr: A regular expression that must match somewhere in the rank's stderr.

    Raises:
        TypeError: ``code`` is not an integer, or ``stderr`` is neither text nor a compiled text pattern.
        ValueError: ``code`` is out of range, or ``stderr`` is not a valid regular expression.
    """

    code: int
    stderr: Regex | None = None

    def __post_init__(self) -> None:
        if isinstance(self.code, bool) or not isinstance(self.code, int):
            raise TypeError(f"Exits({self.code!r}): the exit code is a whole number.")
        if not 0 <= self.code <= 255:
            raise ValueError(f"Exits({self.code}): exit codes run from 0 to 255. For a signal, use Killed.")
        _check_pattern("Exits", "stderr", self.stderr)

    def __str__(self) -> str:
        return f"to exit with code {self.code}{_describe_pattern(' and stderr', self.stderr)}"


@dataclass(frozen=True)
class Killed:
    """Expects a rank to be killed by a given signal.

    A signal that the test sends counts. One that the harness sends to stop the rank does not.

    Args:
        signal: The signal, as a name, a number or a member of ``signal.Signals``. The attribute of the same
            name holds its standard name, such as ``"SIGABRT"``.
        stderr: A regular expression that must match somewhere in the rank's stderr.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: There is no such signal, or ``stderr`` is not a valid regular expression.
    """

    signal: int | str
    stderr: Regex | None = None

    def __post_init__(self) -> None:
        try:
            name = signal_name(parse_signal(self.signal))
        except (TypeError, ValueError) as error:
            raise type(error)(f"Killed({self.signal!r}): {error}") from None
        object.__setattr__(self, "signal", name)  # A frozen dataclass rejects a plain assignment.
        _check_pattern("Killed", "stderr", self.stderr)

    def __str__(self) -> str:
        return f"to be killed by {self.signal}{_describe_pattern(' with stderr', self.stderr)}"


@dataclass(frozen=True)
class Raises:
    """Expects a rank to raise an exception of a given class, or of a subclass.

    Args:
        exception: The exception class.
        match: A regular expression that must match somewhere in the exception's message or notes.

    Raises:
        TypeError: ``exception`` is not an exception class, or ``match`` has the wrong type.
        ValueError: ``exception`` is ``SystemExit`` or a subclass, for which you need ``Exits``, or ``match``
            is not a valid regular expression.
    """

    exception: type[BaseException]
    match: Regex | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.exception, type) and issubclass(self.exception, BaseException)):
            raise TypeError(f"Raises({self.exception!r}): give an exception class, such as ValueError.")
        if issubclass(self.exception, SystemExit):
            raise ValueError("Raises(SystemExit): a rank that raises it exits. Use Exits(code).")
        _check_pattern("Raises", "match", self.match)

    def __str__(self) -> str:
        return f"to raise {self.exception.__name__}{_describe_pattern('', self.match)}"


@dataclass(frozen=True)
class Stopped:
    """Expects a rank, such as a server, to keep running until the harness stops it.

    The rank fails if it ends earlier, or if it raises or exits with an error code while it is being stopped.

    Args:
        graceful: Whether the rank also fails if it has to be killed with SIGKILL. A command's exit code is
            checked only if this is true.
    """

    graceful: bool = False

    def __str__(self) -> str:
        return "to stop gracefully" if self.graceful else "to run until stopped"


Expectation = Exits | Killed | Raises | Stopped


def _check_pattern(class_name: str, parameter: str, pattern: Regex | None) -> None:
    """Raise unless the pattern is None or a valid regular expression for text, as opposed to bytes."""
    if pattern is None:
        return
    if not isinstance(getattr(pattern, "pattern", pattern), str):
        raise TypeError(f"{class_name}({parameter}={pattern!r}): give a regular expression as text.")
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"{class_name}({parameter}={pattern!r}): not a regular expression: {error}."
        ) from None


def _describe_pattern(prefix: str, pattern: Regex | None) -> str:
    """Return a phrase such as ``" and stderr matching 'usage'"``, or "" if there is no pattern."""
    return "" if pattern is None else f"{prefix} matching {re.compile(pattern).pattern!r}"
