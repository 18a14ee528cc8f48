"""A worker of an executor: a rank that asks for one job after another."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, Protocol

from .._protocol import pickling
from .._protocol.imports import Modules
from .._protocol.messages import Question
from .._protocol.remote_errors import RemoteError
from .._util.records import record
from .._util.unpatched import os
from . import connection

__tracebackhide__ = True


class Pickler(Protocol):
    def dumps(self, value: Any, /) -> bytes: ...

    def loads(self, data: bytes, /) -> Any: ...


class Hello(Question):
    """Answered with a file, whose offset the worker sets to the number of jobs that it has taken."""


@record
class Idle(Question):
    """With the end of its last job, if any. Answered with an Order, or with None to make it exit."""

    result: bytes | None = None
    error: RemoteError | None = None
    is_spoilt: bool = False  # it has a result that cannot travel


# A job, and its modules unless the worker knows them. A tuple is quicker to pickle than a class.
Order = tuple[bytes, Modules | None]


def serve(
    rank: int, pickler: Pickler | None, initializer: Callable[..., object] | None, *initargs: Any
) -> None:
    """With no ``pickler``, jobs and results travel as those of a launch do."""
    own_link = connection.current
    assert own_link is not None
    if initializer is not None:
        initializer(*initargs)
    [tally], idle = own_link.ask(Hello())[1], Idle()
    while True:
        order, fds = own_link.ask(idle)
        if order is None:
            return
        os.lseek(tally, 1, os.SEEK_CUR)
        pickling.received_fds[:] = fds
        idle = _run(order, pickler, own_link)


def _run(order: Order, pickler: Pickler | None, own_link: connection.Link) -> Idle:
    data, modules = order
    try:
        if modules is not None:
            modules.install()
        if pickler is None:
            fn, args, kwargs = pickling.Parcel(None, data).unpack()["the job"]
        else:
            fn, args, kwargs = pickler.loads(data)
        result = fn(*args, **kwargs)
    except BaseException as error:
        if own_link.interrupted:
            raise
        return Idle(error=RemoteError.capture(error))
    try:
        return Idle(pickling.pack_result(result) if pickler is None else pickler.dumps(result))
    except Exception as error:
        message = f"the job's result, a {type(result).__name__}, cannot be sent back: {error}"
        return Idle(error=RemoteError.capture(pickle.PicklingError(message)), is_spoilt=True)
