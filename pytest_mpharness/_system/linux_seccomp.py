"""Makes the Linux kernel hold a process's system calls until another process answers them.

A rank installs a seccomp filter that has a *listener*, and sends the listener's descriptor to its controller.
From then on, each listed call of the rank, its threads and its descendants waits until the controller lets it
go on or supplies its result. The filter cannot be removed. Once the listener is closed, those calls fail with
ENOSYS.

This needs Linux 5.19, which added the flag that keeps a signal from interrupting a call that the controller
has already received.
"""

from __future__ import annotations

import contextlib
import ctypes
import struct
from collections.abc import Iterable
from io import FileIO
from typing import Any, NamedTuple

from .._util import unpatched
from .._util.unpatched import os
from . import linux_syscalls

# These are the instructions of classic BPF that the filter uses, and the offsets of what it can load.
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _FIRST_ARGUMENT_OFFSET = 0, 4, 16
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000

_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
# The flags are TSYNC and TSYNC_ESRCH, which cover the existing threads, NEW_LISTENER and WAIT_KILLABLE_RECV.
_FILTER_FLAGS = 0x01 | 0x10 | 0x08 | 0x20

# These are the listener's ioctl requests, with the structures that they take.
_RECEIVE, _SEND, _IS_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_RESPONSE = struct.Struct("QqiI")
_CONTINUE = 1
_WAKE_ON_SAME_CPU = 1

# If a call fails with this error while a signal is pending, the kernel runs the handler and repeats the call.
_ERESTARTNOINTR = 513


class HeldCall(NamedTuple):
    """A system call that waits for an answer. ``tid`` is the kernel's id of the calling thread."""

    id: int
    tid: int
    name: str
    args: tuple[int, ...]


def hold_calls(names: Iterable[str], *, except_writes_to: int | None) -> int:
    """Hold these system calls of this process from now on, and return the descriptor of the listener.

    Raises OSError if the system does not allow that.
    """
    program = _filter_program(names, except_writes_to)
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    libc = ctypes.PyDLL(None, use_errno=True)
    long = ctypes.c_long
    # Only root may install a filter without first giving up the effect of set-user-ID programs.
    libc.prctl(_PR_SET_NO_NEW_PRIVS, long(1), long(0), long(0), long(0))
    number = linux_syscalls.NUMBERS["seccomp"]
    listener: int = libc.syscall(long(number), long(_SET_MODE_FILTER), long(_FILTER_FLAGS), header)
    if listener < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return listener


def _filter_program(names: Iterable[str], except_writes_to: int | None) -> bytes:
    """Return the BPF program. An instruction has a code, the jumps for true and false, and a value."""
    known = linux_syscalls.NUMBERS
    allow = (_RETURN, 0, 0, _ALLOW)
    notify = (_RETURN, 0, 0, _NOTIFY)
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_OFFSET),
        (_JUMP_IF_EQUAL, 1, 0, linux_syscalls.ARCHITECTURE),
        allow,
        (_LOAD, 0, 0, _NUMBER_OFFSET),
    ]
    if except_writes_to is not None:
        program += [
            (_JUMP_IF_EQUAL, 0, 4, known["write"]),
            (_LOAD, 0, 0, _FIRST_ARGUMENT_OFFSET),
            (_JUMP_IF_EQUAL, 0, 1, except_writes_to),
            allow,
            notify,
        ]
    numbers = [known[name] for name in names if name in known]
    for index, number in enumerate(numbers):
        program.append((_JUMP_IF_EQUAL, len(numbers) - index, 0, number))
    program += [allow, notify]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


class Listener:
    """The controller's end of one filter. Answering the call of a thread that has died has no effect."""

    def __init__(self, file: FileIO) -> None:
        self.file = file
        self._fd = file.fileno()
        fcntl: Any = unpatched.fcntl
        self._ioctl = fcntl.ioctl
        with contextlib.suppress(OSError):  # This makes each call cheaper, and needs Linux 6.6.
            self._ioctl(self._fd, _SET_FLAGS, _WAKE_ON_SAME_CPU)

    def receive(self) -> HeldCall | None:
        """Return the next call, or None if it was withdrawn. Call this only when the file is readable."""
        buffer = bytearray(_NOTIFICATION.size)
        try:
            self._ioctl(self._fd, _RECEIVE, buffer)
        except (FileNotFoundError, InterruptedError):
            return None
        call_id, tid, _, number, _, _, *args = _NOTIFICATION.unpack(buffer)
        return HeldCall(call_id, tid, linux_syscalls.NAMES[number], tuple(args))

    def let_run(self, call: HeldCall) -> None:
        """Let the kernel carry out the call."""
        self._request(_SEND, _RESPONSE.pack(call.id, 0, 0, _CONTINUE))

    def answer(self, call: HeldCall, result: int) -> None:
        """Make the call return ``result``, without carrying it out."""
        self._request(_SEND, _RESPONSE.pack(call.id, result, 0, 0))

    def fail(self, call: HeldCall, error_number: int) -> None:
        """Make the call fail with this error, without carrying it out."""
        self._request(_SEND, _RESPONSE.pack(call.id, 0, -error_number, 0))

    def interrupt(self, call: HeldCall, pid: int, signal_number: int) -> bool:
        """Make the calling thread handle a signal and then repeat the call. Return False if that fails.

        The thread must have a handler for the signal, and must not block it. That the call is still waiting
        proves that the ids belong to a process under this filter, and so to a rank or one of its descendants.
        """
        arguments = map(ctypes.c_long, (linux_syscalls.NUMBERS["tgkill"], pid, call.tid, signal_number))
        if not self.is_waiting(call) or ctypes.PyDLL(None).syscall(*arguments) != 0:
            return False
        self.fail(call, _ERESTARTNOINTR)
        return True

    def is_waiting(self, call: HeldCall) -> bool:
        """Return whether the call still waits for its answer."""
        return self._request(_IS_VALID, struct.pack("Q", call.id))

    def _request(self, request: int, argument: bytes) -> bool:
        """Make a request about one call, and return False if that call no longer exists."""
        while True:
            try:
                self._ioctl(self._fd, request, argument)
            except FileNotFoundError:
                return False
            except InterruptedError:
                continue
            return True
