"""``die_with_parent``, for the children that users start themselves."""

from __future__ import annotations

import ctypes
import signal
import sys

from .. import _system as system
from .._system.signal_names import SIGKILL, parse_signal
from .._util.unpatched import os

__tracebackhide__ = True

_PR_SET_PDEATHSIG = 1

# Looked up now: between fork and exec, the loader's lock may belong to a thread that is gone.
_prctl = ctypes.CDLL(None, use_errno=True).prctl if sys.platform == "linux" else None
_own_pid = system.getpid()
_forked_by: int | None = None


def die_with_parent(sig: int | str = SIGKILL) -> None:
    """Have the kernel send ``sig`` to this process when the thread that started it ends. Linux only.

    Call it in the child, or pass it to ``subprocess.Popen`` as ``preexec_fn``.
    """
    number = parse_signal(sig)
    if _prctl is None:
        raise NotImplementedError("die_with_parent needs Linux. Elsewhere, have the child watch a pipe.")
    parent = _forked_by or os.getppid()
    if _prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (number, 0, 0, 0))):
        code = ctypes.get_errno()
        raise OSError(code, f"prctl(PR_SET_PDEATHSIG): {os.strerror(code)}")
    if os.getppid() != parent:  # it has died too soon for the kernel to tell
        signal.raise_signal(number)


def _note_parent() -> None:
    global _own_pid, _forked_by
    _own_pid, _forked_by = system.getpid(), _own_pid


system.at_fork(after_in_child=_note_parent)
