"""``ProcessGroup`` and ``RankProcess``, the public objects for a group and for one of its processes.

They are thin wrappers around the controller's ``Group`` and ``RankHandle``. The supervisor has no thread, so
most properties poll it first to learn what has happened since the last call.
"""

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
from .output_watcher import OutputWatcher

__tracebackhide__ = True


class _OutputMethods:
    """The methods for reading stdout and stderr, which a group and a single process both have."""

    def __init__(self, group: Group, ranks: Sequence[RankHandle]) -> None:
        self._watcher = OutputWatcher(group, ranks)

    def wait_for_output(self, regex: Regex, timeout: float | None = None) -> re.Match[str]:
        """Wait until stdout or stderr matches a regular expression, and return the match.

        The next call continues from the end of this match. The group and each of its processes keep
        separate positions.

        Args:
            regex: The pattern. If it is a string, ``^`` and ``$`` match at the start and end of each line.
            timeout: The seconds to wait, or None to wait for as long as more output can be written.

        Returns:
            The ``re.Match``.

        Raises:
            TimeoutError: ``timeout`` has expired without a match.
            ProcessException: There is no match, and the ranks have failed, or they and all descendants that
                share their output have ended.
        """
        return self._watcher.wait_for(regex, timeout, _deadline_after(timeout))

    @overload
    def lines(self, regex: Regex | None = None, follow: Literal[False] = False) -> list[str]: ...

    @overload
    def lines(self, regex: Regex | None = None, follow: Literal[True] = ...) -> Iterator[str]: ...

    def lines(self, regex: Regex | None = None, follow: bool = False) -> Iterable[str]:
        """Return the lines of stdout and stderr.

        Args:
            regex: If given, only the lines that contain a match are returned.
            follow: Whether to keep reading as more output is written.

        Returns:
            A list of the lines so far. With ``follow=True``, an iterator that ends when all the processes
            that write the output have ended.
        """
        lines = self._watcher.lines(regex, follow=follow)
        return lines if follow else list(lines)


class RankProcess(_OutputMethods):
    """The process of one rank. Get it from ``group.processes``, or by indexing the group."""

    def __init__(self, group: Group, rank: RankHandle) -> None:
        super().__init__(group, [rank])
        self._supervisor = group.supervisor
        self._rank = rank

    def __repr__(self) -> str:
        return f"<rank {self._rank.record.rank}, pid {self.pid}>"

    @property
    def pid(self) -> int | None:
        """The process id. It is None only if the timeout expired before the process was created."""
        return self._rank.record.pid

    @property
    def exitcode(self) -> int | None:
        """The exit code, or None while the process is running. It is negative if a signal ended it."""
        self._supervisor.poll()
        return self._rank.record.exit_code

    @property
    def stdout(self) -> str:
        """Everything that the process has written to its standard output so far."""
        return self._rank.stdout.text()

    @property
    def stderr(self) -> str:
        """Everything that the process has written to its standard error so far."""
        return self._rank.stderr.text()

    def is_alive(self) -> bool:
        """Return whether the process is still running."""
        self._supervisor.poll()
        return self._rank.running

    def join(self, timeout: float | None = None) -> None:
        """Wait for this one process to end, as ``multiprocessing.Process.join`` does.

        This does not raise an exception if the process has failed, or if ``timeout`` expires.

        Args:
            timeout: The seconds to wait, or None for no limit.
        """
        self._supervisor.run_until(lambda: not self._rank.running, _deadline_after(timeout))

    def descendants(self) -> list[int]:
        """Return the pids of this process's living descendants, at any depth, including orphans."""
        self._supervisor.poll()
        return list(leaks.describe_descendants(self._rank))

    def send_signal(self, sig: int | str, *, process_group: bool = False) -> None:
        """Send a signal to this process. Do nothing if it has ended.

        Args:
            sig: The signal, as a number or as a name such as ``"SIGINT"``.
            process_group: Whether to signal the process's whole process group, as a terminal does for
                Ctrl-C. That reaches the descendants which have not left the group.

        Raises:
            ValueError: ``process_group`` is true, and this system has no process groups.
        """
        if process_group and not system.HAS_SIGNALS:
            raise ValueError("send_signal(process_group=True): this platform has no process groups.")
        self._supervisor.signal(self._rank, parse_signal(sig), to_group=process_group)

    def terminate(self) -> None:
        """Send SIGTERM to this process, but not to its descendants."""
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Send SIGKILL to this process, but not to its descendants."""
        self.send_signal(SIGKILL)


class ProcessGroup(_OutputMethods):
    """The ranks of one launch. ``start_processes`` and ``launch`` return it. Do not create one yourself.

    A group closes at the end of its ``with`` block, when you call ``cancel``, or at the test's teardown.
    Closing stops the ranks that are still running, and kills the processes that they have leaked.

    Attributes:
        processes: The processes of the ranks, indexed by rank.
    """

    def __init__(self, group: Group) -> None:
        super().__init__(group, group.ranks)
        self._group = group
        self._outcomes: dict[RankHandle, Outcome] = {}
        self.processes = [RankProcess(group, rank) for rank in group.ranks]

    def __repr__(self) -> str:
        return f"<ProcessGroup {self.id} of {name_ranks(range(len(self.processes)))}>"

    def __getitem__(self, key: int | str | tuple[str, int]) -> RankProcess:
        """Return the process of one rank.

        Args:
            key: A rank's number, a pair of a role's name and a replica's number, or only the name of a role
                that has one replica.

        Raises:
            KeyError: There is no such role.
            IndexError: There is no such rank or replica, or the role has several replicas and none is given.
        """
        if not isinstance(key, str | tuple):
            return self.processes[key]
        role, replica = (key, None) if isinstance(key, str) else key
        records = self._group.records
        ranks = [record.rank for record in records if record.role == role]
        if not ranks:
            roles = dict.fromkeys(record.role for record in records if record.role)
            advice = suggest(role, roles) if roles else "Give a rank."
            raise KeyError(f"there is no role {role!r}. {advice}")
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
        """Close the group. If the block has ended normally, raise any failure that it has not seen."""
        if kind is None:
            self._group.close()
            self._group.raise_unobserved_error()
        else:
            self._group.close("cancel")
            self._group.report_findings(may_raise=False)

    @property
    def id(self) -> str:
        """A unique string that identifies the group."""
        return self._group.id

    @property
    def log_dir(self) -> Path | None:
        """The folder that holds this group's logs, or None if the ``log_dir`` option is not set."""
        return Path(self._group.log_directory.folder) if self._group.log_directory else None

    @property
    def state(self) -> State:
        """One of ``"running"``, ``"succeeded"``, ``"failed"`` and ``"cancelled"``."""
        return self._group.state()

    @property
    def outcomes(self) -> list[Any]:
        """The ``Outcome`` of each rank, indexed by rank. A rank that is still running has None."""
        self._group.supervisor.poll()
        for rank in self._group.ranks:
            if not rank.running and rank not in self._outcomes:
                self._outcomes[rank] = rank.record.outcome()
        return [self._outcomes.get(rank) for rank in self._group.ranks]

    @property
    def results(self) -> list[Any]:
        """The return value of each rank, indexed by rank. A rank that has not returned has None."""
        self._group.supervisor.poll()
        return [record.value for record in self._group.records]

    @property
    def start_seconds(self) -> float:
        """The seconds from the launch until the last rank had loaded its target.

        Reading it waits until every rank has loaded or ended.
        """
        group = self._group
        group.supervisor.run_until(group.all_loaded)
        last = max(record.loaded_at or record.ended_at or 0 for record in group.records)
        return last - group.launched_at

    def pids(self) -> list[int]:
        """Return the process ids of the ranks, in rank order."""
        return [process.pid for process in self.processes if process.pid is not None]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait for the ranks to end. If one fails, stop the others and raise an exception.

        Args:
            timeout: The seconds to wait in this call. None waits until the group ends or reaches its own
                timeout.
            grace_period: The seconds for which the other ranks may keep running after one has failed. The
                default is the group's ``grace_period`` option.

        Returns:
            True if all ranks have ended as expected. False if ``timeout`` has expired first, in which case
            nothing is stopped.

        Raises:
            ProcessException: A rank has failed, or the group has timed out or has been cancelled. The
                subclass says how the first failure happened.
        """
        if grace_period is not None:
            check_seconds(grace_period, f"join(grace_period={grace_period!r})")
        if not self._run_to_end(timeout, grace_period):
            return False
        error = self._group.error()
        if error is None:
            error = self._group.cancellation()
        if error is not None:
            raise error
        return True

    def wait(self, timeout: float | None = None) -> list[Outcome]:
        """Wait for the ranks as ``join`` does, but do not raise an exception if one fails.

        Args:
            timeout: The seconds to wait in this call. None waits until the group ends or reaches its own
                timeout.

        Returns:
            The ``Outcome`` of each rank, indexed by rank.

        Raises:
            TimeoutError: ``timeout`` has expired first. Nothing is stopped.
        """
        if not self._run_to_end(timeout, None):
            running = name_ranks(rank.record.rank for rank in self._group.ranks if rank.running)
            raise TimeoutError(f"{running} still ran after {timeout:g} s")
        return self.outcomes

    def cancel(self) -> None:
        """Stop the ranks that are still running, and close the group.

        Raises:
            ProcessException: A rank has leaked a process, and the ``leaks`` option is ``"fail"``.
        """
        self._group.cancel()
        self._group.report_findings()

    def assert_no_orphans(self, within: float = 5) -> None:
        """Check that the ranks that have ended have left no processes behind.

        This first waits for a rank to end, and gives a warning if none does. It then waits for the
        descendants of the ended ranks to end.

        Args:
            within: The seconds allowed for each of the two waits.

        Raises:
            AssertionError: A descendant is still alive, or the harness has already had to kill one.
        """
        from .assertions import assert_no_orphans  # It imports psutil, which is slow to load.

        assert_no_orphans(self._group, within)

    def _run_to_end(self, timeout: float | None, grace_period: float | None) -> bool:
        """Supervise the group until it ends or ``timeout`` expires, and return whether it has ended."""
        has_ended = self._group.run_to_end(_deadline_after(timeout), grace_period)
        if has_ended:
            # The caller learns how the group ended, so its failure must not be reported again later.
            self._group.observed = True
        return has_ended


def process_group_of(group: Group) -> ProcessGroup:
    """Return the group's one ``ProcessGroup``, so that hooks get the same object as the test."""
    if group.public_handle is None:
        group.public_handle = ProcessGroup(group)
    handle: ProcessGroup = group.public_handle
    return handle


def _deadline_after(timeout: float | None) -> float:
    """Return the time at which a timeout that starts at this moment expires. None gives infinity."""
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout=nan: give a number of seconds, or None.")
    return math.inf if timeout is None else system.now() + timeout
