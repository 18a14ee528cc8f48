"""How PyTorch's tensors are pickled for ranks. It is loaded only for an object of PyTorch's.

PyTorch's reducers for multiprocessing move a tensor into shared memory, and expect one receiver for each
pickle. We send one pickle to many ranks, and a fixture's tensor must stay each process's own.
"""

from __future__ import annotations

import ctypes
import pickle
import sys
from typing import Any


def reduce(value: Any, *, share: bool) -> Any:
    """Return how to pickle a tensor or a storage, or NotImplemented to leave that to PyTorch.

    With ``share``, the ranks get the controller's memory. Without, they get copies of what is not shared yet.
    """
    torch = sys.modules["torch"]
    if type(value) is torch.UntypedStorage and value.device.type == "cpu":
        # Copying the storage, and not each tensor, keeps views of one storage together.
        return _share(value, torch) if share or value.is_shared() else _copy(value)
    is_on_a_device = isinstance(value, torch.Tensor | torch.TypedStorage) and not _is_in_main_memory(value)
    return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL) if is_on_a_device and not share else NotImplemented


def _is_in_main_memory(value: Any) -> bool:
    storage = getattr(value, "_untyped_storage", value)  # a TypedStorage warns if it is asked itself
    return storage.device.type in ("cpu", "meta")


def _copy(storage: Any) -> Any:
    if storage.nbytes() == 0:
        return type(storage), ()
    memory = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    return _storage_holding, (pickle.PickleBuffer(memory),)


def _storage_holding(data: bytearray) -> Any:
    import torch

    return torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage()  # a clone can be resized


def _share(storage: Any, torch: Any) -> Any:
    if torch.multiprocessing.get_sharing_strategy() != "file_system":
        return NotImplemented
    # PyTorch would count one reference for the pickle, and each rank would give that one back.
    # None is needed, since the controller keeps its tensor for as long as the ranks run.
    return _open_shared_storage, storage._share_filename_cpu_()


def _open_shared_storage(manager: bytes, name: bytes, size: int) -> Any:
    import torch

    return torch.UntypedStorage._new_shared_filename_cpu(manager, name, size)
