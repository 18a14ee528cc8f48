"""Warnings that have passed the test's filters in a rank go into the controller's summary."""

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

_MAX_REPEATS = 100  # of one warning in one test. The rest are only counted, since pytest keeps each


@dataclass(frozen=True)
class WarningSent:
    text: str
    lineage: tuple[tuple[str, str], ...]  # the module and name of its category, and of every base
    filename: str
    lineno: int


@contextlib.contextmanager
def forwarding_warnings(config: pytest.Config, connection: ControllerConnection) -> Iterator[None]:
    """Send each at once, so that a crash loses none. Use it inside pytest's own ``catch_warnings``.

    ``pytest.warns`` and ``recwarn`` put this aside as they record.
    """
    pid = system.getpid()
    counts: Counter[WarningSent] = Counter()

    def show(
        message: Warning | str, category: type[Warning], filename: str, lineno: int, *more: Any, **named: Any
    ) -> None:
        if system.getpid() != pid:
            print_warning(message, category, filename, lineno, *more, **named)
            return
        lineage = tuple((base.__module__, base.__qualname__) for base in category.__mro__)
        warned = WarningSent(encodable(str(message)), lineage, encodable(filename), lineno)
        counts[warned] += 1
        if counts[warned] <= _MAX_REPEATS:
            connection.send(warned)

    if config.pluginmanager.has_plugin("warnings"):
        warnings.showwarning = show
    yield
    for warned, count in list(counts.items()):
        if count > _MAX_REPEATS:
            connection.send(
                replace(warned, text=f"{warned.text} (repeated {count - _MAX_REPEATS:,} more times)")
            )


def replay(item: pytest.Item, sent: Mapping[int, Sequence[WarningSent]]) -> None:
    for warned, by_rank in group_across_ranks(sent, key=lambda warned: warned):
        category = next(filter(None, (_category(*name) for name in warned.lineage)), Warning)
        text, name = warned.text, warned.lineage[0][1].rpartition(".")[2]
        if category.__name__ != name:
            text = f"{name}: {text}"
        if len(by_rank) < len(sent):
            text += f" ({name_ranks(by_rank)})"
        message = warnings.WarningMessage(text, category, warned.filename, warned.lineno)
        arguments = {"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
        item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)


def _category(module: str, name: str) -> type[Warning] | None:
    """Only one that xdist can find by its name too."""
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) and issubclass(found, Warning) else None
