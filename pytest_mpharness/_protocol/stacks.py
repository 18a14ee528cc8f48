"""Turns faulthandler's dumps into stacks that show the user's frames alone."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable

from .._util.code_origins import PACKAGE_FOLDER, is_internal_file
from .._util.grouping import ranks_by_key
from .._util.text import name_ranks
from .._util.unpatched import os

_ENTRY = os.path.join(PACKAGE_FOLDER, "_rank", "main.py")

_THREAD = re.compile(r"^(?:Current thread|Thread|Stack) .*\(most recent call first\):$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?\?\?) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


def format_stacks(dump: str) -> str:
    """Each thread that has frames of the user's, oldest frame first, as a traceback reads."""
    dump = _ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), dump)
    stacks = [_format_thread(text) for text in _THREAD.split(dump)[1:]]
    if len(stacks) == 1:
        return stacks[0]
    # faulthandler lists the newest hundred threads, the newest first.
    is_cut = dump.rstrip().endswith("\n...")
    alike = ranks_by_key(enumerate(reversed(stacks), 1 if is_cut else 0))
    texts = [f"{_name_threads(numbers)}:\n{stack}" for stack, numbers in alike.items() if stack]
    return "\n".join(["(the main thread is not among the newest hundred, which follow)"] * is_cut + texts)


def format_frames(frames: Iterable[tuple[str, int, str]]) -> str:
    """Each is a file, a line and a function, and the newest comes first."""
    texts = []
    for filename, line, function in frames:
        if filename == _ENTRY:
            break  # older frames of a forked rank are its parent's
        if not is_internal_file(filename):
            source = linecache.getline(filename, line).strip()
            texts.append(f'  File "{filename}", line {line}, in {function}' + (source and f"\n    {source}"))
    return "\n".join(reversed(texts))


def _format_thread(text: str) -> str:
    found = _FRAME.findall(text)
    return format_frames((file, int(line) if line.isdecimal() else 0, name) for file, line, name in found)


def _name_threads(numbers: list[int]) -> str:
    others = [number for number in numbers if number]
    return " and ".join(["main thread"] * (0 in numbers) + [name_ranks(others, "thread")] * bool(others))
