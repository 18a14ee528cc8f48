"""The job that runs a launched function. The controller packs it, and each rank runs it."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .. import _host as host
from .._protocol.pickling import PickledValues, pack_result
from .._protocol.preparations import Preparations
from .._util.records import light_dataclass
from . import remote_host, unhandled_exceptions
from .connection import ControllerConnection

__tracebackhide__ = True


@light_dataclass
class FunctionJob:
    """A launched function with its arguments, in the form in which they are sent to the ranks."""

    pickled: PickledValues  # The function, then the positional arguments, then the keyword arguments.
    keywords: tuple[str, ...]  # The names of the keyword arguments, in the same order.
    preparations: Preparations

    @classmethod
    def pack(
        cls, fn: Callable[..., object], args: Iterable[Any], kwargs: Mapping[str, Any], start_method: str
    ) -> FunctionJob:
        """Build the job in the controller. Raise ``PackError`` if a value cannot be pickled."""
        unwrapped = fn.func if isinstance(fn, functools.partial) else fn
        function_name = getattr(unwrapped, "__name__", type(unwrapped).__name__)
        # Each key is the label by which an error message names the value.
        values: dict[str, Any] = {f"the function {function_name!r}": fn}
        for index, value in enumerate(args):
            values[f"args[{index}]"] = value
        for name, value in kwargs.items():
            values[f"kwargs[{name!r}]"] = value
        preparations = Preparations.pack(host.current.preparations(start_method), start_method)
        pickled = PickledValues.pack(values, start_method, may_use_a_file=True)
        return cls(pickled, tuple(kwargs), preparations)

    def run(self, connection: ControllerConnection) -> None:
        """Load the function in this rank, call it, and report how it ended."""
        # A forked rank inherits the controller's host, which would capture its output. Use a plain one.
        host.current.stop_capturing()
        host.set_host(host.Host())
        unhandled_exceptions.report_to_controller(connection)
        with connection.interruptible():
            # The host keeps the preparations, so that the ranks of a nested group run them too.
            preparations = self.preparations.run()
            host.set_host(host.Host(preparations))
            remote_host.check_paths_in(self.pickled, connection.start_message)
            fn, *values = self.pickled.unpack().values()
        positional_count = len(values) - len(self.keywords)
        args = values[:positional_count]
        kwargs = dict(zip(self.keywords, values[positional_count:], strict=True))
        connection.enter("body")
        try:
            with connection.interruptible():
                result = fn(connection.rank, *args, **kwargs)
        except BaseException as error:
            connection.failed(error, may_exit=True)
            return
        connection.enter("exit")
        connection.returned(None if result is None else _pickle_return_value(result))


def _pickle_return_value(result: object) -> bytes:
    try:
        return pack_result(result)
    except Exception as error:
        raise pickle.PicklingError(
            f"the function's result, a {type(result).__name__}, cannot be sent to the controller: {error}. "
            "Return plain data instead."
        ) from None
