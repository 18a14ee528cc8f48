"""Runs py-spy, which reads the stacks of a Python process from outside, including its native frames.

The extra ``stacks`` installs py-spy. It is the only way to see the stack of a Python command, which runs none
of the harness's code. It needs permission to attach to the process, so the harness must work without it.

Runs in the controller, and in the agent of a remote rank.
"""

from __future__ import annotations

import contextlib
import json
import re
import sys
import sysconfig
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import _system as system
from .._protocol.stacks import format_frames
from .._system.signal_names import SIGKILL
from .._util import unpatched
from .._util.text import first_line
from .._util.unpatched import os

TIMEOUT = 3.0  # All runs of py-spy together get this many seconds.
_MAX_PROCESSES = 16
_MAX_NATIVE_FRAMES = 12

_MISSING = "For native frames and the stacks of Python commands, install pytest-mpharness[stacks]."
_FORBIDDEN = (
    "py-spy may not attach to processes here. For native frames and the stacks of Python commands, "
    "allow ptrace: run as root, add the capability SYS_PTRACE, or set kernel.yama.ptrace_scope to 0."
)


class Dump(NamedTuple):
    """The stacks of one process, formatted for a report."""

    python: str
    native: str


def dump(pids: Sequence[int]) -> tuple[dict[int, Dump], str]:
    """Return the stacks that py-spy can get, by pid, and a line that says how to get more, if one applies.

    Only the first few processes are examined, so put the important ones first.
    """
    program = _find_program()
    if program is None:
        return {}, _MISSING

    options = ["--json"] if sys.platform == "darwin" else ["--json", "--native"]  # macOS has no --native.
    give_up_at = system.now() + TIMEOUT
    dumps = {}
    errors = []
    with contextlib.ExitStack() as stack:
        try:
            runs = {
                pid: _start([program, "dump", "--pid", str(pid), *options], stack)
                for pid in pids[:_MAX_PROCESSES]
            }
        except OSError as error:
            return {}, f"py-spy could not be started: {error}"
        for pid, run in runs.items():
            try:
                output, error_text = run.communicate(timeout=max(0.01, give_up_at - system.now()))
                dumps[pid] = _format(json.loads(output))
            except unpatched.subprocess.TimeoutExpired:
                errors.append(f"it took more than {TIMEOUT:g} s")
            except (ValueError, LookupError, TypeError):
                errors.append(error_text)

    if any(re.search("permission denied|not permitted|root", error, re.IGNORECASE) for error in errors):
        return dumps, _FORBIDDEN
    if errors:
        return dumps, f"py-spy could not show every Python process: {first_line(errors[0].strip())}"
    return dumps, ""


def _find_program() -> str | None:
    """Return the path of py-spy. The environment's scripts are not on the PATH unless it is activated."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    if sys.flags.no_site:  # In an agent, sysconfig does not know the virtual environment.
        folders.insert(0, os.path.dirname(sys.executable))
    return unpatched.shutil.which("py-spy", path=os.pathsep.join(folders))


def _start(argv: list[str], stack: contextlib.ExitStack) -> Any:
    """Start py-spy and return its ``Popen`` object. It is killed when ``stack`` closes."""
    subprocess = unpatched.subprocess
    run = subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace"
    )
    system.signalling.add_started(run.pid, leads_group=False)

    def end() -> None:
        with run:
            if run.poll() is None:
                system.signalling.send_signal(run.pid, SIGKILL)
        system.signalling.forget_started(run.pid)

    stack.callback(end)
    return run


def _format(threads: list[dict[str, Any]]) -> Dump:
    """Format py-spy's output. Its frames come newest first, and only a native frame has a ``module``."""
    python_stacks = []
    native_stacks = []
    for thread in sorted(threads, key=lambda thread: thread["thread_name"] != "MainThread"):
        name = thread["thread_name"] or f"thread {thread['os_thread_id']}"
        frames = thread["frames"]
        stack = format_frames(
            (frame["filename"], frame["line"], frame["name"]) for frame in frames if not frame["module"]
        )
        if stack:
            python_stacks.append(f"{name}:\n{stack}" if len(threads) > 1 else stack)

        # Show the native calls of the threads that matter in a hang: the main one, and the GIL's holder.
        if len(threads) == 1 or thread["thread_name"] == "MainThread" or thread["owns_gil"]:
            calls = _native_calls(frames)
            if calls:
                where = f" in {name}" if len(threads) > 1 else ""
                native_stacks.append("\n".join([f"  Native frames{where}:", *calls]))
    return Dump("\n".join(python_stacks), "\n".join(native_stacks))


def _native_calls(frames: list[dict[str, Any]]) -> list[str]:
    """Return a line for each named native frame that is newer than all Python frames, oldest first."""
    calls = []
    for frame in frames:
        if not frame["module"]:
            break
        if not frame["name"].startswith("0x"):
            calls.append(f"    {first_line(frame['name'], 120)} ({os.path.basename(frame['module'])})")
    return calls[:_MAX_NATIVE_FRAMES][::-1]
