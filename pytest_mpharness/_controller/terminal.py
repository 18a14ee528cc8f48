"""Lends the user's terminal to ranks that are being debugged, one rank at a time.

A rank has no terminal of its own. For each debugger prompt it sends ``TerminalRequest``. The controller
replies with its own standard descriptors, and puts the rank's process group in the foreground until the rank
sends ``TerminalReturned``. Timeouts are paused meanwhile. A controller that is itself a rank first borrows
the terminal from its own controller.

Runs in the controller. The rank's side is in ``_rank.debugger``.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable

from .. import _host as host
from .. import _system as system
from .._rank import connection
from .._rank.debugger import NoTerminal, TerminalRequest, TerminalReturned, borrowed_terminal
from .._util.unpatched import os
from .rank_handle import RankHandle
from .supervisor import Listener, Supervisor

# A rank that is stepping keeps the terminal for its next prompt, unless the step takes more than this many
# seconds. In that case it may be blocked on a peer that is waiting for the terminal.
_STEP_TIMEOUT = 1.0


class TerminalBroker:
    """Queues one group's requests for the terminal, and serves them in order."""

    def __init__(
        self, supervisor: Supervisor, pausing_timeouts: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._supervisor = supervisor
        self._pausing_timeouts = pausing_timeouts
        self._queue: deque[tuple[RankHandle, TerminalRequest]] = deque()
        self._serving = False
        self._holder: RankHandle | None = None  # the rank that is at a prompt, or is stepping to its next one
        self._returned: TerminalReturned | None = None  # the holder's message as it left its prompt
        self._quit_in: int | None = None  # the rank in which the user has quit the debugger
        self.listeners: dict[type, Listener] = {
            TerminalRequest: self._take_request,
            TerminalReturned: self._take_return,
        }

    def rank_at_prompt(self) -> RankHandle | None:
        """Return the rank that has the terminal at this moment."""
        return self._holder if self._returned is None else None

    def _take_request(self, rank: RankHandle, request: TerminalRequest) -> None:
        """Queue a request, and serve the queue unless an outer call is already doing so.

        The outermost call returns only when the queue is empty. The group cannot act on a failure until then,
        so a peer's failure does not stop a rank that is at its prompt.
        """
        if rank is self._holder:
            self._queue.appendleft((rank, request))
        else:
            self._queue.append((rank, request))
        if self._serving:
            return
        self._serving = True
        try:
            with self._pausing_timeouts():
                while self._queue:
                    next_rank, next_request = self._queue.popleft()
                    self._serve(next_rank, next_request)
        finally:
            self._serving, self._holder = False, None

    def _take_return(self, rank: RankHandle, message: TerminalReturned) -> None:
        self._returned = message

    def _serve(self, rank: RankHandle, request: TerminalRequest) -> None:
        """Lend the terminal to the rank, or reply with the reason why it cannot have it."""
        if not rank.running:
            return
        if rank.record.stop_reason is not None:
            rank.reply(request, "the rank is being stopped")
        elif rank.remote is not None:
            rank.reply(request, "a launcher has started the rank, and the terminal cannot be lent to it")
        elif self._quit_in is not None:
            rank.reply(request, f"the debugger was quit in rank {self._quit_in}")
        else:
            try:
                self._lend(rank, request)
            except NoTerminal as error:
                rank.reply(request, error.args[0])

    def _lend(self, rank: RankHandle, request: TerminalRequest) -> None:
        """Lend the terminal for one prompt, and supervise until the rank returns it. Raises NoTerminal."""
        run_until = self._supervisor.run_until
        record = rank.record
        assert record.pid is not None
        self._returned = None
        is_nested = connection.current is not None  # This controller is itself a rank.
        terminal_streams = borrowed_terminal() if is_nested else host.current.own_streams()
        with terminal_streams:
            reason = system.terminal.why_not_to_lend()
            if reason:
                raise NoTerminal(reason)
            if rank is not self._holder:
                self._holder = rank
                os.write(
                    1, b"\nDebugging rank %d (pid %d). The timeout is paused.\n" % (record.rank, record.pid)
                )
            rank.stdout.catch_up()
            rank.stderr.catch_up()
            with host.current.debugging(), system.terminal.in_the_foreground(record.pid):
                rank.reply(request, None, (0, 1, 2))
                run_until(lambda: self._returned is not None or not rank.running)

        next_action = self._returned.then if self._returned else "continue"
        if next_action == "step":
            run_until(lambda: not rank.running or self._is_next(rank), system.now() + _STEP_TIMEOUT)
        else:
            self._holder = None
            self._quit_in = record.rank if next_action == "quit" else None

    def _is_next(self, rank: RankHandle) -> bool:
        """Return whether the first request in the queue is from this rank."""
        if not self._queue:
            return False
        first_rank, _ = self._queue[0]
        return first_rank is rank
