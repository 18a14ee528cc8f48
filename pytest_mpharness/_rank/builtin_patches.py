"""Replaces functions and methods that are written in C, for all code that refers to them.

Setting ``time.monotonic`` would miss every module that has run ``from time import monotonic``. A program
would then read two different clocks, and fail for no fault of its own. So ``redirect`` changes the function
object itself. Nothing here can be undone, which is acceptable because the ranks of a search are never reused.

Runs in the ranks of a search, and in their ``multiprocessing`` children. It needs CPython.
"""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

_TAKES_ARGUMENTS_AND_KEYWORDS = 0x3  # This is METH_VARARGS | METH_KEYWORDS.


class _MethodDef(ctypes.Structure):
    """CPython's ``PyMethodDef``."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _BuiltinFunction(ctypes.Structure):
    """The part of CPython's ``PyCFunctionObject`` that follows the header of every object."""

    _fields_ = tuple(
        (name, ctypes.c_void_p) for name in ("definition", "self", "module", "weak", "vectorcall")
    )


class _Target(ModuleType):
    """The ``__self__`` of a redirected function. It is a module, so that pickle still saves only the name."""

    def __init__(self, replacement: Callable[..., object]) -> None:
        super().__init__("redirected")
        self._replacement = replacement

    def __call__(self, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        return self._replacement(*args, **kwargs)


def redirect(function: object, replacement: Callable[..., object]) -> None:
    """Make a built-in function or bound method call ``replacement``. Leave anything else, such as a mock."""
    if type(function) is not BuiltinFunctionType:
        return
    # CPython calls `definition.function(self, args, kwargs)`, which is also the signature of PyObject_Call.
    call_object = ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p)
    definition = _MethodDef(function.__name__.encode(), call_object, _TAKES_ARGUMENTS_AND_KEYWORDS, None)
    target = _Target(replacement)
    for needed_until_exit in (definition, target):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(needed_until_exit))
    fields = _BuiltinFunction.from_address(id(function) + object.__basicsize__)
    fields.definition = ctypes.addressof(definition)
    fields.self = id(target)
    fields.vectorcall = None


def replace_method(built_in_class: type, name: str, method: Any) -> None:
    """Set an attribute of a class that is written in C. Methods that are already bound are not affected."""
    (attributes,) = gc.get_referents(vars(built_in_class))
    # The interpreter's caches may still point to the original, so it must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(attributes.get(name)))
    attributes[name] = method
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(built_in_class))
