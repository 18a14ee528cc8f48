"""``die_with_parent``, which users call in the child processes that they start themselves.

It is unrelated to the parent-death pipe, which ties each rank to its controller.
"""

from __future__ import annotations

import ctypes
import signal
import sys

from .. import _system as system
from .._system.signal_names import SIGKILL, parse_signal
from .._util.unpatched import os

__tracebackhide__ = True

_PR_SET_PDEATHSIG = 1

# Look up prctl on import. `die_with_parent` may run between fork and exec, when the dynamic loader's lock
# may be held by a thread that does not exist in the child.
_prctl = ctypes.CDLL(None, use_errno=True).prctl if sys.platform == "linux" else None
_own_pid = system.getpid()
# In a forked child, this is the pid of the parent. `os.getppid` gives another pid once the parent has died.
_forked_by: int | None = None


def die_with_parent(sig: int | str = SIGKILL) -> None:
    """Ask the kernel to send a signal to the calling process when its parent ends. This works only on Linux.

    Call it in the child, or pass it to ``subprocess.Popen`` as ``preexec_fn``. The ranks of nested groups do
    not need it.

    It uses ``PR_SET_PDEATHSIG``, and has the same limits. The signal is sent when the *thread* that started
    the child ends. The setting does not apply to grandchildren, and a set-user-id program loses it.

    Args:
        sig: The signal to send, as a number or as a name such as ``"SIGTERM"``.

    Raises:
        NotImplementedError: The platform is not Linux.
        ValueError: There is no such signal.
        OSError: The kernel has rejected the request.
    """
    number = parse_signal(sig)
    if _prctl is None:
        raise NotImplementedError("die_with_parent needs Linux. Elsewhere, have the child watch a pipe.")
    parent = _forked_by or os.getppid()
    unused = ctypes.c_ulong(0)
    if _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number), unused, unused, unused) != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"prctl(PR_SET_PDEATHSIG): {os.strerror(code)}")
    if os.getppid() != parent:
        # The parent died before the request took effect, so the kernel will not send the signal.
        signal.raise_signal(number)


def _remember_parent() -> None:
    global _own_pid, _forked_by
    _forked_by = _own_pid  # This still holds the value that the parent stored.
    _own_pid = system.getpid()


system.at_fork(after_in_child=_remember_parent)
