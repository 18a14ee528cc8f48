"""The messages that a controller and its ranks send to each other. Both ends use this module.

The controller begins a job with ``StartJob``. The rank sends ``StageChanged`` as it makes progress, and a
``JobResult`` when its target has ended. It then exits or, if it is a persistent rank, sends ``JobDone``. In
between, a rank may send a ``Request`` and wait for the ``Reply``.

Each kind of job can define further messages in its own module. The supervisor passes those to a listener, or
stores them to be read later.
"""

from __future__ import annotations

import itertools
from dataclasses import field
from io import FileIO
from typing import Literal, NamedTuple

from .._system.resource_limits import Limits
from .._util.records import light_dataclass
from .coverage import CoverageConfig
from .remote_errors import RemoteError

# These are the stages of a job, in order. Only ranks with fixtures pass through "setup" and "teardown".
Stage = Literal["load", "setup", "body", "teardown", "exit"]
ExploreSetting = Literal["off", "steps", "steps with stacks"]


class RemoteHost(NamedTuple):
    """What a rank that a launcher has started knows about its host."""

    host: str
    address: str  # The other hosts reach this one at this address.
    unseen_folder: str | None  # This is the controller's folder for `tmp_path`, if this host cannot see it.
    engine_variables: dict[str, str]  # The launcher has set these.


@light_dataclass
class StartJob:
    """The controller's first message for a job. It gives the rank its identity and its initial state.

    Attributes:
        name: The name of the rank's process in ``multiprocessing``. ``authkey`` and ``daemon`` also become
            attributes of that process.
        size: The number of ranks in the rank's world. It is 0 if there is no world, as in a fork server.
        tag: The process tag, which the rank and its descendants carry.
        cpus: The CPUs to which the rank pins itself, or None if it is not pinned.
        threads: The value that the harness has given ``OMP_NUM_THREADS``, or None if it has given it none.
        late_environ: The variables to set again once the target has loaded, so that they override what its
            imports have set. A value of None removes the variable.
        limits: The resource limits and the umask that the rank applies.
        temporary_folder: The folder that ``tempfile`` would choose, or None if the controller does not know.
        parent: The controller's name in ``multiprocessing``, and its pid.
        may_wake_controller: Whether the rank may send ``system.signals.ALARM`` to make a busy controller
            answer a request.
        watches_parent_death_pipe: Whether the rank must watch that pipe with a thread, because the kernel
            will not kill the rank when the pipe closes.
        job: The pickled job, or None if the rank has inherited the job under ``fork``.
        with_tracker: Whether the last descriptor that comes with this message is that of multiprocessing's
            resource tracker.
        coverage: The settings with which to measure coverage, or None not to measure it.
        children_folder: The folder in which the rank's descendants report.
        is_rank: This is False for a fork server.
        is_nested: Whether the controller is itself below another controller, which may want this rank's
            name and stacks.
        torch_backend: The default backend of ``torch_process_group``.
        is_persistent: Whether the rank waits for another ``StartJob`` after this job, instead of exiting.
        explore: Whether the job is a run of a search, and if so, whether its steps need stacks.
        remote: This is None unless a launcher has started the rank. ``parent`` then has the agent's pid.
    """

    name: str
    rank: int
    size: int
    tag: int
    cpus: frozenset[int] | None
    threads: int | None
    environ: dict[str, str]
    late_environ: dict[str, str | None]
    cwd: str
    limits: Limits
    temporary_folder: str | None
    sys_path: list[str]
    argv: list[str]
    authkey: bytes
    daemon: bool
    stop_signal: int
    parent: tuple[str, int]
    may_wake_controller: bool
    watches_parent_death_pipe: bool
    job: bytes | None
    with_tracker: bool
    coverage: CoverageConfig | None
    children_folder: str
    is_rank: bool
    is_nested: bool
    torch_backend: str
    is_persistent: bool
    explore: ExploreSetting
    remote: RemoteHost | None


@light_dataclass
class StageChanged:
    """A rank's message that its job has reached ``stage`` at the time ``at``."""

    stage: Stage
    at: float


@light_dataclass
class JobResult:
    """A rank's message about how its target has ended. A rank sends at most one for each job.

    Attributes:
        kind: How the target ended. "exited" means that it raised SystemExit. "skipped" means that the test
            was skipped, so the rank need not meet its expectation. "interrupted" means that the controller's
            stop has unwound the target.
        stage: The stage in which the target ended.
        at: The time at which it ended.
        exit_code: The code with which the rank should now exit. A negative code stands for a signal.
        success: Whether this ending counts as a success if the rank has no expectation.
        value: The pickled return value, if there is one.
        error: The exception that the target has raised, if any.
        stops_peers: Whether the controller should stop the other ranks after a short time. This rank has not
            failed, but they may be waiting for something that it will never do.
    """

    kind: Literal["returned", "raised", "exited", "skipped", "interrupted"]
    stage: Stage
    at: float
    exit_code: int
    success: bool = False
    value: bytes | None = None
    error: RemoteError | None = None
    stops_peers: bool = False


@light_dataclass
class LikelyResult:
    """A rank's message that a ``TestCase`` method has failed, and that ``tearDown`` is about to run.

    pytest judges the failure only after ``tearDown``, which may wait for a peer that in turn waits for this
    rank. So the controller uses this result if the real one does not follow soon.
    """

    result: JobResult


@light_dataclass
class Unhandled:
    """A rank's message about an exception that no caller could catch.

    ``in_thread`` is True if the exception ended a thread, and False if it was unraisable, as in a finalizer.
    """

    text: str
    in_thread: bool


class Finalizing:
    """A failed rank's message that it has joined its threads and run its exit handlers.

    The rank now only frees memory. That can take seconds, so the controller waits longer before it kills it.
    """


class FinalizingMpi:
    """The message of a launcher's rank that it has only MPI left to finalise, which waits for all ranks.

    If a peer will never get there, the controller kills the rank, and counts that as its announced exit.
    """


class WrongMpiWorld(NamedTuple):
    """The last message of a launcher's rank, which has found that MPI's world is not its group."""

    text: str


class JobDone(NamedTuple):
    """A persistent rank's message that it has finished its job, and is waiting for the next one.

    The controller treats it as if the process had exited with the code in its ``JobResult``.
    """

    has_finalized_mpi: bool  # MPI cannot be initialised again, so the next job needs new ranks.


@light_dataclass
class StopReply:
    """A rank's message that it has received a stop request.

    ``wants_signal`` is True if the user's code handles, blocks or ignores the stop signal. The controller
    then sends that signal.
    """

    wants_signal: bool


@light_dataclass
class Request:
    """The base class of the messages after which a rank waits for a ``Reply``.

    Attributes:
        serial: A number that is unique within the rank, and that the reply repeats.
        files: The files whose descriptors came with the request. The controller fills in this list before it
            passes the request to a listener.
    """

    serial: int = field(default_factory=itertools.count().__next__, kw_only=True)
    files: list[FileIO] = field(default_factory=list, kw_only=True)


@light_dataclass
class Reply:
    """The controller's reply to the ``Request`` that has the same ``serial``."""

    serial: int
    value: object


@light_dataclass
class Call(Request):
    """A rank's call of a collective.

    The reply is an exception to raise, or a list of all ranks' payloads. Each entry of that list is a pickled
    value, the index of the descriptor of a file that holds one, or None. The reply to ``survivors`` lists
    the ranks that have called it instead.

    Attributes:
        members: The ranks of the world in which the call is made, or None for all ranks of the group.
        name: The name of the collective.
        text: The name together with the arguments on which all ranks must agree, as in ``gather(root=0)``.
        line: The file name and line number of the caller.
        stage: The stage of the job in which the call was made.
        handling: A summary of the exception that the caller is handling, if there is one.
        receiver: The only rank that gets the payloads, or None if all ranks get them.
        payload: This rank's pickled value. It is None if there is no value, or if it is sent as a file.
    """

    members: tuple[int, ...] | None
    name: str
    text: str
    line: str
    stage: Stage
    handling: str | None
    receiver: int | None
    payload: bytes | None


@light_dataclass
class CallRejected:
    """A rank's message that its call of a collective had a bad argument, and has raised in that rank.

    The controller makes the peers' matching calls fail. The first three fields are those of ``Call``.
    """

    members: tuple[int, ...] | None
    name: str
    line: str
    reason: str


class PortRequest(Request):
    """A rank's request for a free port. The reply is the port, or the OSError from trying to reserve one."""
