"""How a test says that a rank should end. Each reads as the end of "expected ..."."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .._system.signal_names import parse_signal, signal_name

Regex = str | re.Pattern[str]


@dataclass(frozen=True)
class Exits:
    """The rank exits with ``code``, through ``sys.exit`` or ``os._exit``."""

    code: int
    stderr: Regex | None = None

    def __post_init__(self) -> None:
        if isinstance(self.code, bool) or not isinstance(self.code, int):
            raise TypeError(f"Exits({self.code!r}): the exit code is a whole number.")
        if not 0 <= self.code <= 255:
            raise ValueError(f"Exits({self.code}): exit codes run from 0 to 255. For a signal, use Killed.")
        _check_pattern("Exits", "stderr", self.stderr)

    def __str__(self) -> str:
        return f"to exit with code {self.code}{_matching(' and stderr', self.stderr)}"


@dataclass(frozen=True)
class Killed:
    """The rank dies of ``signal``: a name, a number or an enum member. The harness's stop does not count."""

    signal: int | str
    stderr: Regex | None = None

    def __post_init__(self) -> None:
        try:
            name = signal_name(parse_signal(self.signal))
        except (TypeError, ValueError) as error:
            raise type(error)(f"Killed({self.signal!r}): {error}") from None
        object.__setattr__(self, "signal", name)
        _check_pattern("Killed", "stderr", self.stderr)

    def __str__(self) -> str:
        return f"to be killed by {self.signal}{_matching(' with stderr', self.stderr)}"


@dataclass(frozen=True)
class Raises:
    """The rank raises ``exception`` or a subclass, with a message in which ``match`` is found."""

    exception: type[BaseException]
    match: Regex | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.exception, type) and issubclass(self.exception, BaseException)):
            raise TypeError(f"Raises({self.exception!r}): give an exception class, such as ValueError.")
        if issubclass(self.exception, SystemExit):
            raise ValueError("Raises(SystemExit): a rank that raises it exits. Use Exits(code).")
        _check_pattern("Raises", "match", self.match)

    def __str__(self) -> str:
        return f"to raise {self.exception.__name__}{_matching('', self.match)}"


@dataclass(frozen=True)
class Stopped:
    """The rank runs, as a server does, until the harness stops it: if ``graceful``, without SIGKILL."""

    graceful: bool = False

    def __str__(self) -> str:
        return "to stop gracefully" if self.graceful else "to run until stopped"


Expectation = Exits | Killed | Raises | Stopped


def _check_pattern(owner: str, name: str, pattern: Regex | None) -> None:
    if pattern is None:
        return
    if not isinstance(getattr(pattern, "pattern", pattern), str):
        raise TypeError(f"{owner}({name}={pattern!r}): give a regular expression as text.")
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{owner}({name}={pattern!r}): not a regular expression: {error}.") from None


def _matching(subject: str, pattern: Regex | None) -> str:
    return "" if pattern is None else f"{subject} matching {re.compile(pattern).pattern!r}"
