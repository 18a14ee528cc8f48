"""Forwards a rank's warnings to the controller, so that they appear in pytest's summary.

The rank applies the test's warning filters as usual, and sends each warning that passes them. When the ranks
have ended, the controller hands the warnings to pytest. A warning from several ranks is reported once.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pytest

from ... import _system as system
from ..._rank.connection import ControllerConnection
from ..._util.grouping import group_across_ranks
from ..._util.text import encodable, name_ranks
from ..host import print_warning

# A rank sends the same warning at most this often in one test, because pytest keeps each one in memory.
# Further repeats are only counted.
_MAX_REPEATS = 100


@dataclass(frozen=True)
class WarningSent:
    """A warning that was issued in a rank."""

    text: str
    # The module and qualified name of the category and of each of its bases. Names are sent in place of the
    # class, since the controller may not have that class.
    category_mro: tuple[tuple[str, str], ...]
    filename: str
    lineno: int


@contextlib.contextmanager
def forwarding_warnings(config: pytest.Config, connection: ControllerConnection) -> Iterator[None]:
    """Send each warning in the block to the controller at once, so that a crash loses none.

    Use this inside pytest's own ``catch_warnings`` block, which restores ``warnings.showwarning`` afterwards.
    ``pytest.warns`` and ``recwarn`` still work, because they replace that function while they record.
    """
    pid = system.getpid()
    counts: Counter[WarningSent] = Counter()

    def show(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if system.getpid() != pid:  # A child that the rank has forked cannot use the rank's connection.
            print_warning(message, category, filename, lineno, *args, **kwargs)
            return
        category_mro = tuple((base.__module__, base.__qualname__) for base in category.__mro__)
        warning = WarningSent(encodable(str(message)), category_mro, encodable(filename), lineno)
        counts[warning] += 1
        if counts[warning] <= _MAX_REPEATS:
            connection.send(warning)

    if config.pluginmanager.has_plugin("warnings"):
        warnings.showwarning = show
    yield
    for warning, count in list(counts.items()):
        if count > _MAX_REPEATS:
            connection.send(
                replace(warning, text=f"{warning.text} (repeated {count - _MAX_REPEATS:,} more times)")
            )


def replay(item: pytest.Item, sent: Mapping[int, Sequence[WarningSent]]) -> None:
    """Hand the ranks' warnings to pytest in the controller. Name the ranks unless all gave the warning."""
    for warning, by_rank in group_across_ranks(sent, key=lambda warning: warning):
        category = _nearest_known_category(warning)
        _, qualified_name = warning.category_mro[0]
        original_name = qualified_name.rpartition(".")[2]
        text = warning.text
        if category.__name__ != original_name:
            text = f"{original_name}: {text}"
        if len(by_rank) < len(sent):
            text += f" ({name_ranks(by_rank)})"
        message = warnings.WarningMessage(text, category, warning.filename, warning.lineno)
        arguments = {"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
        item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)


def _nearest_known_category(warning: WarningSent) -> type[Warning]:
    """Return the warning's category, or else its nearest base class that this process has loaded.

    Only a class at the top level of its module counts, because xdist has to find it by its name too.
    """
    for module, name in warning.category_mro:
        found = getattr(sys.modules.get(module), name, None)
        if isinstance(found, type) and issubclass(found, Warning):
            return found
    return Warning
