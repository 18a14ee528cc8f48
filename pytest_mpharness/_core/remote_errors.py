"""An exception, in a form that always survives the trip from a rank."""

from __future__ import annotations

import contextlib
import pickle
import re
import traceback

from .errors import PeerRefused
from .records import record
from .stacks import is_plumbing

# What torch.distributed raises once a peer has died, or has destroyed its process group as it unwinds.
_BROKEN_BY_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|gloo.*Broken pipe|Failed to recv, got 0"
)


@record
class RemoteError:
    summary: str  # "ValueError: boom"
    message: str  # what `match` searches: the text and the notes
    lineage: frozenset[tuple[str, str]]  # the module and name of its class, and of every base
    traceback: str
    pickled: bytes | None

    @classmethod
    def capture(cls, error: BaseException) -> RemoteError:
        from .travel import pack_result

        try:
            text = str(error)
        except Exception:
            text = "<str() failed>"
        pickled = None
        with contextlib.suppress(Exception):
            pickled = pack_result((error, error.args))
        described = traceback.TracebackException.from_exception(error, lookup_lines=False)
        described.stack[:] = [frame for frame in described.stack if not is_plumbing(frame.filename)]
        name = type(error).__name__
        return cls(
            summary=f"{name}: {text}" if text else name,
            message="\n".join([text, *map(str, getattr(error, "__notes__", ()))]),
            lineage=frozenset((base.__module__, base.__name__) for base in type(error).__mro__),
            traceback="".join(described.format()).rstrip("\n"),
            pickled=pickled,
        )

    def is_a(self, kind: type[BaseException]) -> bool:
        return (kind.__module__, kind.__name__) in self.lineage

    @property
    def is_an_echo(self) -> bool:
        """Whether it follows from a peer's failure, and yet may be reported before that."""
        return self.is_a(PeerRefused) or (
            self.is_a(RuntimeError) and bool(_BROKEN_BY_PEER.search(self.message))
        )

    def rebuild(self) -> BaseException | None:
        if self.pickled is None:
            return None
        try:
            error, args = pickle.loads(self.pickled)
            # Unpickling calls __init__ again, which garbles a message that __init__ formats.
            error.args = args
        except Exception:
            return None
        return error if isinstance(error, BaseException) else None
