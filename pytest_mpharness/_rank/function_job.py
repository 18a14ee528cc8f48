"""A launched function: what is sent to the ranks, and what they do with it."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .. import _host as host
from .._protocol.pickling import PickledValues, pack_result
from .._protocol.preparations import Preparations
from .._util.records import light_dataclass
from . import unhandled_exceptions
from .connection import ControllerConnection

__tracebackhide__ = True


@light_dataclass
class FunctionJob:
    pickled: PickledValues  # the function, then the arguments, then the keyword arguments
    keywords: tuple[str, ...]
    preparations: Preparations

    @classmethod
    def pack(
        cls, fn: Callable[..., object], args: Iterable[Any], kwargs: Mapping[str, Any], start_method: str
    ) -> FunctionJob:
        plain = fn.func if isinstance(fn, functools.partial) else fn
        values = {
            f"the function {getattr(plain, '__name__', type(plain).__name__)!r}": fn,
            **{f"args[{index}]": value for index, value in enumerate(args)},
            **{f"kwargs[{name!r}]": value for name, value in kwargs.items()},
        }
        preparations = Preparations.pack(host.current.preparations(start_method), start_method)
        return cls(PickledValues.pack(values, start_method, may_use_a_file=True), tuple(kwargs), preparations)

    def run(self, connection: ControllerConnection) -> None:
        host.current.leave()
        host.set_host(host.Host())
        unhandled_exceptions.report_to_controller(connection)
        with connection.interruptible():
            host.set_host(host.Host(self.preparations.run()))
            fn, *values = self.pickled.unpack().values()
        positional = len(values) - len(self.keywords)
        args, kwargs = values[:positional], dict(zip(self.keywords, values[positional:], strict=True))
        connection.enter("body")
        try:
            with connection.interruptible():
                result = fn(connection.rank, *args, **kwargs)
        except BaseException as error:
            connection.failed(error, may_exit=True)
            return
        connection.enter("exit")
        connection.returned(None if result is None else _pack(result))


def _pack(result: object) -> bytes:
    try:
        return pack_result(result)
    except Exception as error:
        raise pickle.PicklingError(
            f"the function's result, a {type(result).__name__}, cannot be sent to the controller: {error}. "
            "Return plain data instead."
        ) from None
