"""An exception, in a form that always survives the trip from a rank."""

from __future__ import annotations

import contextlib
import pickle
import re
import traceback

from .errors import PeerRefused, ProcessException
from .records import record
from .stacks import is_plumbing

# What torch.distributed raises once a peer has died, or has destroyed its process group as it unwinds.
# Anyone's connection can be reset, so the error must also be of torch's own class, or name a line of gloo.
_LOST_CONNECTION = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|Failed to recv, got 0"
)
_LINE_OF_GLOO = re.compile(r"\bgloo[/\\]\S*\.(cc|h):\d+\]")


@record
class RemoteError:
    summary: str  # "ValueError: boom"
    message: str  # what `match` searches: the text and the notes
    lineage: frozenset[tuple[str, str]]  # the module and name of its class, and of every base
    traceback: str
    pickled: bytes | None
    parts: bytes | None  # its class, arguments and attributes, if unpickling cannot call its __init__

    @classmethod
    def capture(cls, error: BaseException) -> RemoteError:
        from .travel import pack_result

        try:
            text = str(error)
        except Exception:
            text = "<str() failed>"
        pickled = parts = None
        with contextlib.suppress(Exception):
            pickled = pack_result((error, error.args))
        if not isinstance(error, ProcessException):  # which always unpickles, and may be large
            with contextlib.suppress(Exception):
                parts = pack_result((type(error), error.args, vars(error)))
        described = traceback.TracebackException.from_exception(error, lookup_lines=False)
        described.stack[:] = [frame for frame in described.stack if not is_plumbing(frame.filename)]
        name = type(error).__name__
        return cls(
            summary=f"{name}: {text}" if text else name,
            message="\n".join([text, *map(str, getattr(error, "__notes__", ()))]),
            lineage=frozenset((base.__module__, base.__name__) for base in type(error).__mro__),
            traceback="".join(described.format()).rstrip("\n"),
            pickled=pickled,
            parts=parts,
        )

    def is_a(self, kind: type[BaseException]) -> bool:
        return (kind.__module__, kind.__name__) in self.lineage

    @property
    def is_an_echo(self) -> bool:
        """Whether it follows from a peer's failure, and yet may be reported before that."""
        is_of_torch = any(module == "torch.distributed" for module, _ in self.lineage) or (
            self.is_a(RuntimeError) and _LINE_OF_GLOO.search(self.message) is not None
        )
        return self.is_a(PeerRefused) or (is_of_torch and _LOST_CONNECTION.search(self.message) is not None)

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
