"""Describes what a hung process and its descendants were doing, and formats that as a tree for a report.

``_controller/hang_snapshots.py`` takes the snapshots. Runs in the controller.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Hashable, Sequence

from .._util.grouping import group_by
from .._util.records import light_dataclass

_MAX_NAMED = 4  # Of the processes that look the same, this many are named.
_MAX_BRANCHES = 20  # Below one process, this many different processes are shown.


@light_dataclass
class ProcessSnapshot:
    """The state of one process at a timeout.

    Attributes:
        name: The process's function or command line.
        state: What the kernel says that it is doing, such as "waits for a child process". It may be empty.
        stack: Its Python stacks, if they are known. A Python rank's are in its record instead.
        native_stack: The native functions that its Python code has called, if they are known.
    """

    pid: int
    name: str
    state: str
    stack: str
    native_stack: str
    children: Sequence[ProcessSnapshot]

    @property
    def appearance(self) -> Hashable:
        """A key that is equal for processes which differ only in their pids and in the numbers in names."""
        children = tuple(child.appearance for child in self.children)
        return re.sub(r"\d+", "", self.name), self.state, self.stack, self.native_stack, children


def format_tree(processes: Sequence[ProcessSnapshot]) -> str:
    """Return a nested list of the processes. Those that look the same share an entry."""
    entries = []
    for similar in group_by(processes, lambda process: process.appearance).values():
        first = similar[0]
        names = [f"{process.name}, pid {process.pid}" for process in similar[:_MAX_NAMED]]
        if len(similar) > _MAX_NAMED:
            names.append(f"and {len(similar) - _MAX_NAMED} more")
        title = "; ".join(names)
        if first.state:
            title += f": {'each ' if len(similar) > 1 else ''}{first.state}"
        parts = [first.stack, first.native_stack, format_tree(first.children)]
        details = "\n".join(part for part in parts if part)
        entries.append(f"- {title}\n{textwrap.indent(details, '  ')}".rstrip())
    if len(entries) > _MAX_BRANCHES:
        entries[_MAX_BRANCHES:] = [f"- and {len(entries) - _MAX_BRANCHES} more kinds of process"]
    return "\n".join(entries)
