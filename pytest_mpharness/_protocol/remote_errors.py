"""An exception, in a form that always survives the trip from a rank."""

from __future__ import annotations

import contextlib
import pickle
import traceback

from .._util.code_origins import is_internal_file
from .._util.records import light_dataclass


@light_dataclass
class RemoteError:
    summary: str  # "ValueError: boom"
    message: str  # what `match` searches: the text and the notes
    lineage: frozenset[tuple[str, str]]  # the module and name of its class, and of every base
    traceback: str
    pickled: bytes | None
    parts: bytes | None  # its class, arguments and attributes, if unpickling cannot call its __init__

    @classmethod
    def capture(cls, error: BaseException) -> RemoteError:
        from .pickling import pack_result

        try:
            text = str(error)
        except Exception:
            text = "<str() failed>"
        pickled = parts = None
        with contextlib.suppress(Exception):
            pickled = pack_result((error, error.args))
        lineage = frozenset((base.__module__, base.__name__) for base in type(error).__mro__)
        if (
            "pytest_mpharness",
            "ProcessException",
        ) not in lineage:  # which always unpickles, and may be large
            with contextlib.suppress(Exception):
                parts = pack_result((type(error), error.args, vars(error)))
        described = traceback.TracebackException.from_exception(error, lookup_lines=False)
        described.stack[:] = [frame for frame in described.stack if not is_internal_file(frame.filename)]
        name = type(error).__name__
        return cls(
            summary=f"{name}: {text}" if text else name,
            message="\n".join([text, *map(str, getattr(error, "__notes__", ()))]),
            lineage=lineage,
            traceback="".join(described.format()).rstrip("\n"),
            pickled=pickled,
            parts=parts,
        )

    def is_a(self, kind: type[BaseException]) -> bool:
        return (kind.__module__, kind.__name__) in self.lineage

    def rebuild(self) -> BaseException | None:
        error = None
        with contextlib.suppress(Exception):
            error, args = pickle.loads(self.pickled or b"")
            # Unpickling calls __init__ again, which garbles a message that __init__ formats.
            error.args = args
        if error is None and self.parts is not None:
            with contextlib.suppress(Exception):
                kind, args, attributes = pickle.loads(self.parts)
                error = kind.__new__(kind)
                error.args = args
                vars(error).update(attributes)
        return error if isinstance(error, BaseException) else None
