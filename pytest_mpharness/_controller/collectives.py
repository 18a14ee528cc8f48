"""The controller's side of collectives. It sees every call and every death, so no rank waits in vain.

It never unpickles a value. A large one stays in its sender's file, whose descriptor is passed on.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from io import FileIO

from .. import _system as system
from .._model.errors import CollectiveError, PeerLost, PeerRefused
from .._model.verdicts import describe
from .._protocol.messages import Call, CallRejected, Stage, WantPort
from .._system import private_fds
from .._system.ports import Ports
from .._util.grouping import ranks_by_key
from .._util.text import first_line, name_ranks
from .rank_handle import RankHandle
from .supervisor import Listener, Supervisor

_LATECOMERS = 0.25  # how long a mismatch waits for them, so that it can tell of every rank


class CollectiveCoordinator:
    def __init__(self, supervisor: Supervisor, size: int, ports: Ports, commands: Sequence[int]) -> None:
        self._ranks = supervisor.ranks
        self._size = size
        self._ports = ports
        self._commands = commands
        self._given: list[int] = []
        self._ports_asked: Counter[RankHandle] = Counter()
        self._mismatch_due = math.inf
        self._calls: dict[RankHandle, Call] = {}
        # By rank: the errors of collectives that failed before it came, and the call that each is for.
        self._pending_errors: dict[int, list[tuple[str | None, CollectiveError]]] = {}
        self.listeners: dict[type, Listener] = {
            Call: self._take_call,
            CallRejected: self._take_rejection,
            WantPort: self._give_port,
        }

    def fail_stuck_calls(self) -> float:
        """Only when the supervisor is about to wait. Till then the peers of a failure may just be stopped.

        Returns when to call it again.
        """
        if not self._calls:
            return math.inf
        gone_by_stage = functools.cache(self._gone)
        for rank, call in self._live_calls().items():
            gone = gone_by_stage(call.stage)
            if pending := self._take_pending_error(rank, call.name):
                self._reply(rank, pending)
            elif gone and (call.stage == "teardown" or not any(map(_has_skipped, gone))):
                self._reply(rank, _peer_lost(call, gone))
        calls = self._completable_calls()
        if len({call.text for call in calls.values()}) < 2:
            self._mismatch_due = math.inf
            return math.inf
        self._mismatch_due = min(self._mismatch_due, system.now() + _LATECOMERS)
        if len(calls) == self._size or system.now() >= self._mismatch_due:
            self._mismatch_due, error = math.inf, _mismatch(calls, self._size)
            self._add_pending_error(error, None, but=calls)
            for rank in calls:
                self._reply(rank, error)
        return self._mismatch_due

    def close(self) -> None:
        for rank in list(self._calls):
            private_fds.close(*self._calls.pop(rank).files)

    def _take_call(self, rank: RankHandle, call: Call) -> None:
        if abandoned := self._calls.get(rank):
            private_fds.close(*abandoned.files)
        self._calls[rank] = call
        _note_wait(rank, f"{call.text} at {call.line}")
        if self._commands:
            reason = f"no command takes part in a collective, and the group has {name_ranks(self._commands)}"
            self._reply(rank, CollectiveError(f"{call.text} cannot complete: {reason}"))
        elif len(self._calls) == self._size:
            texts = [each.text for each in self._completable_calls().values()]
            if texts.count(call.text) == self._size:
                self._complete()

    def _complete(self) -> None:
        payloads: list[bytes | int | None] = []
        files: list[FileIO] = []
        for rank in self._ranks:
            call = self._calls[rank]
            payloads.append(len(files) if call.files else call.payload)
            files += call.files
        fds = [file.fileno() for file in files]
        for rank, call in self._calls.items():
            _note_wait(rank, None)
            if call.receiver in (None, rank.record.rank):
                rank.reply(call, payloads, fds)
            else:
                rank.reply(call, [])
        self._pending_errors.clear()
        self.close()

    def _take_rejection(self, rank: RankHandle, rejection: CallRejected) -> None:
        if not self._take_pending_error(rank, rejection.name):  # else a peer has refused the same call
            text = f"{rejection.name}() has failed in rank {rank.record.rank}, at {rejection.line}"
            self._add_pending_error(PeerRefused(f"{text}: {rejection.reason}"), rejection.name, but=[rank])

    def _give_port(self, rank: RankHandle, request: WantPort) -> None:
        index = self._ports_asked[rank]
        try:
            if index == len(self._given):
                self._given.append(self._ports.reserve())
        except OSError as error:
            rank.reply(request, error)
        else:
            self._ports_asked[rank] += 1
            rank.reply(request, self._given[index])

    def _live_calls(self) -> dict[RankHandle, Call]:
        """A stop unwinds its rank from any call but one of the teardown."""
        return {
            rank: call
            for rank, call in self._calls.items()
            if rank.running and (rank.record.stop_reason is None or call.stage == "teardown")
        }

    def _completable_calls(self) -> dict[RankHandle, Call]:
        gone, calls = functools.cache(self._gone), self._live_calls().items()
        return {
            rank: call
            for rank, call in calls
            if not (gone(call.stage) or self._pending_error(rank, call.name))
        }

    def _gone(self, stage: Stage) -> list[RankHandle]:
        """A rank whose target has failed is still there for the teardown."""
        return [
            rank
            for rank in self._ranks
            if not rank.running
            or rank.record.stage == "exit"
            or (rank.record.result is not None and stage != "teardown")
        ]

    def _add_pending_error(self, error: CollectiveError, name: str | None, but: Iterable[RankHandle]) -> None:
        for index in set(range(self._size)) - {rank.record.rank for rank in but}:
            self._pending_errors.setdefault(index, []).append((name, error))

    def _pending_error(self, rank: RankHandle, name: str) -> tuple[str | None, CollectiveError] | None:
        return next(
            (
                pending
                for pending in self._pending_errors.get(rank.record.rank, ())
                if pending[0] in (None, name)
            ),
            None,
        )

    def _take_pending_error(self, rank: RankHandle, name: str) -> CollectiveError | None:
        if (pending := self._pending_error(rank, name)) is None:
            return None
        self._pending_errors[rank.record.rank].remove(pending)
        return pending[1]

    def _reply(self, rank: RankHandle, error: Exception) -> None:
        call = self._calls.pop(rank)
        private_fds.close(*call.files)
        _note_wait(rank, None)
        rank.reply(call, error)


def _note_wait(rank: RankHandle, where: str | None) -> None:
    if rank.record.stop_reason is None:  # a timeout's report wants that moment
        rank.record.waits_in = where


def _has_skipped(rank: RankHandle) -> bool:
    """After a skip the peers are stopped in a moment, and an error of theirs would outrank it."""
    return rank.record.result is not None and rank.record.result.kind == "skipped"


def _peer_lost(call: Call, gone: list[RankHandle]) -> PeerLost:
    # Those that have only followed would bury the cause.
    causes = [r for r in gone if not (r.record.error and r.record.error.is_a(PeerLost))] or gone
    endings = _name_ranks_by_text((rank, _ending(rank)) for rank in causes)
    error = PeerLost(f"{call.text} cannot complete: {'; '.join(f'{who} {how}' for how, who in endings)}")
    error.ranks = [rank.record.rank for rank in causes]
    return error


def _ending(rank: RankHandle) -> str:
    record = rank.record
    if not rank.running:
        return describe(record)
    if record.error:
        return f"raised {first_line(record.error.summary)}"
    kind = record.result.kind if record.result else "returned"
    return {"interrupted": "was stopped by the harness"}.get(kind, kind)


def _mismatch(calls: dict[RankHandle, Call], size: int) -> CollectiveError:
    def describe_call(call: Call) -> str:
        return f"{call.text} at {call.line}{f', while handling {call.handling}' if call.handling else ''}"

    ordered = sorted(calls, key=lambda rank: rank.record.rank)
    lines = [
        f"  {who}: {what}"
        for what, who in _name_ranks_by_text((rank, describe_call(calls[rank])) for rank in ordered)
    ]
    if absent := set(range(size)) - {rank.record.rank for rank in calls}:
        lines.append(f"  {name_ranks(absent)}: not there yet")
    return CollectiveError("\n".join(["the ranks are in different collectives", *lines]))


def _name_ranks_by_text(texts: Iterable[tuple[RankHandle, str]]) -> list[tuple[str, str]]:
    ranks_by_text = ranks_by_key((rank.record.rank, text) for rank, text in texts)
    return [(text, name_ranks(ranks)) for text, ranks in ranks_by_text.items()]
