"""A role, and what each of its ranks resolves to."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import _host as host
from .._controller.launching import Seat
from .._controller.rank_environment import Surroundings
from .._model.expectations import Expectation, Raises, Regex
from .._model.options import MAX_RANKS, Options, check_option
from .._model.verdicts import Rule
from .._system import affinity, environment
from .._util import unpatched
from .launcher import check_target
from .output_watcher import compile_pattern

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
        check_target(self.target if callable(self.target) else int, self.args, source)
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


def seats(roles: Sequence[Role], options: Options, source: str) -> list[Seat]:
    """A role's own expectations and CPUs outrank the group's."""
    expected, shares = options.expectations(source), affinity.share_out(options.cpus, options.nprocs)
    found: list[Seat] = []
    for role in roles:
        own = _options(role, options)
        pairs = zip(own.expectations(source), affinity.share_out(own.cpus, role.nprocs), strict=True)
        for replica, (expectation, cpus) in enumerate(pairs):
            rule, is_command = Rule(expectation or expected[len(found)]), not callable(role.target)
            if is_command and isinstance(rule.expectation, Raises):
                raise ValueError(f"Role({role.name!r}): a command raises nothing. Expect Exits or Killed.")
            found.append(Seat(rule, cpus or shares[len(found)], role.name, replica, is_command))
    return found


def resolve(
    role: Role,
    replica: int,
    rank: int,
    options: Options,
    group_id: str,
    import_environ: Mapping[str, str] | None,
) -> tuple[list[str] | None, Surroundings]:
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
    return argv, Surroundings.as_asked(replace(options, env=filled, cwd=cwd), import_environ)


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
            f"{source}: the target {target!r} is no function, and no list of a program and its arguments. "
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
