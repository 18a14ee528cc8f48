"""Signals by name and by number."""

from __future__ import annotations

import signal

from .._util.text import suggest

SIGKILL: int = getattr(signal, "SIGKILL", 9)  # on Windows it stands for TerminateProcess


def parse_signal(value: object) -> int:
    """The number of a signal given as ``"SIGABRT"``, ``"abrt"``, ``6`` or an enum member."""
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise TypeError("a signal is a name such as 'SIGTERM', or a number.")
    if isinstance(value, int) or value.isdecimal():
        if int(value) not in {*signal.valid_signals(), SIGKILL}:
            raise ValueError(f"no signal has the number {value}.")
        return int(value)
    name = "SIG" + value.strip().upper().removeprefix("SIG")
    known: dict[str, int] = {**signal.Signals.__members__, "SIGKILL": SIGKILL}
    known |= {signal_name(number): number for number in signal.valid_signals()}  # such as SIGRTMIN+1
    if name not in known:
        raise ValueError(f"there is no signal {value!r}. {suggest(name, known)}")
    return int(known[name])


def signal_name(number: int) -> str:
    """One name for each number: SIGIOT is SIGABRT."""
    try:
        return "SIGKILL" if number == SIGKILL else signal.Signals(number).name
    except ValueError:
        first_realtime = getattr(signal, "SIGRTMIN", signal.NSIG)
        return f"SIGRTMIN+{number - first_realtime}" if number > first_realtime else f"SIG{number}"
