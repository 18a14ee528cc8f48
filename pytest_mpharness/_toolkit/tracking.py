"""The standard library's processes, tied to a scope so that none outlives its test."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from .._core import system
from .._core.scopes import Scope


def tracked_process_class(
    start_method: str, find_scope: Callable[[], Scope | None], kill_after: float
) -> type[BaseProcess]:
    stock: Any = multiprocessing.get_context(start_method).Process  # type: ignore[attr-defined]
    started: dict[Scope, list[BaseProcess]] = {}

    class Tracked(stock):  # type: ignore[misc]
        def start(self) -> None:
            super().start()
            if (scope := find_scope()) is not None:
                if scope not in started:
                    started[scope] = []
                    scope.cleanups.insert(0, lambda: _end(started.pop(scope, []), kill_after))
                started[scope].append(self)

        def __reduce_ex__(self, protocol: Any) -> Any:
            if type(self) is not Tracked:
                return super().__reduce_ex__(protocol)
            return functools.partial(object.__new__, stock), (), vars(self)

    Tracked.__name__ = Tracked.__qualname__ = stock.__name__
    return Tracked


def _end(processes: list[BaseProcess], kill_after: float) -> None:
    remaining = []
    for process in processes:
        with contextlib.suppress(ValueError):  # the user has closed it
            process.terminate()
            remaining.append(process)
    deadline = system.now() + kill_after
    for process in remaining:
        with contextlib.suppress(ValueError):
            process.join(max(0, deadline - system.now()))
            process.kill()
            process.join()
