"""The loop that each worker of an ``Executor`` runs. A worker is a rank.

The worker sends ``WorkerReady`` once, and then asks for one task after another with ``TaskDone``, which also
carries the result of the previous task. The controller's side is in ``_api/executor_dispatcher.py``.
"""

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
    """An object that serialises an executor's jobs and results, such as the ``pickle`` module."""

    def dumps(self, value: Any, /) -> bytes: ...

    def loads(self, data: bytes, /) -> Any: ...


class WorkerReady(Request):
    """A worker's message that it has started and has run its initializer.

    The reply comes with a file that serves as a counter. The worker advances the file's offset by one for
    each task that it takes. The controller shares that offset, and so can tell whether a dead worker took its
    task.
    """


@light_dataclass
class TaskDone(Request):
    """A worker's request for a task, with the result of its previous task if there was one.

    The reply is a ``Task``, or None to make the worker exit.
    """

    result: bytes | None = None
    error: RemoteError | None = None
    must_be_replaced: bool = False  # Set if the result could not be pickled.


# A task is a pickled job, and the locations of the modules that it needs, or None if the worker already has
# them. It is a tuple because that is faster to pickle than an instance of a class.
Task = tuple[bytes, Modules | None]


def serve(
    rank: int, pickler: Pickler | None, initializer: Callable[..., object] | None, *initargs: Any
) -> None:
    """Call the initializer, and then run tasks until the controller tells this worker to exit.

    If ``pickler`` is None, jobs and results are pickled in the same way as those of a launched function.
    """
    own_connection = connection.current
    assert own_connection is not None
    if initializer is not None:
        initializer(*initargs)
    _, fds = own_connection.ask(WorkerReady())
    [task_counter] = fds
    done = TaskDone()
    while True:
        task, fds = own_connection.ask(done)
        if task is None:
            return
        os.lseek(task_counter, 1, os.SEEK_CUR)
        pickling.set_received_fds(fds)
        done = _run_task(task, pickler, own_connection)


def _run_task(
    task: Task, pickler: Pickler | None, own_connection: connection.ControllerConnection
) -> TaskDone:
    """Run one task, and return the message that carries its result or its exception."""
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
        if own_connection.interrupted:  # The harness is stopping this worker, so leave the loop.
            raise
        return TaskDone(error=RemoteError.capture(error))
    try:
        pickled_result = pickling.pack_result(result) if pickler is None else pickler.dumps(result)
        return TaskDone(pickled_result)
    except Exception as error:
        message = f"the job's result, a {type(result).__name__}, cannot be sent back: {error}"
        return TaskDone(error=RemoteError.capture(pickle.PicklingError(message)), must_be_replaced=True)
