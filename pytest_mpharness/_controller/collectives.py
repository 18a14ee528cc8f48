"""The controller's side of collectives.

Each rank sends its collective call to the controller, and blocks until it gets a reply. Once all ranks have
made the same call, the coordinator replies with everyone's payloads. The controller also sees every rank's
death. It can therefore send an error to a rank whose call can never complete, instead of letting it hang.

A call names its world, which is the whole group unless it has come from ``survivors``.

The coordinator never unpickles a payload. A large payload stays in its sender's file, and only the file's
descriptor is passed on.

Runs in the controller.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from io import FileIO

from .. import _system as system
from .._model.errors import CollectiveError, PeerLost, PeerRefused
from .._model.timeline import Event
from .._model.verdicts import describe
from .._protocol.messages import Call, CallRejected, PortRequest, Stage
from .._system import private_fds
from .._system.ports import Ports
from .._util.grouping import group_by, ranks_by_key
from .._util.text import first_line, name_ranks
from .rank_handle import RankHandle
from .supervisor import Listener, Supervisor

# After a mismatch, wait this many seconds for the remaining ranks, so that the error can list every rank's
# call.
_MISMATCH_DELAY = 0.25
# This is the one collective that does not need every rank of its world.
_SURVIVORS = "survivors"


class CollectiveCoordinator:
    """Matches up the collective calls of one group's ranks, and replies with the payloads or an error."""

    def __init__(self, supervisor: Supervisor, size: int, ports: Ports, commands: Sequence[int]) -> None:
        """``commands`` lists the ranks that are commands. A group that has any cannot use collectives."""
        self._ranks = supervisor.ranks
        self._all_ranks = tuple(range(size))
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
        self._complete_survivors()
        lost_ranks_in = functools.cache(self._lost_ranks)
        for rank, call in self._live_calls().items():
            lost = lost_ranks_in(call.members, call.stage)
            pending_error = self._take_pending_error(rank, call.name)
            if pending_error:
                self._fail_call(rank, pending_error)
            elif lost and call.name != _SURVIVORS:
                # After a skip, the group soon stops the other ranks. An error in one of them would turn the
                # skip into a failure, so leave them waiting. A stop does not interrupt a teardown, though.
                will_be_stopped = call.stage != "teardown" and any(map(_has_skipped, lost))
                if not will_be_stopped:
                    self._fail_call(rank, _peer_lost_error(call, lost))

        # The remaining calls are stuck only if they differ from each other.
        calls = self._mismatched_calls()
        if not calls:
            self._mismatch_due = math.inf
            return math.inf
        absent = self._absent_ranks(calls)
        if absent and any(call.name == _SURVIVORS for call in calls.values()):
            # An absent rank may be about to die. The ranks in other calls then get PeerLost, and can still
            # join the survivors.
            return math.inf
        self._mismatch_due = min(self._mismatch_due, system.now() + _MISMATCH_DELAY)
        if not absent or system.now() >= self._mismatch_due:
            error = _mismatch_error(calls, absent)
            self._mismatch_due = math.inf
            self._add_pending_error(error, None, absent)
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
        elif call.name != _SURVIVORS and len(self._calls) >= len(self._members(call.members)):
            key = self._key(call)
            matching = [other for other, its in self._completable_calls().items() if self._key(its) == key]
            if len(matching) == len(self._members(call.members)):
                self._complete(sorted(matching, key=lambda other: other.record.rank))

    def _complete(self, ranks: Sequence[RankHandle]) -> None:
        """Reply to the calls of one world's ranks. Only those that receive the result get the payloads."""
        payloads: list[bytes | int | None] = []
        files: list[FileIO] = []
        for rank in ranks:
            call = self._calls[rank]
            # A payload that came as a file is represented by the index of its descriptor.
            payloads.append(len(files) if call.files else call.payload)
            files += call.files
        fds = [file.fileno() for file in files]
        for rank in ranks:
            call = self._calls.pop(rank)
            _record_waiting(rank, None)
            self._pending_errors.pop(rank.record.rank, None)
            if call.receiver in (None, rank.record.rank):
                rank.reply(call, payloads, fds)
            else:
                rank.reply(call, [])
        private_fds.close(*files)

    def _complete_survivors(self) -> None:
        """Reply to the calls of ``survivors`` in each world whose other ranks have all been lost."""
        waiting = [(rank, call) for rank, call in self._live_calls().items() if call.name == _SURVIVORS]
        for callers in group_by(waiting, lambda pair: self._key(pair[1])).values():
            if not self._absent_ranks(dict(callers)):
                members = sorted(rank.record.rank for rank, _ in callers)
                for rank, call in callers:
                    del self._calls[rank]
                    _record_waiting(rank, None)
                    self._pending_errors.pop(rank.record.rank, None)
                    rank.reply(call, members)

    def _take_rejection(self, rank: RankHandle, rejection: CallRejected) -> None:
        """Make the peers' matching calls fail, because this rank's call has raised for a bad argument."""
        if self._take_pending_error(rank, rejection.name):
            return  # The same call has already failed in a peer, so the other ranks have their error.
        text = f"{rejection.name}() has failed in rank {rank.record.rank}, at {rejection.line}"
        peers = set(self._members(rejection.members)) - {rank.record.rank}
        self._add_pending_error(PeerRefused(f"{text}: {rejection.reason}"), rejection.name, peers)

    def _give_port(self, rank: RankHandle, request: PortRequest) -> None:
        """Reply with a free port. The n-th request of every rank gets the same port."""
        index = self._port_counts[rank]
        try:
            if index == len(self._reserved_ports):
                reserve = self._ports.reserve if rank.remote is None else rank.remote.job.reserve_port
                self._reserved_ports.append(reserve())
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
        """Return the live calls that have no error pending, and do not need a rank that has been lost."""
        lost_ranks_in = functools.cache(self._lost_ranks)
        return {
            rank: call
            for rank, call in self._live_calls().items()
            if not self._find_pending_error(rank, call.name)
            and (call.name == _SURVIVORS or not lost_ranks_in(call.members, call.stage))
        }

    def _mismatched_calls(self) -> dict[RankHandle, Call]:
        """Return the completable calls if some ranks wait for each other in different ones, or else none."""
        calls = self._completable_calls()
        ranks_by_call = ranks_by_key((rank.record.rank, self._key(call)) for rank, call in calls.items())
        for first, second in itertools.combinations(ranks_by_call, 2):
            (first_members, _), (second_members, _) = first, second
            first_waits = not set(ranks_by_call[second]).isdisjoint(first_members)
            second_waits = not set(ranks_by_call[first]).isdisjoint(second_members)
            if first_waits and second_waits:
                return calls
        return {}

    def _absent_ranks(self, calls: Mapping[RankHandle, Call]) -> set[int]:
        """Return the ranks that these calls wait for, and that are neither lost nor among the callers."""
        absent = set()
        for members, stage in {(call.members, call.stage) for call in calls.values()}:
            lost = {rank.record.rank for rank in self._lost_ranks(members, stage)}
            absent |= set(self._members(members)) - lost
        return absent - {rank.record.rank for rank in calls}

    def _members(self, members: tuple[int, ...] | None) -> tuple[int, ...]:
        """Return the ranks of the world that a message names."""
        return self._all_ranks if members is None else members

    def _key(self, call: Call) -> tuple[tuple[int, ...], str]:
        """Return a value that is equal for the calls that belong to the same collective."""
        return self._members(call.members), call.text

    def _lost_ranks(self, members: tuple[int, ...] | None, stage: Stage) -> list[RankHandle]:
        """Return the ranks of a world that will never join a collective that is called in this stage.

        A rank whose target has failed still tears down its fixtures, so it can join a collective there.
        """
        ranks = self._ranks if members is None else [self._ranks[index] for index in members]
        return [
            rank
            for rank in ranks
            if not rank.running
            or rank.record.stage == "exit"
            or (rank.record.result is not None and stage != "teardown")
        ]

    def _add_pending_error(self, error: CollectiveError, name: str | None, ranks: Iterable[int]) -> None:
        for index in ranks:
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
        rank.record.collective_events.append(Event(system.now(), where))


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


def _mismatch_error(calls: dict[RankHandle, Call], absent: set[int]) -> CollectiveError:
    """Return the error for ranks that are in different collectives. It lists each rank's call."""

    def describe_call(call: Call) -> str:
        handling = f", while handling {call.handling}" if call.handling else ""
        return f"{call.text} at {call.line}{handling}"

    ordered = sorted(calls, key=lambda rank: rank.record.rank)
    descriptions = _name_ranks_by_text((rank, describe_call(calls[rank])) for rank in ordered)
    lines = [f"  {names}: {description}" for description, names in descriptions]
    if absent:
        lines.append(f"  {name_ranks(absent)}: not there yet")
    return CollectiveError("\n".join(["the ranks are in different collectives", *lines]))


def _name_ranks_by_text(texts: Iterable[tuple[RankHandle, str]]) -> list[tuple[str, str]]:
    """Return each distinct text, paired with a phrase that names the ranks which have that text."""
    ranks_by_text = ranks_by_key((rank.record.rank, text) for rank, text in texts)
    return [(text, name_ranks(ranks)) for text, ranks in ranks_by_text.items()]
