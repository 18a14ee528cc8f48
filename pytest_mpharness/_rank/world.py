"""A rank's side of collectives."""

from __future__ import annotations

import contextlib
import functools
import mmap
import pickle
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from .._protocol.channel import file_holding
from .._protocol.messages import Call, CallRejected, WantPort
from .._protocol.pickling import pack_result
from .._util.text import first_line
from .._util.unpatched import os
from . import connection
from .world_ops.comparison import describe_differences
from .world_ops.reduction import Op, reducer

__tracebackhide__ = True

T = TypeVar("T")

_INLINE_LIMIT = 16 * 1024
_NOTHING: Any = object()


class World:
    """The ranks of a group, as one of them sees them. All must make the same calls, in the same order."""

    def __init__(self, own_connection: connection.ControllerConnection) -> None:
        self._connection = own_connection

    def __repr__(self) -> str:
        return f"<world: rank {self.rank} of {self.size}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise pickle.PicklingError("a world belongs to its rank. Call current_world() in the other process")

    @property
    def rank(self) -> int:
        return self._connection.start_message.rank

    @property
    def size(self) -> int:
        return self._connection.start_message.size

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    def barrier(self, name: str | None = None) -> None:
        """Wait until all ranks are in a barrier of this name."""
        with self._checking("barrier"):
            if type(name).__repr__ is object.__repr__:  # an address, which would differ between ranks
                raise TypeError(f"barrier({name!r}): a name is text, or a number.")
        self._exchange("barrier", "" if name is None else repr(name))

    def broadcast(self, value: T, root: int = 0) -> T:
        """The value of rank ``root``."""
        root = self._check_root("broadcast", root)
        values = self._exchange("broadcast", f"root={root}", value if root == self.rank else _NOTHING)
        result: T = values[root]
        return result

    def gather(self, value: T, root: int = 0) -> list[T] | None:
        """The values by rank in rank ``root``, and None in the others."""
        root = self._check_root("gather", root)
        return self._exchange("gather", f"root={root}", value, receiver=root) or None

    def all_gather(self, value: T) -> list[T]:
        """The values by rank."""
        return self._exchange("all_gather", "", value)

    def all_reduce(self, value: Any, op: Op = "sum") -> Any:
        """The values combined in the order of ranks: by "sum", "mean", "min", "max" or a function."""
        with self._checking("all_reduce"):
            combine = reducer(op)
        name = repr(op) if isinstance(op, str) else getattr(op, "__name__", type(op).__name__)
        # A function may work in place.
        values = self._exchange("all_reduce", f"op={name}", value, keeps_own=isinstance(op, str))
        return combine(values, value)

    def assert_same(self, value: object) -> None:
        """Fail in every rank unless all have equal values, be they arrays or containers of arrays."""
        # Its own goes through pickle too, so that all ranks compare the same things.
        if message := describe_differences(self._exchange("assert_same", "", value, keeps_own=False)):
            raise AssertionError(message)

    def free_port(self) -> int:
        """Another TCP port at each call. The n-th is the same in all ranks, and it waits for none."""
        port: int | OSError = self._connection.ask(WantPort(), wake_controller=True)[0]
        if isinstance(port, OSError):
            raise port
        return port

    def _check_root(self, name: str, root: int) -> int:
        with self._checking(name):
            if isinstance(root, bool) or not hasattr(root, "__index__"):
                raise TypeError(f"{name}(root={root!r}): give the number of a rank.")
            if not 0 <= root < self.size:
                raise ValueError(f"{name}(root={root}): the ranks are numbered 0 to {self.size - 1}.")
        return int(root)

    @contextlib.contextmanager
    def _checking(self, name: str) -> Iterator[None]:
        """The peers must not wait for a call that has failed here."""
        try:
            yield
        except Exception as error:
            self._connection.send(CallRejected(name, _callers_line(), _summary(error)))
            raise

    def _exchange(
        self,
        name: str,
        arguments: str,
        value: Any = _NOTHING,
        *,
        receiver: int | None = None,
        keeps_own: bool = True,
    ) -> list[Any]:
        handled = sys.exc_info()[1]
        with contextlib.ExitStack() as stack:
            fds = []
            with self._checking(name):
                payload = None if value is _NOTHING else _pack(name, value)
                if payload is not None and len(payload) > _INLINE_LIMIT:
                    fds, payload = [stack.enter_context(file_holding(payload)).fileno()], None
            handling = None if handled is None else _summary(handled)
            call = Call(
                name,
                f"{name}({arguments})",
                _callers_line(),
                self._connection.stage,
                handling,
                receiver,
                payload,
            )
            reply, fds = self._connection.ask(call, fds, wake_controller=True)
            for fd in fds:
                stack.callback(os.close, fd)
            if isinstance(reply, Exception):
                raise reply
            return [
                value if keeps_own and rank == self.rank else _unpack(name, rank, each, fds)
                for rank, each in enumerate(reply)
            ]


def current_world() -> World:
    """The world of the rank that calls it: in a launched function, what ``mp_world`` is in a rank test."""
    if connection.current is None or not connection.current.start_message.size:
        raise RuntimeError(
            "current_world() works only in a rank, and this process is not one. "
            "Call it in a launched function, or in a test marked with @pytest.mark.mp."
        )
    return _world_of(connection.current)


_world_of = functools.cache(World)


def _pack(name: str, value: object) -> bytes:
    try:
        return pack_result(value)
    except Exception as error:
        raise UnsendableValue(
            f"{name}: the value, a {type(value).__name__}, cannot be pickled: {str(error).rstrip('.')}. "
            "Send plain data instead."
        ) from None


class UnsendableValue(pickle.PicklingError, TypeError):
    """A collective's value cannot be pickled. pickle itself raises either of the bases for that."""

    __module__ = "pytest_mpharness"


def _unpack(name: str, rank: int, payload: bytes | int | None, fds: list[int]) -> object:
    try:
        if not isinstance(payload, int):
            return None if payload is None else pickle.loads(payload)
        with mmap.mmap(fds[payload], 0, access=mmap.ACCESS_READ) as data:  # all readers share one offset
            return pickle.loads(data)
    except Exception as error:
        raise pickle.UnpicklingError(
            f"{name}: the value of rank {rank} cannot be rebuilt: {error!r}"
        ) from None


def _summary(error: BaseException) -> str:
    return first_line(f"{type(error).__name__}: {error}".removesuffix(": "))


def _callers_line() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "contextlib"):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
