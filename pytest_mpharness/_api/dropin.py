"""The package's own launch functions. They take the place of ``torch.multiprocessing``'s."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .._model.options import PACKAGE_DEFAULTS
from .context import Context
from .launcher import Launcher
from .process_group import ProcessGroup

if TYPE_CHECKING:
    from .roles import Role

__tracebackhide__ = True


def start_processes(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int | None = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str | None = "spawn",
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> ProcessGroup:
    """Call ``fn(rank, *args, **kwargs)`` in each rank. With ``join``, wait, and raise on a failure.

    Works with or without pytest. Markers, the command line and the ini file do not apply.
    """
    return get_context().start_processes(fn, args, nprocs, join, daemon, start_method, kwargs, **options)


spawn = start_processes


def launch(*roles: Role, **options: Any) -> ProcessGroup:
    """Start the roles in one group, each once those before it are ready. Returns once all are."""
    return get_context().launch(*roles, **options)


def get_context(method: str | None = None) -> Context:
    """A multiprocessing context with the methods of ``mp_context``, and the defaults of this module."""
    return Context(Launcher(PACKAGE_DEFAULTS.overridden({"start_method": method}, "get_context")))
