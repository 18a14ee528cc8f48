"""``World``, the object through which a rank calls collectives. Runs in a rank.

Every collective is the same exchange. Each rank pickles its value and sends a ``Call`` to the controller.
When all ranks have made the same call, the controller replies to each with the pickled values of all ranks,
and the rank computes the result itself. A large value is written to a file, and only the descriptor is sent.

If the call cannot complete, the controller replies with an exception. Its side of the exchange is in
``_controller/collectives.py``.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import pickle
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from .._protocol.channel import file_holding
from .._protocol.messages import Call, CallRejected, PortRequest
from .._protocol.pickling import pack_result
from .._util.text import first_line
from .._util.unpatched import os
from . import connection
from .world_ops.comparison import describe_differences
from .world_ops.reduction import Op, reducer

__tracebackhide__ = True

T = TypeVar("T")

_INLINE_LIMIT = 16 * 1024  # A pickled value with more bytes than this is sent as a file.
_NO_VALUE: Any = object()  # Marks a call to which this rank contributes no value, not even None.


class World:
    """The object through which a rank waits for the other ranks of its group, and exchanges values with them.

    It is the value of the ``mp_world`` fixture, and the result of ``current_world()``. Do not create one
    yourself.

    All ranks must make the same calls in the same order. Each call except ``free_port`` waits for all ranks,
    and values are pickled. A call that cannot complete raises one of these exceptions instead of hanging:

    - ``CollectiveError``, if the ranks are in different calls, or disagree on ``name``, ``root`` or ``op``;
    - ``PeerLost``, if another rank has already returned, failed or died;
    - ``PeerRefused``, if another rank has passed an invalid argument to the same call;
    - ``UnsendableValue``, if this rank's value cannot be pickled.
    """

    def __init__(
        self, own_connection: connection.ControllerConnection, members: tuple[int, ...] | None = None
    ) -> None:
        self._connection = own_connection
        self._members = members  # This is None for the world of the whole group.

    def __repr__(self) -> str:
        return f"<world: rank {self.rank} of {self.size}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise pickle.PicklingError("a world belongs to its rank. Call current_world() in the other process")

    @property
    def rank(self) -> int:
        """The number of this rank in this world, counted from 0."""
        rank = self._connection.start_message.rank
        return rank if self._members is None else self._members.index(rank)

    @property
    def size(self) -> int:
        """The number of ranks in this world."""
        return self._connection.start_message.size if self._members is None else len(self._members)

    @property
    def ranks(self) -> list[int]:
        """The number that each rank of this world has in its group. Only ``survivors`` leaves gaps in it."""
        return list(range(self.size) if self._members is None else self._members)

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    def barrier(self, name: str | None = None) -> None:
        """Wait until all ranks have called ``barrier``.

        Args:
            name: An optional label, which must be the same in all ranks. It appears in error messages.
        """
        with self._reporting_rejection("barrier"):
            # The default repr contains the object's address, which would differ between ranks.
            if type(name).__repr__ is object.__repr__:
                raise TypeError(f"barrier({name!r}): a name is text, or a number.")
        self._exchange("barrier", "" if name is None else repr(name))

    def broadcast(self, value: T, root: int = 0) -> T:
        """Send one rank's value to all ranks.

        Args:
            value: The value to send. It is ignored in every rank but ``root``.
            root: The number of the rank that sends.

        Returns:
            The value that rank ``root`` passed.

        Raises:
            ValueError: There is no rank with the number ``root``.
        """
        root = self._check_root("broadcast", root)
        sent_value = value if root == self.rank else _NO_VALUE
        values = self._exchange("broadcast", f"root={root}", sent_value)
        result: T = values[root]
        return result

    def gather(self, value: T, root: int = 0) -> list[T] | None:
        """Collect the values of all ranks in one rank.

        Args:
            value: This rank's value.
            root: The number of the rank that receives the values.

        Returns:
            In rank ``root``, a list of all ranks' values, indexed by rank. In the other ranks, None.

        Raises:
            ValueError: There is no rank with the number ``root``.
        """
        root = self._check_root("gather", root)
        values = self._exchange("gather", f"root={root}", value, receiver=root)
        return values if root == self.rank else None

    def all_gather(self, value: T) -> list[T]:
        """Collect the values of all ranks in every rank.

        Args:
            value: This rank's value.

        Returns:
            A list of all ranks' values, indexed by rank.
        """
        return self._exchange("all_gather", "", value)

    def all_reduce(self, value: Any, op: Op = "sum") -> Any:
        """Combine the values of all ranks, and return the result in every rank.

        Args:
            value: This rank's value. The named operations combine numbers, NumPy arrays, tensors, and lists
                and dicts of those, element by element. Booleans count as 0 and 1.
            op: ``"sum"``, ``"mean"``, ``"min"``, ``"max"`` or a function. A function that requires exactly
                one argument is called with the list of all values. Any other function is called with two
                values at a time, in rank order.

        Returns:
            The combined value.

        Raises:
            ValueError: ``op`` is an unknown name, or the ranks' values differ in shape, length or keys.
            TypeError: ``op`` is neither a name nor a function.
        """
        with self._reporting_rejection("all_reduce"):
            combine = reducer(op)
        name = repr(op) if isinstance(op, str) else getattr(op, "__name__", type(op).__name__)
        # A function may modify its arguments, so give it a copy of this rank's value and not the original.
        values = self._exchange("all_reduce", f"op={name}", value, keeps_own=isinstance(op, str))
        return combine(values, value)

    def assert_same(self, value: object) -> None:
        """Check that all ranks have equal values.

        Args:
            value: This rank's value. It may be or contain arrays, tensors and pandas tables, whose shapes and
                types must match. NaN counts as equal to NaN.

        Raises:
            AssertionError: The values differ. Every rank raises it, and it shows which ranks differ and how.
        """
        # Use the unpickled copy of this rank's value too, so that all ranks compare the same things.
        values = self._exchange("assert_same", "", value, keeps_own=False)
        message = describe_differences(values)
        if message:
            raise AssertionError(message)

    def survivors(self) -> World:
        """Wait until every rank has either called ``survivors`` or ended, and return a world of the callers.

        Use it to test recovery, after a rank has died as ``expect`` allows. A rank also counts as ended once
        its function or its test's body has returned or failed.

        Returns:
            A new ``World``, whose ranks are numbered from 0 again. Its ``ranks`` are their original numbers.
        """
        with contextlib.ExitStack() as stack:
            members, _ = self._ask("survivors", "", _NO_VALUE, None, stack)
        return World(self._connection, tuple(members))

    def free_port(self) -> int:
        """Return a new free TCP port. The n-th call returns the same port in all ranks.

        This does not wait for the other ranks. No other controller on the machine gets the port while the
        group is running.

        Raises:
            OSError: No port could be reserved.
        """
        reply, _ = self._connection.ask(PortRequest(), wake_controller=True)
        port: int | OSError = reply
        if isinstance(port, OSError):
            raise port
        return port

    def _check_root(self, name: str, root: int) -> int:
        """Check that ``root`` is the number of a rank, and return it as an ``int``."""
        with self._reporting_rejection(name):
            if isinstance(root, bool) or not hasattr(root, "__index__"):
                raise TypeError(f"{name}(root={root!r}): give the number of a rank.")
            if not 0 <= root < self.size:
                raise ValueError(f"{name}(root={root}): the ranks are numbered 0 to {self.size - 1}.")
        return int(root)

    @contextlib.contextmanager
    def _reporting_rejection(self, name: str) -> Iterator[None]:
        """Tell the controller if the block raises, so that the peers do not wait for this rank's call."""
        try:
            yield
        except Exception as error:
            self._connection.send(CallRejected(self._members, name, _callers_line(), _summarize_error(error)))
            raise

    def _exchange(
        self,
        name: str,
        arguments: str,
        value: Any = _NO_VALUE,
        *,
        receiver: int | None = None,
        keeps_own: bool = True,
    ) -> list[Any]:
        """Send this rank's part of a collective, wait for all ranks, and return their values by rank.

        Args:
            name: The name of the collective.
            arguments: The arguments on which all ranks must agree, as text.
            value: This rank's value. If it is left out, this rank's entry is None for the other ranks.
            receiver: The only rank that gets the values. The others get an empty list. None means all ranks.
            keeps_own: Whether this rank's entry is ``value`` itself, instead of an unpickled copy.
        """
        with contextlib.ExitStack() as stack:
            reply, received_fds = self._ask(name, arguments, value, receiver, stack)
            values = []
            for rank, received_payload in enumerate(reply):
                if keeps_own and rank == self.rank:
                    values.append(value)
                else:
                    values.append(_unpack(name, rank, received_payload, received_fds))
            return values

    def _ask(
        self, name: str, arguments: str, value: Any, receiver: int | None, stack: contextlib.ExitStack
    ) -> tuple[Any, list[int]]:
        """Send a ``Call``. Return the reply and its descriptors, which stay open until ``stack`` closes."""
        # If the ranks turn out to be in different calls, the error names the exception that each was
        # handling.
        handled_error = sys.exc_info()[1]
        fds = []
        with self._reporting_rejection(name):
            payload = None if value is _NO_VALUE else _pack(name, value)
            if payload is not None and len(payload) > _INLINE_LIMIT:
                file = stack.enter_context(file_holding(payload))
                fds = [file.fileno()]
                payload = None

        call = Call(
            self._members,
            name,
            f"{name}({arguments})",
            _callers_line(),
            self._connection.stage,
            None if handled_error is None else _summarize_error(handled_error),
            None if receiver is None else self.ranks[receiver],
            payload,
        )
        if self._connection.start_message.explore != "off":
            from .._protocol.scheduling import Question

            Question("point", call.text, "collective:").ask()
        reply, received_fds = self._connection.ask(call, fds, wake_controller=True)
        for fd in received_fds:
            stack.callback(os.close, fd)
        if isinstance(reply, Exception):
            raise reply
        return reply, received_fds


def current_world() -> World:
    """Return the ``World`` of the calling rank.

    This gives a launched function what the ``mp_world`` fixture gives a rank test.

    Raises:
        RuntimeError: This process is not a rank, or it is a worker of an ``Executor``.
    """
    if connection.current is None or not connection.current.start_message.size:
        raise RuntimeError(
            "current_world() works only in a rank, and this process is not one. "
            "Call it in a launched function, or in a test marked with @pytest.mark.mp."
        )
    return _world_of(connection.current)


# The cache makes `current_world` return the same object each time.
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
    """Raised by a collective if the value that it was given cannot be pickled.

    It is both a ``PicklingError`` and a ``TypeError``, because pickle itself raises either of those.
    """

    __module__ = "pytest_mpharness"


def _unpack(name: str, rank: int, payload: bytes | int | None, fds: list[int]) -> object:
    """Unpickle the value that ``rank`` has sent.

    ``payload`` is the pickled value, the index in ``fds`` of a file that holds it, or None for no value.
    """
    try:
        if payload is None:
            return None
        if not isinstance(payload, int):
            return pickle.loads(payload)
        # Map the file instead of reading it, because all the ranks that received it share one file offset.
        with mmap.mmap(fds[payload], 0, access=mmap.ACCESS_READ) as data:
            return pickle.loads(data)
    except Exception as error:
        raise pickle.UnpicklingError(
            f"{name}: the value of rank {rank} cannot be rebuilt: {error!r}"
        ) from None


def _summarize_error(error: BaseException) -> str:
    return first_line(f"{type(error).__name__}: {error}".removesuffix(": "))


def _callers_line() -> str:
    """Return the file name and line number of the code that has called the collective."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "contextlib"):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
