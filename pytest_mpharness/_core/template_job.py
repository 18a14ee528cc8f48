"""What a template does: import when asked, fork ranks, and pass on their exit codes."""

from __future__ import annotations

import contextlib
import gc
import selectors
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from io import FileIO

from . import descriptors, processes, system
from .ends import Ends
from .link import Link
from .rank_main import run_forked


@dataclass(frozen=True)
class Import:
    """Answered with whether it worked and the template is still safe to fork."""

    load: Callable[[], object]


class Fork:
    """Comes with a rank's ends and its status pipe. Answered with the pid, or with the OSError."""


class TemplateJob:
    def run(self, link: Link) -> None:
        link.enter("body")
        selector = descriptors.private(selectors.DefaultSelector)
        selector.register(link.channel, selectors.EVENT_READ)
        ranks: dict[processes.Child, FileIO] = {}
        while True:
            unwatched = [child for child in ranks if child.sentinel is None]
            ready = [key.data for key, _ in selector.select(system.TICK if unwatched else None)]
            for child in filter(None, ready + unwatched):
                _pass_on_exit(child, ranks, selector)
            while received := link.channel.receive(wait=False):
                request, fds = received
                if isinstance(request, Import):
                    link.send(_import(request))
                else:
                    link.send(_fork(fds, ranks, selector))


def _import(request: Import) -> bool:
    try:
        request.load()
    except BaseException:
        return False  # the ranks will meet the error themselves, and report it
    gc.freeze()  # so that collections in ranks do not copy these pages
    # PyTorch's own flag misses torch.cuda.is_available(), but covers GPUs of other makers.
    cuda = sys.modules.get("torch.cuda")
    has_a_gpu = (cuda and cuda.is_initialized()) or system.has_started_cuda()
    return threading.active_count() == 1 and not has_a_gpu


def _fork(
    fds: list[int], ranks: dict[processes.Child, FileIO], selector: selectors.BaseSelector
) -> int | OSError:
    status = descriptors.adopt(FileIO(fds.pop(), "w"))
    ends = Ends.from_fds(fds)
    try:
        child = processes.fork(ends, run_forked)
    except OSError as error:
        descriptors.close(status)
        return error
    finally:
        descriptors.close(*ends)
    ranks[child] = status
    if child.sentinel is not None:
        selector.register(child.sentinel, selectors.EVENT_READ, child)
    return child.pid


def _pass_on_exit(
    child: processes.Child, ranks: dict[processes.Child, FileIO], selector: selectors.BaseSelector
) -> None:
    with contextlib.suppress(processes.Lost, BrokenPipeError):
        if (code := child.poll()) is None:
            return
        ranks[child].write(b"%d" % code)
    if child.sentinel is not None:
        selector.unregister(child.sentinel)
    descriptors.close(child, ranks.pop(child))
