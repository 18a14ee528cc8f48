"""A worker of an executor: a rank that asks for one job after another."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, Protocol

from .._protocol import pickling
from .._protocol.imports import Modules
from .._protocol.messages import Request
from .._protocol.remote_errors import RemoteError
from .._util.records import light_dataclass
from .._util.unpatched import os
from . import connection

__tracebackhide__ = True


class Pickler(Protocol):
    def dumps(self, value: Any, /) -> bytes: ...

    def loads(self, data: bytes, /) -> Any: ...


class WorkerReady(Request):
    """Answered with a file, whose offset the worker sets to the number of jobs that it has taken."""


@light_dataclass
class TaskDone(Request):
    """With the end of its last job, if any. Answered with an Order, or with None to make it exit."""

    result: bytes | None = None
    error: RemoteError | None = None
    must_be_replaced: bool = False  # it has a result that cannot travel


# A job, and its modules unless the worker knows them. A tuple is quicker to pickle than a class.
Task = tuple[bytes, Modules | None]


def serve(
    rank: int, pickler: Pickler | None, initializer: Callable[..., object] | None, *initargs: Any
) -> None:
    """With no ``pickler``, jobs and results travel as those of a launch do."""
    own_connection = connection.current
    assert own_connection is not None
    if initializer is not None:
        initializer(*initargs)
    [task_counter], done = own_connection.ask(WorkerReady())[1], TaskDone()
    while True:
        task, fds = own_connection.ask(done)
        if task is None:
            return
        os.lseek(task_counter, 1, os.SEEK_CUR)
        pickling.set_received_fds(fds)
        done = _run(task, pickler, own_connection)


def _run(task: Task, pickler: Pickler | None, own_connection: connection.ControllerConnection) -> TaskDone:
    data, modules = task
    try:
        if modules is not None:
            modules.install()
        if pickler is None:
            fn, args, kwargs = pickling.PickledValues(None, data).unpack()["the job"]
        else:
            fn, args, kwargs = pickler.loads(data)
        result = fn(*args, **kwargs)
    except BaseException as error:
        if own_connection.interrupted:
            raise
        return TaskDone(error=RemoteError.capture(error))
    try:
        return TaskDone(pickling.pack_result(result) if pickler is None else pickler.dumps(result))
    except Exception as error:
        message = f"the job's result, a {type(result).__name__}, cannot be sent back: {error}"
        return TaskDone(error=RemoteError.capture(pickle.PicklingError(message)), must_be_replaced=True)
