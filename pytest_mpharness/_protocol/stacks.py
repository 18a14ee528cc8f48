"""Formats the stacks of a process for a report, so that they show only the user's frames.

When a rank crashes or is asked for its stacks, faulthandler writes those of all its threads to a pipe. That
dump has the newest frame first, has no source lines, and includes the frames of the harness and pytest. This
module parses it, and formats each stack like a traceback.

Runs in the controller.
"""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable

from .._util.code_origins import PACKAGE_FOLDER, is_internal_file
from .._util.grouping import ranks_by_key
from .._util.text import name_ranks
from .._util.unpatched import os

# A frame has a file name, a line number and a function name.
Frame = tuple[str, int, str]

# The code of every rank starts in this file.
_RANK_MAIN_FILE = os.path.join(PACKAGE_FOLDER, "_rank", "main.py")
# The code of every multiprocessing child starts in this file and function.
_CHILD_MAIN = (os.path.join(PACKAGE_FOLDER, "_rank", "child_hooks.py"), "run_child")
# The `run` method in this file only calls a child's target.
_PROCESS_FILE = os.path.join("", "multiprocessing", "process.py")

# These patterns match a thread's heading, a frame, and an escaped character in faulthandler's ASCII output.
_THREAD = re.compile(r"^(?:Current thread|Thread|Stack) .*\(most recent call first\):$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?\?\?) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


def format_stacks(dump: str) -> str:
    """Format a dump from faulthandler, with the oldest frame of each thread first.

    Threads that have none of the user's frames are left out. Threads with the same stack are shown together.
    """
    stacks = [format_frames(parse_frames(text)) for text in _THREAD.split(dump)[1:]]
    if len(stacks) == 1:
        return stacks[0]
    # faulthandler lists the newest thread first, and stops with "..." after a hundred threads. Number them
    # from the oldest. The number 0 stands for the main thread, which a truncated dump does not include.
    is_truncated = dump.rstrip().endswith("\n...")
    first_number = 1 if is_truncated else 0
    threads_by_stack = ranks_by_key(enumerate(reversed(stacks), first_number))
    texts = [f"{_name_threads(numbers)}:\n{stack}" for stack, numbers in threads_by_stack.items() if stack]
    if is_truncated:
        texts.insert(0, "(the main thread is not among the newest hundred, which follow)")
    return "\n".join(texts)


def parse_frames(dump: str) -> list[Frame]:
    """Return the frames in one thread's dump. An unknown line number, which appears as "???", becomes 0."""
    dump = _ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), dump)
    return [(file, int(line) if line.isdecimal() else 0, name) for file, line, name in _FRAME.findall(dump)]


def own_frames(frames: Iterable[Frame]) -> list[Frame]:
    """Return a stack without the frames of the harness and pytest. The newest frame comes first."""
    own = []
    for filename, line, function in frames:
        if filename == _RANK_MAIN_FILE or (filename, function) == _CHILD_MAIN:
            break  # In a forked process, any older frames were inherited from its parent.
        if not is_internal_file(filename) and not (filename.endswith(_PROCESS_FILE) and function == "run"):
            own.append((filename, line, function))
    return own


def format_frames(frames: Iterable[Frame]) -> str:
    """Format the user's frames like a traceback, with the oldest first. ``frames`` has the newest first."""
    texts = []
    for filename, line, function in reversed(own_frames(frames)):
        texts.append(f'  File "{filename}", line {line}, in {function}')
        source = linecache.getline(filename, line).strip()
        if source:
            texts.append(f"    {source}")
    return "\n".join(texts)


def _name_threads(numbers: list[int]) -> str:
    """Return a phrase that names these threads, such as "main thread and thread 2"."""
    names = []
    if 0 in numbers:
        names.append("main thread")
    others = [number for number in numbers if number != 0]
    if others:
        names.append(name_ranks(others, "thread"))
    return " and ".join(names)
