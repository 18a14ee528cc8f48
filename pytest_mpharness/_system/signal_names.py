"""Converts between the names and the numbers of signals, for options and for messages."""

from __future__ import annotations

import signal

from .._util.text import suggest

# Windows has no SIGKILL. There the harness uses this number to mean TerminateProcess.
SIGKILL: int = getattr(signal, "SIGKILL", 9)


def parse_signal(value: object) -> int:
    """Return the number of a signal that is given as ``"SIGABRT"``, ``"abrt"``, ``6`` or an enum member.

    Raise TypeError for any other type of value, and ValueError if this system has no such signal.
    """
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise TypeError("a signal is a name such as 'SIGTERM', or a number.")
    if isinstance(value, int) or value.isdecimal():
        if int(value) not in {*signal.valid_signals(), SIGKILL}:
            raise ValueError(f"no signal has the number {value}.")
        return int(value)
    name = "SIG" + value.strip().upper().removeprefix("SIG")
    known: dict[str, int] = {**signal.Signals.__members__, "SIGKILL": SIGKILL}
    # Add the names that the enum lacks, such as SIGRTMIN+1.
    known |= {signal_name(number): number for number in signal.valid_signals()}
    if name not in known:
        raise ValueError(f"there is no signal {value!r}. {suggest(name, known)}")
    return int(known[name])


def signal_name(number: int) -> str:
    """Return the name of a signal. If it has several, return the main one: SIGABRT and not SIGIOT."""
    if number == SIGKILL:
        return "SIGKILL"
    try:
        return signal.Signals(number).name
    except ValueError:
        first_realtime = getattr(signal, "SIGRTMIN", signal.NSIG)
        if number > first_realtime:
            return f"SIGRTMIN+{number - first_realtime}"
        return f"SIG{number}"


def describe_exit(code: int) -> str:
    """Return a phrase such as "exited with code 3" or "was killed by SIGSEGV"."""
    return f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"
