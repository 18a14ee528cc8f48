"""Simulate Windows by hiding the modules, functions and signals that it lacks.

Python runs this file at start-up in every process that has this folder on ``PYTHONPATH``. The names are
hidden only from the harness. All other code still sees them.
"""

import builtins
import types

from pytest_mpharness._util import unpatched

MODULES = {"fcntl", "termios"}
WINDOWS_SIGNALS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM", "SIG_DFL", "SIG_IGN"}


def is_posix_only(name):
    calls = ("pthread_", "setitimer", "alarm", "sigwait")
    return name.startswith(calls) or (name.startswith("SIG") and name not in WINDOWS_SIGNALS)


HIDDEN = {
    "faulthandler": lambda name: name in ("register", "unregister"),
    "os": lambda name: name in ("fork", "register_at_fork", "killpg", "setsid", "pidfd_open", "memfd_create"),
    "signal": is_posix_only,
    "_signal": is_posix_only,
}


def view_of(module, known_as):
    def look_up(name):
        if HIDDEN[known_as](name):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return getattr(module, name)

    view = types.ModuleType(module.__name__)
    view.__getattr__ = look_up
    return view


def import_less(name, globals=None, locals=None, fromlist=(), level=0, real=builtins.__import__):
    is_ours = level == 0 and (globals or {}).get("__name__", "").startswith("pytest_mpharness")
    if is_ours and name in MODULES:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    module = real(name, globals, locals, fromlist, level)
    return view_of(module, name) if is_ours and name in HIDDEN else module


def private_copy_less(name, real=unpatched.__getattr__):
    if name in MODULES:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return view_of(real(name), name) if name in HIDDEN else real(name)


builtins.__import__ = import_less
unpatched.__getattr__ = private_copy_less
del unpatched.resource.prlimit
