"""Pickles PyTorch's tensors for ranks.

PyTorch's reducers for multiprocessing move a tensor into shared memory, and expect each pickle to have one
receiver. Neither always suits the harness. It sends one pickle to many ranks, and each process must get its
own copy of a fixture's tensor. This module replaces PyTorch's reducers in those cases.

The controller imports this module only when it pickles one of PyTorch's objects. A rank imports it if the
pickle calls one of the functions here that rebuild a storage, which is the memory behind a tensor.
"""

from __future__ import annotations

import ctypes
import pickle
import sys
from typing import Any


def reduce(value: Any, *, share: bool) -> Any:
    """Return a reduce tuple for a tensor or a storage, or NotImplemented to leave the value to PyTorch.

    If ``share`` is True, the ranks share the controller's memory. Otherwise they get copies, except of a
    storage that is already in shared memory.
    """
    torch = sys.modules["torch"]
    if type(value) is torch.UntypedStorage and value.device.type == "cpu":
        # Copy the storage and not each tensor, so that views of one storage still share it in the rank.
        if share or value.is_shared():
            return _reduce_to_shared_memory(value, torch)
        return _reduce_to_copy(value)
    is_on_a_device = isinstance(value, torch.Tensor | torch.TypedStorage) and not _is_in_main_memory(value)
    if is_on_a_device and not share:
        # Ordinary pickling copies the data. The reducer for multiprocessing would share the device's memory.
        return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return NotImplemented


def _is_in_main_memory(value: Any) -> bool:
    """Return whether a tensor or a typed storage is on the CPU, or on the "meta" device that has no data."""
    # Ask the underlying storage, because reading the device of a TypedStorage gives a warning.
    storage = getattr(value, "_untyped_storage", value)
    return storage.device.type in ("cpu", "meta")


def _reduce_to_copy(storage: Any) -> Any:
    """Return a reduce tuple that puts the bytes of a CPU storage into the pickle."""
    if storage.nbytes() == 0:
        return type(storage), ()
    memory = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    return _storage_holding, (pickle.PickleBuffer(memory),)


def _storage_holding(data: bytearray) -> Any:
    """Return a new storage with a copy of ``data``. Unpickling calls this in a rank."""
    import torch

    # Clone the tensor, because a storage that only wraps a buffer cannot be resized.
    return torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage()


def _reduce_to_shared_memory(storage: Any, torch: Any) -> Any:
    """Return a reduce tuple that shares a CPU storage, or NotImplemented if PyTorch's reducer will do."""
    if torch.multiprocessing.get_sharing_strategy() != "file_system":
        return NotImplemented
    # Under this strategy, PyTorch's reducer adds one reference to the shared memory for the pickle, and every
    # rank would release that same reference. No extra reference is needed, because the controller keeps its
    # tensor for as long as the ranks run.
    return _open_shared_storage, storage._share_filename_cpu_()


def _open_shared_storage(manager: bytes, name: bytes, size: int) -> Any:
    """Return a storage that maps the controller's shared memory. Unpickling calls this in a rank."""
    import torch

    return torch.UntypedStorage._new_shared_filename_cpu(manager, name, size)
