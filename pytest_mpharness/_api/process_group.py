"""The user's view of a group and of its processes."""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from .. import _system as system
from .._controller import leaks
from .._controller.groups import Group, State
from .._controller.rank_handle import RankHandle
from .._model.expectations import Regex
from .._model.options import check_seconds
from .._model.outcomes import Outcome
from .._system.signal_names import SIGKILL, parse_signal
from .._util.text import name_ranks, suggest
from .output_watcher import Watcher

__tracebackhide__ = True


class _Output:
    """What a group and a process both offer, over stdout and stderr."""

    def __init__(self, group: Group, ranks: Sequence[RankHandle]) -> None:
        self._watcher = Watcher(group, ranks)

    def wait_for_output(self, regex: Regex, timeout: float | None = None) -> re.Match[str]:
        """The next match. TimeoutError after ``timeout``, and ProcessException once none can come."""
        return self._watcher.wait_for(regex, timeout, _until(timeout))

    @overload
    def lines(self, regex: Regex | None = None, follow: Literal[False] = False) -> list[str]: ...

    @overload
    def lines(self, regex: Regex | None = None, follow: Literal[True] = ...) -> Iterator[str]: ...

    def lines(self, regex: Regex | None = None, follow: bool = False) -> Iterable[str]:
        """The lines so far that match. With ``follow``, an iterator that ends when the writers have."""
        lines = self._watcher.lines(regex, follow=follow)
        return lines if follow else list(lines)


class RankProcess(_Output):
    """One process of a group."""

    def __init__(self, group: Group, rank: RankHandle) -> None:
        super().__init__(group, [rank])
        self._supervisor = group.supervisor
        self._rank = rank

    def __repr__(self) -> str:
        return f"<rank {self._rank.record.rank}, pid {self.pid}>"

    @property
    def pid(self) -> int | None:
        """None only if the timeout passed before the process was created."""
        return self._rank.record.pid

    @property
    def exitcode(self) -> int | None:
        """None while it runs. Negative for a signal."""
        self._supervisor.poll()
        return self._rank.record.exit_code

    @property
    def stdout(self) -> str:
        """All that it has written so far."""
        return self._rank.stdout.text()

    @property
    def stderr(self) -> str:
        """All that it has written so far."""
        return self._rank.stderr.text()

    def is_alive(self) -> bool:
        self._supervisor.poll()
        return self._rank.running

    def join(self, timeout: float | None = None) -> None:
        """Wait for this process alone, as ``multiprocessing.Process.join`` does. It judges nothing."""
        self._supervisor.run_until(lambda: not self._rank.running, _until(timeout))

    def descendants(self) -> list[int]:
        """The pids of the living processes that it has started, at any depth, orphans included."""
        self._supervisor.poll()
        return [process.pid for process in leaks.descendants([self._rank])]

    def send_signal(self, sig: int | str) -> None:
        """Signal this process alone. Does nothing once it has ended."""
        self._supervisor.signal(self._rank, parse_signal(sig))

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(SIGKILL)


class ProcessGroup(_Output):
    """The ranks of one launch. ``start_processes`` and ``launch`` return it."""

    def __init__(self, group: Group) -> None:
        super().__init__(group, group.ranks)
        self._group = group
        self._outcomes: dict[RankHandle, Outcome] = {}
        self.processes = [RankProcess(group, rank) for rank in group.ranks]

    def __repr__(self) -> str:
        return f"<ProcessGroup {self.id} of {name_ranks(range(len(self.processes)))}>"

    def __getitem__(self, key: int | str | tuple[str, int]) -> RankProcess:
        """By rank, by role and replica, or by a role that has one rank."""
        if not isinstance(key, str | tuple):
            return self.processes[key]
        role, replica = (key, None) if isinstance(key, str) else key
        records = self._group.records
        if not (ranks := [record.rank for record in records if record.role == role]):
            roles = dict.fromkeys(record.role for record in records if record.role)
            raise KeyError(f"there is no role {role!r}. {suggest(role, roles) if roles else 'Give a rank.'}")
        if replica is None and len(ranks) == 1:
            replica = 0
        if replica is None or not -len(ranks) <= replica < len(ranks):
            raise IndexError(
                f"the replicas of {role!r} are group[{role!r}, 0] to group[{role!r}, {len(ranks) - 1}]"
            )
        return self.processes[ranks[replica]]

    def __enter__(self) -> ProcessGroup:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Stop what still runs, and raise a failure that the block did not see."""
        if kind is None:
            self._group.close()
            self._group.raise_unobserved_error()
        else:
            self._group.close("cancel")
            self._group.report_findings(may_raise=False)

    @property
    def id(self) -> str:
        return self._group.id

    @property
    def log_dir(self) -> Path | None:
        """This group's own folder, under the option ``log_dir``."""
        return Path(self._group.log_directory.folder) if self._group.log_directory else None

    @property
    def state(self) -> State:
        return self._group.state()

    @property
    def outcomes(self) -> list[Any]:
        """An Outcome for each rank that has ended, and None for each that still runs."""
        self._group.supervisor.poll()
        for rank in self._group.ranks:
            if not rank.running and rank not in self._outcomes:
                self._outcomes[rank] = rank.record.outcome()
        return [self._outcomes.get(rank) for rank in self._group.ranks]

    @property
    def results(self) -> list[Any]:
        """What each rank's function returned, and None where it has not."""
        self._group.supervisor.poll()
        return [record.value for record in self._group.records]

    @property
    def start_seconds(self) -> float:
        """From the launch until the last rank had loaded its target. Waits for that."""
        group = self._group
        group.supervisor.run_until(group.all_loaded)
        last = max(record.loaded_at or record.ended_at or 0 for record in group.records)
        return last - group.launched_at

    def pids(self) -> list[int]:
        return [process.pid for process in self.processes if process.pid is not None]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """True once all ranks have ended as expected. False, with nothing stopped, after ``timeout``.

        On a failure it gives the peers ``grace_period`` seconds, stops them, and raises.
        """
        if grace_period is not None:
            check_seconds(grace_period, f"join(grace_period={grace_period!r})")
        if not self._settle(timeout, grace_period):
            return False
        if error := self._group.error() or self._group.cancellation():
            raise error
        return True

    def wait(self, timeout: float | None = None) -> list[Outcome]:
        """Like ``join``, but returns the outcomes and does not raise for a failure."""
        if not self._settle(timeout, None):
            running = name_ranks(rank.record.rank for rank in self._group.ranks if rank.running)
            raise TimeoutError(f"{running} still ran after {timeout:g} s")
        return self.outcomes

    def cancel(self) -> None:
        """Stop what still runs, and close the group."""
        self._group.cancel()
        self._group.report_findings()

    def assert_no_orphans(self, within: float = 5) -> None:
        """Fail if descendants of ended ranks live after ``within`` seconds, or have had to be killed."""
        from .assertions import assert_no_orphans  # psutil is slow to import

        assert_no_orphans(self._group, within)

    def _settle(self, timeout: float | None, grace_period: float | None) -> bool:
        settled = self._group.run_to_end(_until(timeout), grace_period)
        self._group.observed |= settled
        return settled


def process_group_of(group: Group) -> ProcessGroup:
    """Return the group's one ``ProcessGroup``, so that hooks get the same object as the test."""
    if group.public_handle is None:
        group.public_handle = ProcessGroup(group)
    handle: ProcessGroup = group.public_handle
    return handle


def _until(timeout: float | None) -> float:
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout=nan: give a number of seconds, or None.")
    return math.inf if timeout is None else system.now() + timeout
