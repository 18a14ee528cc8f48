"""Implements the option ``gpus``: gives a group devices that no other controller on the machine is using.

Controllers share no server, so they agree through ``socket_locks``, which are released if a holder dies:

- ``gpu SCOPE DEVICE`` is the lock on a device. A controller takes all that it needs at once, or none.
- ``gpu SCOPE DEVICE held OWNER`` says who has that lock.
- ``gpu SCOPE DEVICE wanted OWNER COUNT SINCE`` is a place in the device's queue. No controller takes a device
  for which another has waited longer, so a large request is not starved by small ones.

A controller that already holds devices, for example for a fixture's server, does not queue, because those
ahead of it may be waiting for what it holds. Its groups share devices if no others are free.

The scope is "machine", except below a group that has a lease. There it is that lease's id, so that nested
controllers divide the leased devices among themselves, and do not wait for their own ancestor.

Runs in the controller.
"""

from __future__ import annotations

import binascii
import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .. import _host as host
from .. import _system as system
from .._model.options import Options
from .._system import gpus, private_fds, socket_locks
from .._system.private_fds import Closable
from .._util.unpatched import os, time

__tracebackhide__ = True

_SCOPE_VARIABLE = "MP_GPU_LEASE"
_POLL_INTERVAL = 0.02
_SECONDS_BEFORE_MESSAGE = 10.0
# Where locks have no names, a device's lock is one of these UDP ports. They follow the range of `Ports`.
_UDP_PORTS = range(29500, 30500)


class Waiter(NamedTuple):
    """A controller's request for GPUs. Requests are sorted by the time at which they were made."""

    since: float
    owner: str
    number: int  # how many GPUs it needs


class Claims(NamedTuple):
    """Who holds each device of a scope, and which devices each waiter could use."""

    holders: dict[str, str]
    wanted: dict[Waiter, set[str]]

    @classmethod
    def read(cls, scope: str) -> Claims:
        claims = cls({}, {})
        for name in socket_locks.held_names():
            match name.split():
                case ["gpu", its_scope, device, "held", owner] if its_scope == scope:
                    claims.holders[device] = owner
                case ["gpu", its_scope, device, "wanted", owner, number, since] if its_scope == scope:
                    claims.wanted.setdefault(Waiter(float(since), owner, int(number)), set()).add(device)
        return claims

    def wanted_before(self, waiter: Waiter) -> set[str]:
        """Return the devices for which another request has waited longer."""
        return set().union(*(devices for other, devices in self.wanted.items() if other < waiter))

    def deadlocked(self) -> list[Waiter]:
        """Return the waiters that hold devices and wait for each other's, with the oldest request first."""
        stuck = [waiter for waiter in self.wanted if waiter.owner in self.holders.values()]
        while True:
            owners = {waiter.owner for waiter in stuck}
            still_stuck = []
            for waiter in stuck:
                others = owners - {waiter.owner}
                within_reach = [each for each in self.wanted[waiter] if self.holders.get(each) not in others]
                if len(within_reach) < waiter.number:
                    still_stuck.append(waiter)
            if still_stuck == stuck:
                return sorted(stuck)
            stuck = still_stuck


class _Holdings:
    """The devices that this controller has locked.

    Each key is a pair of a scope and a device. Hold ``lock`` while using this object.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # Processes in different containers can have the same pid, so the name has a random part.
        self.owner = f"{system.getpid()}-{os.urandom(3).hex()}"
        self.leases: Counter[tuple[str, str]] = Counter()  # how many leases include each device
        self._sockets: dict[tuple[str, str], list[Closable | None]] = {}

    def take(self, scope: str, device: str) -> bool:
        """Add a lease to the device, and return True. Return False if another controller holds it."""
        if not self.leases[scope, device]:
            try:
                sockets = _lock_device(scope, device, self.owner)
            except OSError as error:
                if error.errno in socket_locks.TAKEN:
                    return False
                raise
            self._sockets[scope, device] = sockets
        self.leases[scope, device] += 1
        return True

    def give_back(self, scope: str, device: str) -> None:
        self.leases[scope, device] -= 1
        if not self.leases[scope, device]:
            private_fds.close(*reversed(self._sockets.pop((scope, device))))


_holdings = _Holdings()


def _forget_in_child() -> None:
    """Give a forked child no holdings. The devices belong to its parent."""
    global _holdings
    _holdings = _Holdings()


system.at_fork(after_in_child=_forget_in_child)


class Lease:
    """The GPUs of one group, or of one set of persistent ranks. A new instance has none."""

    def __init__(self) -> None:
        self.devices: list[str] = []
        self.variables: dict[str, str] = {}  # These give the devices to the ranks.
        self._scope = ""
        self._holdings = _holdings

    @classmethod
    def acquire(
        cls, options: Options, while_waiting: Callable[[], contextlib.AbstractContextManager[object]]
    ) -> Lease:
        """Wait for the GPUs that the options ask for. Any wait happens inside ``while_waiting()``.

        If the machine has too few, skip the test or, outside a test, raise ``TooFewGpus``.
        """
        lease = cls()
        count = options.gpu_count()
        if count is None:
            return lease
        if gpus.VARIABLE in options.env:
            raise ValueError(f"gpus={count} sets {gpus.VARIABLE}, and so does env. Remove one of the two.")
        found = gpus.available()
        if len(found.entries) < count:
            if options.requires_gpus():
                _reject_too_few(f"needs {count} GPU{'s' if count > 1 else ''}, but {found.origin}")
            return lease
        entries = {_short_name(identity): entry for identity, entry in found.entries.items()}
        lease._scope = os.environ.get(_SCOPE_VARIABLE, "machine")
        try:
            lease._wait_for(list(entries), count, while_waiting)
        except BaseException:
            lease.release()
            raise
        visible = [entry for device, entry in entries.items() if device in lease.devices]
        lease.variables = {gpus.VARIABLE: ",".join(visible), _SCOPE_VARIABLE: os.urandom(4).hex()}
        return lease

    def release(self) -> None:
        """Give the devices back. Later calls do nothing."""
        with self._holdings.lock:
            while self.devices:
                self._holdings.give_back(self._scope, self.devices.pop())

    def _wait_for(
        self,
        candidates: Sequence[str],
        count: int,
        while_waiting: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> None:
        """Join the queues of the candidates, and return when ``count`` of them are in ``devices``."""
        waiter = Waiter(round(system.now(), 6), self._holdings.owner, count)
        place = f"wanted {waiter.owner} {count} {waiter.since}"
        with contextlib.ExitStack() as stack:
            for device in candidates:
                stack.callback(private_fds.close, _publish(f"gpu {self._scope} {device} {place}"))
            if self._try_to_take(candidates, waiter, Claims.read(self._scope)):
                return
            stack.enter_context(while_waiting())
            has_told_user = False
            while True:
                time.sleep(_POLL_INTERVAL)
                claims = Claims.read(self._scope)
                if self._try_to_take(candidates, waiter, claims):
                    return
                # Only the newest request gives up. The others go on once its test has released its GPUs.
                deadlocked = claims.deadlocked()
                if deadlocked and deadlocked[-1] == waiter:
                    raise RuntimeError(
                        f"gpus={count}: this process holds GPUs for other groups, and waits for "
                        f"{self._other_holders(claims, candidates)}, which waits for those in turn. Close "
                        "the other groups first, or give each process its own CUDA_VISIBLE_DEVICES."
                    )
                if not has_told_user and system.now() > waiter.since + _SECONDS_BEFORE_MESSAGE:
                    has_told_user = True
                    holders = self._other_holders(claims, candidates)
                    with host.current.own_streams():
                        print(f"\nmpharness: gpus={count} is waiting for {holders}.", file=sys.stderr)

    def _try_to_take(self, candidates: Sequence[str], waiter: Waiter, claims: Claims) -> bool:
        """Take as many devices as the waiter needs, or else none. Return whether that has succeeded."""
        holdings = self._holdings
        with holdings.lock:
            # The least used devices come first, so that this controller's groups share one only if they must.
            usable = sorted(candidates, key=lambda device: holdings.leases[self._scope, device])
            if not holdings.leases.total():
                reserved = claims.wanted_before(waiter)
                usable = [device for device in usable if device not in reserved]
            for device in usable:
                if len(self.devices) < waiter.number and holdings.take(self._scope, device):
                    self.devices.append(device)
            if len(self.devices) == waiter.number:
                return True
            self.release()
            return False

    def _other_holders(self, claims: Claims, candidates: Iterable[str]) -> str:
        """Return a phrase that names the other processes which hold or await these devices."""
        owners = {claims.holders[device] for device in candidates if device in claims.holders}
        owners = owners or {waiter.owner for waiter in claims.wanted}
        pids = sorted(owner.partition("-")[0] for owner in owners - {self._holdings.owner})
        return f"process {', '.join(pids)}" if pids else "another process"


def _lock_device(scope: str, device: str, owner: str) -> list[Closable | None]:
    """Lock a device, say who has done so, and return the sockets to close. Raises OSError."""
    port = _UDP_PORTS[(binascii.crc32(scope.encode()) + int(device)) % len(_UDP_PORTS)]
    lock = private_fds.private(lambda: socket_locks.lock(f"gpu {scope} {device}", port))
    try:
        return [lock, _publish(f"gpu {scope} {device} held {owner}")]
    except BaseException:
        private_fds.close(lock)
        raise


def _publish(name: str) -> Closable | None:
    """Take a lock that exists only so that others can read its name, if this system can list names."""
    return private_fds.private(lambda: socket_locks.lock(name, 0)) if system.HAS_ABSTRACT_SOCKETS else None


def _short_name(identity: str) -> str:
    """Return the number that stands for a device in the names of locks. A UUID would be too long."""
    return identity if identity.isdecimal() else str(binascii.crc32(identity.encode()))


def _reject_too_few(reason: str) -> None:
    """Skip the running test or, if there is none, raise ``TooFewGpus``."""
    from .._rank.torch_distributed import TooFewGpus

    host.current.skip_test(reason)
    raise TooFewGpus(f"the launch {reason}")
