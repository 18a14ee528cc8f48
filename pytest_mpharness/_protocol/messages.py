"""What a controller and a rank say to each other. Anything else on the channel is a client's note."""

from __future__ import annotations

import itertools
from dataclasses import field
from io import FileIO
from typing import Literal

from .._system.resource_limits import Limits
from .._util.records import record
from .coverage import Plan
from .remote_errors import RemoteError

# Only ranks with fixtures pass through "setup" and "teardown".
Stage = Literal["load", "setup", "body", "teardown", "exit"]


@record
class Begin:
    """The controller's first message for a job: who the rank is, and the state that it starts from."""

    name: str
    rank: int
    size: int  # of its world. 0 where it has none, as in a template
    mark: int
    cpus: frozenset[int] | None
    environ: dict[str, str]
    late_environ: dict[str, str | None]  # set again once the target has loaded
    cwd: str
    limits: Limits
    temporary_folder: str | None  # what `tempfile` would find, if the controller knows
    sys_path: list[str]
    argv: list[str]
    authkey: bytes
    daemon: bool
    stop_signal: int
    parent: tuple[str, int]  # the controller's name and pid
    controller_listens: bool  # for system.signals.ALARM
    watches_lifeline: bool  # with a thread, since the kernel does not
    job: bytes | None  # None under fork, where the rank has inherited it
    with_tracker: bool  # the last descriptor is that of multiprocessing's resource tracker
    coverage: Plan | None
    torch_backend: str
    lasts: bool  # after its report it rests, and another Begin follows


@record
class Entered:
    stage: Stage
    at: float


@record
class Report:
    """How the rank's target ended, and the exit code that should follow. A rank sends at most one.

    "withdrew" is a skip, which excuses the rank from its expectation.
    "interrupted" means that the rank gave way to the controller's stop.
    """

    kind: Literal["returned", "raised", "exited", "withdrew", "interrupted"]
    stage: Stage
    at: float
    exit_code: int
    success: bool = False
    value: bytes | None = None
    error: RemoteError | None = None
    frees_peers: bool = False  # no failure, but the peers may be waiting for this rank in vain


@record
class Unhandled:
    """An exception in a thread, or one that Python could not raise."""

    text: str
    in_thread: bool


class Finalizing:
    """A rank that has failed has joined its threads and run its exit handlers, and only frees memory now."""


class Rested:
    """The end of a lasting rank's turn. It stands in for the exit that its report has announced."""


@record
class StopAnswer:
    """The rank has seen the stop request. If its own code handles the stop signal, it wants that."""

    wants_signal: bool


@record
class Question:
    """A note whose sender waits for the answer."""

    serial: int = field(default_factory=itertools.count().__next__, kw_only=True)
    files: list[FileIO] = field(default_factory=list, kw_only=True)  # that came with it, for its listener


@record
class Answer:
    serial: int
    value: object


@record
class Call(Question):
    """Answered with an exception, or with each rank's payload: bytes, the index of a descriptor, or None."""

    name: str
    text: str  # with the arguments on which ranks must agree
    line: str
    stage: Stage
    handling: str | None  # the exception that the caller is unwinding from
    receiver: int | None  # None for all
    payload: bytes | None  # None if there is none, or if it comes as a file


@record
class Refusal:
    """A rank's call had a bad argument, and has raised there."""

    name: str
    line: str
    reason: str


class WantPort(Question):
    """Answered with the port, or with the OSError."""
