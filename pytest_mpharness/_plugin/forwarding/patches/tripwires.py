"""What a rank has in place of a patch that could not be sent: any use of it fails the test.

A tripwire raises, so that the real thing is never reached. It also tells the controller, so that the test
fails even if its code catches that exception. pytest and the harness get the original, because they go on
working in the rank, and may need what has been patched, such as ``time.time``.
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

_INFRASTRUCTURE = {"_pytest", "pluggy", "pytest_mpharness"}
# Like the standard library, these work for whoever has called them.
_THEIR_DEPENDENCIES = {"cloudpickle", "colorama", "coverage", "exceptiongroup", "packaging", "pygments"}

# These call functions that the test has handed them, such as finalizers. Such a call is the test's.
_CALLERS_FOR_THE_TEST = {
    "_pytest.python_api",
    "_pytest.raises",
    "_pytest.recwarn",
    "unittest.case",
    "pytest_mpharness._rank.function_job",
    "pytest_mpharness._rank.executor_worker",
}
_FUNCTIONS_THAT_CALL_FOR_THE_TEST = {"finish", "teardown_exact", "_finalize", "wind_down"}

# A test may put a mock of its own over a tripwire. unittest.mock reads these to choose the kind of mock.
_DESCRIPTIONS = {"__name__", "__qualname__", "__code__", "__defaults__", "__kwdefaults__", "__annotations__"}


class PatchNotSent(InvalidTest):
    """What a tripwire raises. No ``except Exception`` takes it."""

    __module__ = "builtins"  # for a short name in reports


@light_dataclass
class Tripped:
    """A rank tells the controller that a tripwire has gone off."""

    message: str


class TripLog:
    """Tells the controller when a rank, or a child that it has forked, uses a tripwire."""

    def __init__(self, connection: ControllerConnection, project: ProjectCode) -> None:
        self.project = project
        self._connection = connection
        self._pid = system.getpid()
        self._reported: set[str] = set()
        self._from_children: tuple[int, int] | None = None  # a file that children write to
        self._read_up_to = 0

    def open(self) -> None:
        """Create the file through which forked children report, since they have no channel."""
        if self._from_children is None:
            with system.files.in_memory() as file, system.files.appender(file) as appender:
                self._from_children = os.dup(file.fileno()), os.dup(appender.fileno())  # open until the exit

    def report(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            if system.getpid() == self._pid:
                self._connection.send(Tripped(message))
            elif self._from_children is not None:
                os.write(self._from_children[1], message.encode(errors="replace") + b"\0")

    def end_test(self) -> None:
        """Pass on what the children have reported."""
        if self._from_children is not None:
            data = system.files.read_at(self._from_children[0], 1 << 20, self._read_up_to)
            self._read_up_to += len(data)
            for message in data.split(b"\0")[:-1]:
                self.report(message.decode(errors="replace"))
        self._reported.clear()


class Tripwire:
    __slots__ = ("_mp_log", "_mp_message", "_mp_original")

    def __init__(self, original: object, message: str, log: TripLog) -> None:
        log.open()
        object.__setattr__(self, "_mp_original", original)
        object.__setattr__(self, "_mp_message", message)
        object.__setattr__(self, "_mp_log", log)

    def _mp_use(self, caller: FrameType) -> Any:
        """Return the original if the use is pytest's or the harness's, and else fail the test."""
        if self._mp_original is MISSING or not _is_infrastructure(caller, self._mp_log.project):
            self._mp_trip()
        return self._mp_original

    def _mp_trip(self) -> NoReturn:
        self._mp_log.report(self._mp_message)
        raise PatchNotSent(self._mp_message)

    def __repr__(self) -> str:
        return "<tripwire in place of a patch that only the controller has>"

    def __getattr__(self, name: str) -> Any:
        if name in _DESCRIPTIONS:
            return getattr(self._mp_original, name)
        # Libraries look for these on whatever they find in a module, so they do not count as a use.
        if name.startswith(("__", "_pytest", "pytest_", "_is_coroutine")):
            raise AttributeError(name)
        return getattr(self._mp_use(sys._getframe(1)), name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """In a class, give pytest and the harness the original, bound as it would be."""
        original = self._mp_original
        if original is MISSING or not _is_infrastructure(sys._getframe(1), self._mp_log.project):
            return self
        bind = getattr(type(original), "__get__", None)
        return original if bind is None else bind(original, instance, owner)

    def __hash__(self) -> int:
        return id(self)  # putting it in a set or a cache does not count as a use

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        self._mp_trip()  # another process would get the original


def _add_operation(name: str, operation: Callable[..., object]) -> None:
    def use(self: Tripwire, /, *args: Any, **kwargs: Any) -> object:
        return operation(self._mp_use(sys._getframe(1)), *args, **kwargs)

    setattr(Tripwire, f"__{name}__", use)


def _call_method(name: str) -> Callable[..., object]:
    return lambda original, *args: getattr(original, f"__{name}__")(*args)


# Python looks these up on the class, and so does not ask __getattr__ for them.
# With __await__ among them, mock.patch would put an AsyncMock over every tripwire.
_OPERATIONS: dict[str, Callable[..., object]] = {
    "call": lambda original, /, *args, **kwargs: original(*args, **kwargs),
    "instancecheck": lambda original, instance: isinstance(instance, original),
    "subclasscheck": lambda original, kind: issubclass(kind, original),
    "mro_entries": lambda original, bases: (original,),
    "setattr": setattr,
    "delattr": delattr,
    **{kind.__name__: kind for kind in (bool, bytes, float, format, int, iter, len, next, reversed, str)},
    **{
        name: _call_method(name)
        for name in (
            *("getitem", "setitem", "delitem", "contains", "index", "fspath", "aiter", "anext"),
            *("enter", "exit", "aenter", "aexit", "eq", "ne", "lt", "le", "gt", "ge", "neg", "invert"),
            *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"),
            *("radd", "rsub", "rmul", "rmatmul", "rtruediv", "rfloordiv", "rmod", "rand", "ror", "rxor"),
        )
    },
}
for _name, _operation in _OPERATIONS.items():
    _add_operation(_name, _operation)


def _is_infrastructure(caller: FrameType, project: ProjectCode) -> bool:
    """Return whether pytest, the harness or an installed plugin's hook is at work, and not the test.

    The stack is read outwards up to the nearest frame of pytest, pluggy or the harness.
    """
    has_met_a_library = False
    frame: FrameType | None = caller
    while frame is not None:
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        package = module.partition(".")[0]
        # A test is recognised by its name too, since its file may be part of an installed package.
        if module in _CALLERS_FOR_THE_TEST or frame.f_code.co_name.startswith("test"):
            return False
        if package in _INFRASTRUCTURE:
            if has_met_a_library:
                return package == "pluggy"
            return frame.f_code.co_name not in _FUNCTIONS_THAT_CALL_FOR_THE_TEST
        if project.owns_file(file):
            return False
        if package not in _THEIR_DEPENDENCIES and not is_standard(file):
            has_met_a_library = True
        frame = frame.f_back
    return False  # a thread of the test's
