"""The fork server's main loop, which imports modules and forks ranks at the controller's request.

Importing a test's modules in every rank is slow, so a fork server imports them once and its ranks inherit
them. The fork server is itself started as a rank, whose job is a ``ForkServerJob``. It serves two requests:

- ``Import`` runs some imports under an ``ImportWatch``, which reports whether ranks can share the result.
- ``Fork`` forks a batch of processes. Each reads its own job from the controller, and so becomes either an
  ordinary rank or another fork server.

The forked processes are not the controller's children, so the controller cannot wait for them. The fork
server reaps each one, and writes its exit code to a *status pipe* that the controller reads.

Runs in the fork server. The controller imports this module to create the job and the requests.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Collection, Sequence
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
from .import_watch import ImportedState, ImportReport, ImportWatch

# A Fork request carries this many descriptors for each rank: its ChildFiles, and then its status pipe.
_FDS_PER_RANK = len(ChildFiles._fields) + 1

# This holds the changes that the imports so far have made, which each rank must restore. A fork server that
# is forked from this one inherits the object, and adds the changes of its own imports.
_imported = ImportedState()


@light_dataclass
class Import:
    """A request to call functions that import modules. Each gets an ``ImportReport`` as its reply."""

    loads: Sequence[Callable[[], object]]
    project: ProjectCode  # This distinguishes the project's code from libraries.
    rank_variables: Collection[str]  # An import that reads one of these is of no use to the launch.

    def is_last(self, report: ImportReport) -> bool:
        """Return whether this report makes the remaining imports useless, so that they are left out."""
        return report.obstacle is not None or not report.variables.keys().isdisjoint(self.rank_variables)


class Fork:
    """A request to fork a batch of ranks. It is sent with each rank's ``ChildFiles`` and status pipe.

    The reply is the list of the ranks' pids. If a fork fails, the list ends with that OSError, and the
    remaining ranks are not forked.
    """


class ForkServerJob:
    """The job that makes a rank a fork server."""

    def run(self, connection: ControllerConnection) -> None:
        """Serve requests and forward exit codes, until this process is killed or its channel closes."""
        connection.enter("body")
        _prepare_for_forks()
        _imported.sys_path = list(sys.path)
        selector = private_fds.private(selectors.DefaultSelector)
        selector.register(connection.channel, selectors.EVENT_READ)
        ranks: dict[children.Child, FileIO] = {}  # This maps each unreaped rank to its status pipe.
        while True:
            # A rank's sentinel becomes readable when the rank exits. Ranks that have none must be polled.
            polled = [child for child in ranks if child.sentinel is None]
            events = selector.select(system.TICK if polled else None)
            # The data of a sentinel's key is its rank. The channel's key has no data.
            exited = [key.data for key, _ in events if key.data is not None]
            for child in exited + polled:
                _forward_exit_code(child, ranks, selector)
            while True:
                received = connection.channel.receive(wait=False)
                if received is None:
                    break
                request, fds = received
                if isinstance(request, Import):
                    _run_imports(request, connection)
                else:
                    connection.send(_fork_ranks(fds, ranks, selector))


def _run_imports(request: Import, connection: ControllerConnection) -> None:
    for load in request.loads:
        report = ImportWatch(request.project, _imported).run(load)
        # This comes last, because any import fills importlib's caches again.
        _prepare_for_forks()
        connection.send(report)
        if request.is_last(report):
            return


def import_library(name: str) -> None:
    """Import a library. The controller uses this function in an ``Import`` request."""
    unpatched.import_module(name)


def _prepare_for_forks() -> None:
    """Prepare this process for forking. The work is done once here, so that no rank has to repeat it."""
    children.flush_streams()
    # Drop importlib's cached folder listings, because ranks must find the modules that later tests write.
    importlib.invalidate_caches()
    # Hide the existing objects from the garbage collector. A collection in a rank would write to them, which
    # makes the kernel copy their memory pages.
    gc.freeze()


def _fork_ranks(
    fds: list[int], ranks: dict[children.Child, FileIO], selector: selectors.BaseSelector
) -> list[int | OSError]:
    """Serve a ``Fork`` request and return the reply. Add the new ranks to ``ranks`` and to the selector."""
    batch = [
        _open_rank_files(fds[start : start + _FDS_PER_RANK]) for start in range(0, len(fds), _FDS_PER_RANK)
    ]
    forked, errors = [], []
    try:
        for child_files, _ in batch:
            forked.append(
                children.fork(child_files, functools.partial(run_forked, restore=_imported.restore))
            )
    except OSError as error:
        errors.append(error)
    # Each new rank has its own copies of its files, so the fork server keeps only the status pipe.
    for child, (child_files, status_pipe) in zip(forked, batch, strict=False):
        private_fds.close(*child_files)
        ranks[child] = status_pipe
        if child.sentinel is not None:
            selector.register(child.sentinel, selectors.EVENT_READ, child)
    # After an error, close the files of the ranks that were not forked.
    for child_files, status_pipe in batch[len(forked) :]:
        private_fds.close(*child_files, status_pipe)
    return [*(child.pid for child in forked), *errors]


def _open_rank_files(fds: list[int]) -> tuple[ChildFiles, FileIO]:
    """Open the descriptors that were sent for one rank, and return its files and its status pipe.

    The files are registered as private, so that the other ranks of the batch close their inherited copies.
    """
    child_files = ChildFiles.from_fds(fds[:-1])
    for file in child_files:
        private_fds.adopt(file)
    return child_files, private_fds.adopt(FileIO(fds[-1], "w"))


def _forward_exit_code(
    child: children.Child, ranks: dict[children.Child, FileIO], selector: selectors.BaseSelector
) -> None:
    """If the rank has exited, write its exit code to its status pipe and stop tracking it."""
    # If the exit code is lost, the controller learns that when the pipe closes with nothing in it. A broken
    # pipe means that the controller no longer wants the code.
    with contextlib.suppress(children.Lost, BrokenPipeError):
        code = child.poll()
        if code is None:
            return
        ranks[child].write(b"%d" % code)
    if child.sentinel is not None:
        selector.unregister(child.sentinel)
    private_fds.close(child, ranks.pop(child))
