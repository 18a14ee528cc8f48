"""Defines the exceptions that launches and collectives raise.

All of them can be pickled, because they cross between processes. The controller sends a collective's error to
the rank that raises it. A rank that launches a nested group sends that group's failure to its own controller.

Each public class sets ``__module__``, so that a traceback shows the name under which users import it.

Runs in the controller and in ranks.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._util.text import encodable

if TYPE_CHECKING:
    from .outcomes import Outcome


class ProcessException(Exception):
    """A group has failed. This is the base class of the exceptions that report such a failure.

    It can always be pickled. A return value or an exception in it that the standard ``pickle`` module cannot
    handle is None in the unpickled copy.

    Attributes:
        msg: The message.
        error_index: The number of the rank that failed first.
        pid: That rank's process id, or None if its process was never created.
        error_pid: The same value as ``pid``.
        outcomes: The outcomes of the group's ranks, in the order of the ranks.
    """

    __module__ = "pytest_mpharness"
    # The group sets this if it has timed out and nothing else has failed. Only then does `retries` apply.
    _may_retry = False

    def __init__(self, msg: str, error_index: int, pid: int | None) -> None:
        self.msg = encodable(msg)
        Exception.__init__(self, self.msg)
        self.error_index = error_index
        self.pid = self.error_pid = pid
        self.outcomes: list[Outcome] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # By default, unpickling would call the constructor with the message alone, which would fail.
        return _rebuild, (type(self), self.msg), _picklable_state(self)

    def __copy__(self) -> ProcessException:
        # Without this method, `copy.copy` would use `__reduce__`, and keep its `_Pickled` wrappers.
        copy = _rebuild(type(self), self.msg)
        vars(copy).update(vars(self))
        return copy


class ProcessRaisedException(ProcessException):
    """A rank raised an exception. The message ends with that exception's traceback.

    Attributes:
        exception: The original exception, or None if it cannot be rebuilt in this process.
    """

    __module__ = "pytest_mpharness"

    exception: BaseException | None = None


class ProcessExitedException(ProcessException):
    """A rank exited when it should not have, or was killed by a signal.

    Attributes:
        exit_code: The exit code. If a signal killed the rank, it is the negative of the signal's number.
        signal_name: The name of that signal, such as ``"SIGABRT"``, or None if the rank exited.
    """

    __module__ = "pytest_mpharness"

    def __init__(
        self, msg: str, error_index: int, pid: int | None, exit_code: int, signal_name: str | None = None
    ) -> None:
        super().__init__(msg, error_index, pid)
        self.exit_code = exit_code
        self.signal_name = signal_name


class ProcessTimeoutException(ProcessException, TimeoutError):
    """A group did not end within its timeout. The message shows the stacks of the ranks that still ran."""

    __module__ = "pytest_mpharness"


class ProcessStartException(ProcessException):
    """A rank's process could not be created, or the rank raised or exited before it had loaded its target."""

    __module__ = "pytest_mpharness"


class ExpectationFailed(ProcessException):
    """A rank did not end in the way that the ``expect`` option requires."""

    __module__ = "pytest_mpharness"


class CannotPickle(ProcessStartException, pickle.PicklingError, TypeError):
    """A value cannot be pickled, and so cannot be sent to the ranks.

    It is also a ``PicklingError`` and a ``TypeError``, which code written for ``multiprocessing`` catches.
    """


class Details(Exception):
    """Carries extra text, such as a rank's traceback or stacks, as the ``__cause__`` of another exception.

    The harness uses it where the other exception's message must stay as it is. Python prints an exception's
    cause, so the text still appears in the traceback.

    Args:
        text: The text to show.
    """

    __module__ = "pytest_mpharness"

    def __init__(self, text: str) -> None:
        super().__init__(encodable(text))


class CollectiveError(RuntimeError):
    """A collective cannot complete, for example because the ranks have made different calls."""

    __module__ = "pytest_mpharness"


class PeerLost(CollectiveError):
    """A collective cannot complete, because some ranks have already returned, failed or died.

    Attributes:
        ranks: The numbers of those ranks.
    """

    __module__ = "pytest_mpharness"

    ranks: Sequence[int] = ()


class PeerRefused(CollectiveError):
    """A collective cannot complete, because another rank has passed an invalid argument to it."""

    __module__ = "pytest_mpharness"


def _rebuild(kind: type[ProcessException], msg: str) -> ProcessException:
    """Create an exception of this class without calling ``__init__``. The caller sets its attributes."""
    error = kind.__new__(kind)
    error.args = (msg,)
    return error


class _Pickled:
    """Holds a value that is already pickled. Unpickling this wrapper gives the value, not the wrapper."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_or_none, (self._data,)


def _load_or_none(data: bytes) -> object:
    """Unpickle a value, or return None if that fails, so that the exception around it still loads."""
    try:
        return pickle.loads(data)
    except Exception:
        return None


def _picklable_state(error: ProcessException) -> dict[str, Any]:
    """Return the exception's attributes in a form that the standard ``pickle`` module always accepts.

    The ranks' return values and exceptions may have needed cloudpickle to reach this process. Those that
    ``pickle`` rejects are replaced by None.
    """
    from dataclasses import replace

    # Each value is pickled once, and its bytes are kept here under its id. A trial followed by the real
    # pickling would double the work at each level of nested groups.
    pickles: dict[int, _Pickled | None] = {}

    def pickled_or_none(value: Any) -> Any:
        if id(value) not in pickles:
            try:
                pickles[id(value)] = _Pickled(pickle.dumps(value))
            except Exception:
                pickles[id(value)] = None
        return pickles[id(value)]

    state = dict(vars(error))
    state["outcomes"] = [
        replace(outcome, value=pickled_or_none(outcome.value), exception=pickled_or_none(outcome.exception))
        for outcome in error.outcomes
    ]
    if "exception" in state:
        state["exception"] = pickled_or_none(state["exception"])
    return state
