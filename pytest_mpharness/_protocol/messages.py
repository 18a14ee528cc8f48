"""What a controller and a rank say to each other. Anything else on the channel is a client's note."""

from __future__ import annotations

import itertools
from dataclasses import field
from io import FileIO
from typing import Literal

from .._system.resource_limits import Limits
from .._util.records import light_dataclass
from .coverage import CoverageConfig
from .remote_errors import RemoteError

# Only ranks with fixtures pass through "setup" and "teardown".
Stage = Literal["load", "setup", "body", "teardown", "exit"]


@light_dataclass
class StartJob:
    """The controller's first message for a job: who the rank is, and the state that it starts from."""

    name: str
    rank: int
    size: int  # of its world. 0 where it has none, as in a template
    tag: int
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
    watches_parent_death_pipe: bool  # with a thread, since the kernel does not
    job: bytes | None  # None under fork, where the rank has inherited it
    with_tracker: bool  # the last descriptor is that of multiprocessing's resource tracker
    coverage: CoverageConfig | None
    torch_backend: str
    is_persistent: bool  # after its report it rests, and another Begin follows


@light_dataclass
class StageChanged:
    stage: Stage
    at: float


@light_dataclass
class JobResult:
    """How the rank's target ended, and the exit code that should follow. A rank sends at most one.

    "skipped" is a skip, which excuses the rank from its expectation.
    "interrupted" means that the rank gave way to the controller's stop.
    """

    kind: Literal["returned", "raised", "exited", "skipped", "interrupted"]
    stage: Stage
    at: float
    exit_code: int
    success: bool = False
    value: bytes | None = None
    error: RemoteError | None = None
    frees_peers: bool = False  # no failure, but the peers may be waiting for this rank in vain


@light_dataclass
class Unhandled:
    """An exception in a thread, or one that Python could not raise."""

    text: str
    in_thread: bool


class Finalizing:
    """A rank that has failed has joined its threads and run its exit handlers, and only frees memory now."""


class JobDone:
    """The end of a lasting rank's turn. It stands in for the exit that its report has announced."""


@light_dataclass
class StopReply:
    """The rank has seen the stop request. If its own code handles the stop signal, it wants that."""

    wants_signal: bool


@light_dataclass
class Request:
    """A note whose sender waits for the answer."""

    serial: int = field(default_factory=itertools.count().__next__, kw_only=True)
    files: list[FileIO] = field(default_factory=list, kw_only=True)  # that came with it, for its listener


@light_dataclass
class Reply:
    serial: int
    value: object


@light_dataclass
class Call(Request):
    """Answered with an exception, or with each rank's payload: bytes, the index of a descriptor, or None."""

    name: str
    text: str  # with the arguments on which ranks must agree
    line: str
    stage: Stage
    handling: str | None  # the exception that the caller is unwinding from
    receiver: int | None  # None for all
    payload: bytes | None  # None if there is none, or if it comes as a file


@light_dataclass
class CallRejected:
    """A rank's call had a bad argument, and has raised there."""

    name: str
    line: str
    reason: str


class WantPort(Request):
    """Answered with the port, or with the OSError."""
