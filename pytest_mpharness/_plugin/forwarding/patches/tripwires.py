"""Defines the tripwire, which a rank gets in place of a patch that could not be sent to it.

Without the patch, the test would reach the real object that the fixture was meant to hide. A tripwire raises
an exception when the test uses it. It also reports the use to the controller, so that the test fails even if
its code catches that exception.

pytest and the harness keep working in the rank, and may need the very thing that was patched, such as
``time.time``. A tripwire therefore inspects the stack at each use, and gives them the original object.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from .... import _system as system
from ...._rank.connection import ControllerConnection
from ...._util.code_origins import ProjectCode, is_standard
from ...._util.records import light_dataclass
from ...._util.unpatched import os
from ...common import InvalidTest
from .slots import MISSING

__tracebackhide__ = True

# These packages get the original object from a tripwire.
_INFRASTRUCTURE = {"_pytest", "pluggy", "pytest_mpharness"}
# Those packages depend on these. As with the standard library, a use here counts as a use by the caller.
_INFRASTRUCTURE_DEPENDENCIES = {
    "cloudpickle",
    "colorama",
    "coverage",
    "exceptiongroup",
    "packaging",
    "pygments",
}

# These modules and functions call whatever the test has handed them, such as a finalizer or the argument of
# `pytest.raises`. If that is a tripwire, the use counts as the test's.
_MODULES_THAT_CALL_FOR_THE_TEST = {
    "_pytest.python_api",
    "_pytest.raises",
    "_pytest.recwarn",
    "unittest.case",
    "pytest_mpharness._rank.function_job",
    "pytest_mpharness._rank.executor_worker",
}
# The first two names are those of pytest's functions, and the other two are the harness's own.
_FUNCTIONS_THAT_CALL_FOR_THE_TEST = {"finish", "teardown_exact", "_run_finalizer", "wind_down"}

# A test may put a mock of its own over a tripwire, and `unittest.mock` reads these attributes to choose the
# kind of mock. They come from the original, and reading them does not count as a use.
_INTROSPECTION_ATTRIBUTES = {
    "__name__",
    "__qualname__",
    "__code__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
}


class PatchNotSent(InvalidTest):
    """The exception that a tripwire raises. ``except Exception`` does not catch it."""

    __module__ = "builtins"  # This makes reports show the class's name without its module.


@light_dataclass
class Tripped:
    """A rank's message that its test has used a tripwire."""

    message: str


class TripLog:
    """Reports to the controller when a rank, or a child that the rank has forked, uses a tripwire.

    A forked child has no connection to the controller. It appends its messages to a file, each followed by a
    null byte, and the rank sends them on at the end of the test.
    """

    def __init__(self, connection: ControllerConnection, project: ProjectCode) -> None:
        self.project = project
        self._connection = connection
        self._pid = system.getpid()
        self._reported: set[str] = set()  # the messages of the current test
        self._children_fds: tuple[int, int] | None = None  # to read the children's file, and to append to it
        self._read_offset = 0

    def open(self) -> None:
        """Create the file through which forked children report, unless it exists. It is never closed."""
        if self._children_fds is None:
            with system.files.in_memory() as file, system.files.appender(file) as appender:
                self._children_fds = (os.dup(file.fileno()), os.dup(appender.fileno()))

    def report(self, message: str) -> None:
        """Report the use of a tripwire, unless the same message has been reported during this test."""
        if message not in self._reported:
            self._reported.add(message)
            if system.getpid() == self._pid:
                self._connection.send(Tripped(message))
            elif self._children_fds is not None:
                _, append_fd = self._children_fds
                os.write(append_fd, message.encode(errors="replace") + b"\0")

    def end_test(self) -> None:
        """Send on what the children have reported, and start afresh for the next test."""
        if self._children_fds is not None:
            read_fd, _ = self._children_fds
            data = system.files.read_at(read_fd, 1 << 20, self._read_offset)
            self._read_offset += len(data)
            for message in data.split(b"\0")[:-1]:
                self.report(message.decode(errors="replace"))
        self._reported.clear()


class Tripwire:
    """A placeholder that raises if the test uses it, but acts as the original for pytest and the harness.

    Its own names start with ``_mp_``, so that they hide no attribute of the original. The loop below the
    class adds the special methods for calls, operators and so on.
    """

    __slots__ = ("_mp_log", "_mp_message", "_mp_original")

    def __init__(self, original: object, message: str, log: TripLog) -> None:
        log.open()
        # An ordinary assignment would count as a use of the tripwire.
        object.__setattr__(self, "_mp_original", original)
        object.__setattr__(self, "_mp_message", message)
        object.__setattr__(self, "_mp_log", log)

    def _mp_use(self, caller: FrameType) -> Any:
        """Return the original if pytest or the harness is using the tripwire, and otherwise fail the test."""
        if self._mp_original is MISSING or not _is_infrastructure(caller, self._mp_log.project):
            self._mp_trip()
        return self._mp_original

    def _mp_trip(self) -> NoReturn:
        self._mp_log.report(self._mp_message)
        raise PatchNotSent(self._mp_message)

    def __repr__(self) -> str:
        return "<tripwire in place of a patch that only the controller has>"

    def __getattr__(self, name: str) -> Any:
        if name in _INTROSPECTION_ATTRIBUTES:
            return getattr(self._mp_original, name)
        # Libraries look for these names on whatever they find in a module, so that does not count as a use.
        if name.startswith(("__", "_pytest", "pytest_", "_is_coroutine")):
            raise AttributeError(name)
        return getattr(self._mp_use(sys._getframe(1)), name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Give pytest and the harness the original, bound as usual, if the tripwire is in a class."""
        original = self._mp_original
        if original is MISSING or not _is_infrastructure(sys._getframe(1), self._mp_log.project):
            return self
        bind = getattr(type(original), "__get__", None)
        return original if bind is None else bind(original, instance, owner)

    def __hash__(self) -> int:
        return id(self)  # Putting the tripwire in a set or a cache does not count as a use.

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        # Pickling fails the test whoever does it, because another process would get the original.
        self._mp_trip()


def _add_special_method(name: str, operation: Callable[..., object]) -> None:
    """Give ``Tripwire`` a special method that checks who is using it, and then operates on the original."""

    def use(self: Tripwire, /, *args: Any, **kwargs: Any) -> object:
        original = self._mp_use(sys._getframe(1))
        return operation(original, *args, **kwargs)

    setattr(Tripwire, f"__{name}__", use)


def _special_method_caller(name: str) -> Callable[..., object]:
    """Return an operation that calls the original's own special method of this name."""

    def call(original: object, *args: object) -> object:
        return getattr(original, f"__{name}__")(*args)

    return call


# Python looks up special methods on the class without calling `__getattr__`, so each one has to be defined.
# `__await__` is left out on purpose: with it, `mock.patch` would put an `AsyncMock` over every tripwire.
_OPERATIONS: dict[str, Callable[..., object]] = {
    "call": lambda original, /, *args, **kwargs: original(*args, **kwargs),
    "instancecheck": lambda original, instance: isinstance(instance, original),
    "subclasscheck": lambda original, kind: issubclass(kind, original),
    "mro_entries": lambda original, bases: (original,),
    "setattr": setattr,
    "delattr": delattr,
    "bool": bool,
    "bytes": bytes,
    "float": float,
    "format": format,
    "int": int,
    "iter": iter,
    "len": len,
    "next": next,
    "reversed": reversed,
    "str": str,
}
# For these, the operation is simply to call the original's method of the same name.
_DELEGATED_METHODS = (
    "getitem", "setitem", "delitem", "contains", "index", "fspath", "aiter", "anext",
    "enter", "exit", "aenter", "aexit", "eq", "ne", "lt", "le", "gt", "ge", "neg", "invert",
    "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor",
    "radd", "rsub", "rmul", "rmatmul", "rtruediv", "rfloordiv", "rmod", "rand", "ror", "rxor",
)  # fmt: skip

for _name, _operation in _OPERATIONS.items():
    _add_special_method(_name, _operation)
for _name in _DELEGATED_METHODS:
    _add_special_method(_name, _special_method_caller(_name))


def _is_infrastructure(caller: FrameType, project: ProjectCode) -> bool:
    """Return whether a use comes from pytest, the harness or an installed plugin's hook, and not the test.

    This walks the stack outwards from ``caller``, up to the nearest frame of pytest, pluggy or the harness.
    If it meets the test or any of the project's code before that, the use is the test's.
    """
    has_passed_a_library = False
    frame: FrameType | None = caller
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        file = frame.f_code.co_filename
        # A test is also recognised by its name, since its file may be part of an installed package.
        if module in _MODULES_THAT_CALL_FOR_THE_TEST or frame.f_code.co_name.startswith("test"):
            return False
        if package in _INFRASTRUCTURE:
            if has_passed_a_library:
                # A library that pluggy has called is running a hook. Otherwise it is working for the test,
                # for example in one of its fixtures.
                return package == "pluggy"
            return frame.f_code.co_name not in _FUNCTIONS_THAT_CALL_FOR_THE_TEST
        if project.owns_file(file):
            return False
        if package not in _INFRASTRUCTURE_DEPENDENCIES and not is_standard(file):
            has_passed_a_library = True
        frame = frame.f_back
    return False  # The stack has no frame of pytest or the harness, so this is a thread of the test.
