"""The harness's open files, which no forked child may keep.

A stray copy of a lifeline's write end would let ranks outlive their controller, whoever forked.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from io import FileIO
from typing import Protocol, TypeVar

from .. import _system as system


class Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closable)

_private: set[Closable] = set()
_lock = threading.RLock()  # held over every fork, so that none sees a file before it is listed
_handover = threading.local()


def private(opener: Callable[[], C]) -> C:
    with _lock:
        file = opener()
        _private.add(file)
    return file


def adopt(file: C) -> C:
    """List a file that is open already. A fork in another thread may have copied it."""
    return private(lambda: file)


def private_pair(opener: Callable[[], tuple[C, C]]) -> tuple[C, C]:
    with _lock:
        pair = opener()
        _private.update(pair)
    return pair


def pipe() -> tuple[FileIO, FileIO]:
    return private_pair(system.pipes.pipe)


def close(*files: Closable | None) -> None:
    with _lock:
        for file in filter(None, files):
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
    global _lock
    _lock = threading.RLock()
    _private.difference_update(vars(_handover).pop("files", ()))
    while _private:
        with contextlib.suppress(OSError):
            _private.pop().close()


system.at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_close_in_child,
)
