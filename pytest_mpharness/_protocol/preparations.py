"""The functions that plugins ask each rank to call before it runs the user's code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._util.records import light_dataclass
from .pickling import PickledValues

__tracebackhide__ = True


@light_dataclass
class Preparations:
    """They are pickled apart from the rank's target, which may need them before it can be unpickled."""

    pickled: PickledValues

    @classmethod
    def pack(cls, functions: Sequence[Callable[[], object]], start_method: str) -> Preparations:
        """Raises Unsendable."""
        labelled = {f"result {i} of the hook pytest_mp_prepare_rank": x for i, x in enumerate(functions, 1)}
        return cls(PickledValues.pack(labelled, start_method))

    def run(self) -> list[Callable[[], object]]:
        """Call the functions, and return them."""
        functions = list(self.pickled.unpack().values())
        for function in functions:
            function()
        return functions
