"""Recognises what PyTorch and JAX raise and print in a rank whose peer has gone.

Those libraries notice a peer's death before the harness does, and describe it at great length. Reports use
this module to put such failures after their cause, and to shorten them.

Runs in the controller, and in the ranks of a rank test.
"""

from __future__ import annotations

import re

from .._protocol.remote_errors import RemoteError

# torch.distributed raises errors with these messages once a peer has died, or has destroyed its process group
# while it unwinds. Any other connection can be reset too, so the message alone is not enough. The error must
# also have one of torch.distributed's own classes, or name a source line of the gloo backend.
_LOST = r"Connection (closed|reset) by (remote )?peer|Broken pipe|Failed to recv, got 0"
_GLOO_SOURCE_LINE = r"\bgloo[/\\]\S*\.(cc|h):\d+\]"
_JAX_FATAL = "JAX distributed service detected fatal errors"

# Native code prints this just before it aborts a process that has lost a peer.
ABORT_MESSAGE = re.compile(rf"({_GLOO_SOURCE_LINE}|\[c10d\]|what\(\):).*({_LOST})|{_JAX_FATAL}")

_FIRST_FOLDED_LINE = re.compile(rf"{_LOST}|{_JAX_FATAL}")
_NATIVE_STACK_LINE = re.compile(
    r"\s*((frame )?#\d+\b|@ +0x|Exception raised from |C\+\+ CapturedTraceback|\*\*\* Check failure|$)"
)
_FEWEST_FOLDED_LINES = 5


def is_lost_connection(error: RemoteError) -> bool:
    """Return whether the error says that the connection to another rank has ended."""
    is_from_torch = any(module == "torch.distributed" for module, _ in error.class_names) or (
        error.is_a(RuntimeError) and re.search(_GLOO_SOURCE_LINE, error.message) is not None
    )
    return is_from_torch and re.search(_LOST, error.message) is not None


def fold_output(text: str) -> str:
    """Keep only the first message about a lost connection, and drop the native stacks that follow it."""
    first = _FIRST_FOLDED_LINE.search(text)
    if first is None:
        return text
    end_of_first = text.find("\n", first.end()) + 1 or len(text)
    later = text[end_of_first:].splitlines(keepends=True)
    kept = [line for line in later if not (_FIRST_FOLDED_LINE.search(line) or _NATIVE_STACK_LINE.match(line))]
    count = len(later) - len(kept)
    if count < _FEWEST_FOLDED_LINES:
        return text
    notice = f"[{count} more lines about the lost connection are left out. Run with -s to see them.]\n"
    return "".join([text[:end_of_first], notice, *kept])
