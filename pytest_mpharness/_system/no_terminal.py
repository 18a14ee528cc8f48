"""Without POSIX signals there is no job control, and so no way to lend the terminal."""

from __future__ import annotations

import contextlib


def why_not_to_lend() -> str | None:
    return "this platform cannot lend it to a rank. Print, or attach a remote debugger"


def in_the_foreground(process_group: int) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def ignoring_ctrl_z() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()
