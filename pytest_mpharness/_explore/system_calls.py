"""Decides whether a held call is a point, and describes it.

A call on a file is a point if the file is under ``tmp_path`` or ``explore_paths``. A call on a pipe is one if
the rank was given that pipe. A call that takes or releases a file lock is always one.

The kernel does not tell the scheduler what a call returns. So the description looks at the file system just
before the call, to say for example that the file is missing.
"""

from __future__ import annotations

import stat
import struct
from typing import Any

from .._protocol.scheduling import Question
from .._system import linux_proc
from .._system.linux_proc import as_int
from .._system.linux_seccomp import HeldCall
from .._util.unpatched import os
from .shared_things import SharedThings
from .steps import Point
from .threads import Thread

# Each of these calls has a verb, and a pair of indices into its arguments for each path that it takes. The
# first is that of the folder's descriptor, or None if the call has none. The second is that of the path.
_FIRST, _AT = ((None, 0),), ((0, 1),)
_BOTH, _BOTH_AT = ((None, 0), (None, 1)), ((0, 1), (2, 3))
_PATH_CALLS: dict[str, tuple[str, tuple[tuple[int | None, int], ...]]] = {
    **dict.fromkeys(("stat", "lstat", "access"), ("stat", _FIRST)),
    **dict.fromkeys(("newfstatat", "statx", "faccessat", "faccessat2"), ("stat", _AT)),
    **dict.fromkeys(("open", "creat"), ("open", _FIRST)),
    **dict.fromkeys(("openat", "openat2"), ("open", _AT)),
    **dict.fromkeys(("renameat", "renameat2"), ("rename", _BOTH_AT)),
    **dict.fromkeys(("fchmodat", "fchmodat2"), ("chmod", _AT)),
    **{
        name: (name, _FIRST)
        for name in ("readlink", "mkdir", "mknod", "unlink", "rmdir", "truncate", "chmod")
    },
    **{f"{name}at": (name, _AT) for name in ("readlink", "mkdir", "mknod", "unlink")},
    "rename": ("rename", _BOTH),
    "link": ("link", _BOTH),
    "linkat": ("link", _BOTH_AT),
    "symlink": ("symlink", ((None, 1),)),
    "symlinkat": ("symlink", ((1, 2),)),
    "utimensat": ("touch", _AT),
}
# Each of these calls has a verb for each argument that is a descriptor. The first shared one counts.
_DESCRIPTOR_CALLS: dict[str, tuple[tuple[str, int], ...]] = {
    **dict.fromkeys(("read", "readv", "pread64", "preadv", "preadv2", "recvfrom"), (("read", 0),)),
    **dict.fromkeys(("write", "writev", "pwrite64", "pwritev", "pwritev2", "sendto"), (("write", 0),)),
    **dict.fromkeys(("fsync", "fdatasync"), (("fsync", 0),)),
    **dict.fromkeys(("copy_file_range", "splice"), (("write", 2), ("read", 0))),
    "sendfile": (("write", 0), ("read", 1)),
    "fallocate": (("allocate", 0),),
    "ftruncate": (("truncate", 0),),
    "fchmod": (("chmod", 0),),
    "fstat": (("stat", 0),),
    "getdents64": (("list", 0),),
    "close": (("close", 0),),
}
_CREATING_VERBS = ("create", "mkdir", "mknod", "link", "symlink")
_READ_ONLY_VERBS = ("stat", "open", "readlink", "read", "list", "fsync", "test the lock of")
_WRITING_VERBS = ("write", "allocate", "fsync")
_OPENING_VERBS = ("open", "create", "open and empty")
SET_TIMES = "set the times of"

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR
_AT_REMOVEDIR = 0x200
_AT_EMPTY_PATH = 0x1000
_LOCK_SHARED, _LOCK_UNLOCK = 1, 8  # These are flags of flock.
_GET_LOCK_COMMANDS = (5, 36)  # These are F_GETLK and F_OFD_GETLK.
_SET_LOCK_COMMANDS = (6, 7, 37, 38)  # These are F_SETLK, F_SETLKW, F_OFD_SETLK and F_OFD_SETLKW.
_READ_LOCK, _NO_LOCK = 0, 2
_DELETED = " (deleted)"


class PointReader:
    """Describes the calls of one run."""

    def __init__(self, things: SharedThings) -> None:
        self._things = things
        # Closing a file is a point only if its process has locked it, since closing then releases the lock.
        self._locked: set[tuple[int, int]] = set()  # Each pair holds a pid and an inode.
        self._opened_as: dict[tuple[int, int], str] = {}  # the path under which a pid has opened an inode

    def of_question(self, question: Question) -> Point:
        """Return the point that a question of the kind "point" or "sleep" stands for."""
        kind, _, name = question.thing.partition(":")
        if question.kind == "sleep":
            return sleep_point(question.duration / 1e9)
        if kind == "collective":
            return Point(question.verb, "", (kind,))
        # Points with different names may well guard the same memory.
        if kind == "point":
            return Point(question.verb, name and repr(name), (kind,), changes=True)
        target = self._things.numbered_name(kind, question.thing)
        return Point(question.verb, target, (question.thing,), changes=True)

    def of_call(self, thread: Thread, call: HeldCall) -> Point | None:
        """Return the point that a call on a file or a pipe stands for, or None if it is not one."""
        if call.name in ("flock", "fcntl"):
            return self._of_lock_call(thread, call)
        for verb, index in _DESCRIPTOR_CALLS.get(call.name, ()):
            point = self._of_descriptor(thread, verb, call.args[index])
            if point is not None:
                return point
        return self._of_path_call(thread, call) if call.name in _PATH_CALLS else None

    def _of_path_call(self, thread: Thread, call: HeldCall) -> Point | None:
        verb, arguments = _PATH_CALLS[call.name]
        args = call.args
        if _is_stat_of_descriptor(call):
            return self._of_descriptor(thread, "stat", args[0])
        paths = [
            linux_proc.path_argument(thread.tid, None if folder is None else args[folder], args[index])
            for folder, index in arguments
        ]
        shared = [self._things.shared_path(path) for path in paths]
        if not any(shared) and (
            verb not in _READ_ONLY_VERBS or (verb == "open" and _open_flags(call) & _WRITING_FLAGS)
        ):
            self._things.note_unshared_change(paths[0])
        if not any(shared) or (verb in (*_READ_ONLY_VERBS, "mkdir") and self._things.is_tmp_path(paths[0])):
            return None
        things = tuple(filter(None, shared))
        target = " -> ".join(map(self._things.file_name, paths))
        found = _stat(paths[-1] if verb == "link" else paths[0], follow_symlinks=verb in ("open", "stat"))
        if verb == "open":
            verb = _open_verb(_open_flags(call), exists=found is not None)
            if found is not None:
                self._opened_as[thread.pid, found.st_ino] = things[0]
        elif call.name == "unlinkat" and args[2] & _AT_REMOVEDIR:
            verb = "rmdir"
        elif verb == "touch" and args[2]:
            verb = SET_TIMES
        if verb in _CREATING_VERBS:
            is_new = found is None
            return Point(verb, target, things, is_new, is_new, remark="" if is_new else "exists already")
        if found is None:
            return Point(verb, target, things, remark="missing")
        return Point(verb, target, things, changes=verb not in _READ_ONLY_VERBS)

    def _of_descriptor(
        self, thread: Thread, verb: str, fd: int, *, is_any_file: bool = False
    ) -> Point | None:
        """Return the point of a call on a descriptor, or None if it is not one.

        Lock calls pass ``is_any_file=True``, because they are points even if the file is not shared.
        """
        name = linux_proc.open_file(thread.tid, fd)
        if name in thread.rank.pipes.given_pipes:
            # A child closes the pipes that it has inherited as it starts, even those it knows nothing of.
            if verb not in ("read", "write") and not (verb == "close" and thread.pid == thread.rank.pid):
                return None
            # The two ends of a socket pair have different names, so all socket pairs count as one thing.
            kind = "pipe" if name.startswith("pipe:") else "connection"
            thing = name if kind == "pipe" else kind
            return Point(verb, self._things.numbered_name(kind, name), (thing,), changes=True)

        path = name.removesuffix(_DELETED)
        shared = self._things.shared_path(path)
        if shared is None and not (is_any_file or (verb == "close" and self._locked)):
            return None
        # Python calls fstat on each file that it opens. A point there would only double the orders.
        if verb == "stat" and thread.last_step is not None and thread.last_step.point.verb in _OPENING_VERBS:
            return None
        found = _stat(linux_proc.descriptor_path(thread.tid, fd))
        if found is None or (verb == "stat" and stat.S_ISDIR(found.st_mode)):
            return None
        key = thread.pid, found.st_ino
        if is_any_file:
            self._locked.add(key)
        if verb == "close" and key not in self._locked and not (shared and stat.S_ISFIFO(found.st_mode)):
            return None
        target = self._things.file_name(path)
        opened_as = self._opened_as.get(key, shared)
        if opened_as != shared and opened_as is not None:
            target = f"the old {self._things.file_name(opened_as)}"
        elif name != path:
            target = f"the old {target}"
        changes = verb not in _READ_ONLY_VERBS or (verb == "read" and stat.S_ISFIFO(found.st_mode))
        needs_space = verb in _WRITING_VERBS and stat.S_ISREG(found.st_mode)
        return Point(verb, target, (shared or path,), changes, needs_space)

    def _of_lock_call(self, thread: Thread, call: HeldCall) -> Point | None:
        fd, command = call.args[0], as_int(call.args[1])
        if call.name == "flock":
            is_unlock = bool(command & _LOCK_UNLOCK)
            verb = "unlock" if is_unlock else "read-lock" if command & _LOCK_SHARED else "lock"
        elif command in _GET_LOCK_COMMANDS:
            verb = "test the lock of"
        elif command in _SET_LOCK_COMMANDS:
            lock_type = int.from_bytes(linux_proc.read_memory(thread.tid, call.args[2], 2), "little")
            verb = {_READ_LOCK: "read-lock", _NO_LOCK: "unlock"}.get(lock_type, "lock")
        else:
            return None
        return self._of_descriptor(thread, verb, fd, is_any_file=True)


def sleep_point(seconds: float) -> Point:
    return Point("sleep", f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s", seconds=seconds)


def read_seconds(tid: int, address: int) -> float:
    """Return the value of a ``timespec`` in a thread's memory, or 0 if it cannot be read."""
    data = linux_proc.read_memory(tid, address, 16)
    seconds, fraction = struct.unpack("qq", data) if len(data) == 16 else (0, 0)
    return float(seconds + fraction / 1e9)


def _is_stat_of_descriptor(call: HeldCall) -> bool:
    """Return whether the call is ``fstat`` in another form."""
    flags_index = {"newfstatat": 3, "statx": 2}.get(call.name)
    if flags_index is None or not call.args[flags_index] & _AT_EMPTY_PATH:
        return False
    return linux_proc.read_memory(call.tid, call.args[1], 1) in (b"", b"\0")


def _open_flags(call: HeldCall) -> int:
    if call.name == "creat":
        return os.O_CREAT | os.O_TRUNC
    if call.name == "openat2":
        return int.from_bytes(linux_proc.read_memory(call.tid, call.args[2], 8), "little")
    return call.args[1 if call.name == "open" else 2]


def _open_verb(flags: int, *, exists: bool) -> str:
    if flags & os.O_CREAT and (flags & os.O_EXCL or not exists):
        return "create"
    return "open and empty" if flags & os.O_TRUNC and exists else "open"


def _stat(path: str, *, follow_symlinks: bool = True) -> Any:
    try:
        return os.stat(path, follow_symlinks=follow_symlinks)
    except OSError:
        return None
