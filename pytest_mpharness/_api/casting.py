"""Launches roles in one group, each once those before it are ready."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn

from .. import _system as system
from .._controller import timers
from .._controller.commands import Command
from .._controller.groups import Group
from .._controller.launching import Launch
from .._controller.rank_handle import Rank
from .._controller.searching import Search
from .._controller.time_limits import TimeLimit, TimeLimitExceeded
from .._model.errors import ProcessStartException, ProcessTimeoutException
from .._model.verdicts import describe
from .._system.ports import Ports
from .._util.callbacks import call_with_or_without
from .._util.text import name_with_role
from .._util.unpatched import os
from .launcher import Launcher, refuse_retries
from .output_watcher import compile_pattern, last_lines, pauses
from .process_group import ProcessGroup, RankProcess
from .roles import PlannedRank, Role, group_options, resolve, seats

__tracebackhide__ = True


def plan(launcher: Launcher, roles: Sequence[Role], given: Mapping[str, object]) -> list[PlannedRank]:
    if scope := launcher.scope:
        scope.launches += 1  # a driver that only plans has not mistaken itself for a rank test
    options, group_id = group_options(roles, launcher.defaults, given, "plan"), Group.new_id()
    planned: list[PlannedRank] = []
    ports = Ports()
    try:
        port = ports.master() if options.torchrun_env else None
    finally:
        ports.release()
    for role in roles:
        for replica in range(role.nprocs):
            rank = len(planned)
            argv, surroundings = resolve(role, replica, rank, options, group_id, None)
            own = surroundings.for_rank(rank, options.nprocs, port)
            planned.append(PlannedRank(rank, role.name, replica, argv, own.environ, own.cwd))
    return planned


def launch(launcher: Launcher, roles: Sequence[Role], given: Mapping[str, object]) -> ProcessGroup:
    if scope := launcher.scope:
        scope.launches += 1
    options = group_options(roles, launcher.defaults, given, "launch")
    refuse_retries(given, "launch")
    places = seats(roles, options, "launch")
    opening = Launch(options, places, launcher.echo)
    group, by_name = opening.group, {role.name: role for role in roles}

    # Whatever can be refused is, before anything starts.
    works = {
        role.name: replace(launcher.work(role.target, role.args, {}, options), is_unattended=True)
        for role in roles
        if callable(role.target)
    }
    resolved = []
    for rank, seat in enumerate(places):
        role = by_name[seat.role or ""]
        argv, surroundings = resolve(role, seat.replica, rank, options, group.id, launcher.import_environ)
        if not os.path.isdir(surroundings.cwd):
            raise ValueError(f"Role({role.name!r}): cwd: there is no folder {surroundings.cwd}.")
        resolved.append((role, argv, surroundings))

    with opening.under_way():
        if scope is not None:
            scope.groups.append(group)
        for seat, (role, argv, surroundings) in zip(places, resolved, strict=True):
            if argv is None:
                is_in_time = opening.start(works[role.name], surroundings, 1)
            else:
                is_in_time = opening.start_command(Command(tuple(argv), role.prelude), surroundings)
            if not is_in_time:
                _raise_failure(group)
            if seat.replica == role.nprocs - 1:
                _await_readiness(group, role)
        handle = launcher.hand_over(group)
        if not group.supervisor.all_ended():
            timers.watch(group.supervisor)
    return handle


def _await_readiness(group: Group, role: Role) -> None:
    checks = {rank: _check(group, role, rank) for rank in group.ranks[-role.nprocs :]}
    for pause in pauses():
        ended = [rank for rank in checks if not rank.running]  # before the look, which then sees all of it
        if late := [rank for rank in checks if rank.history.stop_reason == "timeout"]:
            _raise_unready(group, role, late)
        checks = {rank: is_ready for rank, is_ready in checks.items() if not is_ready()}
        if not checks:
            return
        if unready := [rank for rank in ended if rank in checks]:
            _raise_unready(group, role, unready)
        awaited = [rank.history.rank for rank in checks]
        if role.ready is not None and any(
            failure.history.rank not in awaited for failure in group.failures()
        ):
            _raise_failure(group)
        running = [rank for rank in checks if rank.running]
        group.supervisor.run_until(lambda: not all(r.running for r in running), system.now() + pause)  # noqa: B023


def _check(group: Group, role: Role, rank: Rank) -> Callable[[], object]:
    def has_loaded() -> bool:
        return rank.history.stage != "load"

    ready = role.ready
    if ready is None:
        return lambda: not rank.history.is_command or has_loaded()
    if callable(ready):
        process = RankProcess(group, rank)
        return lambda: has_loaded() and _ask_in_time(group, partial(call_with_or_without, ready, process))
    searches = [Search(stream, compile_pattern(ready, "ready")) for stream in (rank.stdout, rank.stderr)]
    return lambda: has_loaded() and any(search.find() for search in searches)


def _ask_in_time(group: Group, ask: Callable[[], object]) -> bool:
    """A probe that blocks must not outlast the timeout."""
    answers = []
    limit = TimeLimit(group.supervisor.deadline - system.now())
    try:
        limit.run(lambda: answers.append(ask()))
    except TimeLimitExceeded:
        if limit.interruption is None:
            raise
    return any(answers)


def _raise_failure(group: Group) -> NoReturn:
    group.settle()
    error = group.error()
    assert error is not None
    raise error


def _raise_unready(group: Group, role: Role, ranks: Sequence[Rank]) -> NoReturn:
    history = ranks[0].history
    earlier = [each for each in group.failures() if each.history.failed_at < history.failed_at]
    if any(each.history.role != role.name and each.history.kind != "timed_out" for each in earlier):
        _raise_failure(group)
    is_late = history.stop_reason == "timeout"
    group.has_failed_to_start = True
    group.close("cancel")
    name = name_with_role([history.rank], role.name)
    wanted = (
        "" if role.ready is None or callable(role.ready) else f" (no output matched {_text(role.ready)!r})"
    )
    if is_late:
        summary = f"{name}: not ready within the timeout of {group.timeout:g} s{wanted}"
    elif history.kind == "start_failed":
        summary = f"{name}: {describe(history)}"
    else:
        summary = f"{name}: ended before it was ready{wanted}: it {describe(history)}"
    evidence = history.error.traceback if history.error else history.stacks
    message = "\n\n".join(filter(None, [summary, evidence, *last_lines(ranks[:1], 20), group.log_note()]))
    error = (ProcessTimeoutException if is_late else ProcessStartException)(
        message, history.rank, history.pid
    )
    error.outcomes = [each.outcome() for each in group.histories]
    raise error


def _text(pattern: object) -> object:
    return getattr(pattern, "pattern", pattern)
