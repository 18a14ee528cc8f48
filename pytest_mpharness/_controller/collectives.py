"""The controller's side of collectives.

Each rank sends its collective call to the controller, and blocks until it gets a reply. Once all ranks have
made the same call, the coordinator replies with everyone's payloads. The controller also sees every rank's
death. It can therefore send an error to a rank whose call can never complete, instead of letting it hang.

The coordinator never unpickles a payload. A large payload stays in its sender's file, and only the file's
descriptor is passed on.

Runs in the controller.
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
from .._protocol.messages import Call, CallRejected, PortRequest, Stage
from .._system import private_fds
from .._system.ports import Ports
from .._util.grouping import ranks_by_key
from .._util.text import first_line, name_ranks
from .rank_handle import RankHandle
from .supervisor import Listener, Supervisor

# After a mismatch, wait this many seconds for the remaining ranks, so that the error can list every rank's
# call.
_MISMATCH_DELAY = 0.25


class CollectiveCoordinator:
    """Matches up the collective calls of one group's ranks, and replies with the payloads or an error."""

    def __init__(self, supervisor: Supervisor, size: int, ports: Ports, commands: Sequence[int]) -> None:
        """``commands`` lists the ranks that are commands. A group that has any cannot use collectives."""
        self._ranks = supervisor.ranks
        self._size = size
        self._ports = ports
        self._commands = commands
        self._reserved_ports: list[int] = []
        self._port_counts: Counter[RankHandle] = Counter()  # how many ports each rank has received
        self._mismatch_due = math.inf  # when to report a mismatch that has been noticed
        self._calls: dict[RankHandle, Call] = {}  # the calls that are waiting for a reply
        # For each rank, this holds the errors of collectives that failed before the rank reached them. Each
        # error is paired with the name of the call that must raise it, or with None if any call must.
        self._pending_errors: dict[int, list[tuple[str | None, CollectiveError]]] = {}
        self.listeners: dict[type, Listener] = {
            Call: self._take_call,
            CallRejected: self._take_rejection,
            PortRequest: self._give_port,
        }

    def fail_stuck_calls(self) -> float:
        """Send an error to each rank whose call cannot complete, and return the time of the next check.

        Call this only just before the supervisor blocks. That lets the group stop the peers of a failed rank
        first, so that they do not raise ``PeerLost`` and clutter the report.
        """
        if not self._calls:
            return math.inf
        lost_ranks_in = functools.cache(self._lost_ranks)
        for rank, call in self._live_calls().items():
            lost = lost_ranks_in(call.stage)
            pending_error = self._take_pending_error(rank, call.name)
            if pending_error:
                self._fail_call(rank, pending_error)
            elif lost:
                # After a skip, the group soon stops the other ranks. An error in one of them would turn the
                # skip into a failure, so leave them waiting. A stop does not interrupt a teardown, though.
                will_be_stopped = call.stage != "teardown" and any(map(_has_skipped, lost))
                if not will_be_stopped:
                    self._fail_call(rank, _peer_lost_error(call, lost))

        # The remaining calls are stuck only if they differ from each other.
        calls = self._completable_calls()
        distinct_calls = {call.text for call in calls.values()}
        if len(distinct_calls) < 2:
            self._mismatch_due = math.inf
            return math.inf
        self._mismatch_due = min(self._mismatch_due, system.now() + _MISMATCH_DELAY)
        if len(calls) == self._size or system.now() >= self._mismatch_due:
            error = _mismatch_error(calls, self._size)
            self._mismatch_due = math.inf
            self._add_pending_error(error, None, excluding=calls)
            for rank in calls:
                self._fail_call(rank, error)
        return self._mismatch_due

    def close(self) -> None:
        """Forget the waiting calls, and close the files that came with them."""
        for rank in list(self._calls):
            private_fds.close(*self._calls.pop(rank).files)

    def _take_call(self, rank: RankHandle, call: Call) -> None:
        """Record a rank's call, and complete the collective if all ranks have made the same call."""
        # An earlier call is still on record if an exception interrupted the rank while it waited.
        abandoned = self._calls.get(rank)
        if abandoned:
            private_fds.close(*abandoned.files)
        self._calls[rank] = call
        _record_waiting(rank, f"{call.text} at {call.line}")
        if self._commands:
            reason = f"no command takes part in a collective, and the group has {name_ranks(self._commands)}"
            self._fail_call(rank, CollectiveError(f"{call.text} cannot complete: {reason}"))
        elif len(self._calls) == self._size:
            texts = [each.text for each in self._completable_calls().values()]
            if texts.count(call.text) == self._size:
                self._complete()

    def _complete(self) -> None:
        """Reply to every rank's call. Only the ranks that receive the result get the payloads."""
        payloads: list[bytes | int | None] = []
        files: list[FileIO] = []
        for rank in self._ranks:
            call = self._calls[rank]
            # A payload that came as a file is represented by the index of its descriptor.
            payloads.append(len(files) if call.files else call.payload)
            files += call.files
        fds = [file.fileno() for file in files]
        for rank, call in self._calls.items():
            _record_waiting(rank, None)
            if call.receiver in (None, rank.record.rank):
                rank.reply(call, payloads, fds)
            else:
                rank.reply(call, [])
        self._pending_errors.clear()
        self.close()

    def _take_rejection(self, rank: RankHandle, rejection: CallRejected) -> None:
        """Make the peers' matching calls fail, because this rank's call has raised for a bad argument."""
        if self._take_pending_error(rank, rejection.name):
            return  # The same call has already failed in a peer, so the other ranks have their error.
        text = f"{rejection.name}() has failed in rank {rank.record.rank}, at {rejection.line}"
        self._add_pending_error(PeerRefused(f"{text}: {rejection.reason}"), rejection.name, excluding=[rank])

    def _give_port(self, rank: RankHandle, request: PortRequest) -> None:
        """Reply with a free port. The n-th request of every rank gets the same port."""
        index = self._port_counts[rank]
        try:
            if index == len(self._reserved_ports):
                self._reserved_ports.append(self._ports.reserve())
        except OSError as error:
            rank.reply(request, error)
        else:
            self._port_counts[rank] += 1
            rank.reply(request, self._reserved_ports[index])

    def _live_calls(self) -> dict[RankHandle, Call]:
        """Return the waiting calls that still need a reply.

        A rank that is being stopped needs none, because the stop unwinds it out of its call. The exception is
        a call during fixture teardown, which a stop does not interrupt.
        """
        return {
            rank: call
            for rank, call in self._calls.items()
            if rank.running and (rank.record.stop_reason is None or call.stage == "teardown")
        }

    def _completable_calls(self) -> dict[RankHandle, Call]:
        """Return the live calls that have neither lost a peer nor have an error pending."""
        lost_ranks_in = functools.cache(self._lost_ranks)
        return {
            rank: call
            for rank, call in self._live_calls().items()
            if not (lost_ranks_in(call.stage) or self._find_pending_error(rank, call.name))
        }

    def _lost_ranks(self, stage: Stage) -> list[RankHandle]:
        """Return the ranks that will never join a collective that is called in this stage.

        A rank whose target has failed still tears down its fixtures, so it can join a collective there.
        """
        return [
            rank
            for rank in self._ranks
            if not rank.running
            or rank.record.stage == "exit"
            or (rank.record.result is not None and stage != "teardown")
        ]

    def _add_pending_error(
        self, error: CollectiveError, name: str | None, excluding: Iterable[RankHandle]
    ) -> None:
        """Queue the error for every rank that is not in ``excluding``."""
        excluded = {rank.record.rank for rank in excluding}
        for index in set(range(self._size)) - excluded:
            self._pending_errors.setdefault(index, []).append((name, error))

    def _find_pending_error(self, rank: RankHandle, name: str) -> tuple[str | None, CollectiveError] | None:
        """Return the rank's oldest entry in ``_pending_errors`` that applies to a call with this name."""
        for call_name, error in self._pending_errors.get(rank.record.rank, ()):
            if call_name in (None, name):
                return call_name, error
        return None

    def _take_pending_error(self, rank: RankHandle, name: str) -> CollectiveError | None:
        """Remove and return the rank's oldest pending error for a call with this name, if it has one."""
        entry = self._find_pending_error(rank, name)
        if entry is None:
            return None
        self._pending_errors[rank.record.rank].remove(entry)
        _, error = entry
        return error

    def _fail_call(self, rank: RankHandle, error: Exception) -> None:
        """Make the rank's waiting call raise the error."""
        call = self._calls.pop(rank)
        private_fds.close(*call.files)
        _record_waiting(rank, None)
        rank.reply(call, error)


def _record_waiting(rank: RankHandle, where: str | None) -> None:
    """Record the collective in which the rank is waiting, or None if it is not waiting."""
    # Keep the value once a stop has begun. A timeout's report shows where the rank was at that moment.
    if rank.record.stop_reason is None:
        rank.record.waits_in = where


def _has_skipped(rank: RankHandle) -> bool:
    return rank.record.result is not None and rank.record.result.kind == "skipped"


def _peer_lost_error(call: Call, lost: list[RankHandle]) -> PeerLost:
    """Return the error for a call that cannot complete without the ``lost`` ranks."""
    # Leave out the ranks that have raised PeerLost themselves, since they would hide the root cause.
    causes = [rank for rank in lost if not (rank.record.error and rank.record.error.is_a(PeerLost))]
    if not causes:
        causes = lost
    endings = _name_ranks_by_text((rank, _describe_ending(rank)) for rank in causes)
    reasons = "; ".join(f"{names} {ending}" for ending, names in endings)
    error = PeerLost(f"{call.text} cannot complete: {reasons}")
    error.ranks = [rank.record.rank for rank in causes]
    return error


def _describe_ending(rank: RankHandle) -> str:
    """Return what has happened to a lost rank, as the rest of a sentence that starts with its name."""
    record = rank.record
    if not rank.running:
        return describe(record)
    if record.error:
        return f"raised {first_line(record.error.summary)}"
    kind = record.result.kind if record.result else "returned"
    return "was stopped by the harness" if kind == "interrupted" else kind


def _mismatch_error(calls: dict[RankHandle, Call], size: int) -> CollectiveError:
    """Return the error for ranks that are in different collectives. It lists each rank's call."""

    def describe_call(call: Call) -> str:
        handling = f", while handling {call.handling}" if call.handling else ""
        return f"{call.text} at {call.line}{handling}"

    ordered = sorted(calls, key=lambda rank: rank.record.rank)
    descriptions = _name_ranks_by_text((rank, describe_call(calls[rank])) for rank in ordered)
    lines = [f"  {names}: {description}" for description, names in descriptions]
    absent = set(range(size)) - {rank.record.rank for rank in calls}
    if absent:
        lines.append(f"  {name_ranks(absent)}: not there yet")
    return CollectiveError("\n".join(["the ranks are in different collectives", *lines]))


def _name_ranks_by_text(texts: Iterable[tuple[RankHandle, str]]) -> list[tuple[str, str]]:
    """Return each distinct text, paired with a phrase that names the ranks which have that text."""
    ranks_by_text = ranks_by_key((rank.record.rank, text) for rank, text in texts)
    return [(text, name_ranks(ranks)) for text, ranks in ranks_by_text.items()]
