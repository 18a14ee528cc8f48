"""The exceptions that launches and collectives raise. All of them pickle."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._util.text import encodable

if TYPE_CHECKING:
    from .outcomes import Outcome


class ProcessException(Exception):
    """A group failed. ``error_index`` is the rank that failed first, and ``pid`` its process."""

    __module__ = "pytest_mpharness"
    _may_retry = False  # its group has timed out, and nothing else has failed

    def __init__(self, msg: str, error_index: int, pid: int | None) -> None:
        self.msg = encodable(msg)
        Exception.__init__(self, self.msg)
        self.error_index = error_index
        self.pid = self.error_pid = pid
        self.outcomes: list[Outcome] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.msg), _picklable_state(self)

    def __copy__(self) -> ProcessException:
        copy = _rebuild(type(self), self.msg)
        vars(copy).update(vars(self))
        return copy


class ProcessRaisedException(ProcessException):
    """A rank raised. ``exception`` is the original, where it can be rebuilt."""

    __module__ = "pytest_mpharness"

    exception: BaseException | None = None


class ProcessExitedException(ProcessException):
    """A rank exited before its function had returned, or died of a signal."""

    __module__ = "pytest_mpharness"

    def __init__(
        self, msg: str, error_index: int, pid: int | None, exit_code: int, signal_name: str | None = None
    ) -> None:
        super().__init__(msg, error_index, pid)
        self.exit_code = exit_code
        self.signal_name = signal_name


class ProcessTimeoutException(ProcessException, TimeoutError):
    """A group ran past its timeout."""

    __module__ = "pytest_mpharness"


class ProcessStartException(ProcessException):
    """A rank could not start."""

    __module__ = "pytest_mpharness"


class ExpectationFailed(ProcessException):
    """A rank did not end as ``expect`` said."""

    __module__ = "pytest_mpharness"


class CannotPickle(ProcessStartException, pickle.PicklingError, TypeError):
    """A value cannot be sent to ranks. Code written for multiprocessing catches the other two bases."""


class CollectiveError(RuntimeError):
    """A collective cannot complete."""

    __module__ = "pytest_mpharness"


class PeerLost(CollectiveError):
    """A collective waits for ranks that have ended. ``ranks`` lists them."""

    __module__ = "pytest_mpharness"

    ranks: Sequence[int] = ()


class PeerRefused(CollectiveError):
    """A peer has given the same collective a bad argument."""

    __module__ = "pytest_mpharness"


def _rebuild(kind: type[ProcessException], msg: str) -> ProcessException:
    error = kind.__new__(kind)
    error.args = (msg,)
    return error


class _Pickled:
    """It is unpickled as the value whose pickle it holds."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_or_drop, (self._data,)


def _load_or_drop(data: bytes) -> object:
    try:
        return pickle.loads(data)
    except Exception:
        return None


def _picklable_state(error: ProcessException) -> dict[str, Any]:
    """Its attributes, less the values and exceptions that only cloudpickle could bring here."""
    from dataclasses import replace

    # Each value is pickled once. Trying it first would double the work at each level of nested groups.
    pickles: dict[int, _Pickled | None] = {}

    def portable(value: Any) -> Any:
        if id(value) not in pickles:
            try:
                pickles[id(value)] = _Pickled(pickle.dumps(value))
            except Exception:
                pickles[id(value)] = None
        return pickles[id(value)]

    state = dict(vars(error))
    state["outcomes"] = [
        replace(each, value=portable(each.value), exception=portable(each.exception))
        for each in error.outcomes
    ]
    if "exception" in state:
        state["exception"] = portable(state["exception"])
    return state
