"""Lets ``pytest_runtest_makereport`` hooks that read fixtures work with rank tests.

Such a hook, as one that takes a screenshot, runs in each rank and in the controller. In a rank it sees the
real values, and what it adds to the report is sent on. In the controller the ranks' fixtures have no values,
so a hook that asks for one is ended there, and the session goes on.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Generator, Iterator
from typing import Any, NoReturn

import pytest

from .. import compat, notes

__tracebackhide__ = True


class _OnlyInRanks(KeyError):
    pass


class _ControllerArguments(dict[str, object]):
    """``item.funcargs`` without the fixtures that run in the ranks."""

    in_ranks: Collection[str] = ()

    def __missing__(self, name: str) -> NoReturn:
        raise _OnlyInRanks(name) if name in self.in_ranks else KeyError(name)


@contextlib.contextmanager
def without_rank_fixtures(item: pytest.Function, in_controller: Collection[str]) -> Iterator[None]:
    """In the controller, around the other plugins' hooks for one report of a rank test."""
    funcargs = item.funcargs
    if not funcargs:
        yield
        return
    arguments = _ControllerArguments({name: x for name, x in funcargs.items() if name in in_controller})
    arguments.in_ranks = funcargs.keys() - arguments.keys()
    item.funcargs = arguments
    try:
        with compat.report_hooks_replaced(item.config, functools.partial(_tolerant, item.config)):
            yield
    finally:
        item.funcargs = funcargs


def _tolerant(config: pytest.Config, hook: Callable[..., Any], *, is_wrapper: bool) -> Callable[..., Any]:
    """Return a form of ``hook`` whose failure leaves the report as it is."""

    def add_note(error: Exception) -> None:
        if not isinstance(error, _OnlyInRanks):
            notes.add(
                config,
                f"pytest_runtest_makereport in {inspect.unwrap(hook).__module__} raised {error!r} in the "
                "controller, where the fixtures of the ranks have no values.\n"
                "What it has added in the ranks is in the report.",
            )

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            add_note(error)
            return None

    def wrap(*args: Any, **kwargs: Any) -> Generator[None, object, object]:
        steps = hook(*args, **kwargs)
        try:
            next(steps)
        except Exception as error:
            add_note(error)
            return (yield)
        result = yield
        try:
            steps.send(result)
        except StopIteration as stop:
            return stop.value
        except Exception as error:
            add_note(error)
        return result

    return wrap if is_wrapper else call
