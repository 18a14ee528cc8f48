"""The default process group of torch.distributed, for the ranks of a group. Only this imports torch."""

from __future__ import annotations

import _socket as socket  # tests and plugins patch `socket`, and leave its C module alone
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from .. import _system as system
from . import connection
from .world import World, current_world

__tracebackhide__ = True


# Closing a failed rank's connections would make its peers fail before it has reported the cause.
_left_open: list[object] = []


class TooFewGpus(RuntimeError):
    """The backend needs a GPU for each rank. ``mp_torch`` skips the test instead of raising this."""

    __module__ = "pytest_mpharness"


@contextlib.contextmanager
def torch_process_group(backend: str | None = None) -> Iterator[Any]:
    """In each rank: an initialised default process group, destroyed afterwards. Gives the rank's device.

    With no ``backend`` it is the ini file's ``mp_torch_backend`` under ``mp_context``, and else gloo.
    """
    try:
        world = current_world()
    except RuntimeError as error:
        raise RuntimeError(str(error).replace("current_world", "torch_process_group")) from None
    assert connection.current is not None
    backend = backend or connection.current.start_message.torch_backend
    torch = _import_torch()
    distributed = torch.distributed
    if distributed.is_initialized():
        raise RuntimeError("this rank has a default process group already. Destroy it, or use that one.")
    device = _take_device(torch, backend, world)
    _left_open.clear()
    with _on_the_loopback():
        store = _meet(distributed, world)
        options = {"device_id": device} if device.type == "cuda" else {}
        distributed.init_process_group(
            backend, store=store, rank=world.rank, world_size=world.size, **options
        )
        try:
            # A rank that is done with the set-up could close its connections while a peer still makes them.
            world.barrier("torch_process_group")
            yield device
        except BaseException:
            _left_open.append((store, distributed.group.WORLD))
            raise
        finally:
            if distributed.is_initialized():
                distributed.destroy_process_group()
        _left_open.append(store)  # rank 0 serves it, and a peer may still make a subgroup


def leave_to_the_exit() -> None:
    """For a rank that is about to end: gloo takes 20 ms of timers to close what the kernel closes at once."""
    if connection.current is not None and connection.current.is_forked and not is_missing():
        _left_open.append(sys.modules["torch.distributed"].group.WORLD)


def is_missing() -> bool:
    """Whether there is no default process group, as after a test that has destroyed it."""
    distributed = sys.modules.get("torch.distributed")
    return not (distributed and distributed.is_available() and distributed.is_initialized())


def _import_torch() -> Any:
    try:
        import torch.distributed
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "torch":
            raise
        raise ModuleNotFoundError(
            "mp_torch and torch_process_group need PyTorch, which is not installed. "
            "Run `pip install torch`, or install this package with its extra: pytest-mpharness[torch].",
            name="torch",
        ) from None
    if not torch.distributed.is_available():
        raise RuntimeError("this build of PyTorch has no torch.distributed. Install one that has.")
    return torch


def _take_device(torch: Any, backend: str, world: World) -> Any:
    if "nccl" not in backend.lower():
        return torch.device("cpu")
    if (count := torch.cuda.device_count()) < world.size:
        raise TooFewGpus(f"nccl needs a GPU for each of {world.size} ranks, and this machine has {count}")
    torch.cuda.set_device(world.rank)
    return torch.device("cuda", world.rank)


@contextlib.contextmanager
def _on_the_loopback() -> Iterator[None]:
    """The backends would listen on the address of the machine's name, if that resolves at all."""
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    added = {name: system.LOOPBACK for name in names if system.LOOPBACK and name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _meet(distributed: Any, world: World) -> Any:
    """Rank 0 listens before the others learn its port, so nothing collides and nobody has to try again."""
    port, options = None, {}
    if world.is_main:
        listener = socket.socket()
        listener.bind(("127.0.0.1", 0))
        listener.listen(world.size)
        port, options = listener.getsockname()[1], {"master_listen_fd": listener.detach()}
    port = world.broadcast(port)
    # From PyTorch 2.4 the default server is that of libuv, which long refused a socket that listens already.
    return distributed.TCPStore(
        "127.0.0.1", port, world.size, world.is_main, wait_for_workers=False, use_libuv=False, **options
    )
