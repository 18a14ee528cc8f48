"""A role, and what each of its ranks resolves to.

Launches roles in one group, each once those before it are ready.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from .. import _host as host
from .. import _system as system
from .._controller.commands import Command
from .._controller.groups import Group
from .._controller.launching import LaunchPlan, launch
from .._controller.output import Search
from .._controller.rank_environment import RankEnvironment
from .._controller.rank_handle import RankHandle
from .._controller.rank_starter import RankSpec, RankStarter
from .._controller.timers import TimeLimit, TimeLimitExceeded
from .._model.errors import ProcessStartException, ProcessTimeoutException
from .._model.expectations import Expectation, Raises, Regex
from .._model.options import MAX_RANKS, Options, check_option
from .._model.verdicts import Rule, describe
from .._system import affinity, environment
from .._system.ports import Ports
from .._util import unpatched
from .._util.callbacks import call_with_or_without, noop
from .._util.text import name_with_role
from .launcher import Launcher, check_target, reject_retries
from .output_watcher import compile_pattern, last_lines, pauses
from .process_group import ProcessGroup, RankProcess, process_group_of

__tracebackhide__ = True

Argument = str | os.PathLike[str] | int | float

_FIELD = re.compile(r"\$\{(rank|replica|world_size|group_id|cwd)\}")


@dataclass(frozen=True)
class Role:
    """``nprocs`` ranks that run ``target``: a list of a program and its arguments, or a function.

    A function is called as ``target(rank, *args)``. Later roles start once this one is ``ready``: a pattern
    in each rank's output, or a function that returns true. ``prelude`` is a shell line to run first.
    """

    name: str
    target: Callable[..., object] | Sequence[Argument]
    nprocs: int = 1
    args: Iterable[Any] = ()
    env: Mapping[str, str | os.PathLike[str] | None] | None = None
    cwd: str | os.PathLike[str] | None = None
    ready: Regex | Callable[..., object] | None = None
    expect: Expectation | Mapping[int, Expectation] | None = None
    cpus: str | Sequence[object] | None = None
    prelude: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"Role({self.name!r}, ...): the first argument is the role's name, as text.")
        source = f"Role({self.name!r})"
        check_target(self.target if callable(self.target) else noop, self.args, source)
        object.__setattr__(self, "args", tuple(self.args))
        if not callable(self.target):
            _argv(self)
        if self.prelude is not None and (callable(self.target) or not isinstance(self.prelude, str)):
            raise TypeError(f"{source}: prelude={self.prelude!r}: give a shell line, and only for a command.")
        if callable(self.ready):
            check_target(self.ready, (), f"{source}: ready")
        elif self.ready is not None:
            compile_pattern(self.ready, f"{source}: ready")
        _options(self, Options())


@dataclass(frozen=True)
class PlannedRank:
    """What a rank would be started with. ``argv`` is None for a function."""

    rank: int
    role: str
    replica: int
    argv: list[str] | None
    env: dict[str, str]
    cwd: str


def group_options(
    roles: Sequence[Role], defaults: Options, given: Mapping[str, object], source: str
) -> Options:
    if not roles or not all(isinstance(role, Role) for role in roles):
        raise TypeError(f"{source}: give one Role after another, as in {source}(Role(...), Role(...)).")
    names = [role.name for role in roles]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"{source}: two roles are named {twice!r}. Rename one, or give one role nprocs=2.")
    if given.get("nprocs") is not None:
        raise TypeError(f"{source}: nprocs={given['nprocs']!r}: give each Role its own nprocs.")
    if (size := sum(role.nprocs for role in roles)) > MAX_RANKS:
        raise ValueError(f"{source}: the roles have {size} ranks, and a group has at most {MAX_RANKS}.")
    return replace(defaults.overridden(given, source), nprocs=size)


def rank_specs(roles: Sequence[Role], options: Options, source: str) -> list[RankSpec]:
    """A role's own expectations and CPUs outrank the group's."""
    expected, shares = options.expectations(source), affinity.assign_cpus(options.cpus, options.nprocs)
    found: list[RankSpec] = []
    for role in roles:
        own = _options(role, options)
        pairs = zip(own.expectations(source), affinity.assign_cpus(own.cpus, role.nprocs), strict=True)
        for replica, (expectation, cpus) in enumerate(pairs):
            rule, is_command = Rule(expectation or expected[len(found)]), not callable(role.target)
            if is_command and isinstance(rule.expectation, Raises):
                raise ValueError(f"Role({role.name!r}): a command raises nothing. Expect Exits or Killed.")
            found.append(RankSpec(rule, cpus or shares[len(found)], role.name, replica, is_command))
    return found


def resolve(
    role: Role,
    replica: int,
    rank: int,
    options: Options,
    group_id: str,
    import_environ: Mapping[str, str] | None,
) -> tuple[list[str] | None, RankEnvironment]:
    own = _options(role, options)
    cwd = unpatched.os.path.abspath(unpatched.os.path.join(options.cwd or "", own.cwd or ""))
    fields = {
        "rank": rank,
        "replica": replica,
        "world_size": options.nprocs,
        "group_id": group_id,
        "cwd": cwd,
    }

    def fill(text: str) -> str:
        return _FIELD.sub(lambda field: str(fields[field[1]]), text)

    argv = None if callable(role.target) else list(map(fill, _argv(role)))
    # Python holds back what it prints to a file, and so nobody would see that it is ready.
    env = {**({} if argv is None else {"PYTHONUNBUFFERED": "1", "PWD": "${cwd}"}), **options.env, **own.env}
    filled = {name: text and fill(text) for name, text in env.items()}
    if argv is not None:
        filled |= host.current.command_variables(environment.updated(environment.current(), filled))
    return argv, RankEnvironment.as_asked(replace(options, env=filled, cwd=cwd), import_environ)


def _options(role: Role, options: Options) -> Options:
    """With the role's own in the place of the group's."""
    source, cpus = f"Role({role.name!r})", role.cpus
    nprocs = check_option("nprocs", role.nprocs, f"{source}: nprocs={role.nprocs!r}")
    if isinstance(cpus, str) and cpus != "auto":
        cpus = [cpus] * nprocs
    given = {"nprocs": nprocs, "env": role.env, "cwd": role.cwd, "expect": role.expect, "cpus": cpus}
    own = options.overridden(given, source)
    own.expectations(source)
    return own


def _argv(role: Role) -> list[str]:
    source, target = f"Role({role.name!r})", role.target
    if not isinstance(target, list | tuple) or not target:
        example = target.split() if isinstance(target, str) and target else ["prog", "--flag"]
        raise TypeError(
            f"{source}: the target {target!r} is neither a function nor a list of a program and its arguments. "
            f"No shell reads it, so split it, as in {example}."
        )
    argv = []
    for argument in (*target, *role.args):
        if isinstance(argument, bool) or not isinstance(argument, str | os.PathLike | int | float):
            raise TypeError(f"{source}: the argument {argument!r} is not text, a path or a number.")
        argv.append(os.fsdecode(argument) if isinstance(argument, os.PathLike) else str(argument))
        if "\0" in argv[-1]:
            raise ValueError(f"{source}: the argument {argument!r} holds a null character.")
    return argv


def plan_roles(launcher: Launcher, roles: Sequence[Role], given: Mapping[str, object]) -> list[PlannedRank]:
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
            argv, rank_env = resolve(role, replica, rank, options, group_id, None)
            own = rank_env.for_rank(rank, options.nprocs, port)
            planned.append(PlannedRank(rank, role.name, replica, argv, own.environ, own.cwd))
    return planned


def launch_roles(launcher: Launcher, roles: Sequence[Role], given: Mapping[str, object]) -> ProcessGroup:
    if scope := launcher.scope:
        scope.launches += 1
    options = group_options(roles, launcher.defaults, given, "launch")
    reject_retries(given, "launch")
    places = rank_specs(roles, options, "launch")
    group_id = Group.new_id()
    by_name = {role.name: role for role in roles}

    # Whatever can be refused is, before anything starts.
    job_specs = {
        role.name: replace(launcher.job_spec(role.target, role.args, {}, options), runs_in_background=True)
        for role in roles
        if callable(role.target)
    }
    resolved = []
    for rank, spec in enumerate(places):
        role = by_name[spec.role or ""]
        argv, rank_env = resolve(role, spec.replica, rank, options, group_id, launcher.import_environ)
        if not unpatched.os.path.isdir(rank_env.cwd):
            raise ValueError(f"Role({role.name!r}): cwd: there is no folder {rank_env.cwd}.")
        resolved.append((role, argv, rank_env))

    def start(starter: RankStarter) -> None:
        group = starter.group
        for spec, (role, argv, rank_env) in zip(places, resolved, strict=True):
            if argv is None:
                is_in_time = starter.start(job_specs[role.name], rank_env, 1)
            else:
                is_in_time = starter.start_command(Command(tuple(argv), role.prelude), rank_env)
            if not is_in_time:
                _raise_failure(group)
            if spec.replica == role.nprocs - 1:
                _await_readiness(group, role)

    plan = LaunchPlan(places, start, runs_in_background=True)
    return process_group_of(launch(plan, options, launcher.live_output, scope, group_id=group_id))


def _await_readiness(group: Group, role: Role) -> None:
    checks = {rank: _check(group, role, rank) for rank in group.ranks[-role.nprocs :]}
    for pause in pauses():
        ended = [rank for rank in checks if not rank.running]  # before the look, which then sees all of it
        if late := [rank for rank in checks if rank.record.stop_reason == "timeout"]:
            _raise_unready(group, role, late)
        checks = {rank: is_ready for rank, is_ready in checks.items() if not is_ready()}
        if not checks:
            return
        if unready := [rank for rank in ended if rank in checks]:
            _raise_unready(group, role, unready)
        awaited = [rank.record.rank for rank in checks]
        if role.ready is not None and any(failure.record.rank not in awaited for failure in group.failures()):
            _raise_failure(group)
        running = [rank for rank in checks if rank.running]
        group.supervisor.run_until(lambda: not all(r.running for r in running), system.now() + pause)  # noqa: B023


def _check(group: Group, role: Role, rank: RankHandle) -> Callable[[], object]:
    def has_loaded() -> bool:
        return rank.record.stage != "load"

    ready = role.ready
    if ready is None:
        return lambda: not rank.record.is_command or has_loaded()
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
    group.skip_announcement()
    group.run_to_end()
    error = group.error()
    assert error is not None
    raise error


def _raise_unready(group: Group, role: Role, ranks: Sequence[RankHandle]) -> NoReturn:
    record = ranks[0].record
    earlier = [each for each in group.failures() if each.record.failed_at < record.failed_at]
    if any(each.record.role != role.name and each.record.kind != "timed_out" for each in earlier):
        _raise_failure(group)
    is_late = record.stop_reason == "timeout"
    group.abort_launch(is_failure=True)
    name = name_with_role([record.rank], role.name)
    wanted = (
        "" if role.ready is None or callable(role.ready) else f" (no output matched {_text(role.ready)!r})"
    )
    if is_late:
        summary = f"{name}: not ready within the timeout of {group.timeout:g} s{wanted}"
    elif record.kind == "start_failed":
        summary = f"{name}: {describe(record)}"
    else:
        summary = f"{name}: ended before it was ready{wanted}: it {describe(record)}"
    evidence = record.error.traceback if record.error else record.stacks
    message = "\n\n".join(filter(None, [summary, evidence, *last_lines(ranks[:1], 20), group.log_note()]))
    error = (ProcessTimeoutException if is_late else ProcessStartException)(message, record.rank, record.pid)
    error.outcomes = [each.outcome() for each in group.records]
    raise error


def _text(pattern: object) -> object:
    return getattr(pattern, "pattern", pattern)
