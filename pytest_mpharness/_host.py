"""The callbacks through which the lower layers reach pytest without importing it.

The host is the program that launches ranks. Code that needs its output capture, debugger, warnings or hooks
calls a method of ``current``. The base class ``Host`` serves plain scripts, and ranks that run a launched
function. During a pytest session the plugin replaces it with a ``PytestHost``.

``rewriter`` gives access to pytest's assertion rewriting in the same way.

Runs in: any process.
May import: nothing else of the harness.
"""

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
    """Knows which modules had their asserts rewritten in the controller, and rewrites them in a rank too.

    An implementation must be picklable, because the controller sends it to its ranks.
    """

    def paths(self) -> Mapping[str, str]:
        """Return the file of each rewritten module, by the module's name."""

    def loader(self, name: str, path: str) -> Loader:
        """Return a loader that rewrites the asserts of this module."""

    def explain(self, left: object, right: object) -> list[str]:
        """Return the lines that a failed ``assert left == right`` would show. The list may be empty."""

    def prepare_for_imports(self, needed: Iterable[str]) -> None:
        """Prepare for the modules in ``needed``. A rank calls this before it imports them."""


class Host:
    """The default host, which does not use pytest.

    A rank that runs a launched function creates one with the ``preparations`` that it was given, and so
    passes them on to any ranks that it launches itself.
    """

    def __init__(self, preparations: Sequence[Callable[[], object]] = ()) -> None:
        self._preparations = preparations

    def preparations(self, start_method: str) -> Sequence[Callable[[], object]]:
        """Return the functions that a process must call before it loads a launched function."""
        return self._preparations

    def command_variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return the variables to add for a command that would otherwise start with ``environ``."""
        return {}

    def own_streams(self) -> contextlib.AbstractContextManager[object]:
        """Return a context manager that restores the standard streams that this process started with."""
        return contextlib.nullcontext()

    def captures_output(self) -> bool:
        """Return whether the host captures what this process prints, and so keeps it in memory."""
        return False

    def test_reads_output(self) -> bool:
        """Return whether the running test reads what processes print, as it does with ``capfd``."""
        return False

    def call_before_output_is_read(self, callback: Callable[[], object]) -> None:
        """Register a function to call each time the running test is about to read that output."""

    def wants_output_times(self) -> bool:
        """Return whether groups must record when their ranks write output, for a timeline."""
        return False

    def debugging(self) -> contextlib.AbstractContextManager[object]:
        """Return a context manager to hold while one of this process's ranks is at a debugger's prompt."""
        return contextlib.nullcontext()

    def debugger(self, header: str | None = None, **options: Any) -> Pdb:
        """Return a debugger for a breakpoint in this process, which is a rank."""
        import pdb

        if header is not None:
            print(header)
        return pdb.Pdb(**options)

    def test_id(self) -> str | None:
        """Return the node id of the running test, or None if no test is running."""
        return None

    def project_root(self) -> str:
        """Return the folder of the user's project."""
        return sys.path[0] if sys.path else ""

    def listen_address(self) -> str:
        """Return the address at which the ranks of a launcher reach this process."""
        return "127.0.0.1"

    def temporary_root(self) -> str | None:
        """Return the folder that holds the tests' ``tmp_path``, or None if there is no such folder."""
        return None

    def environ_at_start(self) -> Mapping[str, str] | None:
        """Return the variables with which the session was started, or None if they are not known."""
        return None

    def skip_test(self, reason: str) -> None:
        """Raise the exception that skips the running test. Do nothing if no test is running."""

    def as_skip(self, error: Any, reason: str) -> Any:
        """Return a form of the ``ProcessException`` that skips the running test unless it is caught."""
        return error

    def note(self, text: str, *, is_detail: bool = False) -> None:
        """Show the user a note about something that is not their fault. Each text is shown once.

        A note with ``is_detail`` is shown only on request, as with pytest's ``-v``. The default host has no
        such option, and drops the note.
        """
        if not is_detail and text not in _logged_notes:
            import logging

            _logged_notes.add(text)
            logging.getLogger("pytest_mpharness").warning(text)

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=1)

    def warn_of_exception(self, message: str, *, in_thread: bool) -> None:
        """Warn that a launched function had an exception that nothing could catch.

        ``in_thread`` is True if the exception ended a thread, and False if it was unraisable.
        """
        self.warn(message)

    def group_launched(self, group: Any) -> None:
        """React to a new ``Group``, which has no ranks yet."""

    def group_finished(self, group: Any) -> None:
        """React to the end of a ``Group``. Each group calls this once, when all of its ranks have ended."""

    def stop_capturing(self) -> None:
        """Undo the host's capture of output and warnings.

        A rank calls this before it runs a launched function. If it was forked, it has inherited the capture,
        which would hide its output from the controller.
        """


_logged_notes: set[str] = set()
current = Host()
rewriter: Rewriter | None = None  # A rank sets this to the rewriter that its controller has sent.


def set_host(host: Host) -> None:
    global current
    current = host


def set_rewriter(new: Rewriter | None) -> None:
    global rewriter
    rewriter = new
