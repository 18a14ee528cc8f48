"""``Role``, and the launch of several roles in one group. Runs in the controller.

A launch first works out the command line, environment and working directory of every rank, so that a mistake
is rejected before any process exists. It then starts the roles in order, and waits for each role to be ready
before it starts the next. ``plan`` only works out those values.
"""

from __future__ import annotations

import math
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
from .._controller.pauses import Pauses
from .._controller.rank_environment import RankEnvironment, Rendezvous
from .._controller.rank_handle import RankHandle
from .._controller.rank_starter import RankSpec, RankStarter
from .._controller.timers import TimeLimit, TimeLimitExceeded
from .._model.child_verdicts import problem_texts
from .._model.errors import ProcessStartException, ProcessTimeoutException
from .._model.expectations import Expectation, Raises, Regex
from .._model.failure_summary import describe_processes
from .._model.options import MAX_RANKS, Options, check_option, check_seconds
from .._model.verdicts import Rule, describe
from .._system import affinity, environment
from .._system.ports import Ports
from .._util import unpatched
from .._util.callbacks import call_with_or_without, noop
from .._util.text import name_with_role
from .launcher import Launcher, check_target, reject_blocking_options
from .output_watcher import compile_pattern, last_lines, poll_intervals
from .process_group import ProcessGroup, RankProcess, process_group_of

__tracebackhide__ = True

Argument = str | os.PathLike[str] | int | float

# These placeholders are filled in a command's arguments and in the values of `env`.
_PLACEHOLDER = re.compile(r"\$\{(rank|replica|world_size|group_id|cwd)\}")


@dataclass(frozen=True)
class Role:
    """A description of one kind of process in a group, for ``launch``.

    The harness fills in ``${rank}``, ``${replica}``, ``${world_size}``, ``${group_id}`` and ``${cwd}`` in a
    program's arguments and in ``env``. No shell interprets them.

    Args:
        name: The role's name, which must be unique in the group.
        target: A function, which is called as ``target(rank, *args)``, or a list of a program and its
            arguments.
        nprocs: The number of replicas, each of which is one rank.
        args: More arguments for the function or the program.
        env: Environment variables, which apply on top of the group's. A value of None removes a variable.
        cwd: The working directory. A relative path is resolved from the group's.
        ready: A condition that each replica must meet before later roles start. It is a regular expression
            to find in the replica's output, or a function that is called until it returns true. If the
            function requires an argument, it receives the replica's process.
        expect: How the replicas should end: one expectation for all, or a dict by replica. It takes priority
            over the group's.
        cpus: The CPUs to pin the replicas to: one CPU list for all, such as ``"0-1"``, a sequence with one
            for each replica, or ``"auto"``. It takes priority over the group's.
        prelude: A line of shell code to run before a program, such as ``source venv/bin/activate``.
        ready_timeout: The seconds that the replicas have to become ready, once they have been started. Unlike
            the group's ``timeout``, it does not limit how long they may run afterwards.

    Raises:
        TypeError, ValueError: An argument is invalid.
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
    ready_timeout: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"Role({self.name!r}, ...): the first argument is the role's name, as text.")
        source = f"Role({self.name!r})"
        # A command has no function to check, but its `args` must be checked too.
        check_target(self.target if callable(self.target) else noop, self.args, source)
        object.__setattr__(self, "args", tuple(self.args))
        if not callable(self.target):
            _argv(self)  # This raises if the command line is invalid.
        if self.prelude is not None and (callable(self.target) or not isinstance(self.prelude, str)):
            raise TypeError(f"{source}: prelude={self.prelude!r}: give a shell line, and only for a command.")
        if callable(self.ready):
            check_target(self.ready, (), f"{source}: ready")
        elif self.ready is not None:
            compile_pattern(self.ready, f"{source}: ready")
        if self.ready_timeout is not None:
            origin = f"{source}: ready_timeout={self.ready_timeout!r}"
            if check_seconds(self.ready_timeout, origin) == 0:
                raise ValueError(f"{origin}: give more than zero seconds, or None for no limit.")
            if self.ready is None and self.prelude is None:
                raise ValueError(
                    f"{origin}: the role has nothing to wait for. Give it a ready condition too."
                )
        _role_options(self, Options())  # This raises if one of the role's options is invalid.


@dataclass(frozen=True)
class PlannedRank:
    """How ``launch`` would start one rank. ``plan`` returns a list of these.

    Attributes:
        rank: The rank's number in the group.
        role: The name of its role.
        replica: Its number within that role.
        argv: The program and its arguments, or None for a function.
        env: Its environment variables, without ``MP_RESULT_FILE`` and ``MP_ERROR_FILE``.
        cwd: Its working directory.
    """

    rank: int
    role: str
    replica: int
    argv: list[str] | None
    env: dict[str, str]
    cwd: str


def group_options(
    roles: Sequence[Role], defaults: Options, given: Mapping[str, object], source: str
) -> Options:
    """Check the roles, and return the group's options, whose ``nprocs`` is the total of all roles."""
    if not roles or not all(isinstance(role, Role) for role in roles):
        raise TypeError(f"{source}: give one Role after another, as in {source}(Role(...), Role(...)).")
    names = [role.name for role in roles]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(
                f"{source}: two roles are named {name!r}. Rename one, or give one role nprocs=2."
            )
    if given.get("nprocs") is not None:
        raise TypeError(f"{source}: nprocs={given['nprocs']!r}: give each Role its own nprocs.")
    size = sum(role.nprocs for role in roles)
    if size > MAX_RANKS:
        raise ValueError(f"{source}: the roles have {size} ranks, and a group has at most {MAX_RANKS}.")
    return replace(defaults.overridden(given, source).without_launcher(given, source), nprocs=size)


def rank_specs(roles: Sequence[Role], options: Options, source: str) -> list[RankSpec]:
    """Return a ``RankSpec`` for each rank. A role's expectations and CPUs take priority over the group's."""
    group_expectations = options.expectations(source)
    group_cpus = affinity.assign_cpus(options.cpus, options.nprocs)
    specs: list[RankSpec] = []
    for role in roles:
        role_options = _role_options(role, options)
        role_expectations = role_options.expectations(source)
        role_cpus = affinity.assign_cpus(role_options.cpus, role.nprocs)
        is_command = not callable(role.target)
        for replica, (expectation, cpus) in enumerate(zip(role_expectations, role_cpus, strict=True)):
            rank = len(specs)
            rule = Rule(expectation or group_expectations[rank])
            if is_command and isinstance(rule.expectation, Raises):
                raise ValueError(f"Role({role.name!r}): a command raises nothing. Expect Exits or Killed.")
            specs.append(RankSpec(rule, cpus or group_cpus[rank], role.name, replica, is_command))
    return specs


def resolve_rank(
    role: Role,
    replica: int,
    rank: int,
    options: Options,
    group_id: str,
    import_environ: Mapping[str, str] | None,
) -> tuple[list[str] | None, RankEnvironment]:
    """Return the command line and the environment of one rank, with all placeholders filled in.

    The command line is None if the role runs a function.
    """
    role_options = _role_options(role, options)
    cwd = unpatched.os.path.abspath(unpatched.os.path.join(options.cwd or "", role_options.cwd or ""))
    fields = {
        "rank": rank,
        "replica": replica,
        "world_size": options.nprocs,
        "group_id": group_id,
        "cwd": cwd,
    }

    def fill(text: str) -> str:
        return _PLACEHOLDER.sub(lambda field: str(fields[field[1]]), text)

    argv = None
    command_defaults = {}
    if not callable(role.target):
        argv = [fill(argument) for argument in _argv(role)]
        # Python buffers output that goes to a file, so the line that says it is ready would not appear.
        command_defaults = {"PYTHONUNBUFFERED": "1", "PWD": "${cwd}"}
    env = {**command_defaults, **options.env, **role_options.env}
    filled = {name: None if text is None else fill(text) for name, text in env.items()}
    if argv is not None:
        filled |= host.current.command_variables(environment.updated(environment.current(), filled))
    return argv, RankEnvironment.as_asked(replace(options, env=filled, cwd=cwd), import_environ)


def _role_options(role: Role, options: Options) -> Options:
    """Return the group's options, with the role's ``nprocs``, ``env``, ``cwd``, ``expect`` and ``cpus``."""
    source = f"Role({role.name!r})"
    cpus = role.cpus
    nprocs = check_option("nprocs", role.nprocs, f"{source}: nprocs={role.nprocs!r}")
    if isinstance(cpus, str) and cpus != "auto":
        cpus = [cpus] * nprocs  # A single CPU list applies to every replica.
    given = {"nprocs": nprocs, "env": role.env, "cwd": role.cwd, "expect": role.expect, "cpus": cpus}
    role_options = options.overridden(given, source)
    role_options.expectations(source)  # This raises if `expect` names a replica that does not exist.
    return role_options


def _argv(role: Role) -> list[str]:
    """Check the command line of a role that runs a program, and return it as strings."""
    source = f"Role({role.name!r})"
    target = role.target
    if not isinstance(target, list | tuple) or not target:
        example = target.split() if isinstance(target, str) and target else ["prog", "--flag"]
        raise TypeError(
            f"{source}: the target {target!r} is neither a function nor a list of a program and its "
            f"arguments. No shell reads it, so split it, as in {example}."
        )
    argv = []
    for argument in (*target, *role.args):
        if isinstance(argument, bool) or not isinstance(argument, str | os.PathLike | int | float):
            raise TypeError(f"{source}: the argument {argument!r} is not text, a path or a number.")
        text = os.fsdecode(argument) if isinstance(argument, os.PathLike) else str(argument)
        if "\0" in text:
            raise ValueError(f"{source}: the argument {argument!r} holds a null character.")
        argv.append(text)
    return argv


def plan_roles(launcher: Launcher, roles: Sequence[Role], given: Mapping[str, object]) -> list[PlannedRank]:
    """Implement ``Context.plan``. ``given`` holds the options that the caller has passed."""
    scope = launcher.scope
    if scope is not None:
        # A driver test that launches nothing was probably meant to be a rank test, and is reported. One that
        # calls `plan` is a real driver test, so count the call as a launch.
        scope.launches += 1
    options = group_options(roles, launcher.defaults, given, "plan")
    group_id = Group.new_id()
    specs = rank_specs(roles, options, "plan")
    planned: list[PlannedRank] = []
    ports = Ports()
    try:
        rendezvous = Rendezvous(ports.master(), group_id) if options.torchrun_env else None
    finally:
        ports.release()
    for role in roles:
        for replica in range(role.nprocs):
            rank = len(planned)
            argv, rank_env = resolve_rank(role, replica, rank, options, group_id, None)
            rank_env = rank_env.with_threads(options, specs[rank].cpus).for_rank(
                rank, options.nprocs, rendezvous
            )
            planned.append(PlannedRank(rank, role.name, replica, argv, rank_env.environ, rank_env.cwd))
    return planned


def launch_roles(launcher: Launcher, roles: Sequence[Role], given: Mapping[str, object]) -> ProcessGroup:
    """Implement ``Context.launch``. ``given`` holds the options that the caller has passed."""
    scope = launcher.scope
    if scope is not None:
        scope.launches += 1
    options = group_options(roles, launcher.defaults, given, "launch")
    reject_blocking_options(given, "launch")
    specs = rank_specs(roles, options, "launch")
    group_id = Group.new_id()
    by_name = {role.name: role for role in roles}

    # Pickle and check everything first, so that a mistake in any role is rejected before a process starts.
    job_specs = {}
    for role in roles:
        if callable(role.target):
            job_spec = launcher.job_spec(role.target, role.args, {}, options)
            job_specs[role.name] = replace(job_spec, runs_in_background=True)
    resolved = []
    for rank, spec in enumerate(specs):
        role = by_name[spec.role or ""]
        argv, rank_env = resolve_rank(role, spec.replica, rank, options, group_id, launcher.import_environ)
        if not unpatched.os.path.isdir(rank_env.cwd):
            raise ValueError(f"Role({role.name!r}): cwd: there is no folder {rank_env.cwd}.")
        resolved.append((role, argv, rank_env))

    def start(starter: RankStarter) -> None:
        group = starter.group
        for spec, (role, argv, rank_env) in zip(specs, resolved, strict=True):
            if argv is None:
                is_in_time = starter.start(job_specs[role.name], rank_env, 1)
            else:
                is_in_time = starter.start_command(Command(tuple(argv), role.prelude), rank_env)
            if not is_in_time:
                _raise_failure(group)
            if spec.replica == role.nprocs - 1:
                _wait_until_ready(group, role)

    plan = LaunchPlan(specs, start, runs_in_background=True)
    group = launch(plan, options, launcher.live_output, scope, group_id=group_id)
    return process_group_of(group)


def _wait_until_ready(group: Group, role: Role) -> None:
    """Wait until every replica of the role that was started last is ready.

    Raise an exception if a replica ends or times out first, or if another rank fails while the role's
    ``ready`` condition is being awaited.
    """
    deadline = _ReadyDeadline(role.ready_timeout)
    checks = {rank: _readiness_check(group, role, rank, deadline) for rank in group.ranks[-role.nprocs :]}
    for interval in poll_intervals():
        # Note which ranks have ended before running the checks, so that the checks see all of their output.
        ended = [rank for rank in checks if not rank.running]
        timed_out = [rank for rank in checks if rank.record.stop_reason == "timeout"]
        if timed_out:
            _raise_unready(group, role, timed_out)
        checks = {rank: is_ready for rank, is_ready in checks.items() if not is_ready()}
        if not checks:
            return
        unready = [rank for rank in ended if rank in checks]
        if unready:
            _raise_unready(group, role, unready)
        awaited = [rank.record.rank for rank in checks]
        if role.ready is not None and any(failure.record.rank not in awaited for failure in group.failures()):
            _raise_failure(group)
        if deadline.remaining() <= 0:
            group.supervisor.stop(checks, "timeout")
            _raise_unready(group, role, list(checks), f"its ready_timeout of {role.ready_timeout:g} s")
        running = [rank for rank in checks if rank.running]
        group.supervisor.run_until(partial(_has_any_ended, running), system.now() + interval)


class _ReadyDeadline:
    """The time by which a role must be ready. Like a group's deadline, it is extended by any suspension."""

    def __init__(self, seconds: float | None) -> None:
        self._at = system.now() + (seconds or math.inf)
        self._pauses = Pauses()

    def remaining(self) -> float:
        self._at += self._pauses.take()
        return self._at - system.now()


def _has_any_ended(ranks: Sequence[RankHandle]) -> bool:
    return not all(rank.running for rank in ranks)


def _readiness_check(
    group: Group, role: Role, rank: RankHandle, deadline: _ReadyDeadline
) -> Callable[[], object]:
    """Return a function that says whether the rank is ready.

    Without a ``ready`` condition, a function is ready at once, and a command is ready when its program has
    started.
    """

    def has_loaded() -> bool:
        return rank.record.stage != "load"

    ready = role.ready
    if ready is None:
        return lambda: not rank.record.is_command or has_loaded()
    if callable(ready):
        process = RankProcess(group, rank)
        return lambda: (
            has_loaded()
            and _call_ready_function(group, partial(call_with_or_without, ready, process), deadline)
        )
    searches = [Search(stream, compile_pattern(ready, "ready")) for stream in (rank.stdout, rank.stderr)]
    return lambda: has_loaded() and any(search.find() for search in searches)


def _call_ready_function(
    group: Group, ready_function: Callable[[], object], deadline: _ReadyDeadline
) -> bool:
    """Call the user's ``ready`` function, and return whether its result is true.

    If it blocks, it is interrupted at the group's timeout or at ``deadline``, and the result is False.
    """
    answers = []  # This stays empty if the function is interrupted.
    limit = TimeLimit(min(group.supervisor.deadline - system.now(), deadline.remaining()))
    try:
        limit.run(lambda: answers.append(ready_function()))
    except TimeLimitExceeded:
        if limit.interruption is None:  # Another limit has expired, such as that of the test.
            raise
    return any(answers)


def _raise_failure(group: Group) -> NoReturn:
    """Stop the group, and raise the exception for its first failure."""
    group.skip_announcement()
    group.run_to_end()
    error = group.error()
    assert error is not None
    raise error


def _raise_unready(group: Group, role: Role, ranks: Sequence[RankHandle], limit: str = "") -> NoReturn:
    """Stop the group, and raise the exception for ``ranks``, which ended or timed out before they were ready.

    If a rank of another role failed earlier, and not by a timeout, raise that failure instead, because it is
    the likely cause. ``limit`` names the time limit that has passed, if that is not the group's.
    """
    record = ranks[0].record
    earlier = [failure.record for failure in group.failures() if failure.record.failed_at < record.failed_at]
    if any(other.role != role.name and other.kind != "timed_out" for other in earlier):
        _raise_failure(group)
    has_timed_out = record.stop_reason == "timeout"
    group.abort_launch(is_failure=True)
    name = name_with_role([record.rank], role.name)
    wanted = ""
    if role.ready is not None and not callable(role.ready):
        pattern_text = getattr(role.ready, "pattern", role.ready)
        wanted = f" (no output matched {pattern_text!r})"
    if has_timed_out:
        limit = limit or f"the timeout of {group.timeout:g} s"
        summary = f"{name}: not ready within {limit}{wanted}"
    elif record.kind == "start_failed":
        summary = f"{name}: {describe(record)}"
    else:
        summary = f"{name}: ended before it was ready{wanted}: it {describe(record)}"
    evidence = record.error.traceback if record.error else record.stacks
    paragraphs = [
        summary,
        evidence,
        describe_processes(record),
        record.stack_advice,
        *problem_texts(record.child_problems),
    ]
    paragraphs += [*last_lines(ranks[:1], 20), group.log_note()]
    message = "\n\n".join(paragraph for paragraph in paragraphs if paragraph)
    error_type = ProcessTimeoutException if has_timed_out else ProcessStartException
    error = error_type(message, record.rank, record.pid)
    error.outcomes = [each.outcome() for each in group.records]
    raise error
