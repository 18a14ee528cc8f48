"""Runs pdb in a rank, on a terminal that the rank borrows from its controller.

A rank has no terminal. For each prompt of the debugger, it sends ``TerminalRequest`` to the controller, which
replies with its own three standard descriptors when no other rank is using them. The rank puts those in place
of its own while the prompt lasts, and then sends ``TerminalReturned``.

The controller's side of this is in ``_controller/terminal.py``.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from .. import _host as host
from .. import _system as system
from .._protocol.messages import Request
from .._system import environment
from .._system.children import flush_streams
from .._util.records import light_dataclass
from .._util.unpatched import os
from . import connection

if TYPE_CHECKING:
    from pdb import Pdb

__tracebackhide__ = True


@light_dataclass
class TerminalRequest(Request):
    """A rank's request to borrow the terminal.

    The reply is None and comes with the three standard descriptors, or it is the reason for a rejection.
    """


@dataclass
class TerminalReturned:
    """The message with which a rank gives the terminal back."""

    # What the debugger does next. After "step" it will soon need the terminal again.
    then: Literal["continue", "step", "quit"] = "continue"


class NoTerminal(RuntimeError):
    """Raised at a breakpoint in a rank, if no terminal is available for the debugger.

    The message gives the reason.
    """

    __module__ = "pytest_mpharness"

    def __str__(self) -> str:
        return f"there is no terminal for the debugger: {self.args[0]}"


class _BorrowedTerminal(threading.local):
    """The terminal that the current thread has borrowed.

    Each thread asks for the terminal separately, so that two threads never share a prompt.
    """

    fds: list[int] | None = None  # None while the thread does not have the terminal.
    return_message: TerminalReturned  # Sent to the controller when the thread gives the terminal back.


_borrowed = _BorrowedTerminal()


def install() -> None:
    """Make ``breakpoint()`` and ``pdb.set_trace()`` use this module's ``set_trace``.

    Call it after the target has loaded, because loading may import pdb or install pytest's own ``set_trace``.
    """
    pdb = sys.modules.get("pdb")
    if pdb:
        pdb.set_trace = set_trace  # type: ignore[attr-defined]
    elif sys.breakpointhook is sys.__breakpointhook__ and not environment.current().get("PYTHONBREAKPOINT"):
        sys.breakpointhook = set_trace


def set_trace(**options: Any) -> None:
    """Start the debugger in the caller's frame. This replaces ``pdb.set_trace`` in a rank."""
    try:
        with borrowed_terminal() as return_message:
            debugger = host.current.debugger(**options)
            attach(debugger)
            return_message.then = "step"
    except NoTerminal as error:
        # Drop the harness's frames, so that the traceback in the report ends at the breakpoint.
        raise error.with_traceback(None) from None
    debugger.set_trace(sys._getframe(1))


def attach(debugger: Pdb) -> None:
    """Make the debugger borrow the terminal for each of its prompts. A second call does nothing."""
    if "interaction" in vars(debugger):
        return
    interaction = debugger.interaction

    def interact_on_terminal(*args: Any) -> None:
        with borrowed_terminal() as return_message:
            _restart_line_editor()
            try:
                interaction(*args)
            finally:
                if debugger.quitting:
                    return_message.then = "quit"
                elif _is_stepping(debugger):
                    return_message.then = "step"
                else:
                    return_message.then = "continue"

    vars(debugger)["interaction"] = interact_on_terminal


@contextlib.contextmanager
def borrowed_terminal() -> Iterator[TerminalReturned]:
    """Connect the standard descriptors to the user's terminal for the duration of the block.

    This waits while another rank has the terminal, and it can be nested. It yields the message that gives the
    terminal back, so that the block can set its ``then`` field.

    Raises:
        NoTerminal: The terminal cannot be borrowed.
    """
    with contextlib.ExitStack() as stack:
        if _borrowed.fds is None:
            _borrow(stack)
        assert _borrowed.fds is not None
        flush_streams()
        for standard_fd, terminal_fd in enumerate(_borrowed.fds):
            saved_fd = os.dup(standard_fd)
            stack.callback(os.close, saved_fd)
            stack.callback(os.dup2, saved_fd, standard_fd)
            os.dup2(terminal_fd, standard_fd)
        stack.callback(flush_streams)
        yield _borrowed.return_message


def _borrow(stack: contextlib.ExitStack) -> None:
    """Ask the controller for the terminal, and add the steps that give it back to ``stack``."""
    own_connection = connection.current
    if own_connection is None:
        raise NoTerminal("this process is a child of a rank, not a rank")
    rejection, fds = own_connection.ask(TerminalRequest(), wake_controller=True)
    if rejection is not None:
        raise NoTerminal(rejection)
    _borrowed.fds = fds
    _borrowed.return_message = TerminalReturned()
    stack.callback(own_connection.send, _borrowed.return_message)
    stack.callback(setattr, _borrowed, "fds", None)
    for fd in fds:
        stack.callback(os.close, fd)
    if system.is_main_thread():
        stack.enter_context(system.terminal.ignoring_ctrl_z())


@functools.cache
def _restart_line_editor() -> None:
    """Import ``readline`` again if it is based on libedit, as on macOS. Only the first call has an effect.

    Call this while the terminal is borrowed. libedit looks for a terminal only when it is loaded, and the
    rank had none at that time. Without a terminal, libedit shows no prompt and returns empty lines.
    """
    readline = sys.modules.get("readline")
    if readline is not None and "libedit" in (readline.__doc__ or ""):
        del sys.modules["readline"]
        importlib.import_module("readline")


def _is_stepping(debugger: Pdb) -> bool:
    """Return whether the last command steps through the code, so that another prompt will follow."""
    # bdb sets `stoplineno` to -1 for the `continue` command.
    return getattr(debugger, "stoplineno", -1) != -1
