"""Creates the default process group of ``torch.distributed`` for the ranks of a group. Runs in a rank.

It imports torch only when a process group is requested.
"""

from __future__ import annotations

import _socket as socket  # Tests and plugins patch `socket`, but not the C module behind it.
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from .. import _system as system
from .._util import unpatched
from . import connection
from .world import World, current_world

__tracebackhide__ = True


# This list keeps stores and process groups alive, so that their connections stay open. If a failed rank
# closed its connections, its peers would fail before it had reported the cause.
_left_open: list[object] = []


class TooFewGpus(RuntimeError):
    """The machine has too few GPUs for the backend of ``torch_process_group``, or for the option ``gpus``.

    Under pytest, the option ``gpus`` and the ``mp_torch`` fixture skip the test instead.
    """

    __module__ = "pytest_mpharness"


@contextlib.contextmanager
def torch_process_group(backend: str | None = None) -> Iterator[Any]:
    """Initialise the default ``torch.distributed`` process group for the block, and destroy it afterwards.

    This gives a launched function what the ``mp_torch`` fixture gives a rank test. Every rank must enter the
    block.

    Args:
        backend: The name of the backend. The default is the launch's option ``torch_backend``.

    Yields:
        This rank's ``torch.device``. With ``nccl``, the *n*-th rank of a host gets its GPU *n*.
        Otherwise it is the CPU.

    Raises:
        TooFewGpus: The backend is ``nccl``, and there are fewer GPUs than ranks.
        ModuleNotFoundError: PyTorch is not installed.
        RuntimeError: This process is not a rank, it already has a default process group, or PyTorch was built
            without ``torch.distributed``.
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
    device = _select_device(torch, backend, world)
    _left_open.clear()
    remote = connection.current.start_message.remote
    address = "127.0.0.1" if remote is None else remote.address
    with _using_interface_of(address):
        store = _create_store(distributed, world, address)
        options = {"device_id": device} if device.type == "cuda" else {}
        distributed.init_process_group(
            backend, store=store, rank=world.rank, world_size=world.size, **options
        )
        try:
            # Wait for all ranks. Otherwise a fast rank could finish the block and close its connections
            # while a peer is still connecting.
            world.barrier("torch_process_group")
            yield device
        except BaseException:
            _left_open.append((store, distributed.group.WORLD))
            raise
        finally:
            if distributed.is_initialized():
                distributed.destroy_process_group()
        # Rank 0 runs the store's server, and a slower peer may still need it to create a subgroup.
        _left_open.append(store)


def keep_open_until_exit() -> None:
    """Keep the process group's connections open until the process exits. Call it when a rank is about to end.

    gloo waits on timers for 20 ms when it closes them, but the kernel closes them at once. This helps only in
    a forked rank, which exits without finalising the interpreter.
    """
    if connection.current is not None and connection.current.is_forked and not is_missing():
        _left_open.append(sys.modules["torch.distributed"].group.WORLD)


def is_missing() -> bool:
    """Return whether there is no default process group, for example because a test has destroyed it."""
    distributed = sys.modules.get("torch.distributed")
    return not (distributed and distributed.is_available() and distributed.is_initialized())


def _import_torch() -> Any:
    try:
        import torch.distributed
    except ModuleNotFoundError as error:
        missing_package = (error.name or "").partition(".")[0]
        if missing_package != "torch":
            raise
        raise ModuleNotFoundError(
            "mp_torch and torch_process_group need PyTorch, which is not installed. "
            "Run `pip install torch`, or install this package with its extra: pytest-mpharness[torch].",
            name="torch",
        ) from None
    if not torch.distributed.is_available():
        raise RuntimeError("this build of PyTorch has no torch.distributed. Install one that has.")
    return torch


def _select_device(torch: Any, backend: str, world: World) -> Any:
    """Return the device for this rank. If it is a GPU, also make it the current CUDA device."""
    if "nccl" not in backend.lower():
        return torch.device("cpu")
    count = torch.cuda.device_count()
    remote = connection.rank_connection().start_message.remote
    sharing = list(range(world.size))  # These ranks see the same GPUs as this one.
    if remote is not None:
        own_gpus = remote.host, os.environ.get("CUDA_VISIBLE_DEVICES")
        sharing = [rank for rank, gpus in enumerate(world.all_gather(own_gpus)) if gpus == own_gpus]
    if count < len(sharing):
        machine = "this machine" if remote is None else remote.host
        raise TooFewGpus(f"nccl needs a GPU for each of {len(sharing)} ranks, and {machine} has {count}")
    torch.cuda.set_device(sharing.index(world.rank))
    return torch.device("cuda", sharing.index(world.rank))


@contextlib.contextmanager
def _using_interface_of(address: str) -> Iterator[None]:
    """Make the backends use the interface with this address in the block, unless the user has chosen one.

    By default they listen on the address of the machine's host name, which may not even resolve.
    """
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    interface = system.LOOPBACK
    if address != "127.0.0.1":
        interfaces = unpatched.psutil.net_if_addrs().items()
        interface = next(
            (name for name, entries in interfaces if address in [each.address for each in entries]), None
        )
    added = {name: interface for name in names if interface and name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _create_store(distributed: Any, world: World, own_address: str) -> Any:
    """Return the ``TCPStore`` through which the ranks find each other.

    Rank 0 binds a port and listens on it before it tells the other ranks the number. So no other program can
    take the port, and no rank has to retry its connection.
    """
    place: Any = None
    options = {}
    if world.is_main:
        listener = socket.socket(socket.AF_INET6 if ":" in own_address else socket.AF_INET)
        listener.bind((own_address, 0))
        listener.listen(world.size)
        place = listener.getsockname()
        options = {"master_listen_fd": listener.detach()}
    address, port, *_ = world.broadcast(place)
    # From PyTorch 2.4 on, the default server is based on libuv. In many versions, that server rejects a
    # socket that is already listening.
    return distributed.TCPStore(
        address, port, world.size, world.is_main, wait_for_workers=False, use_libuv=False, **options
    )
