"""Finds the line of code that has made a held call.

The scheduler interrupts the call with a signal. faulthandler's handler writes the thread's stack to a file,
and the kernel then repeats the call. That is too slow for every run, so only the last replay does it.
"""

from __future__ import annotations

from .. import _system as system
from .._protocol.scheduling import STACK_FD, STACK_SIGNAL
from .._protocol.stacks import own_frames, parse_frames
from .._system import linux_proc
from .._util.code_origins import is_standard
from .._util.unpatched import io, os
from .dispatcher import Dispatcher
from .threads import Thread

_DUMP_TIMEOUT = 5.0


def place_of(thread: Thread, dispatcher: Dispatcher) -> str:
    """Return the file name and line of a held thread, or the name of its program if it is not Python.

    The thread is held again afterwards, unless it has died.
    """
    assert thread.call is not None
    status = linux_proc.status(thread.tid)
    path = linux_proc.open_file(thread.tid, STACK_FD)
    if status is None or not status.handles(STACK_SIGNAL) or not system.exists(path):
        return linux_proc.program_name(thread.tid)
    os.truncate(path, 0)
    if thread.rank.listener.interrupt(thread.call, thread.pid, STACK_SIGNAL):
        thread.is_repeating_call = True
        give_up_at = system.now() + _DUMP_TIMEOUT
        while thread.is_repeating_call and system.now() < give_up_at:
            dispatcher.receive(system.TICK)
    with io.FileIO(path) as file:
        frames = own_frames(parse_frames(file.readall().decode(errors="replace")))
    # Leave out the standard library, unless the thread runs nothing else, as the thread of a queue does.
    frames = [frame for frame in frames if not is_standard(frame[0])] or frames
    if not frames:
        return ""
    filename, line, _ = frames[0]
    return f"{os.path.basename(filename)}:{line}"
