"""Sends an exception to another process, even if the exception cannot be pickled.

Many exceptions cannot be pickled, or cannot be unpickled. A ``RemoteError`` therefore holds, as plain text,
everything that reports and expectations need. It also holds pickles of the exception where those can be made,
from which the receiver can try to rebuild it.

Usually a rank captures the error and the controller reads it. The error of a fixture goes the other way.
"""

from __future__ import annotations

import contextlib
import pickle
import sys
import traceback

from .._util.code_origins import is_internal_file
from .._util.records import light_dataclass


@light_dataclass
class RemoteError:
    """A description of an exception that can always be pickled.

    Attributes:
        summary: The name of the exception's class and its text, as in "ValueError: boom".
        message: The exception's text and its notes. This is what the ``match`` of ``Raises`` searches.
        class_names: The module and the name of the exception's class, and of each of its base classes.
        traceback: The formatted traceback, without the frames of the harness and pytest.
        pickled: A pickle of the exception and its ``args``, or None if pickling failed.
        pickled_parts: A pickle of the exception's class, ``args`` and attributes, or None. It is the fallback
            for an exception whose ``__init__`` cannot be called with its ``args``, as unpickling does.
        is_assertion: Whether the exception comes from an assert or ``pytest.fail``.
    """

    summary: str
    message: str
    class_names: frozenset[tuple[str, str]]
    traceback: str
    pickled: bytes | None
    pickled_parts: bytes | None
    is_assertion: bool = False

    @classmethod
    def capture(cls, error: BaseException) -> RemoteError:
        """Describe an exception that was raised in this process."""
        from .pickling import pack_result

        try:
            text = str(error)
        except Exception:
            text = "<str() failed>"
        pickled = pickled_parts = None
        with contextlib.suppress(Exception):
            pickled = pack_result((error, error.args))
        class_names = frozenset((base.__module__, base.__name__) for base in type(error).__mro__)
        # A ProcessException needs no fallback, because it can always be unpickled. It may also be large.
        if ("pytest_mpharness", "ProcessException") not in class_names:
            with contextlib.suppress(Exception):
                pickled_parts = pack_result((type(error), error.args, vars(error)))
        described = traceback.TracebackException.from_exception(error, lookup_lines=False)
        described.stack[:] = [frame for frame in described.stack if not is_internal_file(frame.filename)]
        name = type(error).__name__
        return cls(
            summary=f"{name}: {text}" if text else name,
            message="\n".join([text, *map(str, getattr(error, "__notes__", ()))]),
            class_names=class_names,
            traceback="".join(described.format()).rstrip("\n"),
            pickled=pickled,
            pickled_parts=pickled_parts,
            is_assertion=is_assertion(error),
        )

    def is_a(self, kind: type[BaseException]) -> bool:
        """Return whether the exception is an instance of ``kind``, comparing classes by module and name."""
        return (kind.__module__, kind.__name__) in self.class_names

    def rebuild(self) -> BaseException | None:
        """Return a copy of the original exception, or None if it cannot be rebuilt in this process."""
        error = None
        with contextlib.suppress(Exception):
            error, args = pickle.loads(self.pickled or b"")
            # Restore the original arguments. Unpickling has called __init__ again, and an __init__ that
            # formats its message has now formatted it twice.
            error.args = args
        if error is None and self.pickled_parts is not None:
            with contextlib.suppress(Exception):
                kind, args, attributes = pickle.loads(self.pickled_parts)
                error = kind.__new__(kind)
                error.args = args
                vars(error).update(attributes)
        return error if isinstance(error, BaseException) else None


def is_assertion(error: BaseException) -> bool:
    """Return whether the exception comes from an assert or ``pytest.fail``, or is a group that has one."""
    if isinstance(error, AssertionError):
        return True
    # A child that has unpickled `pytest.fail` has this module, but need not have `pytest` itself.
    outcomes = sys.modules.get("_pytest.outcomes")
    if outcomes is not None and isinstance(error, outcomes.fail.Exception):
        return not isinstance(error, outcomes.xfail.Exception)
    inner_errors = getattr(error, "exceptions", None)
    return isinstance(inner_errors, tuple) and any(map(is_assertion, inner_errors))
