"""Lets ``pytest_runtest_makereport`` hooks that read fixture values work with rank tests.

An example is a hook that takes a screenshot through a browser fixture. Such a hook runs in each rank and
again in the controller. In a rank it sees the real values, and what it adds to the report is sent to the
controller. In the controller, the fixtures of the ranks have no values. A hook that asks for one gets an
exception, which is caught here so that the session can continue.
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
    """A hook in the controller has asked for a fixture that has a value only in the ranks."""


class _ControllerArguments(dict[str, object]):
    """A replacement for ``item.funcargs`` that leaves out the fixtures that run in the ranks."""

    in_ranks: Collection[str] = ()

    def __missing__(self, name: str) -> NoReturn:
        if name in self.in_ranks:
            raise _OnlyInRanks(name)
        raise KeyError(name)


@contextlib.contextmanager
def without_rank_fixtures(item: pytest.Function, in_controller: Collection[str]) -> Iterator[None]:
    """Hide the ranks' fixtures from other plugins' report hooks, and suppress the errors of those hooks.

    The controller uses this while it makes one report of a rank test. ``in_controller`` names the fixtures
    that stay visible.
    """
    funcargs = item.funcargs
    if not funcargs:
        yield
        return
    visible = {name: value for name, value in funcargs.items() if name in in_controller}
    arguments = _ControllerArguments(visible)
    arguments.in_ranks = funcargs.keys() - arguments.keys()
    item.funcargs = arguments
    try:
        replace_hook = functools.partial(_with_errors_suppressed, item.config)
        with compat.report_hooks_replaced(item.config, replace_hook):
            yield
    finally:
        item.funcargs = funcargs


def _with_errors_suppressed(
    config: pytest.Config, hook: Callable[..., Any], *, is_wrapper: bool
) -> Callable[..., Any]:
    """Return a version of ``hook`` that leaves the report as it is if the hook raises an exception.

    The exception becomes a note, unless it only means that the hook has asked for a fixture of the ranks.
    ``is_wrapper`` says whether the hook is a hook wrapper, and therefore a generator function.
    """

    def add_note(error: Exception) -> None:
        if not isinstance(error, _OnlyInRanks):
            notes.add(
                config,
                f"pytest_runtest_makereport in {inspect.unwrap(hook).__module__} raised {error!r} in the "
                "controller, where the fixtures of the ranks have no values.\n"
                "The report has what the hook added when it ran in the ranks.",
            )

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            add_note(error)
            return None

    def wrap(*args: Any, **kwargs: Any) -> Generator[None, object, object]:
        generator = hook(*args, **kwargs)
        try:
            next(generator)
        except Exception as error:
            add_note(error)
            return (yield)
        result = yield
        try:
            generator.send(result)
        except StopIteration as stop:
            return stop.value
        except Exception as error:
            add_note(error)
        return result

    return wrap if is_wrapper else call
