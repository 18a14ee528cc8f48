"""Keeps a list of the harness's open files, and closes them in every forked child.

A forked child inherits all descriptors, even those that are marked close-on-exec. If it kept the write end of
a parent-death pipe, the pipe would stay open when the controller died, and the rank would live on. That holds
whether the harness or the user's code has forked, so the files are closed by an at-fork hook.

In every process, the harness opens such files through ``private``, and closes them through ``close``.
``handing_over`` lets one child keep the files that are meant for it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from io import FileIO
from typing import Protocol, TypeVar

from .. import _system as system


class Closable(Protocol):
    """A file, a socket, or any other object that holds descriptors until it is closed."""

    def close(self) -> None: ...


C = TypeVar("C", bound=Closable)

_private: set[Closable] = set()
# Every fork takes this lock, so that no fork happens between opening a file and adding it to the list.
_lock = threading.RLock()
# Inside handing_over(), the attribute `files` holds the files that this thread's child may keep.
_handover = threading.local()


def private(opener: Callable[[], C]) -> C:
    """Call ``opener`` and return the file that it opens. Forked children will close their copies of it."""
    with _lock:
        file = opener()
        _private.add(file)
    return file


def adopt(file: C) -> C:
    """Add a file that is already open to the list, and return it.

    Prefer ``private`` where possible, because another thread may have forked since this file was opened.
    """
    return private(lambda: file)


def private_pair(opener: Callable[[], tuple[C, C]]) -> tuple[C, C]:
    """Do the same as ``private``, for an ``opener`` that returns two files."""
    with _lock:
        pair = opener()
        _private.update(pair)
    return pair


def pipe() -> tuple[FileIO, FileIO]:
    """Return the read end and the write end of a new private pipe."""
    return private_pair(system.pipes.pipe)


def close(*files: Closable | None) -> None:
    """Close the files and remove them from the list. Skip any that is None."""
    with _lock:
        for file in files:
            if file:
                _private.discard(file)
                file.close()


@contextlib.contextmanager
def handing_over(*files: Closable) -> Iterator[None]:
    """Let the child that this thread starts in the block keep ``files``."""
    _handover.files = files
    try:
        yield
    finally:
        _handover.files = ()


def _close_in_child() -> None:
    """Close the private files in a child that has just been forked, except those that were handed over."""
    global _lock
    _lock = threading.RLock()  # The inherited lock was taken for the fork, and is still held.
    handed_over = vars(_handover).pop("files", ())
    _private.difference_update(handed_over)
    while _private:
        with contextlib.suppress(OSError):
            _private.pop().close()


# The lambdas look up `_lock` at each fork, because a child replaces it.
system.at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_close_in_child,
)
