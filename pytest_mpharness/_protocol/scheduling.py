"""The protocol between the ranks of a search and the scheduler in their controller.

Most points are system calls, which the kernel holds. A semaphore, a collective, a sleep and ``point()`` need
a call of their own. The process writes a ``Question`` to ``SCHEDULER_FD``, a descriptor that cannot exist.
The kernel holds that write like any other, the scheduler reads the text from the process's memory, and the
write's result is the answer. This works in any thread and any descendant, without a channel. Outside a search
the write simply fails.
"""

from __future__ import annotations

import errno
import signal
from typing import Literal, NamedTuple

from .._util.records import light_dataclass
from .._util.unpatched import os
from .messages import Request

SCHEDULER_FD = 0x4D504800

# To learn the source line of a step, the scheduler sends the thread this signal. faulthandler then writes the
# thread's stack to this descriptor, which leads to the file `stack_path`.
STACK_SIGNAL: int = getattr(signal, "SIGRTMIN", 0) + 8
STACK_FD = 987

# The kernel holds these calls. `_explore/system_calls.py` decides which of them are points.
FILE_CALLS = (
    *("open", "openat", "openat2", "creat", "close", "flock", "fcntl", "fsync", "fdatasync"),
    *("read", "readv", "pread64", "preadv", "preadv2", "recvfrom", "getdents64", "readlink", "readlinkat"),
    *("write", "writev", "pwrite64", "pwritev", "pwritev2", "sendto"),
    *("sendfile", "splice", "copy_file_range"),
    *("stat", "lstat", "fstat", "newfstatat", "statx", "access", "faccessat", "faccessat2"),
    *("mkdir", "mkdirat", "mknod", "mknodat", "link", "linkat", "symlink", "symlinkat"),
    *("rename", "renameat", "renameat2", "unlink", "unlinkat", "rmdir", "truncate", "ftruncate", "fallocate"),
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "utimensat"),
)
SLEEP_CALLS = ("nanosleep", "clock_nanosleep")
TIMER_CALLS = ("alarm", "setitimer", "timer_settime", "timerfd_settime")
HELD_CALLS = (*FILE_CALLS, *SLEEP_CALLS, *TIMER_CALLS, "exit_group", "kill", "socket")

# These are the answers to a question of the kind "sleep" or "wait".
TRY_AGAIN = 0
TIME_IS_UP = 1

# This is the verb of a question for the time, if the caller may compute a deadline from the answer.
MAY_SET_DEADLINE = "watch"

_MAX_TEXT_LENGTH = 200


class Question(NamedTuple):
    """A thread's call to the scheduler.

    Attributes:
        kind: "clock" and "wall clock" are answered with the simulated time, in nanoseconds. "point" is
            answered when the thread may go on. "sleep" is a point that lasts until ``deadline``. "wait" means
            that the thread has found that it must wait for a lock or a descriptor.
        verb: What the thread is about to do, such as "acquire".
        thing: The name of what it touches, which is the same in all processes.
        deadline: The reading of the simulated monotonic clock at which the wait ends, or 0 if it has no
            limit.
        duration: The full length of the sleep or the wait, in nanoseconds.
    """

    kind: Literal["clock", "wall clock", "point", "sleep", "wait"]
    verb: str = ""
    thing: str = ""
    deadline: int = 0
    duration: int = 0

    def ask(self) -> int | None:
        """Wait for the scheduler's answer and return it. Return None if no scheduler is in control."""
        thing = self.thing[:_MAX_TEXT_LENGTH]
        text = f"{self.kind}\0{self.deadline}\0{self.duration}\0{self.verb[:_MAX_TEXT_LENGTH]}\0{thing}"
        try:
            return os.write(SCHEDULER_FD, text.encode(errors="backslashreplace"))
        except OSError as error:
            if error.errno not in (errno.EBADF, errno.ENOSYS):
                raise  # A signal handler has raised this, for example as a TimeoutError.
            return None

    @classmethod
    def decode(cls, data: bytes) -> Question:
        kind, deadline, duration, verb, thing = data.decode().split("\0", 4)
        return cls(kind, verb, thing, int(deadline), int(duration))  # type: ignore[arg-type]


def stack_path(children_folder: str) -> str:
    """Return the file to which a rank and its descendants write the stacks of their steps."""
    return os.path.join(children_folder, "steps")


@light_dataclass
class CallsAreHeld(Request):
    """A rank's message that it has installed its filter. The listener comes with it, and there is no reply.

    Attributes:
        given_pipes: The kernel's names of the pipes and socket pairs that the rank had when it was loaded.
        own_pipes: The names of those that connect it to the harness.
        has_sockets: Whether it had any other socket.
    """

    given_pipes: frozenset[str]
    own_pipes: frozenset[str]
    has_sockets: bool


@light_dataclass
class CannotHoldCalls:
    """A rank's message that the system has refused its filter."""

    reason: str
