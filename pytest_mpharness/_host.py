"""What the program that launches ranks has a say in. Under pytest, the pytest side takes its place."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from importlib.abc import Loader
    from pdb import Pdb


class Rewriter(Protocol):
    """Knows the modules that were compiled in a special way, and compiles them so in a rank. Pickles."""

    def paths(self) -> Mapping[str, str]: ...

    def loader(self, name: str, path: str) -> Loader: ...

    def explain(self, left: object, right: object) -> list[str]:
        """What a failed ``assert left == right`` shows, or nothing."""

    def arrive(self, needed: Iterable[str]) -> None:
        """Called in a rank, before it imports ``needed``."""


class Host:
    def __init__(self, preparations: Sequence[Callable[[], object]] = ()) -> None:
        """A rank passes on to its own ranks the ``preparations`` that it was given."""
        self._preparations = preparations

    def preparations(self, start_method: str) -> Sequence[Callable[[], object]]:
        """Return the functions that a process must call before it loads a launched function."""
        return self._preparations

    def command_variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return the variables to add for a command that would otherwise start with ``environ``."""
        return {}

    def own_streams(self) -> contextlib.AbstractContextManager[object]:
        """In the block the standard streams are those that this process was started with."""
        return contextlib.nullcontext()

    def captures_output(self) -> bool:
        """Whether what this process prints ends up in its memory."""
        return False

    def debugging(self) -> contextlib.AbstractContextManager[object]:
        """In the block one of this process's ranks is at a debugger's prompt."""
        return contextlib.nullcontext()

    def debugger(self, header: str | None = None, **options: Any) -> Pdb:
        """For a breakpoint in this process, which is a rank."""
        import pdb

        if header is not None:
            print(header)
        return pdb.Pdb(**options)

    def test_id(self) -> str | None:
        """Of the test that runs."""
        return None

    def project_root(self) -> str:
        """Return the folder of the user's project."""
        return sys.path[0] if sys.path else ""

    def note(self, text: str, *, is_detail: bool = False) -> None:
        """Tell the user of a finding that is no fault of theirs. A detail is shown only on request."""
        if not is_detail and text not in _logged_notes:
            import logging

            _logged_notes.add(text)
            logging.getLogger("pytest_mpharness").warning(text)

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=1)

    def warn_of_exception(self, message: str, *, in_thread: bool) -> None:
        """A launched function has had an exception in a thread, or else an unraisable one."""
        self.warn(message)

    def group_finished(self, group: Any) -> None:
        """Called once for a ``Group``, when all of its ranks have ended."""

    def leave(self) -> None:
        """In a forked rank that only runs a function: undo what would swallow its output."""


_logged_notes: set[str] = set()
current = Host()
rewriter: Rewriter | None = None  # a rank takes over its controller's


def set_host(host: Host) -> None:
    global current
    current = host


def set_rewriter(new: Rewriter | None) -> None:
    global rewriter
    rewriter = new
