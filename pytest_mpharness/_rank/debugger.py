"""pdb in a rank. For each prompt it borrows the user's terminal from the controller."""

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
class WantTerminal(Request):
    """Answered with the three standard descriptors, or with the reason why not."""


@dataclass
class TerminalReturned:
    then: Literal["continue", "step", "quit"] = "continue"


class NoTerminal(RuntimeError):
    """A rank has reached a breakpoint, and its controller has no terminal to lend it."""

    __module__ = "pytest_mpharness"

    def __str__(self) -> str:
        return f"there is no terminal for the debugger: {self.args[0]}"


class _Loan(threading.local):
    """Each thread queues for itself, so that two never share a prompt."""

    fds: list[int] | None = None
    receipt: TerminalReturned


_loan = _Loan()


def install() -> None:
    """Call it once the target has loaded, since that may bring in pdb or pytest's own ``set_trace``."""
    if pdb := sys.modules.get("pdb"):
        pdb.set_trace = set_trace  # type: ignore[attr-defined]
    elif sys.breakpointhook is sys.__breakpointhook__ and not environment.current().get("PYTHONBREAKPOINT"):
        sys.breakpointhook = set_trace


def set_trace(**options: Any) -> None:
    try:
        with borrowed_terminal() as receipt:
            debugger = host.current.debugger(**options)
            attach(debugger)
            receipt.then = "step"
    except NoTerminal as error:
        raise error.with_traceback(None) from None  # so that the report ends at the breakpoint
    debugger.set_trace(sys._getframe(1))


def attach(debugger: Pdb) -> None:
    """Have each of its prompts borrow the terminal."""
    if "interaction" in vars(debugger):
        return
    interaction = debugger.interaction

    def on_the_terminal(*args: Any) -> None:
        with borrowed_terminal() as receipt:
            _restart_line_editor()
            try:
                interaction(*args)
            finally:
                receipt.then = "quit" if debugger.quitting else "step" if _steps(debugger) else "continue"

    vars(debugger)["interaction"] = on_the_terminal


@contextlib.contextmanager
def borrowed_terminal() -> Iterator[TerminalReturned]:
    """Waits for its turn. Raises NoTerminal."""
    with contextlib.ExitStack() as stack:
        if _loan.fds is None:
            _borrow(stack)
        assert _loan.fds is not None
        flush_streams()
        for fd, lent in enumerate(_loan.fds):
            stack.callback(os.close, own := os.dup(fd))
            stack.callback(os.dup2, own, fd)
            os.dup2(lent, fd)
        stack.callback(flush_streams)
        yield _loan.receipt


def _borrow(stack: contextlib.ExitStack) -> None:
    own_connection = connection.current
    if own_connection is None:
        raise NoTerminal("this process is a child of a rank, not a rank")
    rejection, fds = own_connection.ask(WantTerminal(), wake_controller=True)
    if rejection is not None:
        raise NoTerminal(rejection)
    _loan.fds, _loan.receipt = fds, TerminalReturned()
    stack.callback(own_connection.send, _loan.receipt)
    stack.callback(setattr, _loan, "fds", None)
    for fd in fds:
        stack.callback(os.close, fd)
    if system.is_main_thread():
        stack.enter_context(system.terminal.ignoring_ctrl_z())


@functools.cache
def _restart_line_editor() -> None:
    """Load ``readline`` again if it is based on libedit, as on macOS. Call this while on the terminal.

    libedit looks for a terminal only as it loads, and a rank had none then. Without one it shows no prompt
    and returns empty lines.
    """
    readline = sys.modules.get("readline")
    if readline is not None and "libedit" in (readline.__doc__ or ""):
        del sys.modules["readline"]
        importlib.import_module("readline")


def _steps(debugger: Pdb) -> bool:
    return getattr(debugger, "stoplineno", -1) != -1  # which is how bdb notes a `continue`
