"""Asserts that processes end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from .. import _host as host
from .. import _system as system
from .._controller import leaks, open_groups
from .._controller.groups import Group
from .._model.options import check_seconds
from .._system import process_tree
from .._util.unpatched import psutil

__tracebackhide__ = True

_DEATH_LAG = 0.25  # a rank that the test has just killed by its pid must count as ended


def assert_dead(pids: int | Iterable[int], within: float) -> None:
    until = system.now() + check_seconds(within, f"assert_dead(within={within!r})")
    processes = []
    for pid in [pids] if isinstance(pids, int) else pids:
        if type(pid) is not int or pid <= 0:
            raise TypeError(f"assert_dead: {pid!r} is not a process id.")
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))
    if alive := process_tree.wait(processes, until, open_groups.poll):
        raise AssertionError(
            f"still alive after {within:g} s: {'; '.join(map(process_tree.describe, alive))}"
        )
    open_groups.poll()


def assert_no_orphans(group: Group, within: float) -> None:
    within = check_seconds(within, f"assert_no_orphans(within={within!r})")
    _await_the_dying(group, within)
    if all(rank.running for rank in group.ranks):
        host.current.warn(f"assert_no_orphans has checked nothing: no rank has ended within {within:g} s.")
    until = system.now() + within
    ended = [rank for rank in group.ranks if not rank.running]
    while (found := leaks.descendants(ended)) and system.now() < until:
        process_tree.wait(found, until, open_groups.poll)

    lines = []
    for rank in ended:
        alive = [process_tree.describe(process) for process, tag in found.items() if tag == rank.tag]
        lines += [f"rank {rank.record.rank}: {name} still lives after {within:g} s" for name in alive]
        lines += [f"rank {rank.record.rank}: {name} lived until the harness killed it" for name in rank.leaks]
    if lines:
        count = f"{len(lines)} processes have" if len(lines) > 1 else "a process has"
        raise AssertionError("\n".join([f"{count} outlived a rank", *lines]))


def _await_the_dying(group: Group, within: float) -> None:
    signalled = [rank for rank in group.ranks if rank.was_signalled]

    def have_ended() -> bool:
        return not any(rank.running for rank in signalled) and not all(rank.running for rank in group.ranks)

    group.supervisor.run_until(have_ended, system.now() + max(within, _DEATH_LAG))
