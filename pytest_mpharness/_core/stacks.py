"""Turns faulthandler's dumps into stacks that show the user's frames alone."""

from __future__ import annotations

import linecache
import os
import re

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ENTRY = os.path.join(_PACKAGE, "_core", "rank_main.py")
_LIBRARIES = tuple(f"{os.sep}{name}{os.sep}" for name in ("_pytest", "pluggy"))

_THREAD = re.compile(r"^(?:Current thread|Thread|Stack) .*\(most recent call first\):$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?\?\?) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


def is_plumbing(filename: str) -> bool:
    """Whether a frame is the harness's, pytest's, pluggy's or the import system's."""
    return filename.startswith((_PACKAGE, "<frozen importlib")) or any(x in filename for x in _LIBRARIES)


def format_stacks(dump: str) -> str:
    """Each thread that has frames of the user's, oldest frame first, as a traceback reads."""
    dump = _ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), dump)
    stacks = [_format_thread(text) for text in _THREAD.split(dump)[1:]]
    # faulthandler lists the newest thread first, and so the main thread last.
    numbered = [(number, stack) for number, stack in enumerate(reversed(stacks)) if stack]
    if len(stacks) == 1:
        return stacks[0]
    return "\n".join(f"{f'thread {number}' if number else 'main thread'}:\n{s}" for number, s in numbered)


def _format_thread(text: str) -> str:
    frames = []
    for filename, line, function in _FRAME.findall(text):
        if filename == _ENTRY:
            break  # older frames of a forked rank are its parent's
        if not is_plumbing(filename):
            source = linecache.getline(filename, int(line)).strip() if line.isdecimal() else ""
            frames.append(f'  File "{filename}", line {line}, in {function}' + (source and f"\n    {source}"))
    return "\n".join(reversed(frames))
