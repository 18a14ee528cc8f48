"""Lends the user's terminal to ranks that are being debugged, one at a time."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable

from .. import _host as host
from .. import _system as system
from .._rank import connection
from .._rank.debugger import NoTerminal, TerminalReturned, WantTerminal, borrowed_terminal
from .._util.unpatched import os
from .rank_handle import RankHandle
from .supervisor import Listener, Supervisor

# A rank that steps keeps its turn, unless the step takes longer: it may need a peer that waits in line.
_STEP_TIMEOUT = 1.0


class TerminalBroker:
    def __init__(
        self, supervisor: Supervisor, pausing_timeouts: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._supervisor = supervisor
        self._pausing_timeouts = pausing_timeouts
        self._line: deque[tuple[RankHandle, WantTerminal]] = deque()
        self._serving = False
        self._holder: RankHandle | None = None
        self._receipt: TerminalReturned | None = None
        self._quit_in: int | None = None
        self.listeners: dict[type, Listener] = {WantTerminal: self._queue, TerminalReturned: self._take_back}

    def _queue(self, rank: RankHandle, request: WantTerminal) -> None:
        """It returns once the line is empty, so no peer's failure stops a rank at its prompt."""
        (self._line.appendleft if rank is self._holder else self._line.append)((rank, request))
        if self._serving:
            return
        self._serving = True
        try:
            with self._pausing_timeouts():
                while self._line:
                    self._serve(*self._line.popleft())
        finally:
            self._serving, self._holder = False, None

    def _take_back(self, rank: RankHandle, receipt: TerminalReturned) -> None:
        self._receipt = receipt

    def _serve(self, rank: RankHandle, request: WantTerminal) -> None:
        if not rank.running:
            return
        if rank.record.stop_reason is not None:
            rank.reply(request, "the rank is being stopped")
        elif self._quit_in is not None:
            rank.reply(request, f"the debugger was quit in rank {self._quit_in}")
        else:
            try:
                self._lend(rank, request)
            except NoTerminal as error:
                rank.reply(request, error.args[0])

    def _lend(self, rank: RankHandle, request: WantTerminal) -> None:
        run_until, record = self._supervisor.run_until, rank.record
        assert record.pid is not None
        self._receipt = None
        with host.current.own_streams() if connection.current is None else borrowed_terminal():
            if reason := system.terminal.why_not_to_lend():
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
                run_until(lambda: self._receipt is not None or not rank.running)

        then = self._receipt.then if self._receipt else "continue"
        if then == "step":
            run_until(lambda: not rank.running or self._is_next(rank), system.now() + _STEP_TIMEOUT)
        else:
            self._holder, self._quit_in = None, record.rank if then == "quit" else None

    def _is_next(self, rank: RankHandle) -> bool:
        return bool(self._line) and self._line[0][0] is rank
