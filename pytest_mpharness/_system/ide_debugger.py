"""Cooperates with pydevd, the debugger behind debugpy, VS Code and PyCharm.

pydevd follows child processes by patching ``os.fork`` and ``subprocess``. The harness uses private copies
of those modules, which the patches do not reach. So it does for its ranks what the patches would have done.
"""

from __future__ import annotations

import sys
from typing import Any


def is_attached() -> bool:
    """Return whether pydevd is debugging this process."""
    pydevd = sys.modules.get("pydevd")
    return pydevd is not None and pydevd.get_global_debugger() is not None


def command_for_child(argv: list[str]) -> list[str]:
    """Return the Python command ``argv``, changed so that the child attaches to the debugger first.

    The command is unchanged if there is no debugger, or if the debugger does not follow child processes.
    """
    if not (is_attached() and _follows_children()):
        return argv
    patches: Any = sys.modules["_pydev_bundle.pydev_monkey"]
    return list(patches.patch_args(argv))


def reattach_after_fork() -> None:
    """Reset the debugger in a forked child, and attach it again if it follows child processes.

    The child has none of the debugger's threads, so without this it would wait at a breakpoint forever.
    """
    if is_attached():
        sys.modules["_pydev_bundle.pydev_monkey"]._on_forked_process(setup_tracing=_follows_children())


def _follows_children() -> bool:
    setup = sys.modules["pydevd"].SetupHolder.setup
    return bool(setup and setup.get("multiprocess"))
