"""What a template does: import when asked, fork ranks and other templates, and pass on their exit codes."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import sys
from collections.abc import Callable
from io import FileIO

from .. import _system as system
from .._rank.connection import ControllerConnection
from .._rank.main import run_forked
from .._system import children, private_fds
from .._system.children import ChildFiles
from .._util import unpatched
from .._util.code_origins import ProjectCode
from .._util.records import light_dataclass
from .._util.unpatched import selectors
from .import_watch import ImportedState, ImportWatch

_FDS_A_RANK = len(ChildFiles._fields) + 1

_imported = ImportedState()  # a template that is forked from this one continues it


@light_dataclass
class Import:
    """Answered with an ImportReport."""

    load: Callable[[], object]
    project: ProjectCode


class Fork:
    """Comes with each rank's ends and status pipe. Answered with their pids, up to the first OSError."""


class ForkServerJob:
    def run(self, connection: ControllerConnection) -> None:
        connection.enter("body")
        _tidy()
        _imported.sys_path = list(sys.path)
        selector = private_fds.private(selectors.DefaultSelector)
        selector.register(connection.channel, selectors.EVENT_READ)
        ranks: dict[children.Child, FileIO] = {}
        while True:
            unwatched = [child for child in ranks if child.sentinel is None]
            ready = [key.data for key, _ in selector.select(system.TICK if unwatched else None)]
            for child in filter(None, ready + unwatched):
                _pass_on_exit(child, ranks, selector)
            while received := connection.channel.receive(wait=False):
                request, fds = received
                if isinstance(request, Import):
                    report = ImportWatch(request.project, _imported).run(request.load)
                    _tidy()  # last, since any import fills the caches again
                    connection.send(report)
                else:
                    connection.send(_fork(fds, ranks, selector))


def import_library(name: str) -> None:
    unpatched.import_module(name)


def _tidy() -> None:
    """Once for all the ranks that follow."""
    children.flush_streams()
    importlib.invalidate_caches()  # they must find the modules that later tests write
    gc.freeze()  # so that their collections do not copy these pages


def _fork(
    fds: list[int], ranks: dict[children.Child, FileIO], selector: selectors.BaseSelector
) -> list[int | OSError]:
    batch = [_adopt(fds[start : start + _FDS_A_RANK]) for start in range(0, len(fds), _FDS_A_RANK)]
    forked, errors = [], []
    try:
        for child_files, _ in batch:
            forked.append(
                children.fork(child_files, functools.partial(run_forked, restore=_imported.restore))
            )
    except OSError as error:
        errors.append(error)
    for child, (child_files, status) in zip(forked, batch, strict=False):
        private_fds.close(*child_files)
        ranks[child] = status
        if child.sentinel is not None:
            selector.register(child.sentinel, selectors.EVENT_READ, child)
    for child_files, status in batch[len(forked) :]:
        private_fds.close(*child_files, status)
    return [*(child.pid for child in forked), *errors]


def _adopt(fds: list[int]) -> tuple[ChildFiles, FileIO]:
    """So that no rank keeps those of another in its batch."""
    child_files = ChildFiles.from_fds(fds[:-1])
    for end in child_files:
        private_fds.adopt(end)
    return child_files, private_fds.adopt(FileIO(fds[-1], "w"))


def _pass_on_exit(
    child: children.Child, ranks: dict[children.Child, FileIO], selector: selectors.BaseSelector
) -> None:
    with contextlib.suppress(children.Lost, BrokenPipeError):
        if (code := child.poll()) is None:
            return
        ranks[child].write(b"%d" % code)
    if child.sentinel is not None:
        selector.unregister(child.sentinel)
    private_fds.close(child, ranks.pop(child))
