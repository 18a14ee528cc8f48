"""Sends a rank the functions that plugins want it to call before it runs the user's code.

Plugins return these functions from the hook ``pytest_mp_prepare_rank``. The controller packs them, and each
rank runs them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._util.records import light_dataclass
from .pickling import PickledValues

__tracebackhide__ = True


@light_dataclass
class Preparations:
    """The functions that prepare a rank, in the form in which they are sent to it.

    They are pickled separately from the rank's target, because they may have to run before the target can be
    unpickled.
    """

    pickled: PickledValues

    @classmethod
    def pack(cls, functions: Sequence[Callable[[], object]], start_method: str) -> Preparations:
        """Pack the functions in the controller. Raise ``PackError`` if one of them cannot be pickled."""
        labelled = {
            f"result {number} of the hook pytest_mp_prepare_rank": function
            for number, function in enumerate(functions, 1)
        }
        return cls(PickledValues.pack(labelled, start_method))

    def run(self) -> list[Callable[[], object]]:
        """Call the functions in this rank, and return them so that it can pass them on to nested groups."""
        functions = list(self.pickled.unpack().values())
        for function in functions:
            function()
        return functions
